"""Space the rungs of parallel tempering so that all neighbours swap equally often."""

from typing import Any

import numpy as np

from jaxmc.kernels.tempering import ParallelTempering, Replicas

COVER = 3.0
"""The Gaussian at the hot end is at least this many times as wide as the draws."""

UNEVENNESS = 0.15
"""The ladder has settled once no pair's rejection rate is further than this from their mean."""


class Ladder:
    """The inverse temperatures of a `ParallelTempering`, and the Gaussian that they start from."""

    def __init__(self, kernel: ParallelTempering) -> None:
        self._powers, self._rounds = np.asarray(kernel.ladder), 0
        self._centre, self._width = np.asarray(kernel.centre), kernel.width

    def settings(self) -> dict[str, Any]:
        """The kernel's fields."""
        return {"inverse_temperatures": self._powers, "centre": self._centre, "width": self._width}

    def refine(self, memory: Replicas, spread: np.ndarray, mean: np.ndarray) -> bool:
        """Learn from memories shaped (draw, chain, ...), and the target's draws. Say if the ladder is ready.

        It is once it is even and each replica has, on average, made a round trip.
        """
        rejections, self._rounds = memory.rejections.mean((0, 1), float), self._rounds + 1
        barrier = np.append(0, np.cumsum(rejections + 0.01))
        wanted = np.linspace(0, barrier[-1], len(barrier))
        # Later rounds only average out noise, so they move less far.
        places = barrier + (wanted - barrier) * (1 if self._rounds < 4 else 0.5)
        # In logs, since rungs span decades. Zero stands in for a rung far below the first.
        logs = np.log(np.maximum(self._powers, self._powers[1] * max(1 - rejections[0], 1e-3) ** 2 / 2))
        self._powers = np.concatenate([self._powers[:1], np.exp(np.interp(places, barrier, logs))[1:-1], [1]])

        lost = np.isfinite(spread) & ((abs(mean - self._centre) > 2 * self._width) | (spread > self._width))
        lost &= self._centre.ndim < 2  # A mixture is the choice of whoever found the peaks.
        if lost.any():  # The Gaussian does not cover the target.
            self._centre, self._width = (
                np.where(lost, mean, self._centre),
                np.where(lost, np.maximum(COVER * spread, self._width), self._width),
            )
        even = abs(rejections - rejections.mean()).max() < UNEVENNESS
        return bool(even and not lost.any() and memory.round_trips[-1].mean() >= len(barrier))
