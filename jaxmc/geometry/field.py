"""Find a model's latent field and the parents that govern it, from gradients alone, and fit a `Field`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxmc.geometry import conditional, eigenbasis, elimination, sparsity
from jaxmc.geometry.elimination import Factor, Plan
from jaxmc.geometry.sparsity import WEAKEST_TIE, Probes
from jaxmc.kernels.field import Field, Skew

MOST_SCALES, MOST_LOCATIONS = 8, 16
"""The most parents that set scales, and the most others. A metric takes care of any more."""

SMALL, MOST_DENSE = 256, 1024
"""A centred model gets an `Eigenbasis`, whose cost grows as the square of the coordinates, if it has so few.
Up to the second limit it gets one if some coordinate has too many ties to find."""

OWN_SHARE = 0.3
"""A coordinate that has this share of its precision from an independent prior can be left untied: its
correlation with all the rest is then under sqrt(1 - share)."""

FEW_PARENTS = 6
"""A model has no field if more coordinates than this, and more than a tenth of them, look like parents."""

SETS_SCALES = 0.8
"""A scale with n children has a third derivative of about sqrt(2 n), in conditional standard deviations."""

SETS_LOCATIONS = 0.15
"""The sum of squared partial correlations with the field that makes a coordinate a parent."""

SEARCH_PROBES, STEP = 256, 0.1
"""The probes from which ties are found, and their length in conditional standard deviations."""

SMALL_BLOCK, STRONG_TIE = 8, 0.6
"""In an independent block of up to so many coordinates, only partial correlations above this are kept."""

LEAST_TRUST = 0.2
"""Below this, Newton's method has not settled on most coordinates, and a map would do harm."""

MOST_MISFIT = 0.1
"""So would one whose means and log scales miss by more than this, in mean squared standard deviations."""

UNCERTAIN_SCALE, NECK_DEPTHS = 0.25, (1.0, 8.0)
"""Where a log scale varies by this much, the map is also fitted this far below."""

WIDER, FAR, FAR_WEIGHT = 1.5, 2.0, 0.3
"""A map is fitted at values of the parents that spread this much more than the draws. For their tails, it is
also fitted so many times farther out, with this weight."""

type Gradient = Callable[[np.ndarray], np.ndarray]
"""Of the log density, at rows of flat, unconstrained positions."""


class Structure(NamedTuple):
    """What fixes the shapes of a `Field`. The `parents` that set scales come first.

    One with no `plan` has an `Eigenbasis`.
    """

    parents: np.ndarray
    ties: np.ndarray | None = None
    plan: Plan | None = None

    @classmethod
    def of(cls, field: Field) -> "Structure":
        if field.order is None:
            return cls(field.parents)
        plan = Plan(field.order, field.basis.tail, field.basis.sweep)
        return cls(field.parents, field.ties, plan)


class Site(NamedTuple):
    """Draws of the chains, and the usual standard deviation of each coordinate given all the others."""

    gradient: Gradient
    points: np.ndarray
    scale: np.ndarray
    rng: np.random.Generator

    @classmethod
    def at(cls, gradient: Gradient, points: np.ndarray, rng: np.random.Generator) -> "Site":
        """The scales are a guess from the gradients at some draws."""
        some = points[rng.permutation(len(points))[:32]]
        scale = np.fmin(1 / (1.5 * np.median(abs(gradient(some)), 0)), points.std(0) + 1e-30)
        return cls(gradient, points, scale, rng)

    def corrected(self) -> "Site":
        """With the likeliest parents' scales measured one by one. While one drifts, its gradient is huge."""
        spread = self.points.std(0)
        some = np.argsort(-_bends(self, self.signs(16, [])) * spread / self.scale)[: 2 * MOST_SCALES]
        directions, scale = 1.0 * (some[:, None] == np.arange(len(spread))), self.scale.copy()
        draw = self._replace(points=self.points[-1:])
        curvature = draw.response(directions, [])[np.arange(len(some)), some]
        scale[some] = np.where(
            curvature > 0, np.fmin(scale[some] / np.sqrt(abs(curvature)), spread[some]), scale[some]
        )
        return self._replace(scale=np.maximum(scale, self.scale))

    def signs(self, count: int, parents: Any) -> np.ndarray:
        """Random ones in rows, with 0 at the parents."""
        signs = 2.0 * self.rng.integers(2, size=(count, len(self.scale))) - 1
        signs[:, parents] = 0
        return signs

    def response(self, directions: np.ndarray, parents: Any) -> np.ndarray:
        """Minus the Hessian at the mean times each row, in units of `scale`, with the parents held."""
        centre, offsets = self.points.mean(0), STEP * self.scale * directions
        change = (self.gradient(centre - offsets) - self.gradient(centre + offsets)) * self.scale / (2 * STEP)
        change[:, parents] = 0
        return np.nan_to_num(change, posinf=0, neginf=0)

    def shifted(self, parent: int, deviations: float) -> "Site":
        """With one coordinate of the draws moved by so many of their standard deviations."""
        points = self.points.copy()
        points[:, parent] += deviations * points[:, parent].std()
        return self._replace(points=points)

    def probes(self, count: int, parents: np.ndarray) -> Probes:
        signs = self.signs(count, parents)
        return Probes(signs.T.copy(), self.response(signs, parents).T.copy())


def find(site: Site) -> Structure | None:
    """None if there is nothing that a diagonal metric would not do as well."""
    size, site = len(site.scale), site.corrected()
    scales = _largest(_bends(site, site.signs(32, [])), SETS_SCALES, min(MOST_SCALES, size // 2))
    probes = site.probes(SEARCH_PROBES, scales)
    hessian = sparsity.search(probes)
    strengths = _partial_correlations(hessian.sparse(probes))
    # A location that its children share is tied to far more coordinates than they are.
    degrees, norms = (strengths > WEAKEST_TIE).sum(1), strengths.power(2).sum(1)
    is_hub = degrees > 3 * np.median(degrees) + 2
    hubs = _largest(norms * is_hub * (is_hub.sum() <= 2 * MOST_LOCATIONS), SETS_LOCATIONS, MOST_LOCATIONS)
    structure = _planned(site, np.append(scales, hubs), hessian.ties, strengths)

    # The parents of the field's smooth part have ties too weak to find, and show only in the basis.
    factor, signs = _factor(site, structure, probes), site.signs(32, structure.parents)
    directions, is_free = factor.colour(signs), signs[0] != 0
    later = _largest(_bends(site, directions) * is_free, 2 * SETS_SCALES, MOST_SCALES - len(scales))
    setters = np.append(scales, later)
    most = MOST_DENSE if hessian.ties.shape[1] > sparsity.MOST_TIES else SMALL
    # Where the limit is reached there are more scales, and all their Hessians would be taken in vain.
    if (
        0 < len(setters) < min(size, MOST_SCALES)
        and size <= most
        and eigenbasis.is_centred(_hessians(site, setters)[1])
    ):
        return Structure(setters)
    white, is_free[later] = factor.pull(site.response(directions, structure.parents)), False
    own = (white * signs).mean(0)
    norms = ((white - own * signs) ** 2).mean(0) / np.where(own != 0, own**2, np.inf)
    is_free &= (degrees == 0) | (degrees > 2)
    shared = _largest(norms * is_free, max(SETS_LOCATIONS, 2 * np.median(norms)), MOST_LOCATIONS - len(hubs))
    parents = np.concatenate([scales, later, hubs, shared])
    has_ties = structure.ties is not None and structure.ties.shape[1] > 1
    if len(parents) > min(max(size // 10, FEW_PARENTS), size - 1) or not (
        len(scales) + len(later) or has_ties
    ):
        return None
    if degrees[np.append(later, shared)].any():
        structure = _planned(site, parents, hessian.ties, strengths)
    return structure._replace(parents=parents)


def lacks_scales(site: Site, parents: np.ndarray) -> bool:
    """Whether a coordinate that is none of these parents plainly sets scales."""
    return bool(np.delete(_bends(site, site.signs(32, parents)), parents).max() > 2 * SETS_SCALES)


def fit(site: Site, structure: Structure) -> tuple[Field, Callable[[np.ndarray], np.ndarray]] | None:
    """The map for where the chains are, and its inverse for rows. None if the field is far from Gaussian."""
    (parents, ties, plan), centre, scale = structure, site.points.mean(0), site.scale.copy()
    factor = _basis(site, structure)
    latent = np.setdiff1d(np.arange(len(centre)), parents)
    origin, count = centre[parents], max(5 * (len(parents) + 1), 24)
    some = np.resize(site.rng.permutation(len(site.points)), count)
    values = WIDER * (site.points[:, parents][some] - origin)
    values += 2 * scale[parents] * site.rng.normal(size=values.shape)
    reach, centre[parents], scale[parents] = np.sqrt((values**2).mean(0)), 0, 1

    signs = site.signs(conditional.PAIRS, parents)

    def gaussians(changes: np.ndarray) -> tuple[np.ndarray, ...]:
        def gradient(white: np.ndarray) -> np.ndarray:
            points = centre + scale * factor.colour(white)
            points[:, parents] = origin + changes
            slopes = site.gradient(points) * scale
            slopes[:, parents] = 0
            return factor.pull(slopes)

        return conditional.gaussians(gradient, signs, len(changes))

    def design(changes: np.ndarray) -> np.ndarray:
        return np.hstack([np.ones((len(changes), 1)), changes / reach])

    found = gaussians(values)
    if not np.median(found[2][:, latent]) > LEAST_TRUST:
        return None
    necks = _necks(design(values), np.log(found[1][:, latent]), site.rng) * reach
    choices = [(values, found)]
    if len(parents):
        mean, sd, trust = gaussians(far := np.vstack([necks, FAR * values[: count // 2]]))
        both = zip(found, (mean, sd, FAR_WEIGHT * trust), strict=True)
        choices.insert(0, (np.vstack([values, far]), tuple(map(np.vstack, both))))
    # The far rows are left out if they spoil the fit where the chains are.
    for (rows, known), most in zip(choices, [MOST_MISFIT / 10, MOST_MISFIT][-len(choices) :], strict=True):
        given = conditional.regressed(design(rows), min(len(parents), MOST_SCALES), *known)
        mean, sd, _ = given.at(design(values))
        misfit = np.average(((mean - found[0]) / sd) ** 2 + np.log(sd / found[1]) ** 2, 0, found[2])
        if np.median(misfit[latent]) < most and np.mean(misfit[latent]) < 10 * most:
            break
    else:
        return None
    given.scales[..., parents], given.means[..., parents] = 0, 0
    given.scales[0, 0, parents] = np.log(2) / 2  # Two equal terms make a standard deviation of 1.

    def standardised(points: np.ndarray) -> np.ndarray:
        mean, sd, _ = given.at(design(points[:, parents] - origin))
        return (factor.whiten((points - centre) / scale) - mean) / sd

    order, skew = plan and plan.order, Skew(origin, reach, np.zeros(len(parents)))
    field = Field(latent, centre, scale, parents, origin, reach, factor.basis, given, ties, order, skew)
    return field, standardised


def _necks(design: np.ndarray, log_sd: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """More rows of the parents, far down each scale that the data leave uncertain.

    Such a scale has a long tail towards 0. Chains can enter it only as far as the map's means are accurate.
    """
    slopes, rows = np.linalg.lstsq(design, log_sd)[0][1 : 1 + MOST_SCALES], [design[:0, 1:]]
    for k, both in enumerate(np.quantile(slopes, [0.1, 0.9], axis=1).T):
        if abs(slope := max(both, key=abs)) > UNCERTAIN_SCALE:
            rows.append(design[rng.permutation(len(design))[: 4 * design.shape[1]], 1:])
            rows[-1][:, k] = -rng.uniform(*NECK_DEPTHS, len(rows[-1])) / slope
    return np.vstack(rows)


def _bends(site: Site, directions: np.ndarray) -> np.ndarray:
    """How much each coordinate's gradient grows when the position moves either way along `directions`."""
    rows = site.points[site.rng.integers(len(site.points), size=len(directions))]
    offsets = 3 * STEP * site.scale * directions
    even = site.gradient(rows + offsets) + site.gradient(rows - offsets) - 2 * site.gradient(rows)
    # A child bends too, but one way at some draws and the other way at the rest.
    low, high = np.quantile(np.nan_to_num(even, posinf=0, neginf=0), [0.25, 0.75], axis=0)
    return np.maximum(np.maximum(low, -high), 0) * site.scale / (3 * STEP) ** 2


def _largest(scores: np.ndarray, least: float, count: int) -> np.ndarray:
    best = np.argsort(-scores, kind="stable")[:count]
    return best[scores[best] > least]


def _partial_correlations(precision: Any) -> Any:
    """Their sizes, with none on the diagonal."""
    diagonal = precision.diagonal()
    scale = scipy.sparse.diags_array(np.where(diagonal > 0, diagonal, np.inf) ** -0.5)
    return abs(scale @ (precision - scipy.sparse.diags_array(diagonal)) @ scale)


def _planned(site: Site, parents: np.ndarray, ties: np.ndarray, strengths: Any) -> Structure:
    """With as many of the ties as can be factorised."""
    size = len(ties)
    rows, latent = np.arange(size).repeat(ties.shape[1]), ~np.isin(np.arange(size), parents)
    strength = (strengths[rows, ties.ravel()] * latent[rows] * latent[ties.ravel()]).reshape(ties.shape) * (
        ties >= 0
    )
    # In a small block, weak ties slow no chain. In the basis they would tie its scales together.
    labels = scipy.sparse.csgraph.connected_components(_pattern(ties, strength > WEAKEST_TIE))[1]
    strength *= (np.bincount(labels)[labels] > SMALL_BLOCK)[:, None] | (strength > STRONG_TIE)
    weakest, plan = WEAKEST_TIE / 1.5, None
    while plan is None:
        kept = strength > (weakest := 1.5 * weakest)
        plan = elimination.plan(_pattern(ties, kept), site.rng)
    neighbours = -np.sort(-np.where(kept, ties, -1), 1)[:, : kept.sum(1).max()]
    return Structure(parents, np.hstack([ties[:, :1], neighbours]), plan)


def _pattern(ties: np.ndarray, kept: np.ndarray) -> Any:
    pattern = scipy.sparse.csr_array((kept[kept], (np.nonzero(kept)[0], ties[kept])), (len(ties),) * 2)
    return pattern + pattern.T


def _basis(site: Site, structure: Structure) -> Factor | eigenbasis.Eigenbasis:
    """In which the parents stay as they are."""
    parents, ties, _ = structure
    if ties is None:
        return eigenbasis.Eigenbasis(len(site.scale), *_hessians(site, parents))
    probes = site.probes(4 * (ties.shape[1] + sparsity.DENSE_TERMS) + 16, parents)
    return _factor(site, structure, probes, _own_precisions(site, parents) if ties.shape[1] > 1 else None)


def _factor(site: Site, structure: Structure, probes: Probes, own: np.ndarray | None = None) -> Factor:
    """A coordinate with enough precision of its `own` is left untied, so that its scale narrows it alone."""
    assert structure.ties is not None and structure.plan is not None
    hessian, latent = sparsity.estimate(probes, structure.ties), np.ones(len(site.scale))
    latent[structure.parents] = 0
    sparse, loadings = hessian.sparse(probes), hessian.residuals @ hessian.common
    # Where the density has no curvature at the mean, as at a kink's side, the draws' own scale will do.
    diagonal = sparse.diagonal()
    sparse += scipy.sparse.diags_array(np.where(latent * diagonal > 0.02, 0, 1 - diagonal))
    if own is not None:
        latent *= own <= OWN_SHARE * abs(diagonal)
        tied, alone = map(scipy.sparse.diags_array, (latent, sparse.diagonal()))
        sparse = tied @ (sparse - alone) @ tied + alone
    response = partial(site.response, parents=structure.parents)
    return Factor(structure.plan, sparse, loadings * latent[:, None], response)


def _own_precisions(site: Site, parents: np.ndarray) -> np.ndarray:
    """For each coordinate, the largest term that ties it to no other and follows an uncertain scale."""
    signs, found = site.signs(20, parents), np.zeros(len(site.scale))
    usual = site.response(signs, parents)
    for k in parents[:MOST_SCALES]:
        up, down = ((site.shifted(k, shift).response(signs, parents) - usual) * signs for shift in (1, -1))
        own = np.flatnonzero((np.ptp(up, 0) < 1e-2 * abs(up).min(0)) & (up[0] * down[0] < 0))
        # A term b exp(r x) changes by b (exp(r) - 1) and b (exp(-r) - 1), which give both r and b.
        own = own[abs(np.log(-up[0, own] / down[0, own])) > 2 * UNCERTAIN_SCALE / WIDER]
        found[own] = np.maximum(found[own], -1 / (1 / up[0, own] + 1 / down[0, own]))
    return found


def _hessians(site: Site, parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The other coordinates, and their Hessians as `eigenbasis` takes them."""
    latent = np.setdiff1d(np.arange(size := len(site.scale)), parents)
    sites = [site, *(site.shifted(k, STEP) for k in parents)]
    hessians = [each.response(np.eye(size)[latent], parents) for each in sites]
    return latent, np.clip(np.stack(hessians)[..., latent], -1e100, 1e100)


def is_outgrown(field: Field, points: np.ndarray) -> bool:
    """Whether the parents, in rows of draws, have left the values that the map was fitted at."""
    changes = (field.skew.at(points[:, field.parents])[0] - field.origin) / field.reach
    sizes = np.sqrt((changes**2).mean(0))
    return bool(((sizes > 1.3) | (sizes < 0.1)).any())
