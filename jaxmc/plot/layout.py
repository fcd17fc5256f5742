"""Where to put the states of a graph."""

import numpy as np
import scipy
from scipy.spatial.distance import pdist, squareform

RING = 6
"""Up to this many states go round a circle, where no arrow passes through a third state."""

ROOM = 0.6
"""The least distance between two states, in links."""

SWEEPS = 300
"""Iterations of stress majorisation. A lattice of 200 states has straightened by then."""


def layout(linked: np.ndarray) -> np.ndarray:
    """Points whose distances resemble the numbers of links between their states."""
    size = len(linked)
    hops = scipy.sparse.csgraph.shortest_path(linked.astype(float), directed=False, unweighted=True)
    # Where most states are linked to most, there is no shape to find.
    if size <= RING or np.mean(hops <= 1) > 0.6:
        angles = np.pi * (1 / 2 + (size % 2 == 0) / size) - 2 * np.pi * np.arange(size) / size
        return np.stack([np.cos(angles), np.sin(angles)], 1)
    hops[np.isinf(hops)] = hops[np.isfinite(hops)].max() / 2 + 1.5  # Separate parts lie side by side.
    centring = np.eye(size) - 1 / size
    values, vectors = np.linalg.eigh(-centring @ hops**2 @ centring / 2)
    # Classical scaling puts states with the same neighbours at one point, where they would stay.
    jitter = np.random.default_rng(0).normal(0, 0.1, (size, 2))
    points = vectors[:, :-3:-1] * abs(values[:-3:-1]) ** 0.5 + jitter
    weights = squareform(squareform(hops) ** -2.0)
    inverse = np.linalg.pinv(_laplacian(weights))
    for _ in range(SWEEPS):
        points = inverse @ (_laplacian(weights * hops * squareform(1 / pdist(points))) @ points)
    # A straight row would leave its states tiny, so it is wound round most of a circle.
    if np.ptp(points[:, 1]) < 0.1 * np.ptp(points[:, 0]):
        along = (points[:, 0] - points[:, 0].min()) / np.ptp(points[:, 0])
        along = along if along[0] < along[-1] else 1 - along
        angles, radius = np.pi * (1.35 - 1.7 * along), np.ptp(points[:, 0]) / (1.7 * np.pi) + points[:, 1]
        return radius[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    for _ in range(SWEEPS):  # States with the same neighbours would otherwise overlap.
        overlaps = np.maximum(ROOM / pdist(points) - 1, 0)
        points = points + _laplacian(squareform(overlaps)) @ points / 4
    return points


def _laplacian(weights: np.ndarray) -> np.ndarray:
    return np.diag(weights.sum(1)) - weights
