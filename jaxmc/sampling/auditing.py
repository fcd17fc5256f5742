"""Check warm-up's draws against the density, and choose a kernel that reaches what they miss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmc.adapt.base import Window
from jaxmc.base.arrays import flatten_chains
from jaxmc.core.composite import Composite
from jaxmc.core.driver import recorded
from jaxmc.core.kernel import Kernel, is_users
from jaxmc.core.state import State
from jaxmc.diagnostics.names import Names
from jaxmc.functions.host_calls import own_exceptions
from jaxmc.geometry.audit import NOTABLE, Audit, Findings, Seeds, Witnesses
from jaxmc.geometry.mixture import Points, is_close
from jaxmc.geometry.stretching import REACH, Bulk, Stretches
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.standardised import StandardisedHMC, Tails
from jaxmc.sampling import fallbacks
from jaxmc.sampling.engine import Engine, Run
from jaxmc.sampling.evaluator import Evaluator
from jaxmc.sampling.request import Request
from jaxmc.sampling.scouts import FAR

LEAST_DRAWS, MOST_DRAWS = 48, 512
"""Of all chains together, to tell where the bulk is."""

LEAST_PROBES, PROBE_SHARE = 256, 0.05
"""The stretches to try: so many, or this share of warm-up's evaluations."""

BATCH_PROBES = 112
"""The stretches for each fit of a batch, which makes far fewer draws than a fit alone."""

CAREFUL_REACH = 10.0
"""A solver or a callback may take for ever at absurd points. It is taken further only if mass turns up."""

UNLIKE, MOST_COMPARED = 1.2, 64
"""Chains whose log widths differ this much may be in different modes. Fits are tried up to this dimension."""

MUCH_MASS = 0.05
"""Where a mode fits poorly and has less than this, the kept draws decide whether it is missed."""

TAIL_WIDTH = 0.5
"""A heavy tail's map turns from linear to exponential at this many standard deviations of the bulk."""


def may_audit(kernel: Kernel, free: Any) -> bool:
    """Whether all its coordinates are real and its log density is exact, so that a stretch has a ratio."""
    parts = kernel.parts if isinstance(kernel, Composite) else ()
    is_plain = all(type(each).evaluate is Kernel.evaluate or not is_users(each) for each in (kernel, *parts))
    is_noisy = hasattr(kernel, "with_key")
    return kernel.exact and is_plain and not is_noisy and all(jax.tree.leaves(kernel.real_leaves(free)))


def points_of(window: Window) -> Points:
    """Evenly spaced draws, in rows."""
    stride = -(-window.log_density.size // MOST_DRAWS)

    def rows(leaf: Any) -> Any:
        return (
            None if leaf is None else leaf.swapaxes(0, 1).reshape(-1, *leaf.shape[2:])[::stride].astype(float)
        )

    return Points(*map(rows, (window.points, window.log_density, window.gradients)))


def unlike_chains(window: Window) -> Seeds:
    """If the chains' gradients differ much in size, a few chains that span the range, the steepest first."""
    if window.gradients is None or window.points.shape[-1] > MOST_COMPARED:
        return []
    widths = 1 / np.sqrt(np.mean(np.square(window.gradients[-8:], dtype=float), 0))
    sizes = np.log(widths).mean(1)
    if not UNLIKE < np.ptp(sizes) < np.inf:
        return []
    chosen = np.unique(abs(sizes - np.linspace(sizes.min(), sizes.max(), 4)[:, None]).argmin(1))
    return [(window.points[-1, k].astype(float), widths[k]) for k in chosen[np.argsort(sizes[chosen])]]


def audited(
    request: Request, engine: Engine, evaluator: Evaluator, run: Run, window: Window, scouts: Points | None
) -> tuple[Run, list[fallbacks.Remedy]]:
    """The run, with its doubts and their remedies. Also those remedies, if they come before any map."""
    kernel, before, draws = evaluator.kernel, evaluator.evaluations, points_of(window)
    if len(draws.points) < LEAST_DRAWS or not np.isfinite(draws.log_density).all():
        return run, []

    def evaluate(points: np.ndarray) -> Points:
        try:
            with own_exceptions():  # So that Ctrl-C inside a black box is not taken for a refusal.
                return evaluator(points)
        except Exception:
            if engine.tried.fixed_cost:
                raise
        # A black box may refuse points that no chain would ever propose. They count as having no mass.
        if len(points) == 1:
            return Points(points, np.full(1, -np.inf), None if draws.gradients is None else 0 * points)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *map(evaluate, np.array_split(points, 2)))

    rng = np.random.default_rng([*request.seed, run.steps])
    audit = Audit(draws, evaluate, getattr(kernel, "modes", None), rng)
    budget = max(LEAST_PROBES, int(PROBE_SHARE * run.evaluations))
    found = audit.findings(
        budget, REACH if engine.tried.fixed_cost else CAREFUL_REACH, unlike_chains(window), scouts
    )
    run = run._replace(evaluations=run.evaluations + evaluator.evaluations - before)
    if not (found.improper.size or found.witnesses or found.modes):
        return run, []

    states = engine.backend.fetch(run.states)
    names = Names.of_chains(states.free)
    if found.improper.size:
        return run._replace(improper=names.listed(found.improper)), []
    doubts = [_as_recorded(each, evaluator, request, engine) for each in found.witnesses if len(each.weights)]
    run = run._replace(doubts=(*run.doubts, *doubts))
    if request.repairs < 1 or not request.is_warm:
        return run, []
    chains, request = flatten_chains(states.free), request._replace(doubts=run.doubts)
    remedies = _remedies(request, evaluator, audit.bulk, found, chains, names)
    is_urgent = found.heavy or (found.modes is not None and is_close(found.modes, draws))
    return run._replace(remedies=tuple(remedies)), remedies * is_urgent


def suspects(history: Window, at: Callable[[np.ndarray], State]) -> np.ndarray:
    """For each fit of a batch, whether a few stretches suggest mass far away. If so, it is audited alone.

    Args:
        history: Leaves are shaped (fit, draw, chain, ...).
        at: The states at points shaped (fit, chain, coordinate).
    """
    fits, _, chains, size = history.points.shape
    recent = jax.tree.map(
        lambda leaf: leaf[:, -LEAST_DRAWS // chains :].reshape(fits, -1, *leaf.shape[3:]).astype(float),
        Points(history.points, history.log_density, history.gradients),
    )
    bulk, plan = Bulk(recent), Stretches.plan(recent.points.shape[1], np.arange(size), BATCH_PROBES, REACH)
    points, count = bulk.probes(plan), len(plan.rows)
    made = [at(points.take(first + np.arange(chains), 1, mode="clip")) for first in range(0, count, chains)]
    parts = [(each.log_density, flatten_chains(each.gradient, 2)) for each in jax.device_get(made)]
    signs = bulk.signs(
        plan, Points(points, *jax.tree.map(lambda *x: np.concatenate(x, 1)[:, :count], *parts))
    )
    # So few draws place the bulk only roughly, so a tail counts only beyond a large stretch.
    least = np.where(signs.heavy.any(1, keepdims=True), NOTABLE, 10 * NOTABLE)
    is_notable = signs.ratios > np.log(np.where(signs.rising | signs.heavy, NOTABLE, least))
    return (
        (is_notable & (signs.rising | signs.heavy | (signs.far & (abs(plan.sizes) > FAR)))) | signs.level
    ).any(1)


def cannot_wait(run: Run) -> bool:
    """Whether the run's remedies are for a mode with much mass. A lighter one may be the end of a ridge."""
    is_for_modes = bool(run.remedies) and fallbacks.is_for_modes(run.remedies[0])
    return is_for_modes and (not run.doubts or max(weights.sum() for _, weights in run.doubts) > MUCH_MASS)


def _as_recorded(
    witnesses: Witnesses, evaluator: Evaluator, request: Request, engine: Engine
) -> list[np.ndarray]:
    points, count = witnesses.points, engine.layout.num_chains
    states = [evaluator.states(points[k : k + count]) for k in range(0, len(points), count)]
    kept = [
        _recorded(request.record, engine.tried.version, x) if request.record else x.position for x in states
    ]
    rows = list(map(flatten_chains, jax.device_get(kept)))
    return [np.concatenate(rows, dtype=float)[: len(points)], witnesses.weights]


@partial(jax.jit, static_argnums=(0, 1))
def _recorded(record: Any, version: bytes, states: State) -> Any:
    return recorded(record, states)


def _remedies(
    request: Request, evaluator: Evaluator, bulk: Bulk, found: Findings, chains: np.ndarray, names: Names
) -> list[fallbacks.Remedy]:
    kernel, along, centre, scale = evaluator.kernel, found.stretched, bulk.centre[0], bulk.scale[0]
    if not isinstance(kernel, HMC):
        outside = np.concatenate([each.points for each in found.witnesses])
        wide = np.sqrt(np.mean((outside - centre) ** 2, 0))
        note = "Much mass lay far from the first chains, so tempering was used."
        options = {"centre": np.stack([centre] * 2), "width": np.stack([scale, np.maximum(wide, scale)])}
        return [fallbacks.using("ParallelTempering", request, note, from_prior=False, **options)]
    if found.ridge and not isinstance(kernel, StandardisedHMC):
        note = f"A blend of {names.listed(found.ridge.latent)} has a heavy tail, which a map drew in."
        starts = found.ridge.backward(None, chains.astype(float))
        return [fallbacks.using("StandardisedHMC", request, note, starts, hierarchy=found.ridge)]
    # Fits in a heavy tail overlap the centre. A separate mode does not, and a map would crush it.
    is_apart = found.modes is not None and (
        not found.heavy or abs(found.modes.whitened(bulk.centre)).max() > FAR
    )
    if along.size and not is_apart and not isinstance(kernel, StandardisedHMC):
        tails, starts = Tails(along, centre[along], TAIL_WIDTH * scale[along]), chains.astype(float)
        starts[:, along] = tails.standard(starts[:, along])
        note = f"The tails of {names.listed(along)} are heavy, so they were drawn in by a map."
        return [fallbacks.using("StandardisedHMC", request, note, starts, hierarchy=tails)]
    return [] if found.modes is None else fallbacks.for_modes(request, evaluator, found.modes, names)
