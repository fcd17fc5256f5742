"""A chain at the prompt and in a notebook."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmc.base import markup
from jaxmc.base.arguments import is_traced
from jaxmc.finite.base import Chain
from jaxmc.finite.sparse import Sparse

MOST_STATES = 12
"""About as many columns as fit the width of a notebook."""


def text(chain: Chain) -> str:
    """One line, with the first few labels."""
    return line(_title(chain), chain.states)


def html(chain: Chain) -> str | None:
    """The top left of the matrix with its labels. None, for the plain repr, if there is no one matrix."""
    return table(_title(chain), chain.states, chain._stored)


def line(title: str, states: Sequence[Any]) -> str:
    """`text`, for a chain of either kind."""
    return f"<{title}: {', '.join(map(repr, states[:6]))}{', ...' * (len(states) > 6)}>"


def table(title: str, states: Sequence[Any], rows: Any) -> str | None:
    """`html`, for a chain of either kind."""
    if is_traced(rows) or len(rows.shape) != 2:
        return None
    shown = min(len(states), MOST_STATES)
    corner = rows[tuple(np.indices((shown, shown)).reshape(2, -1))]
    labels = [str(state) for state in states[:shown]]
    body = [
        [label, *(f"{entry:.3g}" for entry in row)]
        for label, row in zip(labels, np.reshape(corner, (shown, shown)), strict=True)
    ]
    title += f", of which the first {shown} are shown" * (shown < len(states))
    return markup.paragraphs([title]) + markup.table(["from \\ to", *labels], body)


def _title(chain: Chain) -> str:
    lag = f", lag {chain.lag:g}" * (chain.lag != 1)
    left_out = f", {len(chain.left_out):,} left out" * bool(chain.left_out)
    sparse = "sparse, " * isinstance(chain._stored, Sparse)
    return f"MarkovChain: {sparse}{chain.num_states:,} states{lag}{left_out}"
