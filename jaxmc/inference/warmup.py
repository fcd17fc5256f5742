"""Warm-up: bring the chains to where the mass is, then tune until the tuning has settled."""

import math
from collections.abc import Callable

import jax
import numpy as np

from jaxmc.adapt import stragglers
from jaxmc.adapt.tuner import Tuner
from jaxmc.adapt.window import Window, flatten_chains
from jaxmc.inference.ensemble import Ensemble

MAX_ROUNDS = 60
"""The most rounds of each stage, unless the user sets the length. It bounds the time on improper targets."""

APPROACH_GAIN = 1.5
"""On the approach, each chain's log step size moves by this much times its error in acceptance rate."""

PATIENCE = 2
"""Rounds for which a chain may trail the best, without gaining on it, before it is restarted."""

RESCUE = -1.2
"""The change in log step size, for one round, that lets a stuck chain leave if there is little mass there."""

STRAY = 0.01
"""Among very many chains, this share may be stuck at any time, just by being in a tail."""

CROSSINGS = 6
"""Autocorrelation times that the draws behind the final tuning must span."""

COSTLY, SHARE = 12, 0.06
"""Where a move takes more evaluations than this, tuning repays spanning this share of the run to come."""


class Warmup:
    """The two stages of warm-up.

    Args:
        ensemble: The chains, at their starts.
        tuner: Holds the kernel.
        num_steps: The exact number of steps to take, or None to stop when settled.
        rng: Chooses the chains that stragglers restart from.
        report: Hears the number of steps in each round.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        tuner: Tuner,
        num_steps: int | None,
        rng: np.random.Generator,
        report: Callable[[int], object],
    ) -> None:
        self.ensemble, self.tuner = ensemble, tuner
        self._budget = math.inf if num_steps is None else num_steps
        self._rng, self._report = rng, report

    def approach(self) -> None:
        """Climb, each chain with its own step size, until none is still rising or trails the best."""
        ensemble, tuner = self.ensemble, self.tuner
        size = ensemble.layout.size
        tuner.begin(ensemble.states)
        offsets, stalled = np.zeros(ensemble.num_chains), np.zeros(ensemble.num_chains, int)
        before = ensemble.states.log_density.astype(float)
        recent: list[Window] = []
        for _ in range(MAX_ROUNDS):
            if (window := self._explore(4, self._budget / 2, offsets, APPROACH_GAIN)) is None:
                break
            states = ensemble.states
            height = states.log_density.astype(float)
            gain = height - before
            gradients = None if states.gradient is None else flatten_chains(states.gradient)
            gap = stragglers.shortfall(height, gradients, size)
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

    def settle(self, target_ess: float) -> None:
        """Tune with one exact kernel for all chains."""
        ensemble = self.ensemble
        history: list[Window] = []
        stuck, settled, rounds = np.zeros(ensemble.num_chains, bool), False, 0
        while self._budget < math.inf or (not settled and rounds < MAX_ROUNDS):
            # Rounds lengthen once it is clear that the target is slow, so that refitting stays cheap.
            if (window := self._explore(8 * (1 + rounds // 16), self._budget, RESCUE * stuck, 0.0)) is None:
                break
            rounds += 1
            history.append(window)
            stuck = stragglers.stuck(window.info.acceptance_rate)
            stranded = stuck & stragglers.sunken(window.log_density)
            earlier = history[len(history) // 3]
            rising = _rising(
                window.log_density.mean(0, dtype=float) - earlier.log_density.mean(0, dtype=float)
            )
            if rising:
                del history[:-2]
            recent = history[len(history) // 3 :]
            calm = self.tuner.refine(recent, ~stranded)
            self._restart(stranded, ~stranded)
            if stranded.mean() > STRAY:
                history.clear()
            spanned = sum(len(window.points) for window in recent) / self.tuner.autocorrelation_time
            costly = bool(window.info.num_evaluations.mean() > COSTLY * self.tuner.thin)
            needed = max(CROSSINGS, costly * SHARE * target_ess / ensemble.num_chains)
            settled = calm and spanned >= needed and bool(stuck.mean() <= STRAY) and not rising
        self.tuner.freeze()

    def _explore(self, num_draws: int, budget: float, offsets: np.ndarray, gain: float) -> Window | None:
        """One round, longer if chains are few. None once `budget` steps have been taken."""
        num_draws = max(num_draws, num_draws * 16 // self.ensemble.num_chains)
        left = int(min(budget - self.ensemble.num_steps, 2**30))
        if left < 1:
            return None
        # The last round takes what is left, so that it is never too short to learn from.
        thin = min(self.tuner.thin, left)
        num_draws = num_draws if left >= 2 * num_draws * thin else left // thin
        window = self.ensemble.explore(self.tuner.kernel, num_draws, thin, offsets, gain)
        self._report(num_draws * thin)
        return window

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
