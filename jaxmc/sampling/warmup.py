"""Warm-up: bring the chains to where the mass is, then tune until the tuning has settled."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxmc.adapt.stragglers import shortfall
from jaxmc.old import stragglers
from jaxmc.old.tuner import Tuner
from jaxmc.old.window import Window, flat_gradients
from jaxmc.sampling.ensemble import Ensemble

MAX_ROUNDS = 60
"""The most rounds of each stage, unless the user sets the length. It bounds the time on improper targets."""

APPROACH_GAIN = 1.5
"""On the approach, each chain's log step size moves by this much times its error in acceptance rate."""

PATIENCE = 2
"""Rounds for which a chain may trail the best, without gaining on it, before it is restarted."""

RESCUE = -1.2
"""The change in log step size, for one round, that lets a stuck chain leave if there is little mass there."""

STRAY = 0.01
"""Among very many chains, this share may be stuck in tails without holding up the rest."""

CROSSINGS = 8
"""Autocorrelation times that the chains must span once they have stopped rising."""

COSTLY, SHARE = 12, 0.09
"""Where a move takes more evaluations than this, tuning repays spanning this share of the run to come."""

REVIEW = 12
"""Most targets settle in fewer rounds than this, so one that has not is looked at for a cause."""

HISTORY_NUMBERS = 2**23
"""About how many coordinates of past draws are held for tuning."""


class Warmup:
    """The two stages of warm-up.

    Args:
        ensemble: The chains, at their starts.
        tuner: Holds the kernel.
        num_steps: The exact number of steps to take, or None to stop when settled.
        rng: Chooses the chains that stragglers restart from.
        report: Hears the number of steps in each round.
        out_of_time: Says when to stop early.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        tuner: Tuner,
        num_steps: int | None,
        rng: np.random.Generator,
        report: Callable[[int], object],
        out_of_time: Callable[[], bool],
    ) -> None:
        self.ensemble, self.tuner = ensemble, tuner
        self._budget = math.inf if num_steps is None else num_steps
        self._rng, self._report, self._out_of_time = rng, report, out_of_time

    def approach(self) -> None:
        """Climb, each chain with its own step size, until none is still rising or trails the best."""
        ensemble, tuner = self.ensemble, self.tuner
        size = ensemble.layout.size
        starts = ensemble.states
        tuner.begin(starts)
        offsets, stalled = np.zeros(ensemble.num_chains), np.zeros(ensemble.num_chains, int)
        before = starts.log_density.astype(float)
        recent: list[Window] = []
        for _ in range(MAX_ROUNDS):
            if (window := self._explore(4, self._budget / 2, offsets, APPROACH_GAIN)) is None:
                break
            states = ensemble.states
            height = states.log_density.astype(float)
            gain = height - before
            gap = shortfall(height, flat_gradients(states), size)
            stalled = np.where((gap > 0) & (gain < 0.1 * gap), stalled + 1, 0)
            leaders = (gap == 0) | (height >= np.median(height))

            # A dense fit needs a few draws for each coordinate, even if some are out of date.
            recent = [*recent[-3:], window]
            needed = math.ceil(3 * size / (len(window.points) * leaders.sum()))
            shift = float(np.median(window.offsets[leaders]))
            tuner.follow(recent[-needed:], leaders, shift)

            restart = stalled >= PATIENCE
            source = self._restart(restart, leaders & ~restart)
            before, stalled = height[source], stalled[source]
            offsets = np.clip(window.offsets[source] - shift, -20, 1)
            if not gap.any() and not _rising(gain):
                break
        tuner.arrive()

    def settle(self, target_ess: float, outdone: Callable[[Sequence[Window], bool], bool]) -> bool:
        """Tune with one exact kernel for all chains. Say whether that kernel is still wanted.

        `outdone(windows, slow)` is asked at the end, and at intervals if tuning is slow to settle.
        """
        ensemble, tuner = self.ensemble, self.tuner
        history: list[Window] = []
        stuck, settled, rounds, age = np.zeros(ensemble.num_chains, bool), False, 0, 0
        asked, longest = 0, HISTORY_NUMBERS // (8 * ensemble.num_chains * ensemble.layout.size)
        while self._budget < math.inf or (not settled and rounds < MAX_ROUNDS):
            # Rounds lengthen once it is clear that the target is slow, so that refitting stays cheap.
            length = max(min(max(8 * (1 + rounds // 16), age // 16), longest), 8)
            if (window := self._explore(length, self._budget, RESCUE * stuck, 0.0)) is None:
                break
            rounds, age = rounds + 1, age + len(window.points)
            history = [*history, window][-max(HISTORY_NUMBERS // window.points.size, 3) :][-MAX_ROUNDS:]
            earlier = history[len(history) // 3]
            if rising := _rising(
                np.mean(window.log_density, 0, float) - np.mean(earlier.log_density, 0, float)
            ):
                history, age = history[-2:], 2 * len(window.points)

            stuck = stragglers.stuck(window.info.acceptance_rate)
            rare = bool(stuck.mean() <= STRAY)
            # A rare stuck chain is a stray unless it is high, as on a narrow peak. More must be plainly low.
            stranded = stuck & (stragglers.altitude(window.log_density) < (2 if rare else -3))
            calm = tuner.refine(history[len(history) // 3 :], ~stranded)
            self._restart(stranded, ~stranded)
            if stranded.any() and not rare:
                history, age = [], 0

            costly = bool(window.info.num_evaluations.mean() > COSTLY * tuner.thin)
            crossings = max(CROSSINGS, costly * SHARE * target_ess / ensemble.num_chains)
            settled = calm and rare and not rising and age >= crossings * tuner.autocorrelation_time
            if not settled and not rising and rounds - asked >= REVIEW and age >= 4 * REVIEW:
                asked = rounds
                if outdone(history[len(history) // 3 :], True):
                    return False
        tuner.freeze()
        return not (history and outdone(history[len(history) // 3 :], False))

    def _explore(self, num_draws: int, budget: float, offsets: np.ndarray, gain: float) -> Window | None:
        """One round, longer if chains are few. None once `budget` steps have been taken."""
        num_draws = max(num_draws, num_draws * 16 // self.ensemble.num_chains)
        left = int(min(budget - self.ensemble.num_steps, 2**30))
        if left < 1 or self._out_of_time():
            return None
        # The last round takes what is left, so that it is never too short to learn from.
        thin = min(self.tuner.thin, left)
        num_draws = num_draws if left >= 2 * num_draws * thin else left // thin
        window = self.ensemble.explore(self.tuner.kernel, num_draws, thin, offsets, gain)
        self._report(num_draws * thin)
        return self._without_broken(window)

    def _without_broken(self, window: Window) -> Window:
        """Restart any chain that has gone NaN, and show tuning the chain that it now continues."""
        broken = ~np.isfinite(window.log_density).all(0)
        if not broken.any() or broken.all():
            return window
        source, watched = self._restart(broken, ~broken), window.watched
        seen = np.where(broken[watched], np.argmin(broken[watched]), np.arange(len(watched)))
        points, gradients, memory = jax.tree.map(
            lambda x: x[:, seen], (window.points, window.gradients, window.memory)
        )
        log_density, info = jax.tree.map(lambda x: x[:, source], (window.log_density, window.info))
        return Window(points, gradients, log_density, info, window.offsets[source], watched, memory)

    def _restart(self, chains: np.ndarray, donors: np.ndarray) -> np.ndarray:
        """Move `chains` onto random `donors`. Return the chain that each one now continues."""
        source = np.arange(len(chains))
        if chains.any():
            source[chains] = self._rng.choice(np.flatnonzero(donors), chains.sum())
            self.ensemble.states = jax.tree.map(lambda leaf: leaf[source], self.ensemble.states)
        return source


def _rising(gain: np.ndarray) -> bool:
    """Whether the chains' gains in log density are more than noise, and more than 64 chains could miss."""
    noise = gain.std() if len(gain) >= 8 else min(gain.std() + 1, 3)
    return bool(gain.mean() > 2.5 * noise / np.sqrt(min(len(gain), 64)))
