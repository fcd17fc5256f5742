"""The table of estimates and diagnostics."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxmc.base import markup
from jaxmc.base.module import PyTree
from jaxmc.base.optional import require
from jaxmc.diagnostics import series
from jaxmc.diagnostics.series import MIN_DRAWS, Series, Statistic
from jaxmc.results.coordinates import labelled_names
from jaxmc.results.mixing import tabulate

_ESTIMATES: dict[str, Statistic] = {
    "mean": Series.mean,
    "sd": Series.sd,
    **{f"{percent}%": partial(Series.quantile, probability=percent / 100) for percent in (5, 50, 95)},
}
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
        max_rows: int | None,
        annotations: Mapping[str, Any] | None = None,
    ) -> None:
        statistics = _ESTIMATES | (_DIAGNOSTICS if num_draws >= MIN_DRAWS else {})
        varies, *columns = tabulate(draws, [series.varies, *statistics.values()])
        self._columns = {
            name: column if name in _ESTIMATES else np.where(varies == 1, column, np.nan)
            for name, column in zip(statistics, columns, strict=True)
        }
        self.names = labelled_names(draws, annotations or {})
        self._footer, self._max_rows = footer, max_rows

    def __getitem__(self, column: str) -> np.ndarray:
        return self._columns[column]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"<Summary of {len(self.names)} quantities>"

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

    def _rows(self) -> list[list[str]]:
        shown = self.names[: self._max_rows]
        return [["", *self], *([name, *(self._cell(c, row) for c in self)] for row, name in enumerate(shown))]

    def _omitted(self) -> list[str]:
        hidden = len(self.names) - len(self.names[: self._max_rows])
        return [f"... and {hidden:,} more: pass max_rows=None to see them"] if hidden else []

    def _cell(self, column: str, row: int) -> str:
        value, sd = self[column][row], self["sd"][row]
        if np.isnan(value):
            return "-"
        if column in _DIAGNOSTICS:
            return format(value, {"mcse": ".2g", "rhat": ".3f"}.get(column, ".0f"))
        if not 0 < sd < np.inf:
            return f"{value:.4g}"
        # Estimates are shown to a hundredth of the standard deviation, however far they are from zero.
        place = int(np.floor(np.log10(sd))) - 2
        if -7 <= place <= 4:
            return f"{value:.{max(-place, 0)}f}"
        return f"{value:.{max(int(np.log10(max(abs(value), sd)) // 1) - place, 0)}e}"
