"""Recognise why HMC is failing, and choose a kernel that is right there."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxmc.adapt.base import Window
from jaxmc.adapt.stragglers import NEGLIGIBLE
from jaxmc.base.arguments import namespace
from jaxmc.base.arrays import flatten_chains, share
from jaxmc.base.module import Array
from jaxmc.core.composite import with_target
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State
from jaxmc.core.target import Target
from jaxmc.diagnostics.names import Names
from jaxmc.geometry import hierarchy, mixture, modes
from jaxmc.kernels.gibbs import ExactDraw
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.jumping import JumpingHMC, Modes
from jaxmc.kernels.random_walk import RandomWalk
from jaxmc.kernels.standardised import StandardisedHMC, Tails
from jaxmc.kernels.tempering import ParallelTempering
from jaxmc.mixing.coupling import elementary
from jaxmc.results.verdict import EBFMI_LIMIT, FUNNEL_EBFMI, RUNAWAY, broken_gradients
from jaxmc.sampling.engine import Engine
from jaxmc.sampling.evaluator import Evaluator
from jaxmc.sampling.mapping import Mapper
from jaxmc.sampling.request import Request

type Remedy = dict[str, Any]
"""A change to a request, as plain data that a checkpoint can hold."""

AS_ASKED: Remedy = {"kernel": None, "patient": False}
PERSEVERE: Remedy = {"kernel": None, "patient": True}

CURABLE = {"divergences", "ebfmi", "stuck", "rhat"}
"""The problems that another kernel may mend. Too small an ESS alone only shows a short run."""

EXAMINED = 64
"""The draws from which a failed run is diagnosed."""

LONG = 64
"""Trajectories of more steps than this show a shape that no linear metric can mend."""

ROUGH_STEP, ROUGH_RATE = 0.03, 0.95
"""Steps this small, with no divergence, follow a smooth density almost exactly.

Rejections then mean jumps.
"""

MOST_TEMPERED = 2000
"""The most coordinates for which a ladder of replicas is tried unasked."""


def using(kernel: str | None, request: Request, note: str, starts: Any = None, **options: Any) -> Remedy:
    """The remedy that follows `request` with a kernel of this class, or with the first kernel again."""
    return AS_ASKED | {
        "kernel": kernel,
        "options": options,
        "notes": (*request.notes, note),
        "starts": starts,
        "doubts": request.doubts,
        "repairs": request.repairs - 1,
    }


def changed(request: Request, remedy: Remedy) -> Request:
    """What a remedy makes of the first request."""
    request = request._replace(
        **{name: remedy[name] for name in remedy.keys() - {"kernel", "options", "patient"}}
    )
    if remedy["kernel"] is None:
        return request._replace(patient=request.patient or remedy["patient"])
    kinds: Any = {
        kind.__name__: kind for kind in (JumpingHMC, ParallelTempering, RandomWalk, StandardisedHMC)
    }
    given, kind = request.kernel, kinds[remedy["kernel"]]
    options = remedy["options"] | ({"kernel": given} if kind is ParallelTempering else {})
    kernel = kind(given.log_density, args=given.args, constraints=given.constraints, **options)
    return request._replace(kernel=kernel, automatic=False)


def for_modes(request: Request, evaluator: Evaluator, fitted: Modes, names: Names) -> list[Remedy]:
    """Jumps between the modes that have any mass, and then tempering. If only one has, a new start in it."""
    hierarchy, found = getattr(evaluator.kernel, "hierarchy", None), len(fitted.centres)
    fitted = mixture.some(fitted, np.flatnonzero(fitted.log_masses > fitted.log_masses.max() - NEGLIGIBLE))
    count, widths = len(fitted.centres), np.linalg.norm(fitted.roots, axis=2)
    if (starts := mixture.spread(fitted, evaluator, evaluator.num_chains, request.seed)) is None:
        return []
    if count == 1 and hierarchy is None:
        note = f"Of {found} modes, one holds all but a millionth of the mass, so all chains were moved there."
        return [using(None, request, note, starts)]
    contrast = np.ptp(fitted.centres, 0) / widths.min(0) + np.ptp(np.log(widths), 0)
    apart = names.listed(np.argsort(-contrast)[: (contrast >= contrast.max() / 2).sum()])
    note = f" weighed {count} modes, which differ in {apart}."
    options = {"modes": fitted, "hierarchy": hierarchy or Tails.none()}
    jumps = using("JumpingHMC", request, "Jumps" + note, starts, **options)
    if hierarchy is not None and len(hierarchy.latent):
        return [jumps]
    return [jumps, _tempering(request, "Tempering" + note, *modes.covering(fitted.centres, widths))]


def standardising(request: Request, names: Names, options: dict[str, Any], starts: Any) -> Remedy:
    """The remedy of a `StandardisedHMC` with these fields."""
    latent = options["hierarchy"].latent
    others = names.listed(np.setdiff1d(np.arange(len(names)), latent))
    shape = f"varies with {others}" if len(latent) < len(names) else "is that of a sparse field"
    note = f"The shape of {names.listed(latent)} {shape}, so it was standardised."
    return using("StandardisedHMC", request, note, starts, **options)


def is_for_modes(remedy: Remedy) -> bool:
    """Whether it answers separate modes, which plain HMC could never weigh."""
    return remedy["kernel"] in (None, "JumpingHMC", "ParallelTempering")


def _tempering(request: Request, note: str, centre: np.ndarray, width: np.ndarray) -> Remedy:
    return using("ParallelTempering", request, note, centre=centre, width=width, from_prior=False) | {
        "repairs": 0
    }


def strain(window: Window, length: Array) -> tuple[Array, Array]:
    """The E-BFMI of the last `length` draws, and their mean number of evaluations."""
    xp, (energy, evaluations) = namespace(window.points), (window.info.energy, window.info.num_evaluations)
    recent = (xp.arange(len(energy)) >= len(energy) - length)[:, None]
    variance = share((energy - share(energy, recent)) ** 2, recent)
    return share((energy[1:] - energy[:-1]) ** 2, recent[:-1]) / variance, share(evaluations, recent)


def signs(kernel: Any, ebfmi: float, evaluations: float) -> set[str]:
    """What `strain` shows at almost no cost. HMC may yet succeed if it is only "long" or "strained"."""
    if not isinstance(kernel, HMC):
        return set()
    most = min(0.75 * kernel.hierarchy.most_steps, LONG) if isinstance(kernel, StandardisedHMC) else LONG
    found = {
        "ebfmi": ebfmi < EBFMI_LIMIT,
        "strained": ebfmi < FUNNEL_EBFMI,
        "long": evaluations > most,
    }
    return {name for name, shown in found.items() if shown}


def remedies(
    request: Request, engine: Engine, tuned: Kernel, window: Window, states: State, kinds: set[str]
) -> list[Remedy]:
    """Better requests, best first, given the draws of the `tuned` kernel and the `kinds` of its trouble."""
    if not np.abs(window.points).max() < RUNAWAY or window.points.dtype.kind != "f":
        return []
    kernel, states = with_target(tuned, engine.target), engine.backend.fetch(states)
    return list(_remedies(request, engine, kernel, window, states, kinds))


def _remedies(
    request: Request, engine: Engine, kernel: Any, window: Window, states: State, kinds: set[str]
) -> Iterator[Remedy]:
    names = Names.of_chains(states.free)

    def separate(plain: bool) -> list[Remedy]:
        if any(isinstance(part, ExactDraw) for part in elementary(kernel)):
            return []
        if len(names) > MOST_TEMPERED or not (found := modes.find(window, plain)):
            return []
        # Modes that one chain alone has found imply others that none has. Jumps would never reach those.
        may_jump = request.repairs > 0 and type(kernel) is HMC and len(names) <= mixture.MOST_COORDINATES
        if may_jump and not found.more_are_likely:
            evaluator, rng = (
                Evaluator(engine, engine.target, request.init),
                np.random.default_rng(request.seed),
            )
            fitted = mixture.with_modes_at(
                list(zip(found.points, found.widths, strict=True)), None, evaluator, rng
            )
            if fitted is not None and len(fitted.centres) > 1:
                return for_modes(request, evaluator, fitted, names)
        centre, width = modes.covering(found.centres, found.widths)
        note = f"Tempering weighed {len(found.centres)} modes, which differ in {names.listed(found.apart)}."
        return [
            _tempering(
                request, note, *(each[-1] if found.more_are_likely else each for each in (centre, width))
            )
        ]

    if {"slow", "rhat", "stuck"} & kinds and (apart := separate(plain=True)):
        yield from apart
        return
    if type(kernel) is HMC and not request.patient and kinds - {"slow"}:
        for options, starts in _maps(request, engine, kernel, window, states, kinds):
            yield standardising(request, names, options, starts)
        if kinds == {"costly"}:
            return
        info = window.info
        is_rough = (
            kernel.step_size < ROUGH_STEP
            and not info.diverging.any()
            and info.acceptance_rate.mean() < ROUGH_RATE
        )
        # A density that falls to zero at an edge has a pole in its gradient there, which flings trajectories.
        at_an_edge = kinds == {"divergences"} and ((info.acceptance_rate == 0) & ~info.diverging).any()
        if is_rough or at_an_edge:
            jumps = "The gradient misleads at jumps or edges of log_density, so a random walk was used."
            yield using("RandomWalk", request, broken_gradients(kernel, states) or jumps)
    if {"rhat", "stuck"} & kinds:
        yield from separate(plain=False)


def _maps(
    request: Request, engine: Engine, kernel: HMC, window: Window, states: State, kinds: set[str]
) -> list[tuple[dict[str, Any], Any]]:
    """The fields of each `StandardisedHMC` that is worth trying, best first, and its starts if it has any."""
    only_slow, size, curved = kinds <= {"long", "slow", "strained"}, window.points.shape[-1], None
    if kinds != {"costly"}:
        target = Target(kernel.log_density, args=kernel.args, constraints=kernel.constraints)
        like = jax.tree.map(lambda leaf: leaf[0], states.free)
        # JAX cannot take third derivatives of every function that has a gradient.
        with suppress(NotImplementedError, TypeError, ValueError):
            curved = hierarchy.from_derivatives(target, window, like, engine.tried.version)
    # A run that is only slow is restarted only if a cheap map covers most coordinates.
    maps_most = curved is not None and 2 * len(curved.latent) >= size
    found: list[tuple[dict[str, Any], Any] | None] = []
    if curved is not None and (not only_slow or (maps_most and not curved.dense)):
        found.append(({"hierarchy": curved}, None))
    # Third derivatives say little of a hierarchy that is not Gaussian, and nothing of a black box.
    if kinds - {"long", "slow"} and not (found and maps_most):
        points, chains = window.points.reshape(-1, size).astype(float), flatten_chains(states.free)
        field = Mapper(engine, request.init, request.seed).first(points, chains)
        # For a run that is only slow, a `Flow` does what straight lines can, and is tested before it is used.
        lines = None if only_slow or kinds == {"costly"} else hierarchy.from_draws(window)
        if lines is not None and ("slow" not in kinds or 2 * len(lines.latent) > size):
            found.insert(0, ({"hierarchy": lines}, None))
        found.insert(0, field)
    return [each for each in found if each]
