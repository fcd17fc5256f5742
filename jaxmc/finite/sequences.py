"""Observed sequences of labels, and the transitions in them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxmc.core import arguments
from jaxmc.finite.labels import Labels, encode


class Observations(NamedTuple):
    """Sequences laid end to end: each element's state index, each sequence's length, and the labels."""

    codes: np.ndarray
    lengths: np.ndarray
    labels: Labels

    def counts(self, lag: int) -> Any:
        """A CSR array of how often each state is followed by each, `lag` steps later in the same sequence."""
        size, lag = len(self.labels), arguments.count("lag", lag)
        if lag >= self.lengths.max():
            raise ValueError(
                f"No sequence is longer than the lag, {lag}, so there is no transition to count."
            )
        origin, destination = self.codes[:-lag], self.codes[lag:]
        if len(self.lengths) > 1:
            inside = (self.places() >= lag)[lag:]
            origin, destination = origin[inside], destination[inside]
        if size**2 <= min(4 * len(origin), 2**31):
            pairs = np.multiply(origin, size, dtype=np.intp)
            table = np.bincount(np.add(pairs, destination, out=pairs), minlength=size**2)
            seen = np.flatnonzero(table > 0).astype(np.int32)
            first = np.searchsorted(seen, size * np.arange(size + 1)).astype(np.int32)
            return scipy.sparse.csr_array((table[seen].astype(float), seen % size, first), (size, size))
        return scipy.sparse.csr_array((np.ones(len(origin)), (origin, destination)), (size, size))

    def places(self) -> np.ndarray:
        """How far each element is into its sequence."""
        return np.arange(len(self.codes)) - np.repeat(np.cumsum(self.lengths) - self.lengths, self.lengths)


def observe(data: Any, states: Any) -> Observations:
    """Read one sequence or several."""
    sequences = [each for each in as_sequences(data, None if states is None else Labels(states)) if len(each)]
    if not sequences:
        raise ValueError("sequences holds no observations.")
    if all(isinstance(each, np.ndarray) and each.dtype.kind == sequences[0].dtype.kind for each in sequences):
        values: Any = np.concatenate(sequences) if len(sequences) > 1 else sequences[0]
    else:
        values = [value for each in sequences for value in each]
    codes, labels = encode(values, states)
    return Observations(codes, np.array([len(each) for each in sequences]), labels)


def as_sequences(data: Any, labels: Labels | None) -> list[Any]:
    """A list of sequences, each a list or a vector.

    A string is a sequence of characters, but inside a list it is one label. So is a tuple among `labels`.
    """
    if hasattr(data, "columns") or isinstance(data, dict | set) or not isinstance(data, Iterable):
        raise TypeError(
            f"Pass a sequence of states, or a list of sequences, and not a {type(data).__name__}. "
            "For a table, pass one column, or a list with a column for each group."
        )
    if hasattr(data, "__array__"):
        data = np.asarray(data)
        if data.ndim not in (1, 2):
            raise ValueError(f"An array of sequences must have one or two axes, but has shape {data.shape}.")
        if data.dtype != object:
            return list(np.atleast_2d(data))
    data = list(data)

    def is_label(value: Any) -> bool:
        return (labels or Labels(())).is_one(value)

    if not data or is_label(data[0]):
        return [data]
    if stray := [each for each in data if is_label(each)]:
        raise ValueError(f"A list of sequences must hold only sequences, but holds the label {stray[0]!r}.")
    return [np.asarray(each) if hasattr(each, "__array__") else list(each) for each in data]
