"""Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet, 2022)."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.adapt.base import Adapter
from jaxmc.adapt.ladder import EachRung
from jaxmc.base import arguments
from jaxmc.base.estimate import Estimate
from jaxmc.base.module import Array, PyTree, static
from jaxmc.core.bridge import Gaussian, at_temperature, bridge
from jaxmc.core.composite import Composite, Report
from jaxmc.core.kernel import Kernel, draw_step
from jaxmc.core.metropolis import Proposal, metropolis
from jaxmc.core.noise import Noise, normals
from jaxmc.core.posterior import Posterior
from jaxmc.core.state import Info, State, select
from jaxmc.kernels.hmc import HMC

WIDTH, BOUNDED_WIDTH = 100.0, 5.0
"""The standard deviation of the hottest rung's Gaussian. It is generous, since a mode a few deviations out is
rarely visited, and the rungs needed grow only as its log. Constrained parameters are already on a log scale,
so they get the smaller one."""

FITTED = 5.0
"""About how many times wider than the modes a mixture that was fitted to them is."""

RUNGS = 12, 96
"""The fewest and the most temperatures that `sample` chooses."""

COLD, HOT = 1, 2
"""Which end of the ladder a replica touched last. It is 0 until the first time it is at the target."""


class Replicas(NamedTuple):
    """One chain's memory. Most leaves have an entry for each rung, from the hottest to the target.

    Attributes:
        free: Where the replica on each rung is.
        reports: Each rung's last move, before the swaps.
        touched: `COLD`, `HOT` or 0.
        rejections: The chance that each pair of neighbours would have refused to swap in the last step.
        bridges: For bridge sampling: the log mean importance weight of the midpoint between each pair of
            rungs, from the hotter one and from the colder one.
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

    For a `Posterior` the ladder starts at the prior. Otherwise it starts at a Gaussian in unconstrained
    coordinates, and at the uniform law for discrete ones. `sample` tunes it, the Gaussian and each rung.

    Attributes:
        kernel: The move on each rung: a kernel, a kernel class, or one kernel for each rung.
        num_temperatures: The number of rungs. By default 24, and `sample` chooses it from the dimension.
        inverse_temperatures: In its place, the ladder itself, rising to 1. For the evidence, start at 0.
        centre, width: The Gaussian's mean and standard deviation: numbers, or flat vectors. It should cover
            every mode. By default the width is 100, and `sample` makes it 5 for constrained parameters.
            Matrices give an equal mixture of Gaussians, one for each row.
        from_prior: If false, a `Posterior` starts at the Gaussian too.
        keep_rungs: Add the field `rungs` to the info: the position on every rung, from the hottest.

    Example:
        >>> def log_density(x):
        ...     return jnp.logaddexp(-0.5 * (x + 8) ** 2, -0.5 * (x - 8) ** 2)
        >>> move = jaxmc.RandomWalk(log_density, step_size=2.0)
        >>> kernel = jaxmc.ParallelTempering(log_density, move, num_temperatures=8, width=10.0)
        >>> trace = jaxmc.run(kernel, np.full(64, -8.0), key=jax.random.key(0), num_steps=400)
        >>> round(float((trace.draws[:, 100:] > 0).mean()), 1)
        0.5

    References:
        Syed, Bouchard-Côté, Deligiannidis and Doucet (2022), Non-reversible parallel tempering: a scalable
            highly parallel MCMC scheme, arXiv 1905.02939.
    """

    kernel: Any = HMC
    _: KW_ONLY
    num_temperatures: int | None = static(default=None)
    inverse_temperatures: Any = None
    centre: Any = 0.0
    width: Any = None
    from_prior: bool = static(default=True)
    keep_rungs: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(centre=arguments.real_array("centre", self.centre, min(np.ndim(self.centre), 2)))
        if self.width is not None:
            width = arguments.real_array("width", self.width, min(np.ndim(self.width), 2), positive=True)
            self._set(width=width)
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

    @property
    def base_width(self) -> Array:
        """The Gaussian's width in use."""
        return WIDTH if self.width is None else self.width

    def sized(self, free: PyTree) -> Self:
        """With the defaults that suit a position of these shapes in unconstrained coordinates."""
        sizes = [leaf.size for leaf in jax.tree.leaves(free)]
        # Narrowing a Gaussian by a factor w has a communication barrier of sqrt(2 d / pi) log(w), and the
        # best number of rungs is twice the barrier.
        narrowing = FITTED if np.ndim(self.centre) == 2 else WIDTH
        needed = 2 * np.sqrt(2 * sum(sizes) / np.pi) * np.log(narrowing)
        count = self.num_temperatures or int(np.clip(needed, *RUNGS))
        widths = [WIDTH if each is None else BOUNDED_WIDTH for each in self.constraint_list(free)]
        width = np.repeat(widths, sizes) if self.width is None else self.width
        kernel = self.kernel if count == len(self.kernel) else self.kernel[:1]
        return self.replace(kernel=kernel, num_temperatures=count, width=width)

    @property
    def decides(self) -> bool:  # type: ignore[override]
        return True

    @property
    def parts(self) -> Sequence[Kernel]:
        return self.kernel * (len(self.ladder) // len(self.kernel))

    def with_parts(self, parts: Sequence[Kernel]) -> Self:
        return self.replace(kernel=tuple(parts))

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
                "The evidence needs a ladder that starts at 0, "
                "and the last states of a run of several chains."
            )
        pooled = np.logaddexp.reduce(logs) - np.log(len(logs))
        influence = (np.exp(logs - pooled) * [[1], [-1]]).sum((1, 2))
        return Estimate((pooled[0] - pooled[1]).sum(), influence.std(ddof=1) / np.sqrt(len(logs)))

    def evaluate(self, free: PyTree) -> State:
        def report(part: Kernel, power: Array) -> Report:
            return Report.at(at_temperature(part, self._path(free), power, self.args).evaluate(free))

        state, count = super().evaluate(free), len(self.parts)
        pairs = jnp.zeros(count - 1, state.log_density.dtype)
        memory = Replicas(
            free=jax.tree.map(lambda leaf: jnp.stack([leaf] * count), free),
            reports=jax.vmap(report)(self.stacked(), self.ladder),
            touched=jnp.zeros(count, jnp.int32),
            rejections=pairs,
            bridges=jnp.stack([pairs] * 2),
            num_steps=jnp.int32(0),
            round_trips=jnp.int32(0),
        )
        return state._replace(memory=memory)

    def draw(self, key: jax.Array, state: State) -> Noise:
        batch, keys = state.log_density.shape, jax.random.split(key, len(self.parts) + 1)
        size = arguments.tree_size(state.free) // state.log_density.size
        each_rung = jax.vmap(draw_step, (0, 0, len(batch)), Noise(len(batch), 0))
        rungs = each_rung(self.stacked(), keys[1:], state.memory.reports.state)
        normal, numbers = normals(keys[0], batch, size, len(self.parts), state.log_density.dtype)
        return Noise((rungs.own, normal, jnp.moveaxis(numbers, 0, -1)), rungs.shared)

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        own, normal, numbers = noise.own
        memory, path, powers = state.memory, self._path(state.free), jnp.asarray(self.ladder, numbers.dtype)

        def explore(part: Kernel, power: Array, free: PyTree, last: Report, noise: Noise) -> Report:
            part = at_temperature(part, path, power, self.args)
            return Report.of(part, part.evaluate(free)._replace(memory=last.state.memory), noise)

        frees = jax.tree.map(lambda rungs, leaf: rungs.at[-1].set(leaf), memory.free, state.free)
        reports = jax.vmap(explore)(self.stacked(), powers, frees, memory.reports, Noise(own, noise.shared))
        frees = reports.state.free
        if isinstance(path.log_prior, Gaussian):  # Then the hottest rung can be drawn afresh.
            hottest = jax.tree.map(lambda leaf: leaf[0], frees)
            hottest = select(powers[0] == 0, path.log_prior.redraw(hottest, normal, numbers[0]), hottest)
            frees = jax.tree.map(lambda rungs, leaf: rungs.at[0].set(leaf), frees, hottest)
        bases, log_likelihoods = (terms.astype(powers.dtype) for terms in jax.vmap(path.terms)(frees))
        memory, source = _swap(
            memory._replace(free=frees, reports=reports), powers, log_likelihoods, numbers[1:]
        )

        cold, info = jax.tree.map(lambda leaf: leaf[-1], (memory.free, reports.info))
        state = self.state_at(cold, (bases + log_likelihoods)[source[-1]])._replace(memory=memory)
        info = info._replace(
            accepted=info.accepted | (source[-1] < len(powers) - 1),
            energy=-state.log_density,
            num_evaluations=reports.info.num_evaluations.sum() + 2 * len(powers),
        )
        if self.keep_rungs:
            info = info.with_fields(rungs=jax.vmap(self.constrain)(memory.free)[0])
        return state, info

    @property
    def may_add_fields(self) -> bool:
        return self.keep_rungs or super().may_add_fields

    def real_leaves(self, position: PyTree) -> PyTree:
        return self.parts[0].real_leaves(position)

    def displace(self, free: PyTree, offsets: PyTree) -> PyTree:
        return self.parts[0].displace(free, offsets)

    def check(self, positions: PyTree) -> None:
        self.parts[0].aimed(self).check(positions)

    def adapter(self) -> Adapter:
        return EachRung()

    def end_warmup(self, state: State) -> State:
        memory = state.memory
        reports = memory.reports._replace(state=self.parts[0].end_warmup(memory.reports.state))
        counts = "bridges", "num_steps", "round_trips"
        cleared = {name: jnp.zeros_like(getattr(memory, name)) for name in counts}
        return state._replace(memory=memory._replace(reports=reports, **cleared))

    def stacked(self) -> Kernel:
        """The parts as one, with a leading axis of rungs on every leaf."""
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *self.parts)

    def _path(self, free: PyTree) -> Posterior:
        real = tuple(jax.tree.leaves(self.real_leaves(free)))
        base = Gaussian(self.centre, self.base_width, real)
        return bridge(self, base, self.from_prior)


def _swap(memory: Replicas, powers: Array, log_likelihoods: Array, uniforms: Array) -> tuple[Replicas, Array]:
    """Offer swaps to neighbours, given each replica's log likelihood. Also return the rung each came from."""

    def test(gain: Array, uniform: Array) -> Info:
        return metropolis(State((), 0 * uniform), Proposal(State((), gain)), uniform, hamiltonian=False)[1]

    gains, rungs = jnp.diff(powers) * -jnp.diff(log_likelihoods), jnp.arange(len(powers))
    swaps = jax.vmap(test)(
        jnp.minimum(jnp.where(log_likelihoods[:-1] == log_likelihoods[1:], 0, gains), 0), uniforms
    )
    # Even and odd pairs take turns, so a replica that keeps swapping keeps its direction.
    swapped = swaps.accepted & (rungs[:-1] % 2 == memory.num_steps % 2)
    source = rungs + jnp.pad(swapped, (0, 1)) - jnp.pad(swapped, (1, 0))
    free, touched = jax.tree.map(lambda leaf: leaf[source], (memory.free, memory.touched))
    halves = jnp.diff(powers)[None] / 2 * jnp.stack([log_likelihoods[:-1], -log_likelihoods[1:]])
    count = (memory.num_steps + 1).astype(uniforms.dtype)
    memory = memory._replace(
        free=free,
        touched=touched.at[-1].set(COLD).at[0].set(jnp.where(touched[0] > 0, HOT, 0)),
        rejections=1 - swaps.acceptance_rate,
        bridges=jnp.logaddexp(memory.bridges + jnp.log1p(-1 / count), halves - jnp.log(count)),
        num_steps=memory.num_steps + 1,
        round_trips=memory.round_trips + (touched[-1] == HOT),
    )
    return memory, source


def _rises_to_one(ladder: np.ndarray) -> bool:
    return bool(ladder[0] >= 0 and ladder[-1] == 1 and (np.diff(ladder) > 0).all())
