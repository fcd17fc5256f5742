"""The check that every plot of a finite chain begins with."""

from typing import Any

from jaxmc.core.arguments import is_traced
from jaxmc.finite.chain import MarkovChain


def check_chain(chain: Any, most: float, remedy: str) -> None:
    """Refuse anything but one known chain of at most `most` states, before any work is done on it."""
    if not isinstance(chain, MarkovChain):
        raise TypeError(
            f"chain must be a MarkovChain, but is of type {type(chain).__name__}. "
            "For a matrix, pass jaxmc.MarkovChain(matrix)."
        )
    if is_traced(chain):
        raise TypeError("Plots need numbers: call them outside jit, vmap and grad.")
    if chain.num_states > most:
        raise ValueError(
            f"This plot takes up to {most:,} states, but the chain has {chain.num_states:,}. {remedy}"
        )
