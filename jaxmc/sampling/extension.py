"""More draws for a finished result."""

import time
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmc.base.host import serial_blas
from jaxmc.base.memory import check_draws_fit
from jaxmc.base.module import Held
from jaxmc.core.run import start
from jaxmc.core.state import State
from jaxmc.core.tracing import trial
from jaxmc.results.verdict import UNCHECKED, Evidence
from jaxmc.sampling.chunk import Draws
from jaxmc.sampling.collect import Plan, collect
from jaxmc.sampling.devices import runner_for
from jaxmc.sampling.ensemble import Ensemble
from jaxmc.sampling.layout import Layout
from jaxmc.sampling.progress import Progress
from jaxmc.sampling.request import Resources, folder, length, positive
from jaxmc.storage.journal import Journal


def extend(result: Any, num_draws: Any, target_ess: Any, max_seconds: Any, spill: Any, progress: bool) -> Any:
    """`Result.extend`."""
    if num_draws is None and target_ess is None:
        raise TypeError("Pass num_draws=, the draws to add to each chain, or target_ess=.")
    (target_ess, num_draws), (num_chains, done) = length(target_ess, num_draws), result.log_density.shape
    runner = runner_for(None, result.kernel.args)
    budget = time.monotonic(), positive("max_seconds", max_seconds)
    latest = result

    def keep(evidence: Evidence, problems: Any = (UNCHECKED,)) -> None:
        nonlocal latest
        values, log_density, info = evidence.draws
        latest = replace(
            result,
            draws=values,
            problems=list(problems),
            log_density=log_density,
            info=info,
            state=ensemble.states,
            num_evaluations=ensemble.num_evaluations,
        )

    with result.precision(), closing(Progress(progress)) as bar, serial_blas(), np.errstate(all="ignore"):
        kernel, states = (
            result.kernel.replace(args=runner.place(Held(result.kernel.args)).value),
            checked_states(result),
        )
        tried = trial(kernel, jax.tree.map(lambda leaf: leaf[0], states.position), result.record)
        resources = Resources(bar, runner, Journal(), folder(spill), *budget)
        check_draws_fit(tried.draw, num_chains, done + (num_draws or 1), resources.spill)
        groups = runner.num_groups or len(result.words)
        layout = Layout(0, num_chains, groups, result.superchains)
        plan = Plan(target_ess, num_draws and done + num_draws, result.thin, tried.draw, 1.0)
        # Another library's model adds to its draws after sampling, and is checked with 0 for NaN.
        complete, draws = result.annotations.get("complete"), result.draws
        if complete:
            draws = {name: np.nan_to_num(draws[name], posinf=0, neginf=0) for name in tried.draw}
        known = Draws(restructured(tried.draw, draws), result.log_density, result.info)
        with closing(
            Ensemble(layout, result.record, tried.version, np.random.default_rng(0), runner)
        ) as ensemble:
            ensemble.states, ensemble.words = states, result.words[:groups]
            ensemble.num_steps = result.num_warmup + done * result.thin
            ensemble.num_evaluations = result.num_evaluations
            try:
                evidence = collect(ensemble, kernel, plan, resources, keep, known=known)
                keep(evidence, evidence.problems(ensemble.states))
            except KeyboardInterrupt:
                if latest is result:
                    raise
    return complete(latest) if complete else latest


def checked_states(result: Any) -> State:
    """The last states, once the log density is seen to be the one that they came from."""
    kernel, fresh, *_ = start(result.kernel, result.state._replace(memory=None), None)
    stored, now = result.state.log_density, np.asarray(fresh.log_density)
    if kernel.exact and not np.allclose(
        stored, now, 0, 0.01 + 30 * np.finfo(stored.dtype).eps * abs(stored).max()
    ):
        worst = np.argmax(abs(stored - now))
        raise ValueError(
            f"This is not the model that was sampled: at the last draw of chain {worst}, log_density was "
            f"{stored[worst]:.7g} and is now {now[worst]:.7g}. Use the same function and data."
        )
    return restructured(fresh, result.state)


def restructured(like: Any, tree: Any) -> Any:
    """The leaves of a stored `tree`, in the user's own containers."""
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(tree))
