"""A chain at the prompt and in a notebook."""

import numpy as np

from jaxmc.core import markup
from jaxmc.core.arguments import is_traced
from jaxmc.finite.base import Chain
from jaxmc.finite.sparse import Sparse

MOST_STATES = 12
"""About as many columns as fit the width of a notebook."""


def text(chain: Chain) -> str:
    """One line, with the first few labels."""
    shown = ", ".join(map(repr, chain.states[:6])) + ", ..." * (chain.num_states > 6)
    return f"<{_title(chain)}: {shown}>"


def html(chain: Chain) -> str | None:
    """The top left of the matrix with its labels. None, for the plain repr, if there is no one matrix."""
    rows = chain._stored
    if is_traced(rows) or len(rows.shape) != 2:
        return None
    shown = min(chain.num_states, MOST_STATES)
    corner = rows[tuple(np.indices((shown, shown)).reshape(2, -1))]
    labels = [str(state) for state in chain.states[:shown]]
    body = [
        [label, *(f"{chance:.3g}" for chance in row)]
        for label, row in zip(labels, np.reshape(corner, (shown, shown)), strict=True)
    ]
    title = _title(chain) + f", of which the first {shown} are shown" * (shown < chain.num_states)
    return markup.paragraphs([title]) + markup.table(["from \\ to", *labels], body)


def _title(chain: Chain) -> str:
    lag = f", lag {chain.lag:g}" * (chain.lag != 1)
    left_out = f", {len(chain.left_out):,} left out" * bool(chain.left_out)
    return f"MarkovChain: {'sparse, ' * isinstance(chain._stored, Sparse)}{chain.num_states:,} states{lag}{left_out}"
