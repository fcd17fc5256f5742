"""Panels as pandas holds them: in wide form, in long form, and grouped."""

import re
from typing import Any, NamedTuple

import numpy as np

from jaxmc.finite.labels import as_parsed, is_gap, plain
from jaxmc.finite.tables import TARGETS, flattened, is_table, words

SUBJECTS = {"id", "subject", "patient", "person", "user", "customer", "name", "unit", "unnamed"}
TIMES = {
    "time",
    "t",
    "date",
    "datetime",
    "timestamp",
    "year",
    "month",
    "week",
    "day",
    "wave",
    "period",
    "step",
}
"""Words in the names of columns that hold no states."""

LONG_FORM = (
    "For a row for each observation, name the columns: state=, and subject= and time= if there are any."
)


class Panel(NamedTuple):
    """Sequences laid end to end: the labels, each sequence's length, and the times if they are known."""

    values: Any
    lengths: np.ndarray
    times: Any = None


def is_grouped(data: Any) -> bool:
    """Whether this is the result of pandas's `groupby`."""
    return hasattr(type(data), "ngroup")


def long_form(data: Any, state: Any, subject: Any, time: Any) -> Panel:
    """From a table with a row for each observation, or from its groups. Rows need not be in order."""
    table, groups = (data.obj, data.ngroup()) if is_grouped(data) else (data, None)
    if groups is not None and subject is not None:
        raise TypeError("The groups are the subjects, so subject= is not needed.")
    if groups is None and table.ndim == 2 and table.iloc[:, 0].hasnans:
        table = table.dropna(how="all")  # Spreadsheets leave empty rows.
    if table.ndim == 1:
        values = table if state is None else _column(table, "state", state)
    elif state is None:
        raise ValueError(f"Say which of the columns {list(table.columns)} holds the states, with state=.")
    else:
        values = _column(table, "state", state)
    if subject is not None:
        keys = [
            _column(table, "subject", key).array
            for key in (subject if isinstance(subject, list) else [subject])
        ]
        groups = values.groupby(keys, sort=False).ngroup()
    if groups is not None and groups.isna().any():
        raise ValueError(
            f"The row {groups.index[groups.isna().argmax()]!r} belongs to no subject: it is missing."
        )
    groups = np.zeros(len(values), int) if groups is None else groups.to_numpy(int)
    times = None if time is None else as_times(_column(table, "time", time))
    order = np.argsort(groups, kind="stable") if times is None else np.lexsort((times, groups))
    return Panel(values.iloc[order], np.bincount(groups), None if times is None else times[order])


def wide_form(table: Any, has_states: bool) -> Panel:
    """From a table with a row for each subject and a column for each time. Other layouts are refused."""
    if table.shape[1] == 1:
        return Panel(table.iloc[:, 0], np.array([len(table)]))
    _check_layout(table, has_states)
    times = _header_times([as_parsed(label) for label in plain(table.columns)])
    lengths = np.full(len(table), table.shape[1])
    return Panel(flattened(table), lengths, None if times is None else np.tile(times, len(table)))


def check_columns_agree(table: Any, codes: np.ndarray) -> None:
    """Refuse a wide table if the labels of one column look like those of subjects, and not like states."""
    codes, width = codes.reshape(table.shape), table.shape[1]
    label, column = np.divmod(
        np.unique((codes.astype(np.int64) * width + np.arange(width))[codes >= 0]), width
    )
    columns_with = np.bincount(label)
    distinct, own = (np.bincount(column, weights, width) for weights in (None, columns_with[label] == 1))
    others = len(columns_with) - own
    numeric = np.array([dtype.kind in "iuf" for dtype in table.dtypes])
    numbers_rows = numeric & (distinct == len(table)) & (distinct > others) & (len(table) > 2)
    if (odd := (own > 0) & (others > 0) & ((own == distinct) | (own > 2 * others) | numbers_rows)).any():
        raise ValueError(
            f"The column {table.columns[odd.argmax()]!r} holds other labels than the rest. For a row for "
            f"each subject, drop it, make it the index, or list the states in states=. {LONG_FORM}"
        )


def _check_layout(table: Any, has_states: bool) -> None:
    names, down = [name for name in table.columns if isinstance(name, str)], words(table.index.name)
    shared = set.intersection(*map(words, names)) if len(names) == table.shape[1] else set()
    dated = table.index.dtype.kind == "M" or hasattr(table.index, "freqstr")
    if (
        dated
        or (down & TIMES and not down & SUBJECTS)
        or (shared | words(table.columns.name)) & SUBJECTS - {"unnamed"}
    ):
        raise ValueError(
            "Time runs down the rows of this table, but each row must be a subject. Pass table.T."
        )
    for name in names:  # "wave1" holds states, and so do "last_year" and "this_year".
        if (words(name) - shared) & (SUBJECTS if re.search(r"\d", name) else SUBJECTS | TIMES):
            raise ValueError(
                f"The column {name!r} does not seem to hold states. For a row for each subject, drop it or "
                f"make it the index. {LONG_FORM}"
            )
    numeric = not has_states and all(dtype.kind in "iuf" for dtype in table.dtypes)
    header = {as_parsed(label) for label in plain(table.columns)}
    named = any(isinstance(label, str) for label in header) or words(table.columns.name) & TARGETS
    if numeric and named and header == set(map(as_parsed, plain(table.index))):
        raise ValueError(
            "This table has the same labels on its rows and columns. For counts of transitions, use "
            "MarkovChain.from_weights. For a row for each subject, list the states in states=."
        )


def as_times(times: Any) -> np.ndarray:
    """Numbers, dates or durations as a NumPy vector."""
    if hasattr(times, "dt"):
        if hasattr(times.dt, "to_timestamp"):
            times = times.dt.to_timestamp()
        elif getattr(times.dt, "tz", None) is not None:  # Days stay whole when the clocks change.
            daily = times.dt.time.nunique() == 1
            times = times.dt.tz_localize(None) if daily else times.dt.tz_convert(None)
    if np.ma.is_masked(times) or (hasattr(times, "isna") and times.isna().any()):
        raise ValueError("A time is missing. Drop that observation.")
    times = np.asarray(times)
    if times.dtype == object and len(times) and hasattr(times[0], "toordinal"):
        times = times.astype("datetime64[us]")
    if times.dtype.kind not in "iufMm" or times.ndim != 1:
        raise ValueError(
            f"Times must be a vector of numbers or dates, but begin {times.ravel()[:3].tolist()}. "
            "Parse text with pandas.to_datetime or to_numeric."
        )
    if (times != times).any():
        raise ValueError("A time is missing. Drop that observation.")
    return times.astype(float, copy=False) if times.dtype.kind == "f" else times


def _column(table: Any, role: str, name: Any) -> Any:
    """A column, or a level of the index."""
    if is_table(table) and name in table.columns:
        return table[name]
    alike = [each for each in (table.columns if is_table(table) else []) if str(each).strip() == name]
    if len(alike) == 1:
        return table[alike[0]]
    if name in table.index.names:
        return table.index.get_level_values(name).to_series()
    if table.ndim == 1 and name == table.name:
        return table
    names = [*getattr(table, "columns", [table.name] if table.ndim == 1 else []), *table.index.names]
    raise ValueError(f"{role}={name!r} is not a column. There are {[n for n in names if not is_gap(n)]}.")


def _header_times(header: list[Any]) -> np.ndarray | None:
    """The times that the columns' names give, unless they only count. `pivot` sorts "t10" before "t2"."""
    parts = [re.fullmatch(r"(\D*)(\d+)", label) if isinstance(label, str) else None for label in header]
    numbered = all(parts) and len({part[1] for part in parts if part}) == 1
    if numbered:
        times = np.array([int(part[2]) for part in parts if part])
    elif all(isinstance(label, int | float) or hasattr(label, "toordinal") for label in header):
        times = as_times(header)
    else:
        return None
    if (falls := times[1:] <= times[:-1]).any():
        raise ValueError(
            f"The columns must be in order of time, but {header[falls.argmax() + 1]!r} follows "
            f"{header[falls.argmax()]!r}. Sort them, or pass table.to_numpy() to keep this order."
        )
    counts = header == list(range(len(header))) or (numbered and np.ptp(times) == len(times) - 1)
    return None if counts else times
