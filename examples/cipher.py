"""Break a substitution cipher from the letter pairs in Python's own help pages."""

import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc

ALPHABET = " abcdefghijklmnopqrstuvwxyz"
MESSAGE = """The keeper of the lighthouse rose before dawn and climbed the narrow stairs to trim the lamp.
From the gallery she could see the fishing boats returning across the bay, low in the water and followed by a
cloud of gulls. There had been a storm in the night, and the beach was covered with weed, broken planks and
pieces of rope. When the light was out she went down to look for anything worth keeping. Near the rocks she
found a small wooden box, sealed with wax and tied with string. Inside it lay a letter, quite dry, written in
a hand that she did not know and in words that made no sense at all. She carried it home, made a pot of tea,
and began to count the letters one by one. Some were common and some were rare, and certain pairs appeared
together again and again. By the evening she had guessed the shortest words, and by midnight she could read
the whole of the first page. It was only a list of provisions for a long voyage, but she kept it on the shelf
above the stove for the rest of her life, and showed it to every visitor."""


def encode(text):
    return np.array([ALPHABET.index(letter) for letter in re.sub("[^a-z]+", " ", text.lower())])


def pairs(letters):
    return np.bincount(27 * letters[:-1] + letters[1:], minlength=27**2).reshape(27, 27)


def log_likelihood(reading, counts, log_chances):
    return jnp.sum(counts * log_chances[reading[:, None], reading])


english = jaxmc.MarkovChain.fit(encode(" ".join(topics.values())), range(27), prior=5)
plain = encode(MESSAGE)[:1000]
secret = np.random.default_rng(0).permutation(27)[plain]

swaps = jaxmc.Swap(log_likelihood, args=(pairs(secret), np.log(english.matrix)))
starts = np.tile(np.arange(27), (32, 1))
best = jaxmc.anneal(swaps, starts, key=jax.random.key(0), num_steps=20_000, hottest=50, coldest=1)
read = np.asarray(best.position)[secret]
recovered = np.mean(read == plain)

for name, letters in {"secret": secret, "read": read, "planted": plain}.items():
    print(f"{name:8}", "".join(ALPHABET[letter] for letter in letters[:90]))
print(f"{recovered:.1%} of {len(plain):,} characters are right.")
