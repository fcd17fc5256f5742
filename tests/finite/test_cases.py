"""27 chains whose answers were computed in exact arithmetic, and random ones checked the same way.

Expected values belong to the exact chain: 1 - 1e-20 is stored as 1. A mixing time of null means never.
"""

import json
import math
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from jaxmc import AccuracyWarning, MarkovChain
from tests.finite.support import close, exact_stationary, exact_times, quick_jit, random_matrix

CASES = {case["name"]: case for case in json.loads(Path(__file__).with_name("cases.json").read_text())}
VARYING_SHAPE = {"stationary_all", "absorption_probabilities", "absorption_time"}


def answer(chain, name):
    if name.startswith("mixing_time"):
        return chain.mixing_time(float(name.removeprefix("mixing_time_")))
    return getattr(chain, f"is_{name}" if name in ("irreducible", "reversible") else name)()


def check(name, found, expected):
    rtol = 1e-6 if name == "spectral_gap" else 0 if name.startswith("mixing") else 1e-10
    close(np.asarray(found, float), np.asarray(math.inf if expected is None else expected, float), rtol)


@pytest.mark.parametrize("form", [list, sp.csr_array])
@pytest.mark.parametrize("case", CASES)
def test_every_value_is_met_with_jax_in_float32(case, form):
    chain = MarkovChain(form(CASES[case]["matrix"]))
    for name, expected in CASES[case]["expected"].items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = answer(chain, name)
        if caught:
            assert "streak" in case and name == "spectral_gap" and caught[0].category is AccuracyWarning
        else:
            check(name, found, expected)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_the_values_are_met_under_jit_and_vmap(size, float64):
    cases = [case for case in CASES.values() if len(case["matrix"]) == size]
    names = {name for case in cases for name in case["expected"]} - VARYING_SHAPE

    def answers(matrix):
        chain = MarkovChain(matrix)
        return {name: answer(chain, name) for name in names}

    found = quick_jit(jax.vmap(answers))(np.array([case["matrix"] for case in cases]))
    for index, case in enumerate(cases):
        for name in names & set(case["expected"]):
            check(name, found[name][index], case["expected"][name])


@given(st.integers(2, 15), st.integers(0, 1000), st.sampled_from([0.1, 0.4, 1]), st.sampled_from([0, 8, 40]))
def test_random_chains_match_rational_arithmetic(size, seed, density, decades):
    matrix = random_matrix(size, seed, density, decades)
    law, times = exact_stationary(matrix), exact_times(matrix, seed % size)
    for chain in MarkovChain(matrix), MarkovChain(sp.csr_array(matrix)):
        close(chain.stationary(), law)
        close(chain.stationary(log=True), np.log(law), atol=1e-10)
        close(chain.hitting_time(seed % size), times)
        close(chain.mean_first_passage()[:, seed % size], times)
        close(chain.return_time(), 1 / law)
        close(chain.mean_first_passage() @ law, np.full(size, chain.kemeny()))
