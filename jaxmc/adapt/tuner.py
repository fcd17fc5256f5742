"""Turn windows of warm-up draws into better kernels."""

from collections.abc import Sequence

import numpy as np

from jaxmc.adapt import metric
from jaxmc.adapt.hamiltonian import Trajectories, widest
from jaxmc.adapt.step_size import FIRST_STEP, LARGEST_STEP, LEAST_STEP, step_size_factor
from jaxmc.adapt.window import Window, flat_gradients, flatten_chains, pool
from jaxmc.core.kernel import Kernel
from jaxmc.core.metropolis import ScaledKernel
from jaxmc.core.state import Info, State
from jaxmc.kernels.hmc import HMC, MAX_STEPS

EARLY_REACH, LATE_REACH = 30.0, 2.0
"""How far a fitted scale may exceed the spread of the draws: far while chains spread out, then hardly."""

CALM_METRIC, CALM_STEP = 0.05, 0.15
"""Tuning has settled once a round changes the log scales (in root mean square) and log step by less."""

SLOW = 0.7
"""Draws that correlate more than this are too close together to tune from."""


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
        self._step_size, self._trajectories = FIRST_STEP, Trajectories()

    def begin(self, starts: State) -> None:
        """Take a first metric from the starts."""
        self._geometry = metric.first_geometry(flatten_chains(starts.free), flat_gradients(starts))
        self._rebuild()

    def follow(self, windows: Sequence[Window], leaders: np.ndarray, log_step_change: float) -> None:
        """Refit to the leading chains, while they are still on their way to the mass."""
        self._step_size = float(np.clip(self._step_size * np.exp(log_step_change), LEAST_STEP, LARGEST_STEP))
        self._trajectories.most_steps *= 1.3
        self._refit(windows, leaders, EARLY_REACH)
        self._rebuild()

    def arrive(self) -> None:
        """Switch to the settings for chains that have reached the mass."""
        self._trajectories.near = True
        self._rebuild()

    def refine(self, windows: Sequence[Window], good: np.ndarray) -> bool:
        """Refit to the `good` chains of `windows`, whose last `kernel` made. Say if little changed."""
        scales, step_size = self._geometry.marginal_sd(), self._step_size
        self._trajectories.most_steps *= 1.5
        self._refit(windows, good, LATE_REACH)
        if isinstance(self.kernel, ScaledKernel):
            self._adjust_step(self.kernel, windows[-1].info, good, len(windows))
        self._rebuild()
        metric_change = np.sqrt(np.mean(np.log(self._geometry.marginal_sd() / scales) ** 2))
        return bool(metric_change < CALM_METRIC and abs(np.log(self._step_size / step_size)) < CALM_STEP)

    def freeze(self) -> None:
        """Switch to the settings for kept draws."""
        self._step_size = min(self._step_size, self._trajectories.safe_step())
        self._trajectories.most_steps = MAX_STEPS
        self._rebuild()

    def shorten_step(self) -> None:
        """Cut the step size, by enough for eight times fewer divergences, because it proved too large."""
        self._step_size *= 0.7
        self._rebuild()

    def _adjust_step(self, kernel: ScaledKernel, info: Info, good: np.ndarray, num_rounds: int) -> None:
        rate, target, limit = info.acceptance_rate[:, good].mean(), kernel.target_acceptance, 1 / LEAST_STEP
        if isinstance(kernel, HMC) and kernel.num_steps is None:
            rate, target, limit = self._trajectories.observe(kernel, info, good, num_rounds)
        # Later rounds only average out noise, so they move half as far.
        factor = step_size_factor(rate, target) ** (1 if num_rounds < 3 else 0.5)
        self._step_size = max(min(self._step_size * factor, limit), LEAST_STEP)

    def _refit(self, windows: Sequence[Window], chains: np.ndarray, reach: float) -> None:
        points, gradients = pool(windows, chains, metric.useful_rows(self._geometry))
        self.spread = metric.root_mean_square(points)
        if isinstance(self.kernel, ScaledKernel):
            self._geometry = metric.fit_geometry(points, gradients, reach) or self._geometry
        if isinstance(self.kernel, HMC):
            self._trajectories.width = widest(points, self._geometry)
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
            settings |= self._trajectories.settings(kernel, self._step_size)
        self.kernel = kernel.replace(**settings)
