"""The progress bar, for terminals and notebooks."""

import warnings
from typing import Any


class Progress:
    """One bar that follows compilation, warm-up and sampling. Does nothing unless `shown`."""

    def __init__(self, shown: bool) -> None:
        self._bar: Any = None
        if shown:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Without ipywidgets tqdm warns, then draws a text bar.
                from tqdm.auto import tqdm
            self._bar = tqdm(desc="compiling", unit=" steps", leave=False)

    def warming_up(self, total: int | None) -> None:
        self._show("warm-up", " steps", 0, total)

    def sampling(self, done: int, total: int) -> None:
        self._show("sampling", " draws", done, total)

    def fitting(self, total: int) -> None:
        self._show("fitting", " data sets", 0, total)

    def advance(self, amount: int) -> None:
        if self._bar is not None:
            self._bar.update(amount)

    def note(self, text: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self, stage: str, unit: str, done: int, total: int | None) -> None:
        if self._bar is not None:
            self._bar.desc, self._bar.unit, self._bar.total = stage, unit, total
            if done == 0:
                self._bar.reset(total)
            self._bar.refresh()
