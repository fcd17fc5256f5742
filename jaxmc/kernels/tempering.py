"""Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet, 2022)."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core import arguments
from jaxmc.core.bridge import Gaussian, at_temperature, bridge
from jaxmc.core.composite import Composite, Report
from jaxmc.core.estimate import Estimate
from jaxmc.core.kernel import Kernel
from jaxmc.core.metropolis import Proposal, metropolis
from jaxmc.core.module import Array, PyTree, static
from jaxmc.core.noise import Noise, to_normal, uniforms
from jaxmc.core.posterior import Posterior
from jaxmc.core.state import Info, State, select
from jaxmc.kernels.hmc import HMC

WIDTH, BOUNDED_WIDTH = 100.0, 5.0
"""A peak a few widths out is starved on the way, and rungs grow only as the log.

Constrained values are logs.
"""

FITTED = 5.0
"""About how far Gaussians that were fitted to the peaks are from them, as a ratio of widths."""

RUNGS = 12, 96
"""The fewest and the most that `sample` chooses."""

COLD, HOT = 1, 2
"""Which end of the ladder a replica touched last. It is 0 until the first time it is at the target."""


class Replicas(NamedTuple):
    """One chain's memory. Most leaves have an entry for each rung, from the hottest to the target.

    Attributes:
        free: Where the replica on each rung is.
        reports: Each rung's last move, before the swaps.
        touched: `COLD`, `HOT` or 0.
        rejections: The chance that each pair of neighbours would have refused to swap in the last step.
        bridges: The log means of half of each step up the ladder, from below and from above.
        num_steps, round_trips: Counts since the end of warm-up.
    """

    free: PyTree
    reports: Report
    touched: Array
    rejections: Array
    bridges: Array
    num_steps: Array
    round_trips: Array


class ParallelTempering(Composite):
    """Run `kernel` on a ladder of targets, from an easy one to `log_density`, and swap neighbours in turn.

    For a `Posterior` the ladder starts at the prior. Otherwise it starts at a Gaussian in free coordinates,
    and at the uniform law for discrete parameters. `sample` tunes the ladder, the Gaussian and each rung.

    Attributes:
        kernel: The move on each rung: a kernel, a kernel class, or one kernel for each rung.
        num_temperatures: The number of rungs. By default 24, and `sample` chooses it from the dimension.
        inverse_temperatures: In its place, the ladder itself, rising to 1. The evidence needs it to start at
            0.
        centre, width: The Gaussian's mean and standard deviation: numbers, or flat vectors. It should cover
            every peak. By default the width is 100, and `sample` makes it 5 for constrained parameters.
            Matrices give an equal mixture of Gaussians, one for each row.
        from_prior: If false, a `Posterior` starts at the Gaussian too.
    """

    kernel: Any = HMC
    _: KW_ONLY
    num_temperatures: int | None = static(default=None)
    inverse_temperatures: Any = None
    centre: Any = 0.0
    width: Any = None
    from_prior: bool = static(default=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(centre=arguments.real_array("centre", self.centre, min(np.ndim(self.centre), 2)))
        if self.width is not None:
            self._set(
                width=arguments.real_array("width", self.width, min(np.ndim(self.width), 2), positive=True)
            )
        if self.num_temperatures is not None:
            arguments.count("num_temperatures", self.num_temperatures, least=2)
        if self.inverse_temperatures is not None:
            ladder = arguments.real_array("inverse_temperatures", self.inverse_temperatures, 1)
            if len(ladder) < 2 or not (arguments.is_traced(ladder) or _rises_to_one(ladder)):
                raise ValueError(f"inverse_temperatures must rise from 0 or more to 1, but are {ladder}.")
            self._set(inverse_temperatures=ladder, num_temperatures=len(ladder))
        kernels = self.adopt("kernel", self.kernel if isinstance(self.kernel, Sequence) else [self.kernel])
        if len(kernels) not in (1, len(self.ladder)) or len(set(map(jax.tree.structure, kernels))) > 1:
            raise ValueError(
                f"kernel must be one kernel, or {len(self.ladder)} that differ only in their numbers."
            )
        self._set(kernel=kernels)

    @property
    def ladder(self) -> Array:
        """The inverse temperatures in use."""
        if self.inverse_temperatures is not None:
            return self.inverse_temperatures
        return np.append(0, np.geomspace(1, WIDTH**-2, (self.num_temperatures or 24) - 1)[::-1])

    def sized(self, free: PyTree) -> Self:
        """With the defaults that suit a position of these shapes in free coordinates."""
        sizes = [leaf.size for leaf in jax.tree.leaves(free)]
        # Narrowing a Gaussian by a factor w costs sqrt(2 d / pi) log(w) rejections, and each wants two rungs.
        narrowing = FITTED if np.ndim(self.centre) == 2 else WIDTH
        count = self.num_temperatures or int(
            np.clip(2 * np.sqrt(2 * sum(sizes) / np.pi) * np.log(narrowing), *RUNGS)
        )
        widths = np.repeat(
            [WIDTH if each is None else BOUNDED_WIDTH for each in self.constraint_list(free)], sizes
        )
        kernel = self.kernel if count == len(self.kernel) else self.kernel[:1]
        return self.replace(
            kernel=kernel, num_temperatures=count, width=widths if self.width is None else self.width
        )

    @property
    def decides(self) -> bool:  # type: ignore[override]
        return True

    @property
    def parts(self) -> Sequence[Kernel]:
        return self.kernel * (len(self.ladder) // len(self.kernel))

    def with_parts(self, parts: Sequence[Kernel]) -> Self:
        return self.replace(kernel=tuple(parts))

    def reports(self, memory: PyTree) -> Sequence[Report]:
        return [jax.tree.map(lambda leaf, k=k: leaf[:, :, k], memory.reports) for k in range(len(self.parts))]

    def round_trips(self, state: State) -> np.ndarray:
        """Each chain's trips since warm-up, by any replica, from the target to the hottest rung and back."""
        return np.asarray(state.memory.round_trips)

    def log_evidence(self, state: State) -> Estimate:
        """The log ratio of the target's integral to that of the hottest rung, from the steps since warm-up.

        For a `Posterior` that is the evidence. For another continuous density it is the log of its integral,
        and for a discrete one, of its mean over all states. The error comes from the spread between chains.
        """
        logs = np.asarray(state.memory.bridges, float)
        if self.ladder[0] != 0 or logs.ndim != 3 or len(logs) < 2 or not np.all(state.memory.num_steps):
            raise ValueError(
                "The evidence needs a ladder that starts at 0, and the last states of a run of several "
                "chains."
            )
        pooled = np.logaddexp.reduce(logs) - np.log(len(logs))
        influence = (np.exp(logs - pooled) * [[1], [-1]]).sum((1, 2))
        return Estimate((pooled[0] - pooled[1]).sum(), influence.std(ddof=1) / np.sqrt(len(logs)))

    def evaluate(self, free: PyTree) -> State:
        state, count = super().evaluate(free), len(self.parts)
        frees = jax.tree.map(lambda leaf: jnp.stack([leaf] * count), free)
        reports = jax.vmap(lambda part, power: Report.at(self._rung(part, power, free).evaluate(free)))(
            self._stacked(), self.ladder
        )
        pairs, zero = jnp.zeros(count - 1, state.log_density.dtype), jnp.int32(0)
        return state._replace(
            memory=Replicas(
                frees, reports, jnp.zeros(count, jnp.int32), pairs, jnp.stack([pairs] * 2), zero, zero
            )
        )

    def draw(self, key: jax.Array, state: State) -> Noise:
        batch, keys = state.log_density.shape, jax.random.split(key, len(self.parts) + 1)
        axis, size = (
            len(batch),
            sum(leaf.size for leaf in jax.tree.leaves(state.free)) // state.log_density.size,
        )
        rungs = jax.vmap(lambda part, *rest: part.draw(*rest), (0, 0, axis), Noise(axis, 0))(
            self._stacked(), keys[1:], state.memory.reports.state
        )
        numbers = uniforms(keys[0], (*batch, size + len(self.parts)), state.log_density.dtype)
        return Noise((rungs.own, to_normal(numbers[..., :size]), numbers[..., size:]), rungs.shared)

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        memory, (own, normal, numbers) = state.memory, noise.own
        coins = numbers[1:]
        powers, like = jnp.asarray(self.ladder, coins.dtype), state.free

        def explore(part: Kernel, power: Array, free: PyTree, last: Report, noise: Noise) -> Report:
            part = self._rung(part, power, like)
            return Report.of(part, part.evaluate(free)._replace(memory=last.state.memory), noise)

        frees = jax.tree.map(lambda rungs, leaf: rungs.at[-1].set(leaf), memory.free, like)
        reports = jax.vmap(explore)(self._stacked(), powers, frees, memory.reports, Noise(own, noise.shared))
        frees, path = reports.state.free, self._path(like)
        if isinstance(path.log_prior, Gaussian):  # Then the hottest rung can be drawn afresh.
            hottest = jax.tree.map(lambda leaf: leaf[0], frees)
            hottest = select(powers[0] == 0, path.log_prior.redraw(hottest, normal, numbers[0]), hottest)
            frees = jax.tree.map(lambda rungs, leaf: rungs.at[0].set(leaf), frees, hottest)
        bases, fits = (terms.astype(coins.dtype) for terms in jax.vmap(path.terms)(frees))

        # Even and odd pairs take turns, so a replica that keeps swapping keeps its direction.
        gains, rungs = jnp.diff(powers) * -jnp.diff(fits), jnp.arange(len(powers))
        _, swaps = jax.vmap(
            lambda gain, coin: metropolis(State((), 0 * coin), Proposal(State((), gain)), coin, False)
        )(jnp.minimum(jnp.where(fits[:-1] == fits[1:], 0, gains), 0), coins)
        swapped = swaps.accepted & (rungs[:-1] % 2 == memory.num_steps % 2)
        source = rungs + jnp.pad(swapped, (0, 1)) - jnp.pad(swapped, (1, 0))
        frees, touched = jax.tree.map(lambda leaf: leaf[source], (frees, memory.touched))
        halves = jnp.diff(powers)[None] / 2 * jnp.stack([fits[:-1], -fits[1:]])
        count = (memory.num_steps + 1).astype(coins.dtype)
        memory = Replicas(
            frees,
            reports,
            touched.at[-1].set(COLD).at[0].set(jnp.where(touched[0] > 0, HOT, 0)),
            1 - swaps.acceptance_rate,
            jnp.logaddexp(memory.bridges + jnp.log1p(-1 / count), halves - jnp.log(count)),
            memory.num_steps + 1,
            memory.round_trips + (touched[-1] == HOT),
        )
        cold, info = jax.tree.map(lambda leaf: leaf[-1], (frees, reports.info))
        state = self.state_at(cold, (bases + fits)[source[-1]])._replace(memory=memory)
        evaluations = reports.info.num_evaluations.sum() + 2 * len(powers)
        return state, info._replace(
            accepted=info.accepted | swapped[-1], energy=-state.log_density, num_evaluations=evaluations
        )

    def real_leaves(self, position: PyTree) -> PyTree:
        return self.parts[0].real_leaves(position)

    def displace(self, free: PyTree, offsets: PyTree) -> PyTree:
        return self.parts[0].displace(free, offsets)

    def check(self, positions: PyTree) -> None:
        self.parts[0].aimed(self).check(positions)

    def end_warmup(self, state: State) -> State:
        memory = state.memory
        reports = memory.reports._replace(state=self.parts[0].end_warmup(memory.reports.state))
        cleared = {
            name: jnp.zeros_like(getattr(memory, name)) for name in ("bridges", "num_steps", "round_trips")
        }
        return state._replace(memory=memory._replace(reports=reports, **cleared))

    def _stacked(self) -> Kernel:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *self.parts)

    def _path(self, free: PyTree) -> Posterior:
        return bridge(
            self,
            Gaussian(
                self.centre,
                WIDTH if self.width is None else self.width,
                tuple(jax.tree.leaves(self.real_leaves(free))),
            ),
            self.from_prior,
        )

    def _rung(self, part: Kernel, power: Array, free: PyTree) -> Kernel:
        return at_temperature(part, self._path(free), power, self.args)


def _rises_to_one(ladder: np.ndarray) -> bool:
    return bool(ladder[0] >= 0 and ladder[-1] == 1 and (np.diff(ladder) > 0).all())
