"""More draws for a finished result."""

import time
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmc.base.host import serial_blas
from jaxmc.base.memory import check_draws_fit
from jaxmc.core.composite import with_target
from jaxmc.core.run import start
from jaxmc.core.state import State
from jaxmc.core.tracing import trial
from jaxmc.kernels.noisy import Noisy
from jaxmc.results.verdict import UNCHECKED
from jaxmc.sampling.blobs import with_blobs
from jaxmc.sampling.devices import backend_for
from jaxmc.sampling.engine import ENDED, SAMPLING, Engine, Run
from jaxmc.sampling.layout import Layout
from jaxmc.sampling.predictive import OF_THE_PRIOR, groups
from jaxmc.sampling.progress import Progress
from jaxmc.sampling.request import Resources, folder, length, positive
from jaxmc.sampling.stopping import Sampling


def extend(result: Any, num_draws: Any, target_ess: Any, max_seconds: Any, spill: Any, progress: bool) -> Any:
    """`Result.extend`."""
    if num_draws is None and target_ess is None:
        raise TypeError("Pass num_draws=, the draws to add to each chain, or target_ess=.")
    (target_ess, num_draws), (num_chains, done) = length(target_ess, num_draws), result.log_density.shape
    budget = time.monotonic(), positive("max_seconds", max_seconds)
    with (
        result.precision(),
        closing(backend_for(None, result.kernel.args)) as backend,
        closing(Progress(progress)) as bar,
        serial_blas(),
        np.errstate(all="ignore"),
    ):
        states, moves = jax.device_get(checked_states(result)), with_target(result.kernel, None)
        tried = trial(result.kernel, jax.tree.map(lambda leaf: leaf[0], states.position), result.record)
        resources = Resources(bar, backend, None, folder(spill), *budget)
        check_draws_fit(tried.draw, num_chains, done + (num_draws or 1), resources.spill)
        words = _words(result.words, backend.num_groups or len(result.words))
        layout = Layout(0, num_chains, len(words), result.superchains)
        engine = Engine(backend, result.kernel, layout, tried, result.record, words)
        engine.compile(moves, states, result.thin)
        # Another library's model adds to its draws after sampling, and is checked with 0 for NaN.
        complete, draws = result.annotations.get("complete"), result.draws
        if complete:
            draws = draws | result.annotations.get("checked", {})
            draws = {name: np.nan_to_num(draws[name], posinf=0, neginf=0) for name in tried.draw}
        known = restructured(engine.no_draws(), (draws, result.log_density, result.info))
        steps = result.num_warmup + done * result.thin
        run: Any = Run(states, None, SAMPLING, steps, result.num_evaluations, thin=result.thin, done=done)
        run = run._replace(doubts=result.doubts, improper=result.improper)
        sampling = Sampling(engine, moves, resources, target_ess, num_draws and done + num_draws)
        try:
            run = sampling.begin(run, known)
            while run.stage != ENDED:
                run = sampling.advance(run)
        except KeyboardInterrupt:
            if run.done == done:
                raise
        states, evidence = (
            backend.fetch(run.states),
            sampling.evidence if run.stage == ENDED else sampling.so_far(run),
        )
        problems = list(evidence.problems(states)) if run.stage == ENDED else [UNCHECKED]
    values, heights, info = evidence.draws
    longer = replace(
        result,
        draws=values,
        problems=problems,
        log_density=heights,
        info=info,
        state=states,
        num_evaluations=run.evaluations,
    )
    longer = complete(longer) if complete else with_blobs(longer)
    kept = {name: each for name, each in groups(result).items() if name in OF_THE_PRIOR}
    return replace(longer, annotations=longer.annotations | {"groups": kept})


def _words(stored: np.ndarray, num_groups: int) -> np.ndarray:
    """The stored sources of noise, and new ones if there are now more groups of chains."""
    more = np.random.default_rng(stored.ravel()).integers(2**32, size=(num_groups, 2), dtype=np.uint32)
    return np.concatenate([stored, more])[:num_groups]


def checked_states(result: Any) -> State:
    """The last states, once the log density is seen to be the one that they came from."""
    kernel, fresh, *_ = start(result.kernel, result.state._replace(memory=None), None)
    stored, now = result.state.log_density, np.asarray(fresh.log_density)
    if isinstance(kernel, Noisy):
        keys, free = result.state.memory[1], fresh.free
        now = np.asarray(jax.vmap(lambda words, x: kernel.with_key(words).free_log_density(x))(keys, free))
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
