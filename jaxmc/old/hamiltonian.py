"""The tuning that is particular to HMC: how long to integrate for, and how large a step is safe."""

import numpy as np

from jaxmc.adapt.scaled import JITTER_RANGE, SHORT_STEPS_RANGE
from jaxmc.core.state import Info
from jaxmc.kernels.hmc import HMC, MAX_STEPS
from jaxmc.old.metric import Geometry, halves, principal_sd, root_mean_square
from jaxmc.old.step_size import LARGEST_STEP, stable_step

PROBING_DIVERGENCES, FINAL_DIVERGENCES = 5e-3, 1e-3
"""The shares of moves that may diverge while tuning, where there must be some to count, and afterwards."""

CURVED_ACCEPTANCE = 0.97
"""The acceptance rate sought on a curved target that has diverged. There too large a step costs most."""

UNSTABLE = 0.3
"""If this share of moves diverge, the step is too large everywhere, which says nothing about the tails."""

FAILED_RATE, FAILURES = 0.02, 8e-3
"""A move this unlikely to be accepted has met a place too stiff for its step, and this share of moves may.
Chains stick in such places long before the mean acceptance rate or the divergences show it."""

ACCURATE_RATE = 0.98
"""If three quarters of the moves beat this, failures come from jumps or necks that no shorter step mends."""

ROUGH, ROUGH_STEP = 0.04, 1.3
"""One step for a whole trajectory suits only a nearly Gaussian target: on others chains stick in the tails.
The sign is a mean squared rejection rate above ROUGH. Steps are then cut so that trajectories take two."""

WALL_SHARE = 0.5
"""The share of trajectories that may end outside the support."""


def widest(points: np.ndarray, geometry: Geometry) -> float:
    """The largest standard deviation of centred (draw, chain, coordinate), in the metric's units."""
    along = principal_sd(*halves(geometry.whiten(points)))
    marginal = root_mean_square(points) / geometry.marginal_sd()
    return float(np.fmax(np.fmax(along, marginal.max()), 1))


class Trajectories:
    """What warm-up has learned about HMC's trajectories.

    Attributes:
        width: From `widest`. Above 1 it means a curved target, since the metric could not remove it.
        near: Whether the chains have reached the mass.
        most_steps: A cap on the mean number of steps. Long trajectories are wasted while the metric is poor.
    """

    def __init__(self) -> None:
        self.width, self.near, self.most_steps = 1.0, False, 3.0
        self._wall_factor, self._proven_step, self._diverged = 1.0, np.inf, False
        self._rounds: list[tuple[float, np.ndarray]] = []
        self._failures: list[tuple[float, np.ndarray]] = []

    @property
    def hemmed_in(self) -> bool:
        """Whether the edges of the support keep trajectories short."""
        return self._wall_factor < 0.5

    def observe(self, kernel: HMC, info: Info, good: np.ndarray, memory: int) -> tuple[float, float, float]:
        """Learn from the `good` chains in a round of `kernel`, and keep that for `memory` rounds.

        Return the acceptance rate that the step size caused, the rate to aim for, and a limit on the step.
        """
        step_size, diverging = float(kernel.step_size), info.diverging & good
        rates = info.acceptance_rate[:, good]
        # Smaller steps would not stop a trajectory from leaving the support. A shorter one does.
        outside = (rates == 0) & ~diverging[:, good]
        failed = (info.acceptance_rate < FAILED_RATE) & good
        failed[:, good] &= ~outside
        rates = rates if outside.all() else rates[~outside]
        self._wall_factor = min(self._wall_factor * float(np.exp(WALL_SHARE - outside.mean())), 1)
        self._proven_step = max(step_size if np.mean((1 - rates) ** 2) < ROUGH else 0, ROUGH_STEP)

        longest = float(kernel.trajectory_length * (1 + kernel.jitter))
        limit = min(self.stable_limit(step_size, diverging, memory, longest), 1.05 * longest)
        if failed.mean() <= UNSTABLE:
            self._failures = [*self._failures, (min(step_size, longest), failed)][-min(memory, 4) :]
        fine = failed.mean() < FAILURES or np.quantile(rates, 0.25) > ACCURATE_RATE
        least = step_size * (1.05 if fine else 0.8)
        limit = min(limit, max(stable_step(self._failures, FAILURES), least), LARGEST_STEP)
        curved = CURVED_ACCEPTANCE if self._diverged else kernel.target_acceptance
        target = np.interp(self.width, [1, 2], [kernel.target_acceptance, curved])
        return float(rates.mean()), float(target), limit

    def stable_limit(
        self, step_size: float, diverging: np.ndarray, memory: int, longest: float = np.inf
    ) -> float:
        """Note which moves of a round diverged, and return the largest step size to try next."""
        if diverging.mean() > UNSTABLE:
            return step_size / 2
        self._rounds = [*self._rounds, (min(step_size, longest), diverging)][-max(memory, 4) :]
        # Once steps have diverged, a round without a divergence may be luck, so they grow slowly.
        growth = 1.2 if self._diverged else 2
        self._diverged |= bool(diverging.any())
        return min(stable_step(self._rounds, PROBING_DIVERGENCES), growth * step_size)

    def safe_step(self) -> float:
        """The largest step size to use for kept draws."""
        return min(stable_step(self._rounds, FINAL_DIVERGENCES), self._proven_step)

    def settings(self, kernel: HMC, step_size: float) -> dict[str, float]:
        """The fields of `kernel` that go with `step_size`.

        A quarter period, pi / 2 standard deviations, gives an independent draw of a Gaussian. On a curved
        target paths are longer than straight lines, their length must vary more to suit every direction,
        and chains more often need a short step. On the way to the mass, steps are plain leapfrog, whose
        error always favours a move inwards.
        """
        whitened, unevenness = self.near and kernel.num_steps is None, 1 - 1 / self.width
        length = np.pi / 2 * self.width * (1 + unevenness**2) * self._wall_factor
        return {
            "trajectory_length": min(length, step_size * min(self.most_steps, MAX_STEPS / 2)),
            "jitter": float(np.clip(unevenness if whitened else max(unevenness, 0.5), *JITTER_RANGE)),
            "short_steps": float(np.clip(SHORT_STEPS_RANGE[1] * unevenness, *SHORT_STEPS_RANGE)),
            "frequency": float(whitened),
        }
