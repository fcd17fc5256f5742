"""What the plots of a finite chain share: a check of its size, its matrix, and labels for probabilities."""

from typing import Any

import numpy as np

from jaxmc.base.arguments import is_traced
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


def dense_matrix(chain: MarkovChain) -> np.ndarray:
    """For a chain that `check_chain` has found small enough."""
    return chain._transitions().toarray()


def probability_label(probability: float) -> str:
    """Two digits, or as many as tell a probability just below 1 from certainty."""
    return next((text for digits in range(2, 7) if (text := f"{probability:.{digits}g}") != "1"), "1")
