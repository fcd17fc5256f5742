"""The table of estimates and diagnostics."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from jaxmc.base import arguments, markup
from jaxmc.base.module import PyTree
from jaxmc.base.optional import require
from jaxmc.diagnostics import series
from jaxmc.diagnostics.series import MIN_DRAWS, Series, Statistic
from jaxmc.results.coordinates import labelled_names
from jaxmc.results.mixing import tabulate
from jaxmc.results.selection import chosen, numbered

QUANTILES = 0.05, 0.5, 0.95

MOST_ROWS, FEW_ENTRIES = 100, 5
"""By default, a table of over `MOST_ROWS` rows prints only `FEW_ENTRIES` entries of each array."""

_WORST = {"ess_bulk": np.fmin, "ess_tail": np.fmin, "rhat": np.fmax}
_DIAGNOSTICS: dict[str, Statistic] = {
    "mcse": Series.mcse_mean,
    "ess_bulk": Series.ess_bulk,
    "ess_tail": Series.ess_tail,
    "rhat": Series.rhat_rank,
}


class Summary(Mapping[str, np.ndarray]):
    """Columns by name, each with one entry for each of `names`. `str` gives the table."""

    def __init__(
        self,
        draws: PyTree,
        num_draws: int,
        footer: str,
        max_rows: int | Literal["auto"] | None,
        annotations: Mapping[str, Any] | None = None,
        names: str | Iterable[str] | None = None,
        quantiles: Sequence[float] = QUANTILES,
    ) -> None:
        annotations = annotations or {}
        if max_rows not in ("auto", None):
            arguments.count("max_rows", max_rows, least=0)
        statistics = _estimates(quantiles) | (_DIAGNOSTICS if num_draws >= MIN_DRAWS else {})
        rows, arrays, labels = (
            chosen(draws, names, annotations),
            numbered(draws),
            labelled_names(draws, annotations),
        )
        wanted = np.isin(np.arange(len(labels)), rows)
        table = tabulate(draws, [series.varies, *statistics.values()], wanted)
        varies, *columns = table[:, np.cumsum(wanted)[rows] - 1]
        self._columns = {
            name: np.where(varies == 1, column, np.nan) if name in _DIAGNOSTICS else column
            for name, column in zip(statistics, columns, strict=True)
        }
        self.names = [labels[row] for row in rows]
        self._stems = [stem for stem, _ in arrays]
        self._owners = np.repeat(np.arange(len(arrays)), [numbers.size for _, numbers in arrays])[rows]
        self._footer, self._max_rows = footer, max_rows

    def __getitem__(self, column: str) -> np.ndarray:
        return self._columns[column]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"<Summary of {len(self.names)} parameters>"

    def __str__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join([*lines, *self._omitted(), "", self._footer])

    def _repr_html_(self) -> str:
        header, *rows = self._rows()
        return markup.table(header, rows) + markup.paragraphs([*self._omitted(), *self._footer.splitlines()])

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` of every row, unrounded, indexed by `names`."""
        return require("pandas", "to_pandas").DataFrame(self._columns, index=self.names)

    def _shown(self) -> np.ndarray:
        """The rows to print. Long arrays are cut short first, so that they hide no other parameter."""
        count, most = len(self.names), MOST_ROWS if self._max_rows == "auto" else self._max_rows
        if most is None or count <= most:
            return np.arange(count)
        order, sizes = np.argsort(self._owners, kind="stable"), np.bincount(self._owners)
        places = np.empty(count, int)
        places[order] = np.arange(count) - (np.cumsum(sizes) - sizes)[self._owners[order]]
        each = FEW_ENTRIES if self._max_rows == "auto" else max(np.sort(places)[most], FEW_ENTRIES)
        return np.flatnonzero((places < each) | (sizes[self._owners] <= each + 1))[:most]

    def _rows(self) -> list[list[str]]:
        shown, rows = self._shown(), [["", *self]]
        hidden, lasts = (
            np.delete(np.arange(len(self.names)), shown),
            {self._owners[row]: row for row in shown},
        )
        for row in shown:
            rows.append([self.names[row], *(self._cell(column, row) for column in self)])
            owner = self._owners[row]
            if row == lasts[owner] and (rest := hidden[self._owners[hidden] == owner]).size:
                worst = {c: pick.reduce(self[c][rest]) for c, pick in _WORST.items() if c in self._columns}
                cells = [_diagnostic(column, worst[column]) if column in worst else "" for column in self]
                rows.append([f"{self._stems[owner]}: worst of {len(rest):,} more", *cells])
        return rows

    def _omitted(self) -> list[str]:
        hidden = len(self.names) - len(self._shown())
        return [f"... and {hidden:,} more: pass names= or max_rows=None to see them"] if hidden else []

    def _cell(self, column: str, row: int) -> str:
        value, sd = self[column][row], self["sd"][row]
        if np.isnan(value) or column in _DIAGNOSTICS:
            return _diagnostic(column, value)
        if not 0 < sd < np.inf:
            return f"{value:.4g}"
        # Estimates are shown to a hundredth of the standard deviation, however far they are from zero.
        place = int(np.floor(np.log10(sd))) - 2
        if -7 <= place <= 4:
            return f"{value:.{max(-place, 0)}f}"
        return f"{value:.{max(int(np.log10(max(abs(value), sd)) // 1) - place, 0)}e}"


def _diagnostic(column: str, value: float) -> str:
    return "-" if np.isnan(value) else format(value, {"mcse": ".2g", "rhat": ".3f"}.get(column, ".0f"))


def _estimates(quantiles: Sequence[float]) -> dict[str, Statistic]:
    listed = np.ravel(quantiles)
    if listed.dtype.kind not in "fiu" or not ((listed >= 0) & (listed <= 1)).all():
        raise ValueError(f"quantiles must be probabilities, such as [0.025, 0.975], but is {quantiles!r}.")
    columns = {f"{100 * each:.10g}%": partial(Series.quantile, probability=each) for each in listed.tolist()}
    return {"mean": Series.mean, "sd": Series.sd, **columns}
