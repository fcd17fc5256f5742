"""How many riffle shuffles mix 52 cards? Bayer and Diaconis's table, from a chain of 52 states.

The chance of an order after some shuffles depends only on its number of rising sequences. That number, less
one, is itself a Markov chain, and is as far from its stationary law as the deck is from uniform.
"""

from fractions import Fraction
from math import comb, factorial

import jaxmc

CARDS = 52


def exact_distance(shuffles):
    """The closed form, in rational arithmetic."""
    total = 0
    for rising in range(1, CARDS + 1):
        orders = sum((-1) ** k * comb(CARDS + 1, k) * (rising - k) ** CARDS for k in range(rising))
        chance = Fraction(comb(2**shuffles + CARDS - rising, CARDS), 2 ** (shuffles * CARDS))
        total += orders * abs(chance - Fraction(1, factorial(CARDS)))
    return float(total / 2)


carries = [
    [comb(CARDS + 1, 2 * j - i + 1) / 2**CARDS if 2 * j + 1 >= i else 0 for j in range(CARDS)]
    for i in range(CARDS)
]
rising = jaxmc.MarkovChain(carries).reverse()
distances = rising.distance_curve(10, start=0)[1:]
exact = [exact_distance(shuffles) for shuffles in range(1, 11)]

print("shuffles  distance        exact")
for shuffles, (found, truth) in enumerate(zip(distances, exact, strict=True), start=1):
    print(f"{shuffles:8}  {found:.12f}  {truth:.12f}")
print(f"The distance is at most 1/2 after {rising.mixing_time(0.5, start=0)} shuffles.")
