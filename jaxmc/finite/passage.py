"""Where a chain gets to, and how long it takes."""

from typing import Any

import jax
import numpy as np

from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant
from jaxmc.base.memory import check_fits
from jaxmc.base.module import Array
from jaxmc.finite import elimination
from jaxmc.finite.backend import defined, divide, dot, numerical, put, reciprocal
from jaxmc.finite.balance import reverse
from jaxmc.finite.base import Chain
from jaxmc.finite.equilibrium import class_masses, stationary
from jaxmc.finite.stopping import Stopping
from jaxmc.finite.structure import is_irreducible


def hitting_probability(chain: Chain, target: Any, *, avoid: Any = None) -> Array:
    """From each state, the probability of ever reaching `target`, and of doing so before `avoid` if given.

    Each is a state, a list of states, or a boolean mask.
    """
    target, factor = state_set(chain, "target", target)
    stop = target
    if avoid is not None:
        avoid, known = state_set(chain, "avoid", avoid)
        apart = defined(
            ~(avoid & target).any(), lambda: ValueError("The two sets of states must not overlap.")
        )
        stop, factor = target | avoid, factor * known * apart
    return chain._answer(Stopping(chain, stop).chances(target[:, None])[:, 0], factor)


def committor(chain: Chain, source: Any, target: Any, *, forward: bool = True) -> Array:
    """From each state, the probability of reaching `target` before `source`.

    With `forward=False`, the probability that the stationary chain was last in `source` and not in `target`.
    """
    if forward:
        return hitting_probability(chain, target, avoid=source)
    return hitting_probability(reverse(chain), source, avoid=target)


def hitting_time(chain: Chain, target: Any) -> Array:
    """From each state, the mean time to reach `target`: 0 in it, inf if it may never come."""
    target, factor = state_set(chain, "target", target)
    stopping = Stopping(chain, target)
    times = stopping.accumulate(np.ones(chain.num_states))
    return chain._answer(namespace(times).where(stopping.doomed, np.inf, times), factor * chain.lag)


def return_time(chain: Chain) -> Array:
    """For each state, the mean time to come back to it: inf for a transient state."""
    return chain._answer(reciprocal(class_masses(chain, exact_logs=False).mass), chain.lag)


def mean_first_passage(chain: Chain) -> Array:
    """The matrix of hitting times from each state (row) to each state (column). Its diagonal is 0."""
    chain = chain._as_dense("mean_first_passage")
    matrix = chain._rows
    if not is_traced(matrix) and is_irreducible(chain):
        # The usual formula is many times faster. It is kept if its differences cancel few digits.
        with np.errstate(all="ignore"):
            law, (visits, times) = _around_heaviest(chain)
            gained, lost = times[:, None] + visits.diagonal() / law, times + visits / law
            if (lost < (1 - 1e-3) * gained).sum() == len(law) * (len(law) - 1) and np.isfinite(gained).all():
                return put((gained - lost) * chain.lag, np.diag_indices(len(law)), 0)
    return chain._answer(_all_times(matrix, np.ones(len(matrix), matrix.dtype)), chain.lag)


def kemeny(chain: Chain) -> Array:
    """The mean time to reach a state drawn from the stationary distribution. It is the same from any
    recurrent one."""
    chain = chain._as_dense("kemeny")
    law, (visits, times) = _around_heaviest(chain)
    xp = namespace(law)
    # The trace of the group inverse. Transient states add to it, and are never visited again.
    return (xp.where(chain._classes.closed, visits.diagonal(), 0).sum() - dot(law, times)) * chain.lag


def fundamental_matrix(chain: Chain) -> Array:
    """For an irreducible chain, (I - P + 1 π)⁻¹. For one with transient states, (I - Q)⁻¹ among those.

    The second holds the mean number of visits to each transient state from each. Under jit and vmap the
    chain must be irreducible: use `expected_visits` for the second.
    """
    chain = chain._as_dense("fundamental_matrix")
    closed = chain._classes.closed
    if not is_traced(closed) and not closed.all():
        return expected_visits(chain, closed)[np.ix_(~closed, ~closed)]
    law, (visits, times) = _around_heaviest(chain)
    deviation = visits - times[:, None] * law
    deviation += law - elimination.product(deviation.T, law)
    return deviation * defined(closed.all(), ValueError)


def expected_visits(chain: Chain, target: Any) -> Array:
    """The mean number of visits to each state (column) from each (row) before the chain reaches `target`.

    The start counts as a visit. It is an error if `target` may never be reached.
    """
    chain = chain._as_dense("expected_visits")
    target, factor = state_set(chain, "target", target)
    stopping = Stopping(chain, target)
    factor = factor * _always_ends(chain, stopping, "target")
    return chain._answer(stopping.visits(), factor)


def absorption_probabilities(chain: Chain, absorbing: Any = None) -> Array:
    """From each transient state (row), the probability of ending in each closed class (column).

    Rows follow `transient_states`, and columns `closed_classes`. A list of `absorbing` states fixes the
    shape, as jit and vmap need: the columns are then those states, and the rows all the others.
    """
    stop, label, columns = _ends(chain, absorbing)
    check_fits(
        "absorption_probabilities", 40 * len(stop) * len(columns), "Use hitting_probability for one target."
    )
    stopping = Stopping(chain, stop)
    return chain._answer(stopping.chances(label[:, None] == columns)[~stop])


def absorption_time(chain: Chain, absorbing: Any = None) -> Array:
    """From each transient state, the mean time to enter a closed class, or `absorbing`."""
    stop, _, _ = _ends(chain, absorbing)
    return hitting_time(chain, stop)[~stop]


def state_set(chain: Chain, name: str, states: Any) -> tuple[Array, Array]:
    """A mask of at least one state, and a factor from `defined`."""
    mask = chain._labels.mask(name, states)
    return mask, defined(mask.any(), lambda: ValueError(f"{name} must hold at least one state."))


def _always_ends(chain: Chain, stopping: Stopping, name: str) -> Array:
    def error() -> Exception:
        return ValueError(
            f"From state {chain.states[stopping.doomed.argmax()]!r}, {name} may never be reached."
        )

    return defined(~stopping.doomed.any(), error)


def _ends(chain: Chain, absorbing: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where the chain stops, a group for each state, and the groups to report."""
    if absorbing is None:
        label, closed, root = chain._known_classes("this result", "Name the states with absorbing=.")
        return closed, label, np.sort(label[root])
    if is_traced(absorbing):
        raise TypeError("absorbing sets the shape of the result, so it cannot be traced by JAX.")
    stop = state_set(chain, "absorbing", absorbing)[0]
    is_mask = np.asarray(absorbing, object).size == len(stop) > stop.sum()
    return stop, np.arange(len(stop)), np.flatnonzero(stop) if is_mask else np.ravel(chain.index(absorbing))


def _around_heaviest(chain: Chain) -> tuple[Array, tuple[Array, Array]]:
    """The stationary distribution, and the visits and time before reaching its heaviest state.

    From that state, subtracting their stationary means loses few digits.
    """
    law = stationary(chain)
    heaviest = np.arange(len(law)) == constant(law).argmax()
    visits = Stopping(chain, heaviest).visits()
    return law, (visits, visits.sum(1))


@numerical()
def _all_times(rates: Array, holding: Array) -> Array:
    """Hitting times in a chain whose steps take `holding` on average, in O(n³) and with no subtraction.

    Each half of the states is solved as the chain that is watched only there. The other half then needs only
    where and when it enters.
    """
    xp, size = namespace(rates), len(rates)
    if size <= 2:
        out = xp.diag(rates[:, ::-1])
        finite = (out > 0) & (holding < np.inf)
        times = xp.where(finite, divide(xp.where(finite, holding, 0), xp.where(finite, out, 1)), np.inf)
        return xp.where(np.eye(size, dtype=bool), 0, times[:, None])
    half = size // 2

    def into_last_half(rates: Array, holding: Array) -> Array:
        packed = elimination.factor(rates[:half, :half], rates[:half, half:].sum(1))
        entry = elimination.solve(packed, rates[:half, half:])
        delay = elimination.accumulate(packed, holding[:half])
        within = _all_times(
            rates[half:, half:] + elimination.average(rates[half:, :half], entry),
            holding[half:] + elimination.average(rates[half:, :half], delay),
        )
        return xp.concatenate([delay[:, None] + elimination.average(entry, within), within])

    both = (rates, rates[::-1, ::-1]), (holding, holding[::-1])
    last, first = (
        jax.vmap(into_last_half)(*map(xp.stack, both)) if xp is not np else map(into_last_half, *both)
    )
    return xp.concatenate([first[::-1, ::-1][:, :half], last], 1)
