"""A dense basis in which a precision stays nearly diagonal as the scales of its terms change.

A centred model has the precision A + sum_k B_k / scale_k^2. With one scale, the generalised eigenvectors of
two Hessians diagonalise it at every value. With more, each scale gets coordinates that span its own term, so
that as it tends to 0 it narrows those and no others.

`hessians` are minus those of the field: at the parents' usual values, and then after a change in each parent
that is in proportion to its spread.
"""

import numpy as np
import scipy

from jaxmc.kernels.field import Basis, Sweep

ROUNDING = 1e-4
"""Eigenvalues of a change in the precision under this share of the largest are taken for 0."""

MOST_OPPOSED = 0.2
"""A scale only stiffens or only softens. Eigenvalues of the other sign may be this share of the largest."""

LEAST_SINE = 0.4
"""A direction at a smaller angle to those of more uncertain scales is left to them."""


def is_centred(hessians: np.ndarray) -> bool:
    """Whether each parent scales one term. If not, it turns ridges, which no fixed basis can follow."""
    changes = [values for values, _ in _changes(hessians)[1]]
    return all(_opposed(values).max() < MOST_OPPOSED * abs(values).max() for values in changes)


class Eigenbasis:
    """A `Basis` on the host, for rows of `size` coordinates. It mixes the `latent` ones."""

    def __init__(self, size: int, latent: np.ndarray, hessians: np.ndarray) -> None:
        (root, changes), kept, rest = _changes(hessians), np.zeros((len(latent), 0)), np.eye(len(latent))
        for values, vectors in sorted(changes, key=lambda change: -abs(change[0]).max()):
            is_own = abs(values) > max(ROUNDING * abs(values).max(), np.quantile(_opposed(values), 0.95))
            _, sines, turn = np.linalg.svd(rest.T @ vectors[:, is_own], full_matrices=False)
            new = turn[sines > LEAST_SINE].T
            new = vectors[:, is_own] @ new @ np.linalg.eigh(new.T * values[is_own] @ new).eigenvectors
            kept, rest = np.hstack([kept, new]), rest @ scipy.linalg.null_space(new.T @ rest)
        self._latent, self._root = latent, root @ np.linalg.inv(np.hstack([kept, rest])).T
        none = np.zeros((0, 0), np.int32)
        sweep, tail = Sweep(none, none, none.astype(float)), latent.astype(np.int32)
        self.basis = Basis(np.zeros((size, 0)), np.ones(0), np.ones(size), tail, self._root, sweep)

    def colour(self, white: np.ndarray) -> np.ndarray:
        """From white coordinates to the field's."""
        return self._times(white, self._root.T)

    def pull(self, gradients: np.ndarray) -> np.ndarray:
        """Gradients in white coordinates."""
        return self._times(gradients, self._root)

    def whiten(self, rows: np.ndarray) -> np.ndarray:
        """Undo `colour`."""
        return self._times(rows, np.linalg.inv(self._root).T)

    def _times(self, rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        product = rows.copy()
        product[:, self._latent] = rows[:, self._latent] @ matrix
        return product


def _changes(hessians: np.ndarray) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
    """A root of the usual covariance, and the eigenvalues and eigenvectors of each change that it whitens."""
    usual, *others = (hessians + hessians.mT) / 2
    curvatures, vectors = np.linalg.eigh(usual)
    root = vectors / np.sqrt(abs(curvatures) + 1e-12)
    return root, [np.linalg.eigh(root.T @ (each - usual) @ root) for each in others]


def _opposed(values: np.ndarray) -> np.ndarray:
    """The sizes of those with the lesser sign, and 0 for the rest."""
    return abs(values) * (values * values.sum() < 0)
