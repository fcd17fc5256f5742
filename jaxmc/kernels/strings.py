"""Edits of strings whose length varies."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.module import PyTree, static
from jaxmc.core.metropolis import MetropolisKernel, Proposal
from jaxmc.core.noise import Noise
from jaxmc.core.state import State


class StringEdits(MetropolisKernel):
    """Metropolis-Hastings on strings: propose to replace, insert or delete one character.

    A position is a vector of indices into `alphabet`, padded at the end with -1 up to the longest length
    allowed. `encode` and `decode` convert.

    Example:
        >>> kernel = jaxmc.StringEdits(lambda text: -1.0 * (text >= 0).sum(), "ab")
        >>> start = kernel.encode("abba", max_length=6)
        >>> start.tolist()
        [0, 1, 1, 0, -1, -1]
        >>> trace = jaxmc.run(kernel, start[None], key=jax.random.key(0), num_steps=100)
    """

    alphabet: str = static(default="abcdefghijklmnopqrstuvwxyz")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_constraints()
        if not isinstance(self.alphabet, str) or not 0 < len(set(self.alphabet)) == len(self.alphabet):
            raise ValueError(f"alphabet must be a string of distinct characters, but is {self.alphabet!r}.")

    def encode(self, text: str, max_length: int) -> np.ndarray:
        """The position for `text`, among strings of up to `max_length`."""
        if len(text) > max_length or set(text) - set(self.alphabet):
            raise ValueError(f"{text!r} must be at most {max_length} characters from {self.alphabet!r}.")
        return np.array([*map(self.alphabet.index, text), *[-1] * (max_length - len(text))], np.int32)

    def decode(self, positions: Any) -> Any:
        """The string at a position, or an array of those at several."""
        characters = np.array([*self.alphabet, ""], object)[np.asarray(positions)]
        return characters.sum(-1)

    def draw(self, key: jax.Array, state: State) -> Noise:
        return self.draw_words(key, state, 3)

    def propose(self, state: State, noise: jax.Array, shared: PyTree) -> Proposal:
        text, size = state.position, len(self.alphabet)
        places, length = jnp.arange(len(text)), (text >= 0).sum()
        kind, word, letter = noise >> 1
        growth = (kind % 3).astype(jnp.int32) - 1
        place = word.astype(jnp.int32) % jnp.maximum(length + (growth > 0), 1)
        padded = jnp.append(text, jnp.array(-1, text.dtype))
        shifted = padded[jnp.where(places < place, places, places - growth)]
        edited = jnp.where((places == place) & (growth >= 0), (letter % size).astype(text.dtype), shifted)
        possible = jnp.where(growth > 0, length < len(text), length > 0)
        # An insertion chooses among as many places as the deletion that undoes it, and a letter besides.
        log_hastings = jnp.where(possible, growth * np.log(size).item(), -jnp.inf)
        return Proposal(self.evaluate(jnp.where(possible, edited, text)), log_hastings)

    def check(self, positions: PyTree) -> None:
        given = np.asarray(positions)
        padded = given.ndim == 2 and given.dtype.kind == "i" and (np.diff((given < 0).astype(int)) >= 0).all()
        if not padded or given.min() < -1 or given.max() >= len(self.alphabet):
            raise ValueError(
                "A position must be a vector of indices into alphabet, then -1s. Make it with encode."
            )
