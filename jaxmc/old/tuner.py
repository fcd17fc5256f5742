"""Turn windows of warm-up draws into better kernels."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import jax
import numpy as np

from jaxmc.adapt.parts import RUNG_STEPS
from jaxmc.base.arguments import tree_size
from jaxmc.base.module import PyTree
from jaxmc.core.composite import Composite
from jaxmc.core.kernel import Kernel
from jaxmc.core.scaled import ScaledKernel
from jaxmc.core.state import Info, State
from jaxmc.kernels.hmc import HMC, MAX_STEPS
from jaxmc.kernels.mala import MALA
from jaxmc.kernels.nuts import NUTS
from jaxmc.kernels.standardised import StandardisedHMC
from jaxmc.kernels.tempering import ParallelTempering
from jaxmc.old import metric
from jaxmc.old.hamiltonian import Trajectories, widest
from jaxmc.old.ladder import Ladder
from jaxmc.old.step_size import LARGEST_STEP, LEAST_STEP, step_size_factor
from jaxmc.old.window import Window, flat_gradients, flatten_chains, part_window, pool

EARLY_REACH, LATE_REACH = 30.0, 2.0
"""How far a fitted scale may exceed the spread of the draws: far while chains spread out, then hardly."""

CALM_METRIC, CALM_STEP = 0.05, 0.15
"""Tuning has settled once a round changes the log scales (in root mean square) and log step by less."""

CALM_PARTS, PART_ROUNDS = 0.7, 8
"""The share of a kernel's parts that must have settled, and the most rounds that each is fitted to."""

MAPPED_STEPS = 32
"""The most under a standardising map. One that needs so many does not repay its cost."""

SLOW = 0.7
"""Draws that correlate more than this are too close together to tune from."""


def with_tunable_metric(kernel: Kernel, free: PyTree) -> Kernel:
    """`kernel` with the kind of metric that tuning starts from, so that it can be compiled beforehand."""
    if isinstance(kernel, ParallelTempering):
        kernel = kernel.sized(free)
    if isinstance(kernel, Composite):
        pairs = enumerate(kernel.parts)
        return kernel.with_parts([with_tunable_metric(part, kernel.block(k, free)) for k, part in pairs])
    if not _is_tuned(kernel):
        return kernel
    size = tree_size(free)
    return kernel.replace(metric=metric.as_metric(metric.diagonal(np.ones(size)), kernel.metric))


def _is_tuned(kernel: Kernel) -> TypeGuard[ScaledKernel]:
    """With no accept test, nothing says that a step is too large."""
    return isinstance(kernel, ScaledKernel) and kernel.exact


def can_diverge(kernel: Kernel) -> bool:
    """Whether the kernel, or a part of it, follows trajectories that a shorter step would steady."""
    return (
        any(map(can_diverge, kernel.parts))
        if isinstance(kernel, Composite)
        else isinstance(kernel, HMC | NUTS | MALA)
    )


class Tuner:
    """Holds a kernel and improves it. A kernel with no step size is only watched, for how fast it mixes.

    A kernel that has parts gets a tuner for each, whose `parent` it is.

    Attributes:
        kernel: The kernel to use next.
        thin: The steps to take for each draw. HMC lengthens its trajectory instead, if it has room.
        autocorrelation_time: Of the slowest coordinate, in draws, judged from its lag-one correlation.
        spread: The latest standard deviation of each free coordinate.
    """

    def __init__(self, kernel: Kernel, parent: "Tuner | None" = None) -> None:
        self.kernel, self.thin, self.autocorrelation_time, self.spread = kernel, 1, 1.0, np.ones(1)
        self._step_size, self._trajectories = getattr(kernel, "first_step", 1.0), Trajectories()
        self._is_part = parent is not None
        self._ladder = Ladder(kernel) if isinstance(kernel, ParallelTempering) else None
        self._is_rung: bool = parent is not None and (parent._is_rung or parent._ladder is not None)
        self._parts = [Tuner(part, self) for part in kernel.parts] if isinstance(kernel, Composite) else []

    def begin(self, starts: State) -> None:
        """Take a first metric from the starts."""
        self._geometry = metric.first_geometry(flatten_chains(starts.free), flat_gradients(starts))
        for part, report in zip(
            self._parts, self._reports(jax.tree.map(lambda x: x[None], starts.memory)), strict=True
        ):
            part.begin(jax.tree.map(lambda leaf: leaf[0], report.state))
        self._rebuild()

    def follow(self, windows: Sequence[Window], leaders: np.ndarray, log_step_change: float) -> None:
        """Refit to the leading chains, while they are still on their way to the mass."""
        self._step_size = float(np.clip(self._step_size * np.exp(log_step_change), LEAST_STEP, LARGEST_STEP))
        self._trajectories.most_steps *= 1.3
        self._refit(windows, leaders, EARLY_REACH)
        for part, own, chains in self._each_part(windows, leaders):
            rate = own[-1].info.acceptance_rate[:, chains].mean()
            target = getattr(part.kernel, "target_acceptance", 1)
            part.follow(own, chains, np.log(step_size_factor(rate, target)))
        self._rebuild()

    def arrive(self) -> None:
        """Switch to the settings for chains that have reached the mass."""
        self._trajectories.near = True
        for part in self._parts:
            part.arrive()
        self._rebuild()

    def refine(self, windows: Sequence[Window], good: np.ndarray) -> bool:
        """Refit to the `good` chains of `windows`, whose last `kernel` made. Say if little changed."""
        scales, step_size = self._geometry.marginal_sd(), self._step_size
        self._trajectories.most_steps *= 1.5
        self._refit(windows, good, EARLY_REACH if self._is_part else LATE_REACH)
        calm = [
            part.refine(own, chains) for part, own, chains in self._each_part(windows[-PART_ROUNDS:], good)
        ]
        ready = np.mean(calm or [True]) >= CALM_PARTS
        if self._ladder is not None:
            ready &= self._ladder.refine(windows[-1].memory, self.spread, windows[-1].points.mean((0, 1)))
        if _is_tuned(self.kernel):
            self._adjust_step(self.kernel, windows[-1].info, good, len(windows))
        self._rebuild()
        metric_change = np.sqrt(np.mean(np.log(self._geometry.marginal_sd() / scales) ** 2))
        return bool(
            ready and metric_change < CALM_METRIC and abs(np.log(self._step_size / step_size)) < CALM_STEP
        )

    def freeze(self) -> None:
        """Switch to the settings for kept draws."""
        self._step_size = min(self._step_size, self._trajectories.safe_step())
        self._trajectories.most_steps = MAX_STEPS
        for part in self._parts:
            part.freeze()
        self._rebuild()

    def shorten_step(self) -> None:
        """Cut the step size, by enough for eight times fewer divergences, because it proved too large."""
        self._step_size *= 0.7 if can_diverge(self.kernel) else 1
        for part in self._parts:
            part.shorten_step()
        self._rebuild()

    def _reports(self, memory: PyTree) -> Sequence[Any]:
        return self.kernel.reports(memory) if isinstance(self.kernel, Composite) else ()

    def _each_part(
        self, windows: Sequence[Window], chains: np.ndarray
    ) -> Iterator[tuple["Tuner", list[Window], np.ndarray]]:
        """Each part's tuner, with its own view of `windows` and of a mask of chains."""
        watched = chains[windows[0].watched]
        for part, *reports in zip(
            self._parts, *(self._reports(window.memory) for window in windows), strict=True
        ):
            yield part, [part_window(report) for report in reports], watched | ~watched.any()

    def _adjust_step(self, kernel: ScaledKernel, info: Info, good: np.ndarray, num_rounds: int) -> None:
        rate, target, limit = info.acceptance_rate[:, good].mean(), kernel.target_acceptance, 1 / LEAST_STEP
        if isinstance(kernel, HMC) and kernel.num_steps is None:
            rate, target, limit = self._trajectories.observe(kernel, info, good, num_rounds)
        elif can_diverge(kernel):
            limit = self._trajectories.stable_limit(self._step_size, info.diverging & good, num_rounds)
        # Later rounds only average out noise, so they move half as far.
        factor = step_size_factor(rate, target) ** (1 if num_rounds < 3 else 0.5)
        self._step_size = max(min(self._step_size * factor, limit), LEAST_STEP)

    def _refit(self, windows: Sequence[Window], chains: np.ndarray, reach: float) -> None:
        points, gradients = pool(windows, chains, metric.useful_rows(self._geometry))
        self.spread = metric.root_mean_square(points)
        if _is_tuned(self.kernel):
            self._geometry = metric.fit_geometry(points, gradients, reach) or self._geometry
            if self._is_rung and points.shape[-1] > metric.ALWAYS_DENSE:
                # Rungs must share one kind of metric.
                self._geometry = metric.diagonal(self._geometry.marginal_sd())
        if isinstance(self.kernel, HMC):
            self._trajectories.width = widest(points, self._geometry)
        jumps = metric.root_mean_square(np.diff(points, axis=0)) / self.spread
        correlation = np.clip(1 - np.fmin.reduce(jumps, initial=2) ** 2 / 2, 0, 0.999)
        self.autocorrelation_time = float((1 + correlation) / (1 - correlation))
        if (not isinstance(self.kernel, HMC) or self._trajectories.hemmed_in) and correlation > SLOW:
            # A well-tuned random walk needs about 3 steps for each coordinate. Slower than that, it is stuck.
            self.thin = min(int(1.5 * self.thin + 1), 10 + 2 * len(jumps), MAX_STEPS)

    def _rebuild(self) -> None:
        kernel = self.kernel
        if isinstance(kernel, Composite):
            settings = {} if self._ladder is None else self._ladder.settings()
            self.kernel = kernel.with_parts([part.kernel for part in self._parts]).replace(**settings)
        if not _is_tuned(kernel):
            return
        settings = {"step_size": self._step_size, "metric": metric.as_metric(self._geometry, kernel.metric)}
        if isinstance(kernel, HMC):
            if self._is_rung or isinstance(kernel, StandardisedHMC):
                most = RUNG_STEPS if self._is_rung else MAPPED_STEPS
                self._trajectories.most_steps = min(self._trajectories.most_steps, most)
            settings |= self._trajectories.settings(kernel, self._step_size)
        self.kernel = kernel.replace(**settings)
