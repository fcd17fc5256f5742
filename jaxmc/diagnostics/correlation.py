"""Autocovariances, and the effective sample size that follows from them. Arrays are (row, chain, draw)."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

DIRECT_LAGS = 12
"""Most series decorrelate within this many lags, and that many dot products cost far less than an FFT."""


def autocovariance(centred: np.ndarray, pool_chains: bool) -> np.ndarray:
    """The biased autocovariance at every lag, for each chain or as the mean over chains."""
    length = centred.shape[-1]
    padded = min(size for base in (2, 3, 5) if (size := base * 2 ** (2 * length // base).bit_length()))
    spectrum = np.fft.rfft(centred, padded)
    power = spectrum.real**2 + spectrum.imag**2
    return np.fft.irfft(power.mean(-2) if pool_chains else power, padded)[..., :length] / length


def effective_size(series: np.ndarray) -> np.ndarray:
    """The effective sample size of each row's mean, by Geyer's initial monotone sequence over all chains."""
    rows, chains, length = series.shape
    total = chains * length
    means = series.mean(-1)
    between = means.var(-1, ddof=1)

    # Zeros after each chain let one long dot product serve all chains.
    lags = min(DIRECT_LAGS, length)
    padded = np.zeros((rows, chains + 1, length + lags))
    centred = np.subtract(series, means[..., None], out=padded[:, :-1, :length])
    span = chains * (length + lags)
    shifts = sliding_window_view(padded.reshape(rows, -1), span, axis=1)[:, :lags]
    time, finished = _integrated_time(np.vecdot(shifts, shifts[:, :1]) / total, between, length)
    if not finished.all():
        slow = ~finished
        time[slow], _ = _integrated_time(autocovariance(centred[slow], True), between[slow], length)
    return total / np.maximum(time, 1 / np.log10(total))


def _integrated_time(covariance: np.ndarray, between: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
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
