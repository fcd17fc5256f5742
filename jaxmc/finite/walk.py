"""Simulation, at O(1) a step, from alias tables."""

from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant
from jaxmc.base.memory import check_fits
from jaxmc.base.module import Array, Module, PyTree, static
from jaxmc.core.kernel import Kernel
from jaxmc.core.noise import Noise, scramble, step_key
from jaxmc.core.state import Info, State
from jaxmc.finite import stochastic
from jaxmc.finite.backend import on_host
from jaxmc.finite.base import Chain
from jaxmc.finite.sparse import Sparse

BLOCK = 2**14
"""Random numbers are drawn for about this many steps at once: enough to be fast, and still in cache."""

_SLOT = 2**32


class Table(Module):
    """Walker's alias tables for some rows. A row's slots are equally likely, and each has two outcomes.

    Attributes:
        first: Where each row's slots begin, and where the last row's end. None if each has `width`.
        slots: For each slot, a threshold for 32 random bits, the outcome below it, and the other outcome.
    """

    first: Array
    slots: Array
    width: int = static(default=0)

    def draw(self, row: Array, bits: Array) -> Array:
        """An outcome of each `row`, from two words of `bits` on the first axis."""
        if self.first is None:
            size = np.uint32(self.width)
            place = row.astype(jnp.uint32) * size + jax.lax.rem(bits[0], size)
        else:
            first, end = (self.first.at[index].get(mode="clip") for index in (row, row + 1))
            place = first + jax.lax.rem(bits[0], end - first)
        slot = self.slots.at[place].get(mode="clip")
        return jnp.where(bits[1] < slot[..., 0], slot[..., 1], slot[..., 2]).astype(jnp.int32)


class Walk(Kernel):
    """A finite chain as `run` steps it. Positions are state indices, and -1 stands for an undefined one."""

    table: Table
    size: int = static()

    decides: ClassVar[bool] = True

    @property
    def num_words(self) -> int:
        """Random words for a step. A restart passes through the hub, so it draws twice."""
        return 2 if self.table.first is None else 2 * (len(self.table.first) - self.size)

    def follow(self, index: Array, bits: Array) -> Array:
        """The next state."""
        later = self.table.draw(index, bits[:2])
        if self.num_words > 2:
            later = jnp.where(
                later == self.size, self.table.draw(jnp.full_like(later, self.size), bits[2:]), later
            )
        return jnp.where((index >= 0) & (index < self.size), later, -1)

    def evaluate(self, free: PyTree) -> State:
        return state_at(free, self.size)

    def draw(self, key: jax.Array, state: State) -> Noise:
        return Noise(jax.random.bits(key, (*state.log_density.shape, self.num_words), jnp.uint32))

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        return _moved(state, self.follow(state.position, noise.own), self.size)


def simulate(chain: Chain, start: Any, *, key: jax.Array, num_steps: int, num_chains: int = 1) -> jax.Array:
    """Paths of state indices, shaped (chain, step), from a state or a distribution.

    As with `run`, the first column is the state after one step. `label` turns indices into labels.
    """
    words, num_steps = arguments.key_words(key), arguments.count("num_steps", num_steps)
    num_chains = arguments.count("num_chains", num_chains)
    check_fits("These paths", 12 * num_steps * num_chains, "Use jaxmc.run with thin= or record=.")
    return _simulate(_walk(chain), _starts(chain, start, num_chains), words, num_steps, num_chains)


def first_states(chain: Chain, start: Any, key: jax.Array, num_chains: int) -> Array:
    """A state index for each chain, from a state or a distribution."""
    starts = _starts(chain, start, num_chains)
    if not isinstance(starts, Table):
        return starts
    bits = jax.random.bits(key, (2, num_chains), jnp.uint32)
    return jax.tree.map(jnp.asarray, starts).draw(jnp.zeros(num_chains, jnp.int32), bits)


def _starts(chain: Chain, start: Any, num_chains: int) -> Any:
    """Indices, or a table to draw them from."""
    if chain._labels.is_one(start):
        return namespace(start).full(num_chains, chain.index(start), np.int32)
    return _dense_table(stochastic.distribution("start", start, chain._labels)[None])


def paths_from(chain: Chain, starts: np.ndarray, key: jax.Array, num_steps: int) -> jax.Array:
    """A path from each of some state indices."""
    return _simulate(_walk(chain), starts.astype(np.int32), arguments.key_words(key), num_steps, len(starts))


def prepare(chain: Chain, positions: Any) -> tuple[Kernel, Array]:
    """The chain with its alias tables built, for `run`."""
    return _walk(chain), _indices(chain, positions)


def init(chain: Chain, position: Any) -> State:
    """The state of one chain, as a kernel. Here a number is always an index, and any other label a label."""
    return state_at(jnp.asarray(_indices(chain, position)), chain.num_states)


def evaluate(chain: Chain, free: Array) -> State:
    """The state at an index."""
    return init(chain, free)


def step(chain: Chain, state: State, key: jax.Array) -> tuple[State, Info]:
    """Move one chain once. This costs O(states) on a dense chain, where `run` and `simulate` cost O(1)."""
    if isinstance(chain._rows, Sparse):
        return jax.tree.map(jnp.asarray, _walk(chain)).step(state, key)
    row = jnp.asarray(chain._rows)[state.position]
    later = jax.random.categorical(key, jnp.log(row), mode="high")
    return _moved(state, jnp.where(jnp.isfinite(state.log_density + row[0]), later, -1), chain.num_states)


def state_at(index: Array, size: int) -> State:
    """A chain's log density only says whether an index is a state: it is 0 or -inf."""
    if not jnp.issubdtype(index.dtype, jnp.integer) or index.ndim:
        raise TypeError(
            f"A chain's position must be one state, but has dtype {index.dtype} and shape {index.shape}."
        )
    known = (index == (narrow := index.astype(jnp.int32))) & (narrow >= 0) & (narrow < size)
    return State(jnp.where(known, narrow, -1), jnp.where(known, 0, -jnp.inf).astype(jnp.float32))


def _moved(state: State, later: Array, size: int) -> tuple[State, Info]:
    moved = state_at(later, size)
    return moved, Info(
        jnp.float32(1), later != state.position, jnp.asarray(False), -moved.log_density, jnp.int32(0)
    )


def _indices(chain: Chain, positions: Any) -> Array:
    if is_traced(positions):
        return jnp.asarray(positions)
    numbers = isinstance(positions, jax.Array) or np.asarray(positions, object).ndim < 2
    if numbers and np.asarray(positions).dtype.kind in "iu" and not isinstance(positions, tuple):
        return chain._labels.counting().index(np.asarray(positions))
    return np.asarray(chain.index(positions))


@partial(jax.jit, static_argnums=(3, 4))
def _simulate(walk: Walk, starts: Any, words: jax.Array, num_steps: int, num_chains: int) -> jax.Array:
    words, length = scramble(words), min(max(BLOCK // num_chains, 1), num_steps)

    def block(index: Array, number: Array) -> tuple[Array, Array]:
        bits = jax.random.bits(step_key(words, number), (length, walk.num_words, num_chains), jnp.uint32)
        return jax.lax.scan(lambda index, bits: (walk.follow(index, bits),) * 2, index, bits)

    if isinstance(starts, Table):
        bits = jax.random.bits(step_key(words, 0), (2, num_chains), jnp.uint32)
        starts = starts.draw(jnp.zeros(num_chains, jnp.int32), bits)
    _, paths = jax.lax.scan(block, starts, 1 + jnp.arange(-(-num_steps // length)))
    return paths.reshape(-1, num_chains)[:num_steps].T


def _walk(chain: Chain) -> Walk:
    def tabulate() -> Table:
        if not isinstance(chain._rows, Sparse):
            return _dense_table(chain._dense("Simulation", 12))
        matrix = chain._rows.with_hub
        return Table(matrix.indptr.astype(np.uint32), _slots(matrix.indptr, matrix.indices, matrix.data))

    return Walk(jnp.zeros_like, chain._once("table", tabulate), chain.num_states)


def _dense_table(rows: Array) -> Table:
    """With a slot for every entry, so that its shape is known under a trace."""
    rows = constant(rows)
    if not is_traced(rows):
        return Table(None, _dense_slots(rows), rows.shape[1])
    shape = jax.ShapeDtypeStruct((rows.size, 3), jnp.uint32)
    return Table(None, on_host(_dense_slots, shape, rows), rows.shape[1])


def _dense_slots(rows: Any) -> np.ndarray:
    rows, size = np.asarray(rows, float), rows.shape[-1]
    broken, flat = np.isnan(rows).ravel(), np.nan_to_num(rows, nan=1 / size).ravel()
    outcomes = np.where(broken, -1, np.arange(flat.size, dtype=np.int32) % size)
    return _slots(np.arange(0, flat.size + 1, size), outcomes, flat).reshape(*rows.shape[:-2], -1, 3)


def _slots(first: np.ndarray, outcomes: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Alias tables for all rows in one sweep. Whole numbers keep an impossible outcome impossible.

    Laid end to end, the shortfalls of the light slots exactly cover the surpluses of the heavy ones. A light
    slot is filled by the heavy one at the start of its shortfall, and a heavy slot that gave too much by the
    next heavy one.
    """
    degree = np.diff(first).astype(np.int64)
    scale = degree * _SLOT / np.add.reduceat(chances, first[:-1])
    weight = np.rint(chances * np.repeat(scale, degree)).astype(np.int64)
    largest = np.flatnonzero(weight == np.repeat(np.maximum.reduceat(weight, first[:-1]), degree))
    weight[largest[np.searchsorted(largest, first[:-1])]] += degree * _SLOT - np.add.reduceat(
        weight, first[:-1]
    )

    light, heavy = np.flatnonzero(weight < _SLOT), np.flatnonzero(weight > _SLOT)
    needed, offered = np.cumsum(_SLOT - weight[light]), np.cumsum(weight[heavy] - _SLOT)
    alias = np.arange(len(weight))
    alias[light] = heavy[np.searchsorted(offered, needed - (_SLOT - weight[light]), "right")]
    excess = needed[np.searchsorted(needed, offered)] - offered
    weight[heavy] = _SLOT - excess
    alias[heavy[excess > 0]] = heavy[1:][excess[:-1] > 0]
    slots = np.empty((len(weight), 3), np.uint32)
    slots[:, 0], slots[:, 1], slots[:, 2] = np.minimum(weight, _SLOT - 1), outcomes, outcomes[alias]
    return slots
