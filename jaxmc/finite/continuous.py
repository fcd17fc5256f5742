"""`ContinuousChain`: a Markov chain in continuous time."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self, Unpack

import jax
import numpy as np
import scipy

from jaxmc.base import arguments
from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant
from jaxmc.base.host import serial_blas
from jaxmc.base.jaxprs import get_opaque_trace_state
from jaxmc.base.module import Array, Module, static
from jaxmc.finite import display, evolution, exponential, jumps, rate_fitting, rates, stochastic, tables
from jaxmc.finite.backend import defined, fresh
from jaxmc.finite.chain import MarkovChain
from jaxmc.finite.flux import ReactiveFlux
from jaxmc.finite.labels import Labelled, Labels
from jaxmc.finite.metastable import MetastableSets, with_coarse_change
from jaxmc.finite.sequences import Layout, read
from jaxmc.finite.sources import dense_if_small
from jaxmc.finite.sparse import Sparse, check_dense, is_sparse


def _shared(method: Callable[..., Any], timed: bool = False) -> Callable[..., Any]:
    """A method that the uniformised chain answers. If it gives a time, steps are converted to that."""

    @functools.wraps(method)
    def call(chain: "ContinuousChain", *args: Any, **options: Any) -> Any:
        discrete, clock = chain._uniformised()
        found = method(discrete, *args, **options)
        with np.errstate(over="ignore"):
            return found / clock if timed else found

    return call


class ContinuousChain(Module, Labelled):
    """A Markov chain on finitely many states in continuous time. It is a frozen pytree.

    Precision, labels, and jit, vmap and grad are as for `MarkovChain`. Answers depend only on the rates off
    the diagonal, and keep their relative accuracy however stiff those are. The methods are uniformisation
    (Jensen, 1953) and elimination with no subtraction (Grassmann, Taksar and Heyman, 1985).

    Args:
        generator: Row i holds the rates of the jumps from state i, and minus their sum on the diagonal: an
            array, nested lists, a pandas table, or a SciPy sparse matrix, which stays sparse.
        states: Labels, which then name states everywhere. By default a table's index, or 0, 1, 2, ...

    Example:
        >>> machine = jaxmc.ContinuousChain([[-1, 1], [3, -3]], ["up", "down"])
        >>> machine.stationary().tolist(), machine.hitting_time("down").tolist()
        ([0.75, 0.25], [1.0, 0.0])
    """

    _stored: Any
    _labels: Labels = static()
    _rounding: float = static()

    def __init__(self, generator: Any, states: Iterable[Hashable] | None = None) -> None:
        self._adopt(*rates.off_diagonal("generator", generator, states, is_generator=True))

    @classmethod
    def from_rates(cls, matrix: Any, states: Any = None) -> Self:
        """The chain with these rates between different states. The diagonal is ignored.

        Besides the forms of a generator, it may be a mapping such as `{"up": {"down": 1}}`.
        """
        chain = object.__new__(cls)
        chain._adopt(*rates.off_diagonal("matrix", matrix, states, is_generator=False))
        return chain

    @classmethod
    def fit(
        cls,
        sequences: Any,
        times: Any = None,
        states: Any = None,
        *,
        unit: str | None = None,
        sparse: bool | None = None,
        **layout: Unpack[Layout],
    ) -> Self:
        """The maximum likelihood chain, from the time of every jump: jumps over the time spent in each state.

        A state that is never left is absorbing. If states were only seen now and then, use `fit_panel`.

        Args:
            sequences: The states entered, in any form that `MarkovChain.fit` takes. To say when observation
                ended, repeat the last state at that time. An interval that touches a gap is left out.
            times: When each was entered, in the same form, or one vector for all sequences.
            states: The labels in order.
            unit: For dates, the unit of time, as NumPy writes it: "Y", "W", "D", "h", "m" or "s".
            sparse: Whether the chain is sparse. By default it is above 1,000 states.
            layout: `missing=`, and for a table `state=`, `subject=` and `time=`, as in `MarkovChain.fit`.

        Example:
            >>> jaxmc.ContinuousChain.fit("abaa", [0, 1, 1.5, 4.5]).generator.tolist()
            [[-0.25, 0.25], [2.0, -2.0]]
        """
        seen = read(sequences, states, times, **layout)
        return cls.from_rates(dense_if_small(rate_fitting.from_events(seen, unit), sparse), seen.labels)

    @classmethod
    def fit_panel(
        cls,
        sequences: Any,
        times: Any = None,
        states: Any = None,
        *,
        allowed: Any = None,
        unit: str | None = None,
        **layout: Unpack[Layout],
    ) -> Self:
        """The maximum likelihood chain, from states seen at some times, with unseen jumps between them.

        The arguments are those of `fit`, and the observations on either side of a gap form a pair. `allowed`
        holds the possible jumps, as a list of pairs of states or a matrix that is not 0 for them. By default
        a state that was ever left may jump to any other. See Kalbfleisch and Lawless (1985), "The analysis of
        panel data under a Markov assumption".

        Example:
            >>> chain = jaxmc.ContinuousChain.fit_panel([list("aa"), list("ab")], [0, 1])
            >>> chain.at(1).matrix.round(6).tolist()
            [[0.5, 0.5], [0.0, 1.0]]
        """
        seen = read(sequences, states, times, **layout)
        check_dense("fit_panel", len(seen.labels), 100)
        pattern = None if allowed is None else _pattern(allowed, seen.labels)
        return cls.from_rates(rate_fitting.from_panel(seen, unit, pattern), seen.labels)

    def replace(self, **changes: Any) -> Self:
        """A copy with a new `generator` or new `states`."""
        return type(self)(**{"generator": self.generator, "states": self._labels} | changes)

    @property
    def generator(self) -> Any:
        """The rates, with minus each row's sum on the diagonal: an array, or a SciPy CSR array."""
        if isinstance(self._stored, Sparse):
            return self._stored.entries - scipy.sparse.diags_array(self.exit_rates)
        return self._rates - self.exit_rates[..., None] * np.eye(self.num_states, dtype=bool)

    @property
    def exit_rates(self) -> Array:
        """The rate at which each state is left. The mean wait there is its inverse."""
        return rates.exit_rates(self._rates)

    def at(self, time: Any) -> MarkovChain:
        """The dense `MarkovChain` of the states that are `time` apart: exp(generator time)."""
        discrete, steps = self._steps(time)
        matrix = exponential.exponential(discrete._dense("at", 9), steps)
        return discrete._with(discrete._answer(matrix))

    def distribution(self, start: Any, time: Any) -> Array:
        """The distribution after `time`, from `start`: a state, or a vector or mapping of probabilities."""
        (discrete, steps), law = self._steps(time), stochastic.distribution("start", start, self._labels)
        if is_traced((self, law, steps)) or evolution.squares(
            discrete, exponential.num_terms(steps), int(steps).bit_length() + 6
        ):
            return self.at(time).distribution(law, 1)
        with serial_blas():
            return exponential.stepped(discrete._rows, law, float(steps))

    def jump_chain(self) -> MarkovChain:
        """The `MarkovChain` of the states that are visited, whatever the waits. An absorbing state stays."""
        return self._ticking(self.exit_rates + (constant(self.exit_rates) == 0))

    def reverse(self) -> Self:
        """The stationary chain run backwards. No state may be transient."""
        discrete, clock = self._uniformised()
        return self.from_rates(discrete.reverse().matrix * clock, self._labels)

    def simulate(
        self,
        start: Any,
        *,
        key: jax.Array,
        duration: Any = None,
        num_jumps: int | None = None,
        num_chains: int = 1,
    ) -> jumps.Paths:
        """The `times` and `states` of paths from a state or a distribution, each shaped (chain, event).

        Give a `duration`, and each path ends by repeating its last state at that time. Or give `num_jumps`,
        as jit and vmap need: after absorption, times are inf. The result's `at(times)` gives the states then.
        """
        return jumps.simulate(self.jump_chain(), self.exit_rates, start, key, duration, num_jumps, num_chains)

    def return_time(self) -> Array:
        """For each state, the mean time from entering it to entering it again: inf if it may never come."""
        exits, xp = self.exit_rates, namespace(self)
        discrete, _ = self._uniformised()
        return xp.where(exits > 0, discrete.return_time() / xp.where(exits > 0, exits, 1), np.inf)

    def occupation_times(self, target: Any) -> Array:
        """The mean time spent in each state (column), from each (row), before the chain reaches `target`."""
        discrete, clock = self._uniformised()
        return discrete.expected_visits(target) / clock

    def reactive_flux(self, source: Any, target: Any) -> ReactiveFlux:
        """As `MarkovChain.reactive_flux`, with the fluxes and the rate for each unit of time."""
        discrete, clock = self._uniformised()
        found = discrete.reactive_flux(source, target)
        scaled = {
            name: getattr(found, name) * clock for name in ("gross_flux", "net_flux", "rate", "rate_constant")
        }
        return found._replace(**scaled, mean_time=found.mean_time / clock)

    def metastable_sets(self, k: int) -> MetastableSets:
        """As `MarkovChain.metastable_sets`, with the generator among the sets as `coarse_matrix`."""
        discrete, clock = self._uniformised()
        found = with_coarse_change(discrete, k)
        return found._replace(coarse_matrix=found.coarse_matrix * clock)

    communicating_classes = _shared(MarkovChain.communicating_classes)
    closed_classes = _shared(MarkovChain.closed_classes)
    transient_classes = _shared(MarkovChain.transient_classes)
    transient_states = _shared(MarkovChain.transient_states)
    absorbing_states = _shared(MarkovChain.absorbing_states)
    is_irreducible = _shared(MarkovChain.is_irreducible)
    is_reversible = _shared(MarkovChain.is_reversible)
    stationary = _shared(MarkovChain.stationary)
    stationary_all = _shared(MarkovChain.stationary_all)
    hitting_probability = _shared(MarkovChain.hitting_probability)
    committor = _shared(MarkovChain.committor)
    absorption_probabilities = _shared(MarkovChain.absorption_probabilities)
    hitting_time = _shared(MarkovChain.hitting_time, timed=True)
    absorption_time = _shared(MarkovChain.absorption_time, timed=True)
    mean_first_passage = _shared(MarkovChain.mean_first_passage, timed=True)
    kemeny = _shared(MarkovChain.kemeny, timed=True)

    def __repr__(self) -> str:
        return display.line(self._title(), self.states)

    def _repr_html_(self) -> str | None:
        return display.table(
            self._title(),
            self.states,
            Sparse(self.generator) if isinstance(self._stored, Sparse) else self.generator,
        )

    def _title(self) -> str:
        return f"ContinuousChain: {'sparse, ' * isinstance(self._stored, Sparse)}{self.num_states:,} states"

    def _adopt(self, stored: Any, labels: Labels, rounding: float) -> None:
        self._set(_stored=stored, _labels=labels, _rounding=rounding)
        if is_traced(stored):
            self._set(_scope=get_opaque_trace_state())

    @property
    def _rates(self) -> Any:
        """A float64 array, a `Sparse`, or a tracer."""
        known = isinstance(self._stored, jax.Array) and not is_traced(self._stored)
        return np.asarray(self._stored, float) if known else fresh(self._stored)

    def _ticking(self, clock: Array) -> MarkovChain:
        if len(self._stored.shape) != 2:
            raise ValueError("This is a batch of chains. Map over it: jax.vmap(lambda chain: ...)(chains).")
        return MarkovChain._of(
            rates.uniformised(self._rates, self.exit_rates, clock), self._labels, self._rounding
        )

    def _uniformised(self) -> tuple[MarkovChain, Array]:
        """The chain that steps at the ticks of one Poisson clock, and its rate. It keeps what it solves."""
        kept = vars(self).get("_kept")
        if kept is None:
            fastest = constant(self.exit_rates).max(-1)
            clock = fastest + (fastest == 0)
            kept = self._ticking(clock), clock
            if not is_traced(kept) or get_opaque_trace_state() == vars(self).get("_scope"):
                self._set(_kept=kept)
        return kept

    def _steps(self, time: Any) -> tuple[MarkovChain, Array]:
        """The uniformised chain, and its mean number of steps in `time`."""
        (discrete, clock), time = self._uniformised(), arguments.real_array("time", time, 0)
        with np.errstate(over="ignore"):
            steps = clock * time
        sound = (constant(time) >= 0) & (constant(steps) < np.inf)
        return discrete, steps * defined(
            sound, lambda: ValueError(f"time must be finite and not negative, but is {time}.")
        )


def _pattern(allowed: Any, labels: Labels) -> np.ndarray:
    """From a matrix, or from a list of pairs of states, each a tuple."""
    if (
        tables.is_labelled(allowed)
        or hasattr(allowed, "shape")
        or not all(isinstance(pair, tuple) for pair in allowed)
    ):
        matrix = stochastic.square("allowed", allowed, labels, signed=True)[0]
        return (matrix.toarray() if is_sparse(matrix) else matrix) != 0
    pattern = np.zeros((len(labels),) * 2, bool)
    for source, target in allowed:
        pattern[labels.index(source), labels.index(target)] = True
    return pattern
