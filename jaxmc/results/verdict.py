"""List what is wrong with the draws, each problem with its cause and remedy."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxmc.adapt.stragglers import TELLING_MOVES, is_stuck
from jaxmc.base.arguments import namespace
from jaxmc.base.arrays import flatten_chains, median
from jaxmc.base.module import Array, PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import Info, State
from jaxmc.diagnostics.names import Names
from jaxmc.diagnostics.series import MIN_DRAWS, Series
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.microcanonical import Microcanonical
from jaxmc.kernels.nuts import NUTS
from jaxmc.kernels.tempering import ParallelTempering
from jaxmc.results.frozen import wrongly_frozen
from jaxmc.results.missing import missing
from jaxmc.results.mixing import Mixing, tabulate
from jaxmc.results.precision import log_density_is_coarse, rounds_onto_bounds

DIVERGENCE_LIMIT = 0.002
"""The share of steps that may diverge. Usually the mass that steps cannot resolve is about as large."""

FUNNEL_EBFMI, FUNNEL_DIVERGENCE_LIMIT = 0.6, 0.0002
"""A lower E-BFMI marks a funnel. Chains seldom come near its neck, so a few divergences hide much mass."""

EBFMI_LIMIT = 0.3
"""The limit that Stan and ArviZ use."""

RUNAWAY = 1e12
"""Chains that fail to mix this far out are on an improper direction."""

LEAST_ROUND_TRIPS = 30
"""Fewer round trips through the hottest rung could miss a mode that holds a tenth of the mass."""

_OF_MIXING = "divergences", "ebfmi", "stuck", "rhat", "ess", "tempering", "constant", "frozen"

_REPARAMETERISE = "Reparameterise, for example by writing a hierarchy in non-centred form."


class Problem(str):
    """A sentence or two that give the cause and the remedy, with a `kind` for programs to test."""

    kind: str

    def __new__(cls, text: str, kind: str = "") -> Self:
        problem = super().__new__(cls, text)
        problem.kind = kind
        return problem


UNCHECKED = Problem(
    "The run was interrupted, so these draws have not been checked. result.extend(target_ess=...) goes on.",
    "interrupted",
)


class Draws(NamedTuple):
    """What is kept of each draw."""

    values: PyTree
    log_density: Any
    info: Info


class Evidence(NamedTuple):
    """What the verdict is based on: the draws and their diagnostics. It is not the marginal likelihood.

    Attributes:
        kernel: What made them.
        draws: Leaves are shaped (chain, draw, ...).
        thin: Steps for each draw.
        least_ess: The ESS that they must reach.
        mixing: None if they are too few to measure.
        cut_short: Whether the time budget ended the run.
        hurried: Whether the time budget cut warm-up short, or ruled out a better kernel.
        doubts: Pairs of points and weights that show mass far from warm-up's draws. See `missing`.
        improper: The parameters along which the density was found to have infinite mass, if any.
    """

    kernel: Kernel
    draws: Draws
    thin: int
    least_ess: float
    mixing: Mixing | None = None
    cut_short: bool = False
    hurried: bool = False
    doubts: tuple[Any, ...] = ()
    improper: str = ""

    def problems(self, states: State) -> list[Problem]:
        """Everything that is wrong, given the chains' last `states` too."""
        found, improper = list(self._symptoms(states)), self.improper
        far = np.flatnonzero(np.abs(flatten_chains(states.free).astype(float)).max(0) > RUNAWAY)
        if far.size and any(problem.kind in ("rhat", "constant") for problem in found):
            improper = Names.of_chains(states.free).listed(far)
        if improper:
            text = f"The density is improper: its mass grows without end along {improper}."
            found.insert(0, Problem(f"{text} Give that a proper prior.", "improper"))
        return out_of_time(found) if self.cut_short or (self.hurried and found) else found

    def _symptoms(self, states: State) -> Iterator[Problem]:
        yield from self._kernel_problems(states)
        yield from self._geometry_problems()
        yield from self._stuck_problems()
        log_densities, dtype = self.draws.log_density, self.draws.log_density.dtype
        if log_density_is_coarse(log_densities):
            yield Problem(
                f"The log density is about {log_densities.max():.3g}, too large for {dtype} to resolve its "
                f"changes. Drop its constant terms{', or leave out dtype=' * (dtype != np.float64)}.",
                "precision",
            )
        if rounds_onto_bounds(self.kernel, states, self.draws.info):
            yield Problem(
                f"Some mass lies closer to a constraint's bound than {dtype} can hold, and is "
                "missing. Write the log density in the log or logit of that parameter, with no constraint.",
                "precision",
            )
        if self.mixing is None:
            yield Problem(f"Chains of under {MIN_DRAWS} draws cannot be checked. Raise num_draws.", "ess")
        else:
            yield from _mixing_problems(Names(self.draws.values), self.mixing, self.least_ess)
            yield from self._missing_mass(
                float(np.nanmin(self.mixing.ess, initial=log_densities.size)), states
            )

    def _missing_mass(self, ess: float, states: State) -> Iterator[Problem]:
        names = Names(self.draws.values)
        found = filter(
            None, (missing(rows, weights, self.draws.values, ess) for rows, weights in self.doubts)
        )
        if worst := max(found, default=None):
            yield Problem(
                f"At least {worst.mass:.1%} of the mass lies where only {worst.share:.1%} of the draws are, "
                f"in another mode or far out in {names[worst.parameter]}. Use ParallelTempering with a width "
                "that covers it, or reparameterise.",
                "missing",
            )
        constant = [names[int(k)] for k in np.flatnonzero(np.isinf(self.mixing.ess))] if self.mixing else []
        if constant and (frozen := wrongly_frozen(self.kernel, states, constant, ess)):
            yield Problem(
                f"{frozen} never moved, though other values are likely if the real parameters change too. "
                "Sum it out of the log density, or use ParallelTempering.",
                "frozen",
            )

    def _ebfmi(self) -> float:
        """NaN for a kernel that has no momentum."""
        return pooled_ebfmi(self.draws.info.energy) if has_momentum(self.kernel) else np.nan

    def _kernel_problems(self, states: State) -> Iterator[Problem]:
        if not self.kernel.exact:
            yield Problem(
                f"{type(self.kernel).__name__} is inexact: its draws are biased by an amount that no check "
                "here can see. Compare with a run at a smaller step_size, or use an exact kernel.",
                "inexact",
            )
        if isinstance(self.kernel, ParallelTempering):
            trips = self.kernel.round_trips(states)
            if trips.sum() < LEAST_ROUND_TRIPS:
                yield Problem(
                    f"Replicas made only {trips.sum()} round trips between the target and the hottest "
                    "rung, so the weights of separate modes may be wrong. Raise num_temperatures, or run "
                    "longer.",
                    "tempering",
                )

    def _geometry_problems(self) -> Iterator[Problem]:
        info = self.draws.info
        if steps_too_large(info, self.thin, has_momentum(self.kernel)):
            yield Problem(
                f"{info.diverging.sum():,} of {info.diverging.size:,} draws followed a divergence"
                f"{_where(self.draws, info.diverging)}. The curvature there is too sharp for the step "
                f"size, so tails may be wrong. {_REPARAMETERISE} Declare any bounds with constraints=.",
                "divergences",
            )
        if (value := self._ebfmi()) < EBFMI_LIMIT:
            yield Problem(
                f"E-BFMI is {value:.2f}: new momenta change the energy too little to reach the tails"
                f"{_following(self.draws, self.draws.info.energy)}. " + _REPARAMETERISE,
                "ebfmi",
            )

    def _stuck_problems(self) -> Iterator[Problem]:
        if (stuck := np.flatnonzero(are_stuck(self.draws.info))).size:
            moves = self.draws.info.accepted.sum(1)
            yield Problem(
                f"{stuck.size} of {len(moves)} chains hardly moved: chain {stuck[0]} moved {moves[stuck[0]]} "
                f"times, and most moved {np.median(moves):.0f}. They are somewhere much narrower than the "
                f"rest{_where(self.draws, np.isin(np.arange(len(moves)), stuck)[:, None])}. "
                "Reparameterise, or look for a second mode there.",
                "stuck",
            )


def out_of_time(problems: list[Problem]) -> list[Problem]:
    """For a run that was cut short. Its chains may only be untuned, so the model is not blamed."""
    kept = [problem for problem in problems if problem.kind not in _OF_MIXING]
    text = "max_seconds ran out before the draws could be trusted. Raise it, or go on with result.extend."
    return [Problem(text, "time"), *kept]


def has_momentum(kernel: Kernel) -> bool:
    """Whether its energy is a Hamiltonian whose changes E-BFMI can judge."""
    return isinstance(kernel, HMC | NUTS) and not isinstance(kernel, Microcanonical)


def pooled_ebfmi(energy: Array) -> Array:
    """The E-BFMI of energies shaped (..., chain, draw), with their variance pooled over all chains."""
    if energy.shape[-1] < MIN_DRAWS:
        return np.full(energy.shape[:-2], np.nan)[()]
    jumps = energy[..., 1:] - energy[..., :-1]
    return (jumps**2).mean((-2, -1), dtype=float) / energy.var((-2, -1), dtype=float)


def steps_too_large(info: Info, thin: Array, has_momentum: bool) -> Array:
    """Whether the integrator's failures could have biased draws shaped (..., chain, draw)."""
    share = info.diverging.mean((-2, -1)) / thin
    if not has_momentum or (namespace(share) is np and not share.any()):
        return share > DIVERGENCE_LIMIT
    return (share > DIVERGENCE_LIMIT) | (
        (share > FUNNEL_DIVERGENCE_LIMIT) & (pooled_ebfmi(info.energy) < FUNNEL_EBFMI)
    )


def are_stuck(info: Info) -> Array:
    """Which chains hardly moved, once the run is long enough to tell. Draws are shaped (..., chain, draw)."""
    rates, length = info.accepted.mean(-1).T, info.accepted.shape[-1]
    return (is_stuck(rates, length) & (median(rates)[None] * length >= TELLING_MOVES)).T


def broken_gradients(kernel: Kernel, states: State) -> Problem | None:
    """A note on the coordinates whose gradient is NaN where the density is not. Kernels take it as 0."""
    if states.gradient is None or flatten_chains(states.gradient).all():
        return None
    broken = np.flatnonzero(np.isnan(flatten_chains(jax.device_get(_gradients(kernel, states.free)))).any(0))
    if not broken.size:
        return None
    return Problem(
        f"The gradient in {Names.of_chains(states.free).listed(broken)} is NaN at "
        "some draws, probably from the unused branch of a jnp.where. The draws are exact, but would come "
        "faster without it.",
        "gradient",
    )


_gradients = jax.jit(lambda kernel, free: jax.lax.map(jax.grad(kernel.free_log_density), free))


def _mixing_problems(names: Names, mixing: Mixing, least_ess: float) -> Iterator[Problem]:
    def listed(mask: np.ndarray, badness: np.ndarray) -> str:
        return names.listed(np.flatnonzero(mask)[np.argsort(-badness[mask], kind="stable")])

    ess, rhat, shortfall = mixing
    if (broken := np.isnan(ess)).any():
        yield Problem(
            f"Draws of {listed(broken, rhat)} are NaN or infinite. The posterior may be improper: "
            "give every parameter a proper prior, and check any record= function.",
            "nonfinite",
        )
    if np.isinf(ess).all():
        yield Problem(
            "Every draw is the same, so nothing can be checked. Check the kernel and record=.", "constant"
        )
    if (apart := shortfall > 1).any():
        yield Problem(
            f"The chains disagree about {listed(apart, shortfall)} (R-hat up to {rhat[apart].max():.3f}). "
            "Run longer. If that does not help, the posterior has separate modes, or is improper or "
            "unidentified there: break its symmetries with constraints, or strengthen the prior.",
            "rhat",
        )
    if (scarce := ess < least_ess).any():
        yield Problem(
            f"The effective sample size of {listed(scarce, -ess)} is as low as {ess[scarce].min():,.0f}, "
            f"short of {least_ess:,.0f}. Run longer with num_draws= and thin=, or reparameterise.",
            "ess",
        )


def _following(draws: Draws, energy: np.ndarray) -> str:
    """Name the parameter that moves most with the energy."""
    centred = (energy - energy.mean(dtype=float)).ravel()
    ties = np.nan_to_num(tabulate(draws.values, [lambda block: block.flat @ centred / block.sd()])[0])
    return f" of {Names(draws.values)[int(np.argmax(np.abs(ties)))]}"


def _where(draws: Draws, marked: np.ndarray) -> str:
    """Name the parameter that best tells the `marked` draws from the others."""
    chosen = np.broadcast_to(marked, draws.log_density.shape).ravel()

    def shift(block: Series) -> np.ndarray:
        return (block.flat[:, chosen].mean(1) - block.mean()) / block.sd()

    shifts = np.nan_to_num(tabulate(draws.values, [shift])[0])
    worst = int(np.argmax(np.abs(shifts)))
    if abs(shifts[worst]) < max(0.5, 4 / np.sqrt(chosen.sum())):
        return ""
    return f", mostly where {Names(draws.values)[worst]} is {'large' if shifts[worst] > 0 else 'small'}"
