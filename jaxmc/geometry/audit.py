"""Check draws against the density itself: how much mass lies where they have not been, and of what kind.

Take any one-to-one map of the draws, and the Metropolis probability of accepting each image. By detailed
balance, the mean probability of moving into a region is at most that region's mass. So images outside the
bulk are witnesses of missing mass, with bounded weights. Stretches and scouts only suggest the maps.
"""

from typing import NamedTuple

import numpy as np

from jaxmc.base.arrays import log_sum
from jaxmc.geometry import mixture, ridges
from jaxmc.geometry.mixture import Evaluate, Points
from jaxmc.geometry.stretching import EXTREME, FAR, LOG_END, RADIAL, REACH, Bulk, Signs, Stretches
from jaxmc.kernels.jumping import Modes
from jaxmc.kernels.ridge import Ridge

IMAGES, LUCKY = 64, 6
"""The draws that a map is tried on. To steady the bound, so many of the top weights are cut to the next."""

NOTABLE = 1e-3
"""The mass outside the bulk that is worth another kernel: one draw in the default effective sample size."""

NOTABLE_SPREAD = 0.1
"""A lighter mode is notable too if it adds this share to a variance."""

THOROUGH = 4096
"""The stretches once a tail is found heavy. They cost less than the new kernel, and may show a mode in it."""

NEARBY = 256
"""In two dimensions, enough stretches to hit a mode inside the bulk that has a twentieth of its width."""

MOST_SEEDS = 6
"""The most stretches from which a mode is fitted."""

SAME_SHAPE, VALLEY = 0.3, 2.0
"""The usual spread of log ratios between modes of one shape, and the least dip in log mass between others."""

OVERFLOWS = np.array([354.0, 371.0, 708.0, 744.0])
"""Within 2 past one of these, an exponential or its square overflows or underflows float64."""

FLAT_POWER = 0.05
"""A tail whose mass falls more slowly than this power of the distance is improper, or as good as."""


type Seeds = list[tuple[np.ndarray, np.ndarray]]
"""Points to fit modes from, each with the usual widths there."""


class Witnesses(NamedTuple):
    """Points outside the bulk. The weights of those in any region add up to a lower bound on its mass."""

    points: np.ndarray
    weights: np.ndarray


class Findings(NamedTuple):
    """What lies outside the bulk.

    Attributes:
        witnesses: A set for each map that found notable mass.
        improper: The coordinates along which the mass never stops growing.
        stretched: Those whose stretches found notable mass.
        heavy: Whether their tails fall as a power.
        modes: If a notable mode is new, all the modes.
        ridge: If nothing else was found, a heavy tail that lies along no axis.
    """

    witnesses: list[Witnesses]
    improper: np.ndarray
    stretched: np.ndarray
    heavy: bool
    modes: Modes | None
    ridge: Ridge | None = None


class Audit:
    """Of `draws`, given the modes that their kernel jumps between, if any. It starts from the heaviest."""

    def __init__(
        self, draws: Points, evaluate: Evaluate, known: Modes | None, rng: np.random.Generator
    ) -> None:
        self._evaluate, self._known, self._rng, self._home, self._share = evaluate, known, rng, 0, 1.0
        if known is not None:
            labels = known.log_terms(draws.points).argmax(0)
            self._home = int(np.bincount(labels).argmax())
            draws, self._share = draws.take(labels == self._home), np.mean(labels == self._home)
        self.bulk = Bulk(draws)
        self._sources = draws.take(rng.permutation(len(draws.points))[:IMAGES])

    def findings(self, budget: int, reach: float, chains: Seeds, scouts: Points | None) -> Findings:
        """From about `budget` stretches by up to `reach`, and from points that may be in other modes.

        Args:
            chains: The ends and the widths of chains that differ much, the narrowest first.
            scouts: The ends of those that stayed far away.
        """
        bulk, everything = self.bulk, np.arange(self.bulk.size)
        # If there are too many coordinates to try, those with the longest tails come first.
        axes = np.argsort(-abs(bulk.draws.points - bulk.centre).max(0) / bulk.scale[0])
        plan = Stretches.plan(len(bulk.draws.points), axes, budget, reach, min(budget, NEARBY))
        probes = self._evaluate(bulk.probes(plan))
        signs, new = bulk.signs(plan, probes), ~self._is_known(probes)
        signs = signs._replace(far=signs.far & new, rising=signs.rising & new)

        found = self._stretched(plan, signs)
        thorough = max(THOROUGH, 12 * bulk.size)
        if (signs.heavy.any() or reach < REACH) and found and (budget < thorough or reach < REACH):
            return self.findings(max(budget, thorough), REACH, chains, scouts)
        heavy = np.unique(plan.axes[signs.heavy]) if found else everything[:0]
        stretched = heavy if heavy.size else np.array(list(found), int)
        modes, more = self._modes(chains, self._seeds(plan, probes, signs, scouts))
        improper = self._improper(plan, probes, signs)
        if not (found or modes or improper.size) and self._known is None:
            return self._slanting()
        return Findings(
            list(found.values()) if modes is None else more,
            improper,
            everything if RADIAL in stretched else stretched,
            bool(heavy.size),
            modes,
        )

    def _stretched(self, plan: Stretches, signs: Signs) -> dict[int, Witnesses]:
        """Measure the most promising radial stretch, and the two most promising coordinates."""
        found, sources, centre = {}, self._sources.points, self.bulk.centre
        promising = np.flatnonzero(signs.far & (signs.ratios > np.log(NOTABLE)))
        # For each axis its best probe, which comes last.
        best = {plan.axes[k]: k for k in promising[np.argsort(signs.ratios[promising])]}
        for axis in sorted(best, key=lambda axis: (axis != RADIAL, -signs.ratios[best[axis]]))[:3]:
            moved = np.ones(self.bulk.size, bool) if axis == RADIAL else np.arange(self.bulk.size) == axis
            factor = abs(size := plan.sizes[best[axis]])
            # Half of the draws land on the side of the probe. The rest may find as much on the other.
            images = np.where(moved, centre + size * (sources - centre), sources)
            ends = self._evaluate(images)
            counted = self.bulk.is_far(ends, np.full(len(images), axis)) & ~self._is_known(ends)
            ratios = ends.log_density - self._sources.log_density + moved.sum() * np.log(factor)
            witnesses = self._witnesses(ends, np.where(counted, ratios, -np.inf), self._share)
            if witnesses.weights.sum() > NOTABLE:
                found[int(axis)] = witnesses
        return found

    def _slanting(self) -> Findings:
        """A heavy tail along the least Gaussian direction. The search ends where the density falls fast."""
        nothing = Findings([], none := np.zeros(0, int), none, False, None)
        if not (followed := ridges.follow(self.bulk.draws, self._evaluate, FLAT_POWER)):
            return nothing
        ridge, is_improper = followed
        if is_improper:
            return nothing._replace(improper=ridge.latent)
        distances = ridge.distance(self._sources.points)
        edge = FAR * np.quantile(abs(ridge.distance(self.bulk.draws.points)), 0.9)
        factor = edge / np.median(abs(distances))
        ends = self._evaluate(ridge.moved(self._sources.points, (factor - 1) * distances))
        ratios = ends.log_density - self._sources.log_density + np.log(factor)
        witnesses = self._witnesses(ends, np.where(factor * abs(distances) > edge, ratios, -np.inf), 1.0)
        if not witnesses.weights.sum() > NOTABLE:
            return nothing
        return nothing._replace(witnesses=[witnesses], heavy=True, ridge=ridge)

    def _witnesses(self, ends: Points, ratios: np.ndarray, share: float) -> Witnesses:
        """From the images of draws of a mode that has this `share` of the mass, and their log ratios."""
        chances = np.where(np.isfinite(ratios), np.exp(np.minimum(ratios, 0)), 0)
        weights = share * np.minimum(chances, np.sort(chances)[-1 - LUCKY]) / len(chances)
        rows = np.flatnonzero(weights > 0)
        if weights.sum() > NOTABLE:
            rows = rows[self._is_smooth(ends.take(rows))]
        return Witnesses(ends.points[rows], weights[rows])

    def _is_smooth(self, found: Points) -> np.ndarray:
        """Far out, large terms of a log density may cancel and leave only rounding, which is no mass."""
        step = 1e-4 * (found.points - self.bulk.centre)
        near = self._evaluate(found.points + step)
        change = near.log_density - found.log_density
        if found.gradients is not None:
            change = change - np.vecdot(found.gradients + near.gradients, step) / 2
        return abs(change) < 0.05 + 1e-3 * self.bulk.size

    def _improper(self, plan: Stretches, probes: Points, signs: Signs) -> np.ndarray:
        rows = np.flatnonzero(signs.heavy)
        if rows.size:
            radial, nearer = plan.axes[rows] == RADIAL, probes.points[rows]
            moved = radial[:, None] | (np.arange(self.bulk.size) == plan.axes[rows, None])
            inner = self._evaluate(np.where(moved, nearer / REACH, nearer)).log_density
            power = (inner - probes.log_density[rows]) / np.log(REACH) - moved.sum(1)
            endless = (power < FLAT_POWER) | (signs.ratios[rows] > -FLAT_POWER * np.log(EXTREME))
            rows = rows[endless & np.isfinite(inner)]
        axes = np.unique(plan.axes[np.array([*rows, *self._level_to_overflow(plan, probes, signs)], int)])
        return np.arange(self.bulk.size) if list(axes) == [RADIAL] else axes[axes != RADIAL]

    def _level_to_overflow(self, plan: Stretches, probes: Points, signs: Signs) -> list[int]:
        """The probes beyond which a logarithm's density does not fall, until its exponential overflows."""
        found, places = [], np.array([LOG_END / 2, *OVERFLOWS, *OVERFLOWS + 2])
        for k in np.flatnonzero(signs.level)[:MOST_SEEDS]:
            points = np.tile(probes.points[k], (len(places), 1))
            points[:, plan.axes[k]] = np.sign(plan.sizes[k]) * places
            inner, *ends = self._evaluate(points).log_density
            before, after = np.isfinite(ends).reshape(2, -1)
            if probes.log_density[k] > inner - 1e-6 and (before & ~after).any():
                found.append(int(k))
        return found

    def _is_known(self, found: Points) -> np.ndarray:
        """Whether another mode that the kernel jumps to accounts for the density there."""
        if self._known is None:
            return np.zeros(len(found.points), bool)
        terms = self._known.log_terms(found.points)
        return (terms.argmax(0) != self._home) & (
            found.log_density - log_sum(terms) < 2 + self.bulk.size**0.5
        )

    def _seeds(self, plan: Stretches, probes: Points, signs: Signs, scouts: Points | None) -> Seeds:
        """The best probe of each ray on which the mass rises again, and then the scouts."""
        rising, scale = np.flatnonzero(signs.rising), self.bulk.scale[0]
        sides = np.sign(probes.points - self.bulk.centre)[:, :2]
        rays = {
            (plan.axes[k], plan.sizes[k] > 1, *sides[k] * (plan.axes[k] == RADIAL)): k
            for k in rising[np.argsort(signs.ratios[rising])]
        }
        rows = sorted(rays.values(), key=lambda k: -signs.ratios[k])[:MOST_SEEDS]
        factors = np.where(plan.axes == RADIAL, plan.sizes, 1)
        if rows:  # On the side of a narrow mode, only the gradient shows how narrow.
            factors = np.fmin(
                factors, 3 / np.linalg.norm(probes.gradients * scale, axis=1) * self.bulk.size**0.5
            )
        ends = probes.points[:0] if scouts is None else scouts.points[np.argsort(-scouts.log_density)]
        return [*((probes.points[k], scale * factors[k]) for k in rows), *((end, scale) for end in ends)]

    def _is_mode(self, pair: Modes, sources: Points, ends: Points) -> bool:
        """Whether the images of draws under a `pair` of fits are in a mode, and not just along a funnel.

        Then they have the same shape as the draws, or the mass is lower halfway there.
        """
        change = np.diff(pair.log_volumes())[0]
        ratios = ends.log_density - sources.log_density + change
        if not np.median(abs(ratios - (usual := np.median(ratios)))) < SAME_SHAPE:
            widths = np.diagonal(pair.roots, axis1=1, axis2=2)[:, None]
            root = (pair.roots / widths).mean(0) * np.sqrt(widths.prod(0))
            halfway = self._evaluate(pair.centres.mean(0) + pair.whitened(sources.points)[0] @ root.T)
            if np.median(halfway.log_density - sources.log_density) + change / 2 > min(usual, 0) - VALLEY:
                return False
        return bool(self._is_smooth(ends).mean() > 0.5)

    def _modes(self, chains: Seeds, seeds: Seeds) -> tuple[Modes | None, list[Witnesses]]:
        """All the modes, if any is new and notable, and witnesses of those."""
        bulk, draws, first = (
            self.bulk,
            self.bulk.draws,
            1 if self._known is None else len(self._known.centres),
        )
        if not (chains or seeds) or bulk.size > min(mixture.MOST_COORDINATES, len(draws.points) / 2):
            return None, []
        modes = chains and mixture.with_modes_at(
            chains, self._known, self._evaluate, self._rng, gaussian=True
        )
        visited = len(modes.centres) if modes else first
        if not modes or visited == first:
            modes = self._known or mixture.of_draws(draws)
        modes = mixture.with_modes_at(seeds, modes, self._evaluate, self._rng) if seeds else modes
        assert modes is not None

        shares, labels = modes.shares(), modes.log_terms(draws.points).argmax(0)
        visits, volumes = np.bincount(labels, minlength=len(shares)) / len(labels), modes.log_volumes()
        spreads = (((modes.centres - bulk.centre) ** 2 + (modes.roots**2).sum(2)) / bulk.scale**2).max(1)
        notable = (shares > NOTABLE) | ((shares * spreads > NOTABLE_SPREAD) & (shares > NOTABLE**2))
        home = visits.argmax()
        sources = draws.take(np.resize(self._rng.permutation(np.flatnonzero(labels == home)), IMAGES))
        standard, kept, found = modes.whitened(sources.points)[home], list(range(visited)), []
        for k in np.flatnonzero(notable & (np.arange(len(shares)) != home)):
            ends = self._evaluate(modes.centres[k] + standard @ modes.roots[k].T)
            if k >= visited:
                is_apart = visits[k] < shares[k] / 2 or bulk.is_far(ends).mean() > 0.25
                if not (is_apart and self._is_mode(mixture.some(modes, np.array([home, k])), sources, ends)):
                    continue
                kept.append(int(k))
            ratios = ends.log_density - sources.log_density + volumes[k] - volumes[home]
            found.append(self._witnesses(ends, ratios, shares[home]))
        return (mixture.some(modes, np.array(kept)), found) if len(kept) > first else (None, [])
