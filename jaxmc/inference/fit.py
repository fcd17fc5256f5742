"""The stages of a `sample` call, in order."""

import math
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxmc.adapt.tuner import Tuner, can_diverge, with_tunable_metric
from jaxmc.core.kernel import Kernel
from jaxmc.core.memory import check_draws_fit
from jaxmc.core.module import PyTree
from jaxmc.core.tracing import trial
from jaxmc.inference import precision
from jaxmc.inference.collect import Plan, collect
from jaxmc.inference.ensemble import Ensemble
from jaxmc.inference.layout import choose_layout
from jaxmc.inference.progress import Progress
from jaxmc.inference.result import Result
from jaxmc.inference.starts import disperse, free_shapes, start_shapes
from jaxmc.inference.warmup import Warmup

RETRIES = 3
"""How often draws that show the step to be too large are counted as more warm-up, and the step is cut."""


class Request(NamedTuple):
    """The checked arguments of `sample`."""

    kernel: Kernel
    init: PyTree
    seed: np.ndarray
    target_ess: float | None
    num_chains: int | None
    num_draws: int | None
    num_warmup: int | None
    thin: int | None
    record: Callable[[PyTree], PyTree] | None


def fit(request: Request, progress: Progress) -> Result:
    """Run `request`. If that shows that float32 cannot resolve the target, run it again in float64."""
    request = request._replace(init=request.kernel.as_arrays("init", request.init))
    if (result := _attempt(request, progress)) is not None:
        return result
    with jax.enable_x64(True):
        return fit(request._replace(init=precision.widened(request.init)), progress)


def _attempt(request: Request, progress: Progress) -> Result | None:
    """The result, or None as soon as it is clear that float64 is needed and can be had."""
    init = request.init
    version, draw, largest_array = trial(request.kernel, init, request.record)
    kernel = request.kernel.replace(args=jax.device_put(request.kernel.args))
    free = free_shapes(kernel, init)
    size = sum(leaf.size for leaf in jax.tree.leaves(free))
    layout = choose_layout(size, largest_array, request.num_chains, request.target_ess, kernel.ensemble)
    for_ess = None if request.target_ess is None else math.ceil(request.target_ess / layout.num_chains)
    check_draws_fit(draw, layout.num_chains, min(n for n in (for_ess, request.num_draws) if n is not None))

    rng, tuned = np.random.default_rng(request.seed), request.num_warmup != 0
    kernel = with_tunable_metric(kernel, free) if tuned else kernel
    with closing(Ensemble(layout, request.record, version, rng)) as ensemble:
        compiling = ensemble.compile_ahead(kernel, start_shapes(kernel, init, layout, version))
        starts = disperse(kernel, init, layout, version, rng)
        kernel.check(starts.position)
        compiling.result()
        ensemble.states = starts

        progress.warming_up(request.num_warmup)
        tuner = Tuner(kernel)
        warmup = Warmup(ensemble, tuner, request.num_warmup, rng, progress.advance)
        for stage in (warmup.approach, partial(warmup.settle, request.target_ess or 0)) if tuned else ():
            stage()
            if precision.is_coarse(ensemble.states, tuner.spread) and _can_widen(request):
                return None
        result = _keep_draws(request, ensemble, tuner, draw, progress)
    coarse = any(problem.kind == "precision" for problem in result.problems)
    return None if coarse and _can_widen(request) else result


def _keep_draws(
    request: Request, ensemble: Ensemble, tuner: Tuner, draw: PyTree, progress: Progress
) -> Result:
    thin = request.thin or (tuner.thin if request.num_draws is None else 1)
    plan = Plan(
        request.target_ess, request.num_draws, thin, draw, tuner.autocorrelation_time * tuner.thin / thin
    )
    retries = RETRIES if request.num_warmup is None and can_diverge(tuner.kernel) else 0
    for left in range(retries, -1, -1):
        num_warmup = ensemble.num_steps
        ensemble.states = tuner.kernel.end_warmup(ensemble.states)
        evidence = collect(ensemble, tuner.kernel, plan, progress, give_way=left > 0)
        if left == 0 or not evidence.steps_too_large():
            break
        tuner.shorten_step()
    states = ensemble.states
    return Result(
        draws=evidence.draws.values,
        problems=list(evidence.problems(states)),
        log_density=evidence.draws.log_density,
        info=evidence.draws.info,
        kernel=tuner.kernel.replace(args=request.kernel.args),
        state=states,
        superchains=ensemble.layout.superchains,
        thin=thin,
        num_warmup=num_warmup,
        num_evaluations=ensemble.num_evaluations,
    )


def _can_widen(request: Request) -> bool:
    """Whether the start is narrower than float64, and the user's functions accept a float64 one."""
    if (wide := precision.widened(request.init)) is not None:
        with jax.enable_x64(True), suppress(TypeError):
            trial(request.kernel, wide, request.record)
            return True
    return False
