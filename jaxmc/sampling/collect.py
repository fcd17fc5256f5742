"""Draw from a frozen kernel until there are enough draws, or more would not help."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.base.memory import most_draws
from jaxmc.base.module import PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import Info
from jaxmc.diagnostics.series import MIN_DRAWS
from jaxmc.results.mixing import measure, screen
from jaxmc.results.verdict import Evidence
from jaxmc.sampling.chunk import Draws
from jaxmc.sampling.ensemble import Ensemble
from jaxmc.sampling.request import Resources

LEAST_ESS = 400
"""The ESS asked of a run with no `target_ess`: the least that Vehtari et al. (2021) would trust."""

FIRST_DRAWS = 32
"""The fewest draws of each chain from which to judge how many more are needed."""

MARGIN = 1.06
"""Each round aims this far past the estimated need, since a check costs more than a few spare draws."""

MOST_GROWTH = 4.0
"""The most that a round multiplies the draws by, since estimates from short chains are rough."""

STUCK_DRAWS = 256
"""A chain may rest in a tail for a while, so short runs go on to this length before calling it stuck."""

HOPELESS_GROWTH, HOPELESS_ESS = 16, 5
"""Give up once the draws have grown this much and each chain is still worth fewer draws than this."""

LIMIT_GROWTH = 200
"""Give up in any case at this many times the draws of the first round."""


class Plan(NamedTuple):
    """What to keep, and when to stop: at `target_ess` or `num_draws`, whichever comes first.

    Attributes:
        target_ess: None for a run of fixed length.
        num_draws: None to go on for as long as it takes.
        thin: Steps for each draw.
        draw: The shapes of one draw of one chain.
        autocorrelation_time: A guess, in draws, that sizes the first round.
    """

    target_ess: float | None
    num_draws: int | None
    thin: int
    draw: PyTree
    autocorrelation_time: float


def collect(
    ensemble: Ensemble,
    kernel: Kernel,
    plan: Plan,
    resources: Resources,
    keep: Callable[[Evidence], None],
    give_way: bool = False,
    known: Draws | None = None,
) -> Evidence:
    """Collect draws in rounds, each sized from the last.

    Args:
        keep: Is given the draws so far about once a second.
        give_way: Stop, with no measure of mixing, once steps prove too large.
        known: Earlier draws to go on from.
    """
    num_chains, least_ess, progress = ensemble.num_chains, plan.target_ess or LEAST_ESS, resources.progress
    store = _empty(plan.draw, ensemble) if known is None else known
    done = store.log_density.shape[1]
    # Warm-up's guess is rough for slow targets, and a second round costs less than an overshoot.
    first = max(math.ceil(least_ess * min(plan.autocorrelation_time, 1.5) / num_chains), FIRST_DRAWS, done)
    room = int(resources.runner.agree(most_draws(plan.draw, num_chains, resources.spill)))
    most = max(min(plan.num_draws or LIMIT_GROWTH * first, room), done)
    wanted, late = most if plan.target_ess is None else min(first, most), False

    def so_far() -> Evidence:
        return Evidence(kernel, jax.tree.map(lambda leaf: leaf[:, :done], store), plan.thin, least_ess)

    while True:
        if wanted > store.log_density.shape[1]:
            store = _enlarged(store, done, min(int(MOST_GROWTH * wanted), most), resources.spill)
        progress.sampling(done, wanted)
        while done < wanted and not late:
            done += (count := ensemble.draw(kernel, store, range(done, wanted), plan.thin))
            keep(so_far())
            progress.advance(count)
            late = resources.has_spent(1)
        evidence = so_far()._replace(cut_short=done < wanted)
        draws = evidence.draws
        if done < MIN_DRAWS or (give_way and not late and evidence.steps_too_large()):
            return evidence

        screened = screen(draws.values)
        least = screened.tail.min()
        last = late or done == most or (done >= HOPELESS_GROWTH * first and least < HOPELESS_ESS * num_chains)
        need = least_ess / least
        if last or not need > 1:
            mixing = measure(draws.values, screened, ensemble.layout.superchains, least_ess)
            least = mixing.ess.min()
            need = np.maximum(least_ess / least, mixing.shortfall.max())
            if done < STUCK_DRAWS and evidence.stuck_chains().size:
                need = max(need, 2)
            if last or not need > 1:
                return evidence._replace(
                    mixing=mixing, cut_short=late and (need > 1 if plan.target_ess else done < most)
                )
        progress.note(f"ESS {least:,.0f} of {least_ess:,.0f}")
        wanted = min(math.ceil(done * min(need * MARGIN, MOST_GROWTH)), most)


def _empty(draw: PyTree, ensemble: Ensemble) -> Draws:
    def array(dtype: Any, shape: tuple[int, ...] = ()) -> Any:
        return np.empty((ensemble.num_chains, 0, *shape), dtype)

    real = ensemble.states.log_density.dtype
    values = jax.tree.map(lambda leaf: array(leaf.dtype, leaf.shape), draw)
    return Draws(values, array(real), Info(*map(array, (real, bool, bool, real, np.int32))))


def _enlarged(store: Draws, done: int, length: int, spill: Path | None) -> Draws:
    def enlarge(old: np.ndarray) -> np.ndarray:
        # Pages that are never written take no memory, so room to spare is free.
        shape = len(old), length, *old.shape[2:]
        if spill is None or not math.prod(shape):
            new = np.empty(shape, old.dtype)
        else:
            # The map outlives the file, and its end frees the disk.
            with tempfile.TemporaryFile(dir=spill) as file:
                new = np.asarray(np.memmap(file, old.dtype, "w+", shape=shape))
        new[:, :done] = old[:, :done]
        return new

    return jax.tree.map(enlarge, store)
