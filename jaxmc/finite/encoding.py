"""From observed labels to state indices."""

from typing import Any

import numpy as np

from jaxmc.finite.labels import Labels, as_parsed, in_order, is_gap, plain

GAP = -1
"""The index of an observation that is missing."""


def encode(values: Any, states: Any, missing: Any = None, parsed: bool = False) -> tuple[np.ndarray, Labels]:
    """Indices for a vector of labels. Unless `states` lists the labels, they are those seen, sorted.

    Args:
        values: A list, an array, a masked array or a pandas Series.
        states: The labels in order, or None.
        missing: A label that stands for a gap, or a list of them.
        parsed: Whether pandas may have read them from text, where one stray entry makes a column of 1s "1"s.
    """
    codes, seen = _factorised(values)
    if isinstance(seen, range) and states is None and missing is None:
        return codes, Labels(seen)
    absent = set(plain(missing) if isinstance(missing, list | set | np.ndarray) else plain([missing]))
    absent |= set(map(as_parsed, absent)) if parsed else set()
    names = [
        None if is_gap(name) or (as_parsed(name) if parsed else name) in absent else name for name in seen
    ]
    if parsed:
        names = _one_spelling(names, None if states is None else Labels(states))
    present = list(dict.fromkeys(name for name in names if name is not None))
    if None in names and all(
        isinstance(name, int | float) and abs(name) < 2**53 and not name % 1 for name in present
    ):
        present = [
            int(name) if isinstance(name, float) else name for name in present
        ]  # NaN had made them floats.
    labels = Labels(in_order(present) if states is None else states)
    indices = np.full(len(names), GAP, np.int32)
    indices[[name is not None for name in names]] = labels.index([name for name in names if name is not None])
    return indices[codes], labels


def _factorised(values: Any) -> tuple[np.ndarray, Any]:
    """The distinct values, and for each element its place among them."""
    if hasattr(values, "factorize"):
        if not (isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf"):
            codes, seen = values.factorize(sort=hasattr(values, "cat"), use_na_sentinel=False)
            return codes, plain(seen)
        values = values.to_numpy()
    if np.ma.is_masked(values):
        codes, seen = _factorised(values.compressed())
        spread = np.full(len(values), len(seen))
        spread[~values.mask] = codes
        return spread, [*seen, None]
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        values = np.asarray(values)
        if span := _span(values):
            present = np.bincount(values[::16], minlength=span) > 0  # In long data, this usually holds all.
            unseen = np.flatnonzero(~present)  # A search for one is several times faster than a count of all.
            present[unseen] = (
                [k in values for k in unseen] if len(unseen) < 4 else np.bincount(values)[unseen] > 0
            )
            if present.all():
                return values.astype(np.int32, copy=False), range(span)
            return (np.cumsum(present, dtype=np.int32) - 1)[values], np.flatnonzero(present).tolist()
        unique, inverse = np.unique(values, return_inverse=True)
        return inverse, unique.tolist()
    values = plain(values)
    index = {name: code for code, name in enumerate(dict.fromkeys(values))}
    return np.fromiter(map(index.__getitem__, values), np.int32, len(values)), list(index)


def _one_spelling(names: list[Any], labels: Labels | None) -> list[Any]:
    """Text becomes the number that it spells, if that number is a label too."""
    if labels is not None:
        known = labels.indices
        return [name if name in known or as_parsed(name) not in known else as_parsed(name) for name in names]
    texts, others = {name for name in names if isinstance(name, str)}, set(names)
    if padded := sorted(name for name in texts if name != name.strip() and name.strip() in texts):
        raise ValueError(
            f"The labels {padded[0]!r} and {padded[0].strip()!r} differ only in spaces. Strip them, or "
            "if they are two states, list both in states=."
        )
    numbers = {name: value for name in texts if not isinstance(value := as_parsed(name), str)}
    return [numbers.get(name, name) for name in names] if others & set(numbers.values()) else names


def _span(integers: np.ndarray) -> int:
    """The length of a table that these index, or 0 if there is none of about their own size."""
    if integers.dtype.kind not in "iu" or integers.dtype == np.uint64 or integers.min(initial=0) < 0:
        return 0
    span = int(integers.max(initial=0)) + 1
    return span if span <= 4 * integers.size else 0
