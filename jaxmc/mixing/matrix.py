"""The exact transition matrix of a discrete kernel."""

import functools
import itertools
import math
import operator
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxmc.base.arguments import is_traced, tree_size
from jaxmc.base.arrays import constant, flatten_chains
from jaxmc.base.host import is_tracing
from jaxmc.base.memory import check_fits
from jaxmc.base.module import Array, Module, PyTree
from jaxmc.core.composite import no_density
from jaxmc.core.kernel import Kernel, is_users
from jaxmc.core.noise import step_key
from jaxmc.core.run import with_chain_axis
from jaxmc.core.state import State
from jaxmc.core.tracing import trial
from jaxmc.finite.chain import MarkovChain
from jaxmc.functions.callbacks import as_words, read_on_host
from jaxmc.functions.precision import snapshot
from jaxmc.functions.program import apply, compiled, indexes, traced
from jaxmc.functions.user_code import call
from jaxmc.kernels.compositions import Mixture, Sequential
from jaxmc.kernels.discrete import SiteKernel
from jaxmc.kernels.gibbs import ExactDraw
from jaxmc.kernels.metropolis_hastings import MetropolisHastings
from jaxmc.mixing.coupling import check_separable
from jaxmc.mixing.lookup import Tabulated
from jaxmc.mixing.outcomes import outcomes

MOST_DENSE = 4096
"""Beyond this many states, the matrix is sparse."""

MOST_SHUFFLED = 6
"""The most parts in a random order. Every order is multiplied out."""

CHECKED_STEPS, FALSE_ALARM = 50_000, 1e-9
"""Steps of the kernel itself that the matrix is compared with, and the probability that a right one fails."""

LEAST_TABULATED = 512
"""From this many states, moves look the log density up in a table, so that each value is computed once."""

_SMALLER = "Use a smaller space, or one move for each step."


class _LeavesSpaceError(ValueError):
    """The kernel can move to a position that is not listed."""


def transition_matrix(kernel: Kernel, space: PyTree) -> MarkovChain:
    """One step of `kernel`, as a finite chain. It is differentiable in the kernel's parameters.

    Args:
        kernel: A discrete kernel, or a composition of them.
        space: Every position, stacked on a leading axis. Those with no mass are left out, except under jit.

    A state's label is its position if that is one number, and otherwise the tuple of its entries.

    Example:
        >>> kernel = jaxmc.BitFlip(lambda bits: jnp.log(3.0) * bits.sum())
        >>> jaxmc.transition_matrix(kernel, np.array([[0], [1]])).stationary().round(3)
        array([0.25, 0.75])
    """
    check_separable(kernel)
    if is_traced(space):
        raise TypeError("space must be known, since it sets the shape of the matrix. Make it with NumPy.")
    given = jax.tree.map(np.asarray, space, is_leaf=lambda node: isinstance(node, list | range))
    given = with_chain_axis(given)
    space = kernel.as_arrays("space", given)
    if is_tracing() and is_traced((kernel, values := jax.jit(jax.vmap(kernel.free_log_density))(space))):
        kernel, space = snapshot(kernel, floats=False, integers=False), _support(space, constant(values))
        return MarkovChain(_Listing(kernel, space, traced=True).matrix(kernel, (), space), _labels(space))
    with jax.enable_x64(True):
        return _known(snapshot(kernel, integers=False), kernel.as_arrays("space", given))


def _known(kernel: Kernel, given: PyTree) -> MarkovChain:
    """For a kernel that holds no traced value."""
    # As one program: run as it is, a log density would compile each of its operations apart.
    log_densities = traced(jax.vmap(kernel.free_log_density), given)[0]
    values = constant(apply(log_densities, given))
    space, matrix = _support(given, values), None
    if indexes(log_densities):
        trial(kernel, _row(space, 0), None).check_indices(kernel, space, None)
    if len(values) >= LEAST_TABULATED and not (kernel.transformed or _is_described_by_user(kernel)):
        tabulated = kernel.replace(log_density=Tabulated.of(given, values))
        with suppress(_LeavesSpaceError):  # Only the log density itself knows whether there is mass there.
            matrix = _Listing(tabulated, space, traced=False).matrix(tabulated, (), space)
    if matrix is None:
        listing = _Listing(kernel, space, traced=False)
        matrix = listing.matrix(kernel, (), space)
        if _is_described_by_user(kernel):
            listing.compare(matrix)
    chain = MarkovChain(matrix.astype(values.dtype), _labels(space))
    return chain._as_dense("transition_matrix") if chain.num_states <= MOST_DENSE else chain


def _support(space: PyTree, log_densities: Array) -> PyTree:
    """The positions that have mass, or all if that is not known yet."""
    if is_traced(log_densities):
        return space
    if not np.isfinite(log_densities).any():
        raise ValueError("log_density is not finite anywhere in space.")
    return _row(space, np.isfinite(log_densities))


def _is_described_by_user(kernel: Kernel) -> bool:
    """Whether its transitions are listed from what the user says of its moves, which may be wrong."""
    return (
        is_users(kernel)
        or isinstance(kernel, MetropolisHastings | ExactDraw)
        or any(map(_is_described_by_user, getattr(kernel, "parts", ())))
    )


def _labels(space: PyTree) -> list[Any]:
    return [row[0] if len(row) == 1 else tuple(row) for row in flatten_chains(space).tolist()]


class _Listing:
    """A space in which matrices are built: SciPy's if all is known, and JAX's under a transformation."""

    def __init__(self, kernel: Kernel, space: PyTree, traced: bool) -> None:
        self.kernel, self.space, self.traced = kernel, space, traced
        self.known, self.rows = np.unique(_codes(space), return_index=True)
        self.size = len(jax.tree.leaves(space)[0])
        if len(self.known) < self.size:
            repeats = self.size - len(self.known)
            raise ValueError(f"space must list each position once, but holds {repeats} repeats.")

    def matrix(self, kernel: Kernel, path: tuple[int, ...], block: PyTree) -> Any:
        """Of the part that `path` leads to, which moves `block` of the space."""
        if isinstance(kernel, Sequential):
            parts = enumerate(kernel.parts)
            matrices = [self.matrix(part, (*path, k), kernel.block(k, block)) for k, part in parts]
            return self._composed(kernel, matrices)
        block = _row(block, np.unique(_codes(block), return_index=True)[1])
        swept = isinstance(kernel, SiteKernel) and not kernel.num_moves
        sites = np.arange(flatten_chains(block).shape[1])
        if self.traced or _holds_functions(self.kernel):
            listed = compiled(functools.partial(_outcomes, path, self.kernel))
        else:  # Nothing in it can have changed unseen, so it need not be traced again.
            listed = functools.partial(_compiled_outcomes, path, self.kernel)
        if not swept:
            return self._product([self._assemble(listed, sites, block)] * getattr(kernel, "num_moves", 1))
        return self._product([self._assemble(listed, site, block) for site in sites[:, None]])

    def compare(self, matrix: Any) -> None:
        """Raise unless the kernel's own steps follow `matrix`."""
        rng = np.random.default_rng(0)
        rows = rng.integers(self.size, size=CHECKED_STEPS)

        def step(index: Array, position: PyTree) -> PyTree:
            # Each chain draws for itself. Those of a `run` would share a mixture's choice.
            state, key = self.kernel.init(position), step_key(jnp.zeros(2, jnp.uint32), index)
            return self.kernel.move(state, self.kernel.draw(key, state))[0].position

        columns = self._find(compiled(jax.vmap(step))(np.arange(len(rows)), _row(self.space, rows)))
        matrix = scipy.sparse.csr_array(matrix.sorted_indices())
        # Where each outcome falls in its row's distribution function is a uniform number.
        totals = scipy.sparse.csr_array((np.cumsum(matrix.data), matrix.indices, matrix.indptr), matrix.shape)
        places = np.sort(totals[rows, columns] - rng.random(len(rows)) * matrix[rows, columns] - rows)
        error = abs(places - np.linspace(0, 1, len(rows))).max()
        if not (error < math.sqrt(math.log(2 / FALSE_ALARM) / 2 / len(rows)) and (columns >= 0).all()):
            raise ValueError(
                "The kernel's own steps do not follow the listed transitions. Check that log_proposal is the "
                "normalised distribution of proposal, that exact draws follow their conditionals, "
                "and that space is whole."
            )

    def _composed(self, kernel: Any, parts: list[Any]) -> Any:
        if isinstance(kernel, Mixture):
            shares = kernel.weights / kernel.weights.sum()
            return sum(part * share for part, share in zip(parts, shares, strict=True))
        if kernel.order == "fixed":
            return self._product(parts)
        if len(parts) > MOST_SHUFFLED:
            raise ValueError(f"A random order of over {MOST_SHUFFLED} parts has too many orders to list.")
        return sum(map(self._product, itertools.permutations(parts))) / math.factorial(len(parts))

    def _assemble(self, listed: Any, sites: Array, block: PyTree) -> Any:
        positions, chances = listed(sites, block, self.space)
        positions = jax.tree.map(lambda leaf: constant(jax.lax.collapse(leaf, 0, 2)), positions)
        rows, chances = np.arange(self.size).repeat(chances.shape[1]), chances.ravel()
        if is_traced(positions):
            shape = jax.ShapeDtypeStruct(rows.shape, np.int32)
            dtypes = jax.tree.map(lambda leaf: leaf.dtype, positions)
            columns = jax.pure_callback(
                lambda words: self._find(jax.tree.map(read_on_host, words, dtypes)),
                shape,
                jax.tree.map(as_words, positions),
                vmap_method="sequential",
            )
        else:
            columns = self._find(positions)
            if (lost := np.flatnonzero((columns < 0) & (constant(chances) > 0))).size:
                raise _LeavesSpaceError(
                    f"The kernel can move from {_row(self.space, rows[lost[0]])} to "
                    f"{_row(positions, lost[0])}, which is not in space. "
                    "List it, or give it a log density of -inf."
                )
        if self.traced:
            chances = jnp.where((columns < 0) & (chances > 0), jnp.nan, chances)
            return jnp.zeros((self.size, self.size), chances.dtype).at[rows, columns].add(chances)
        entries = np.asarray(chances, float), (rows, np.maximum(columns, 0))
        return scipy.sparse.csr_array(entries, (self.size, self.size))

    def _find(self, positions: PyTree) -> np.ndarray:
        """The row of each position, or -1."""
        codes = _codes(positions)
        places = np.minimum(np.searchsorted(self.known, codes), self.size - 1)
        return np.where(self.known[places] == codes, self.rows[places], -1).astype(np.int32)

    def _product(self, matrices: Any) -> Any:
        def times(first: Any, second: Any) -> Any:
            entries = min(first.nnz * int(np.diff(second.indptr).max()), self.size**2)
            check_fits("The transition matrix", 48 * entries, _SMALLER)
            return first @ second

        with jax.default_matmul_precision("highest"):
            return functools.reduce(operator.matmul if self.traced else times, matrices)


def _outcomes(path: tuple[int, ...], kernel: Kernel, sites: Array, block: PyTree, space: PyTree) -> Any:
    """From each position of `space`, those of the part that `path` leads to."""

    def within(kernel: Any, state: State, path: tuple[int, ...]) -> Any:
        if not path:
            return outcomes(kernel, state, sites, block)
        part, start = kernel.open(path[0], state)
        positions, chances = within(part, start, path[1:])
        leave = jax.vmap(lambda position: kernel.leave(path[0], state, State(position, 0.0)).position)
        return leave(positions), chances

    found = jax.vmap(lambda position: within(kernel, kernel.init(position), path))(space)
    check_fits("Listing every transition", 64 * tree_size(found), _SMALLER)
    return found


@functools.partial(jax.jit, static_argnums=0)
def _compiled_outcomes(path: tuple[int, ...], *given: Any) -> Any:
    return call(functools.partial(_outcomes, path), *given)


def _holds_functions(node: Any) -> bool:
    """Whether any part of a kernel is a user's code."""
    if isinstance(node, Module) and type(node).__module__.startswith("jaxmc."):
        return any(
            map(_holds_functions, jax.tree.leaves(vars(node), lambda x: callable(x) or isinstance(x, Module)))
        )
    return isinstance(node, Module) or (callable(node) and node is not no_density)


def _row(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _codes(positions: PyTree) -> np.ndarray:
    """A string of bytes for each position. Adding zero makes -0.0 equal to it."""
    rows = np.ascontiguousarray(flatten_chains(jax.device_get(positions)), np.float64) + 0.0
    return rows.view(f"S{8 * rows.shape[1]}")[:, 0]
