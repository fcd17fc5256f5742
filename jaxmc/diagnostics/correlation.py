"""Autocovariances, and the effective sample size that follows from them. Arrays are (row, chain, draw)."""

import math

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxmc.base.arguments import namespace
from jaxmc.base.module import Array

REAL_LAGS, BOOLEAN_LAGS = (12,), (16, 128)
"""The lags to try before an FFT. Most series decorrelate early, and a lag of packed bits costs little."""


def autocovariance(centred: Array, pool_chains: bool) -> Array:
    """The biased autocovariance at every lag, for each chain or as the mean over chains."""
    xp, length = namespace(centred), centred.shape[-1]
    padded = min(base << (2 * length // base).bit_length() for base in (2, 3, 5))
    spectrum = xp.fft.rfft(centred, padded)
    power = spectrum.real**2 + spectrum.imag**2
    return xp.fft.irfft(power.mean(-2) if pool_chains else power, padded)[..., :length] / length


def effective_size(series: Array) -> Array:
    """The effective sample size of each row's mean, by Geyer's initial monotone sequence over all chains.

    Rows are booleans, or floats whose overall mean is near zero.
    """
    xp, (_, chains, length) = namespace(series), series.shape
    if xp is np:
        time = _times_by_stages(series)
    else:
        moved = series.astype(float) - series[:, :1, :1]  # A series that never varies is then exactly zero.
        means = moved.mean(-1)
        covariance = autocovariance(moved - means[..., None], pool_chains=True)
        time, _ = _integrated_time(covariance, means.var(-1, ddof=1), length)
    return chains * length / xp.maximum(time, 1 / math.log10(chains * length))


def _times_by_stages(series: np.ndarray) -> np.ndarray:
    """Autocorrelation times, with more lags only for the rows that need them."""
    length = series.shape[-1]
    means = series.sum(-1, dtype=np.int32 if series.dtype == bool else float) / length
    between, time, slow = means.var(-1, ddof=1), np.empty(len(series)), np.arange(len(series))
    for lags in (*(BOOLEAN_LAGS if series.dtype == bool else REAL_LAGS), None):
        if lags:
            covariance = _first_lags(series, means, min(lags, length))
        else:
            covariance = autocovariance(series - means[..., None], pool_chains=True)
        time[slow], finished = _integrated_time(covariance, between, length)
        if finished.all():
            break
        series, means, between, slow = (each[~finished] for each in (series, means, between, slow))
    return time


def _first_lags(series: np.ndarray, means: np.ndarray, lags: int) -> np.ndarray:
    """The first autocovariances, as means over chains."""
    _, chains, length = series.shape
    products = _lagged_bits(series, lags) if series.dtype == bool else _lagged_reals(series, lags)
    # Centre each chain afterwards. At lag k, its first and last k draws have no partner on one side.
    ends = (means[:, None] @ np.add(series[..., :lags], series[..., ::-1][..., :lags], dtype=float))[:, 0]
    unpaired = np.cumsum(ends, 1) - ends
    squares = np.vecdot(means, means)[:, None] * (length + np.arange(lags))
    return (products - squares + unpaired) / (chains * length)


def _lagged_reals(series: np.ndarray, lags: int) -> np.ndarray:
    """For each row and lag, the sum of the products of draws that far apart."""
    shifts = _shifts(series, lags, float)
    return np.vecdot(shifts, shifts[:, :1])


def _lagged_bits(series: np.ndarray, lags: int) -> np.ndarray:
    """The same for booleans. A byte holds one draw of eight chains, so one operation takes 64 products."""
    packed = series[:, ::8].astype(np.uint8)
    for bit in range(1, 8):
        plane = series[:, bit::8].view(np.uint8)
        packed[:, : plane.shape[1]] += plane * np.uint8(1 << bit)
    shifts = _shifts(packed, lags, np.uint8).view(np.uint64)
    return np.bitwise_count(shifts & shifts[:, :1]).sum(-1, dtype=np.int64)


def _shifts(series: np.ndarray, lags: int, dtype: type) -> np.ndarray:
    """Views shaped (row, lag, 8 n) of each row's chains end to end, with zeros between them."""
    rows, chains, length = series.shape
    padded = np.zeros((rows, chains + 1, 8 * -(-(length + lags) // 8)), dtype)
    padded[:, :chains, :length] = series
    return sliding_window_view(padded.reshape(rows, -1), padded[0, :chains].size, axis=1)[:, :lags]


def _integrated_time(covariance: Array, between: Array, length: int) -> tuple[Array, Array]:
    """The autocorrelation time, and whether the lags given were enough to find where the sum ends."""
    xp, variance = namespace(covariance), covariance[:, :1] + between[:, None]
    correlation = 1 - (covariance[:, :1] * length / (length - 1) - covariance) / variance
    correlation = xp.concat([xp.ones_like(variance), correlation[:, 1:]], axis=1)
    last_pair = max((length - 3) // 2, 0)
    known = min(last_pair + 1, covariance.shape[1] // 2)
    even = correlation[:, : 2 * known : 2]
    pairs = even + correlation[:, 1 : 2 * known : 2]

    ends = ~(pairs > 0) | (np.arange(known)[None] == last_pair)
    end, rows = ends.argmax(1), np.arange(len(pairs))
    monotone = np.minimum.accumulate(pairs, 1) if xp is np else jax.lax.cummin(pairs, 1)
    body = xp.sum(monotone, 1, where=np.arange(known)[None] < end[:, None])
    remainder = xp.where((even[rows, end] > 0) | (pairs[rows, end] >= 0), even[rows, end], 0)
    # A series that never varies, such as the indicator of an empty tail, counts as independent.
    return xp.where(variance[:, 0] == 0, 1, 2 * body + remainder - 1), ends.any(1)
