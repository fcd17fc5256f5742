"""Draw from a frozen kernel until there are enough draws, or more would not help."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.base.arguments import namespace
from jaxmc.base.memory import most_draws
from jaxmc.base.module import Array, Module, PyTree, static
from jaxmc.core.composite import with_target
from jaxmc.core.constraints import Periodic, centred_angles
from jaxmc.core.kernel import Kernel
from jaxmc.diagnostics.series import MIN_DRAWS
from jaxmc.results.mixing import Mixing, measure, screen
from jaxmc.results.verdict import Draws, Evidence, are_stuck, has_momentum, steps_too_large
from jaxmc.sampling.engine import ENDED, Engine, Run
from jaxmc.sampling.request import Resources

LEAST_ESS = 400
"""The ESS asked of a run with no `target_ess`: the least that Vehtari et al. (2021) would trust."""

FIRST_DRAWS = 32
"""The fewest draws of each chain from which to judge how many more are needed."""

MARGIN = 1.06
"""Each round aims this far past the estimated need, since a check costs more than a few spare draws."""

MOST_GROWTH = 2.6
"""The most that a round multiplies the draws by. One long visit to a tail can far overstate the need."""

STUCK_DRAWS = 256
"""A chain may rest in a tail for a while, so short runs go on to this length before calling it stuck."""

HOPELESS_GROWTH, HOPELESS_ESS = 16, 5
"""Give up once the draws have grown this much and each chain is still worth fewer draws than this."""

LIMIT_GROWTH = 200
"""Give up in any case at this many times the draws of the first round."""


class Standard(Module):
    """What draws are held to: `least_ess`, and R-hat between `num_starts` superchains.

    Attributes:
        angles: The constraint of each leaf of the draws, if any is periodic.
    """

    least_ess: Any
    num_starts: int = static()
    has_momentum: bool = static()
    angles: tuple[Any, ...] = ()


class Check(NamedTuple):
    """What the host learns from a check. Its size does not depend on the chains or the draws."""

    mixing: Mixing
    steps_too_large: Array
    any_stuck: Array


def angles_of(kernel: Kernel, draw: PyTree, record: Any) -> tuple[Any, ...]:
    """For `centred_angles`. Nothing is known of what `record` returns."""
    listed = () if record is not None else kernel.constraint_list(draw)
    return tuple(listed) if any(isinstance(each, Periodic) for each in listed) else ()


def check(standard: Standard, draws: Draws, thin: Array, thorough: bool | None = None) -> Check:
    """Measure the draws. On the host, unless `thorough`, ranks are left out while the tails fall short."""
    screened = screen(values := centred_angles(standard.angles, draws.values))
    if namespace(draws) is np and not thorough and screened.tail.min() < standard.least_ess:
        mixing = Mixing(screened.tail, np.ones(0), np.zeros(1))
    else:
        mixing = measure(values, screened, standard.num_starts, standard.least_ess)
    return Check(
        mixing, steps_too_large(draws.info, thin, standard.has_momentum), are_stuck(draws.info).any()
    )


def first_round(least_ess: float, autocorrelation_time: float, num_chains: int) -> int:
    """Warm-up's guess is rough for slow targets, and a second round costs less than an overshoot.

    Even independent draws need a margin, since the least of many estimates of the ESS falls short.
    """
    return max(math.ceil(least_ess * min(max(autocorrelation_time, 1.2), 1.5) / num_chains), FIRST_DRAWS)


def growth_needed(found: Check, least_ess: float, done: int) -> Array:
    """How many times longer the chains must be. Parameters lie along the last axis. NaN is never cured."""
    need = np.maximum(least_ess / found.mixing.ess.min(-1), found.mixing.shortfall.max(-1))
    return np.where(found.any_stuck & (done < STUCK_DRAWS), np.maximum(need, 2), need)


class Sampling:
    """The kept draws of one kernel, made in rounds that are each sized from the last.

    It stops at `target_ess` or `num_draws`, whichever comes first. Either may be None.

    Attributes:
        evidence: Once the run has ended, its draws and what was measured of them.
    """

    def __init__(
        self,
        engine: Engine,
        moves: Kernel,
        resources: Resources,
        target_ess: float | None,
        num_draws: int | None,
    ) -> None:
        self.moves, self._engine, self._resources = moves, engine, resources
        self._target_ess, self._num_draws = target_ess, num_draws
        num_starts = int(engine.layout.superchains.max()) + 1
        angles = angles_of(engine.target, engine.tried.draw, engine.program.record)
        self._standard = Standard(
            np.float64(target_ess or LEAST_ESS), num_starts, has_momentum(moves), angles
        )

    def begin(self, run: Run, known: Draws | None = None, autocorrelation_time: float = 1.0) -> Run:
        """Go on from the `known` draws. A run that has planned no round yet gets its first."""
        engine, spill, num_chains = self._engine, self._resources.spill, self._engine.layout.num_chains
        first = run.first or max(
            first_round(self._standard.least_ess, autocorrelation_time, num_chains), run.done
        )
        first = first if run.first else self._rounded(first)
        room = int(
            engine.backend.agree(most_draws((engine.tried.draw, engine.tried.fields), num_chains, spill))
        )
        self._most = max(min(self._num_draws or LIMIT_GROWTH * first, room), run.done)
        wanted = self._most if self._target_ess is None else min(run.wanted or first, self._most)
        known = engine.no_draws() if known is None else known
        self.store = engine.backend.store(
            known, spill, engine.program.capacity, wanted if self._target_ess is None else first
        )
        return self._extended(run._replace(first=first), wanted)

    def advance(self, run: Run, may_retry: bool = False) -> Run | None:
        """More draws, or a check. With `may_retry`, None says that the steps have proved too large."""
        engine, resources, least_ess = self._engine, self._resources, self._standard.least_ess
        late = run.done > 0 and resources.share_spent() > 1
        if run.done < run.wanted and not late:
            later = engine.draw(self.moves, run, self.store)
            resources.progress.advance(later.done - run.done)
            return later
        if run.done < MIN_DRAWS:
            return self._ended(run, None, run.done < run.wanted)
        last = late or run.done == self._most
        found = self._check(run, thorough=last or run.done >= HOPELESS_GROWTH * run.first)
        if may_retry and found.steps_too_large and not late:
            return None
        least, need = found.mixing.ess.min(), growth_needed(found, least_ess, run.done)
        hopeless = run.done >= HOPELESS_GROWTH * run.first and least < HOPELESS_ESS * engine.layout.num_chains
        if last or hopeless or not need > 1 or (run.improper and self._target_ess):
            return self._ended(
                run, found.mixing, late and bool(need > 1 if self._target_ess else run.done < self._most)
            )
        resources.progress.note(f"ESS {least:,.0f} of {least_ess:,.0f}")
        wanted = self._rounded(math.ceil(run.done * min(need * MARGIN, MOST_GROWTH)))
        return self._extended(run, min(wanted, self._most))

    def so_far(self, run: Run) -> Evidence:
        """The draws on the host, unchecked."""
        kernel = with_target(self.moves, self._engine.target)
        return Evidence(kernel, self.store.on_host(run.done), run.thin, self._standard.least_ess)

    def _check(self, run: Run, thorough: bool) -> Check:
        draws, backend = self.store.in_place(run.done), self._engine.backend
        if isinstance(draws.log_density, jax.Array):
            return backend.fetch(backend.call(check, self._standard, draws, np.int32(run.thin)))
        return check(self._standard, draws, run.thin, thorough)

    def _rounded(self, count: int) -> int:
        """Where each length compiles a check, lengths are powers of two."""
        return 1 << (count - 1).bit_length() if self._engine.backend.compiles else count

    def _extended(self, run: Run, wanted: int) -> Run:
        self.store.reserve(run.done, wanted, self._most)
        self._resources.progress.sampling(run.done, wanted)
        return run._replace(wanted=wanted)

    def _ended(self, run: Run, mixing: Mixing | None, cut_short: bool) -> Run:
        self.evidence = self.so_far(run)._replace(
            mixing=mixing, cut_short=cut_short, hurried=run.hurried, doubts=run.doubts, improper=run.improper
        )
        return run._replace(stage=ENDED)
