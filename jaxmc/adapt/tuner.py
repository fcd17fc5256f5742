"""Turn windows of warm-up draws into better kernels."""

from collections.abc import Sequence

import numpy as np

from jaxmc.adapt import metric
from jaxmc.adapt.step_size import FINAL_DIVERGENCES, PROBING_DIVERGENCES, stable_step, step_size_factor
from jaxmc.adapt.trajectory import trajectory_settings, widest
from jaxmc.adapt.window import Window, flatten_chains, pool
from jaxmc.core.kernel import Kernel
from jaxmc.core.metropolis import ScaledKernel
from jaxmc.core.state import Info, State
from jaxmc.kernels.hmc import HMC, MAX_STEPS

FIRST_STEP, LEAST_STEP, LARGEST_STEP = 0.5, 1e-12, 2.2
"""In whitened coordinates. Plain leapfrog is unstable from 2, and no trajectory needs a longer step."""

EARLY_REACH, LATE_REACH = 30.0, 2.0
"""How far a fitted scale may exceed the spread of the draws: far while chains spread out, then hardly."""

CALM_METRIC, CALM_STEP = 0.05, 0.15
"""Tuning has settled once a round changes the log scales (in root mean square) and log step by less."""

SLOW = 0.7
"""Draws that correlate more than this are too close together to tune from."""

CURVED_ACCEPTANCE = 0.97
"""The acceptance rate sought on a curved target that has diverged. There too large a step costs most."""

ROUGH, ROUGH_STEP = 0.04, 1.3
"""One step for a whole trajectory suits only a nearly Gaussian target: on others chains stick in the tails.
The sign is a mean squared rejection rate above ROUGH. Steps are then cut so that trajectories take two."""

WALL_SHARE = 0.5
"""The share of trajectories that may end outside the support."""


def with_tunable_metric(kernel: Kernel, size: int) -> Kernel:
    """`kernel` with the kind of metric that tuning starts from, so that it can be compiled beforehand."""
    if not isinstance(kernel, ScaledKernel):
        return kernel
    return kernel.replace(metric=metric.as_metric(metric.diagonal(np.ones(size)), kernel.metric))


class Tuner:
    """Holds a kernel and improves it. A kernel with no step size is only watched, for how fast it mixes.

    Attributes:
        kernel: The kernel to use next.
        thin: The steps to take for each draw. HMC lengthens its trajectory instead.
        autocorrelation_time: Of the slowest coordinate, in draws, judged from its lag-one correlation.
        spread: The latest standard deviation of each free coordinate.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.thin, self.autocorrelation_time, self.spread = kernel, 1, 1.0, np.ones(1)
        self._step_size, self._width, self._wall_factor, self._proven_step = FIRST_STEP, 1.0, 1.0, np.inf
        self._rounds: list[tuple[float, np.ndarray]] = []
        self._near = self._diverged = False
        # Long trajectories are wasted while the metric is poor, so their cap starts low and grows.
        self._most_steps = 3.0

    def begin(self, starts: State) -> None:
        """Take a first metric from the starts."""
        gradients = None if starts.gradient is None else flatten_chains(starts.gradient)
        self._geometry = metric.first_geometry(flatten_chains(starts.free), gradients)
        self._rebuild()

    def follow(self, windows: Sequence[Window], leaders: np.ndarray, log_step_change: float) -> None:
        """Refit to the leading chains, while they are still on their way to the mass."""
        self._step_size = float(np.clip(self._step_size * np.exp(log_step_change), LEAST_STEP, LARGEST_STEP))
        self._most_steps = min(1.3 * self._most_steps, MAX_STEPS)
        self._refit(windows, leaders, EARLY_REACH)
        self._rebuild()

    def arrive(self) -> None:
        """Switch to the settings for chains that have reached the mass."""
        self._near = True
        self._rebuild()

    def refine(self, windows: Sequence[Window], good: np.ndarray) -> bool:
        """Refit to the `good` chains of `windows`, whose last `kernel` made. Say if little changed."""
        scales, step_size = self._geometry.marginal_sd(), self._step_size
        self._most_steps = min(1.5 * self._most_steps, MAX_STEPS)
        self._refit(windows, good, LATE_REACH)
        if isinstance(self.kernel, ScaledKernel):
            self._adjust_step(self.kernel, windows[-1].info, good, len(windows))
        self._rebuild()
        metric_change = np.sqrt(np.mean(np.log(self._geometry.marginal_sd() / scales) ** 2))
        return bool(metric_change < CALM_METRIC and abs(np.log(self._step_size / step_size)) < CALM_STEP)

    def freeze(self) -> None:
        """Switch to the settings for kept draws."""
        self._step_size = min(self._step_size, stable_step(self._rounds, FINAL_DIVERGENCES))
        self._step_size = min(self._step_size, self._proven_step)
        self._most_steps = MAX_STEPS
        self._rebuild()

    def shorten_step(self) -> None:
        """Cut the step size, by enough for eight times fewer divergences, because it proved too large."""
        self._step_size *= 0.7
        self._rebuild()

    def _adjust_step(self, kernel: ScaledKernel, info: Info, good: np.ndarray, num_rounds: int) -> None:
        rates, diverging = np.asarray(info.acceptance_rate)[:, good], np.asarray(info.diverging) & good
        target, limit = kernel.target_acceptance, 1 / LEAST_STEP
        if isinstance(kernel, HMC) and kernel.num_steps is None:
            # Smaller steps would not stop a trajectory from leaving the support. A shorter one does.
            outside = (rates == 0) & ~diverging[:, good]
            rates = rates if outside.all() else rates[~outside]
            self._wall_factor = min(self._wall_factor * float(np.exp(WALL_SHARE - outside.mean())), 1)
            smooth = np.mean((1 - rates) ** 2) < ROUGH
            self._proven_step = max(self._step_size if smooth else 0, ROUGH_STEP)
            longest = float(kernel.trajectory_length * (1 + kernel.jitter))
            latest = min(self._step_size, longest), diverging
            self._rounds = [*self._rounds, latest][-max(num_rounds, 4) :]
            limit = min(stable_step(self._rounds, PROBING_DIVERGENCES), 1.05 * longest, LARGEST_STEP)
            # A round or two without a divergence may be luck, and a high acceptance rate says nothing then.
            limit = min(limit, self._step_size * (1.2 if self._diverged else 2))
            self._diverged |= bool(diverging.any())
            if self._diverged:
                target = np.interp(self._width, [1, 2], [target, CURVED_ACCEPTANCE])
        factor = step_size_factor(float(rates.mean()), target)
        # Later rounds only average out noise, so they move half as far.
        self._step_size = max(
            min(self._step_size * factor ** (1 if num_rounds < 3 else 0.5), limit), LEAST_STEP
        )

    def _refit(self, windows: Sequence[Window], chains: np.ndarray, reach: float) -> None:
        points, gradients = pool(windows, chains, metric.useful_rows(self._geometry))
        self.spread = metric.root_mean_square(points)
        if isinstance(self.kernel, ScaledKernel):
            self._geometry = metric.fit_geometry(points, gradients, reach) or self._geometry
        if isinstance(self.kernel, HMC):
            self._width = widest(points, self._geometry)
        jumps = metric.root_mean_square(np.diff(points, axis=0)) / self.spread
        correlation = np.clip(1 - np.fmin.reduce(jumps, initial=2) ** 2 / 2, 0, 0.999)
        self.autocorrelation_time = float((1 + correlation) / (1 - correlation))
        if not isinstance(self.kernel, HMC) and correlation > SLOW:
            # A well-tuned random walk needs about 3 steps for each coordinate. Slower than that, it is stuck.
            self.thin = min(int(1.5 * self.thin + 1), 10 + 2 * len(jumps), MAX_STEPS)

    def _rebuild(self) -> None:
        kernel = self.kernel
        if not isinstance(kernel, ScaledKernel):
            return
        settings = {"step_size": self._step_size, "metric": metric.as_metric(self._geometry, kernel.metric)}
        if isinstance(kernel, HMC):
            longest = self._step_size * min(self._most_steps, MAX_STEPS / 2)
            exact = self._near and kernel.num_steps is None
            settings |= trajectory_settings(self._width, self._wall_factor, longest, exact)
        self.kernel = kernel.replace(**settings)
