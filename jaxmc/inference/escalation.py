"""Recognise why HMC is failing, and choose a kernel that is right there."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np

from jaxmc.adapt import hierarchy, peaks
from jaxmc.adapt.window import Window
from jaxmc.core.module import PyTree
from jaxmc.core.state import Info, State
from jaxmc.core.target import NotDifferentiableError, Target
from jaxmc.core.tracing import Trial
from jaxmc.diagnostics.names import Names
from jaxmc.inference.request import Request
from jaxmc.inference.verdict import FUNNEL_EBFMI, RUNAWAY, pooled_ebfmi
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.random_walk import RandomWalk
from jaxmc.kernels.standardised import StandardisedHMC
from jaxmc.kernels.tempering import RUNGS, ParallelTempering

LONG = 64
"""Trajectories of more steps than this show a shape that no linear metric can mend."""

ROUGH_STEP = 0.03
"""Steps this small, with no divergence, follow a smooth density almost exactly.

Rejections then mean jumps.
"""

MOST_TEMPERED = 2000
"""The most coordinates for which a ladder of replicas is tried unasked."""


def symptoms(kernel: Any, info: Info) -> set[str]:
    """What a stretch of warm-up shows, at almost no cost."""
    if not isinstance(kernel, HMC):
        return set()
    found = set()
    if pooled_ebfmi(info.energy.T) < FUNNEL_EBFMI:
        found.add("ebfmi")
    if info.num_evaluations.mean() > LONG:
        found.add("long")
    return found


def remedies(
    request: Request, kernel: Any, window: Window, states: State, kinds: Collection[str], tried: Trial
) -> Iterator[Request]:
    """Better requests, best first, given the tuned `kernel`'s draws and the `kinds` of its trouble."""
    if not np.abs(window.points).max() < RUNAWAY or window.points.dtype.kind != "f":
        return
    target = Target(kernel.log_density, args=kernel.args, constraints=kernel.constraints)
    given = {"args": request.kernel.args, "constraints": kernel.constraints}
    names = Names.of_chains(states.free)

    can_temper = len(names) <= MOST_TEMPERED and not tried.one_by_one(RUNGS[0])  # Rungs are always a batch.

    def tempered(plain: bool) -> list[Request]:
        if not can_temper or (found := peaks.find_peaks(window, plain)) is None:
            return []
        ladder = ParallelTempering(
            kernel.log_density,
            request.kernel,
            centre=found.centre,
            width=found.width,
            from_prior=False,
            **given,
        )
        note = f"Tempering weighed {found.count} peaks, which differ in {names.listed(found.apart)}."
        return [request.noting(note, kernel=ladder, automatic=False)]

    if {"slow", "rhat", "stuck"} & set(kinds) and (apart := tempered(plain=True)):
        yield from apart
        return
    if {"rhat", "stuck"} & set(kinds) and "ebfmi" not in kinds:
        yield from tempered(plain=False)
    if type(kernel) is not HMC or not set(kinds) - {"slow"}:
        return
    if (
        kernel.step_size < ROUGH_STEP
        and not window.info.diverging.any()
        and window.info.acceptance_rate.mean() < 0.95
    ):
        note = "The gradient misses jumps in log_density, so a random walk was used."
        rough = [request.noting(note, kernel=RandomWalk(kernel.log_density, **given), automatic=False)]
    else:
        rough = []
    for found_hierarchy in _hierarchies(
        target, window, states.free, set(kinds) <= {"long", "slow"}, tried.version
    ):
        others = np.setdiff1d(np.arange(len(names)), found_hierarchy.latent)
        note = (
            f"The shape of {names.listed(found_hierarchy.latent)} varies with {names.listed(others)}, so "
            "they were sampled in standardised form."
        )
        yield request.noting(
            note,
            kernel=StandardisedHMC(kernel.log_density, hierarchy=found_hierarchy, **given),
            automatic=False,
        )
    yield from rough


def _hierarchies(
    target: Target, window: Window, free: PyTree, only_slow: bool, version: bytes
) -> Iterator[Any]:
    """A run that is only slow is given up for nothing less than a cheap map of most coordinates."""
    try:
        curved = hierarchy.from_derivatives(target, window, jax.tree.map(lambda leaf: leaf[0], free), version)
    except (NotDifferentiableError, NotImplementedError, TypeError, ValueError):
        curved = None  # JAX cannot take third derivatives of every function that has a gradient.
    for each in (curved, hierarchy.from_draws(window)):
        if each is not None and not (
            only_slow and (getattr(each, "dense", False) or 2 * len(each.latent) < window.points.shape[-1])
        ):
            yield each
