"""Autocovariances, and the effective sample size that follows from them. Arrays are (row, chain, draw)."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

DIRECT_LAGS = 12
"""Most series decorrelate within this many lags, and that many dot products cost far less than an FFT."""


def autocovariance(centred: np.ndarray, pool_chains: bool) -> np.ndarray:
    """The biased autocovariance at every lag, for each chain or as the mean over chains."""
    length = centred.shape[-1]
    padded = min(base << (2 * length // base).bit_length() for base in (2, 3, 5))
    spectrum = np.fft.rfft(centred, padded)
    power = spectrum.real**2 + spectrum.imag**2
    return np.fft.irfft(power.mean(-2) if pool_chains else power, padded)[..., :length] / length


def effective_size(series: np.ndarray) -> np.ndarray:
    """The effective sample size of each row's mean, by Geyer's initial monotone sequence over all chains.

    Rows are booleans, or floats whose overall mean is near zero.
    """
    _, chains, length = series.shape
    total = chains * length
    means, covariance = _first_lags(series)
    between = means.var(-1, ddof=1)
    time, finished = _integrated_time(covariance, between, length)
    if not finished.all():
        slow = ~finished
        covariance = autocovariance(series[slow] - means[slow][..., None], pool_chains=True)
        time[slow], _ = _integrated_time(covariance, between[slow], length)
    return total / np.maximum(time, 1 / np.log10(total))


def _first_lags(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each chain, and the first autocovariances, as means over chains."""
    rows, chains, length = series.shape
    lags = min(DIRECT_LAGS, length)
    # With draws on the slow axis, a lag is one shift of the whole array. float32 counts booleans exactly.
    exact: Any = np.float32 if series.dtype == bool and chains * length < 2**24 else np.float64
    padded = np.zeros((rows, length + lags, chains), exact)
    padded[:, :length] = series.swapaxes(1, 2)
    shifts = sliding_window_view(padded.reshape(rows, -1), chains * length, axis=1)[
        :, : lags * chains : chains
    ]
    products = np.vecdot(shifts, shifts[:, :1]).astype(float)

    # Centre each chain afterwards. At lag k, its first and last k draws have no partner on one side.
    means = (np.ones(length, exact) @ padded[:, :length]).astype(float) / length
    ends = np.vecdot(padded[:, :lags] + padded[:, length - 1 :: -1][:, :lags], means[:, None])
    unpaired = np.cumsum(ends, 1) - ends
    squares = np.vecdot(means, means)[:, None] * (length + np.arange(lags))
    return means, (products - squares + unpaired) / (chains * length)


def _integrated_time(
    covariance: np.ndarray, between: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """The autocorrelation time, and whether the lags given were enough to find where the sum ends."""
    variance = covariance[:, :1] + between[:, None]
    correlation = 1 - (covariance[:, :1] * length / (length - 1) - covariance) / variance
    correlation[:, 0] = 1
    last_pair = max((length - 3) // 2, 0)
    known = min(last_pair + 1, covariance.shape[1] // 2)
    even = correlation[:, : 2 * known : 2]
    pairs = even + correlation[:, 1 : 2 * known : 2]

    ends = ~(pairs > 0) | (np.arange(known) == last_pair)
    end, rows = ends.argmax(1), np.arange(len(pairs))
    body = np.sum(np.minimum.accumulate(pairs, 1), 1, where=np.arange(known) < end[:, None])
    remainder = np.where((even[rows, end] > 0) | (pairs[rows, end] >= 0), even[rows, end], 0)
    # A series that never varies, such as the indicator of an empty tail, counts as independent.
    return np.where(variance[:, 0] == 0, 1, 2 * body + remainder - 1), ends.any(1)
