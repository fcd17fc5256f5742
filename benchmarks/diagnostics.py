"""Time ESS and R-hat beside ArviZ on 64 x 500 x 200 draws, and measure how far they differ."""

import arviz
import numpy as np
from judging import TAILS
from scipy.signal import lfilter
from timing import best_of, print_row

import jaxmc


def ours(draws):
    return np.array([jaxmc.ess(draws), jaxmc.ess(draws, "tail"), jaxmc.rhat(draws)])


def theirs(draws):
    return np.array([arviz.ess(draws), arviz.ess(draws, method="tail", prob=TAILS), arviz.rhat(draws)])


noise = np.random.default_rng(0).normal(size=(64, 500, 200))
slow = lfilter([1], [1, -0.95], noise, axis=1)
cases = {"independent": noise, "correlation 0.95": slow, "the same, rounded, 499 draws": slow[:, 1:].round()}
print_row("Draws", "jaxmc, s", "ArviZ, s", "Ratio", "Largest relative difference", header=True)
for name, draws in cases.items():
    difference = np.abs(ours(draws) / theirs(draws) - 1).max()
    fast, reference = best_of(3, ours, draws), best_of(2, theirs, draws)
    print_row(name, fast, reference, f"{reference / fast:.1f}x", f"{difference:.0e}")
