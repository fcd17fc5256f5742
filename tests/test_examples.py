"""Each example's answer, against the exact or planted one that it prints beside it."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.support import SIGMAS

ESTIMATES = {"normal_tail": ["direct", "walked"], "mountains": ["walked", "climbed"]} | {
    name: ["found"]
    for name in ["dice", "moods", "cat_name", "football", "gibbs", "ising", "coin", "calibration"]
}


def run(name):
    return runpy.run_path(str(Path(__file__).parent.parent / "examples" / f"{name}.py"))


@pytest.mark.parametrize("name", ESTIMATES)
def test_an_estimate_is_within_its_error(name, request):
    if name == "football":  # Its Poisson draws are slow to compile.
        request.getfixturevalue("quick_compilation")
    names = run(name)
    for value, error in map(names.get, ESTIMATES[name]):
        assert np.all(abs(value - names["exact"]) < SIGMAS * error) and np.all(error < 0.1)


@pytest.mark.parametrize("name", ["empirical_bayes", "fit_ising", "learn_proposal", "fastest_chain"])
def test_what_is_learned_is_the_exact_optimum(name):
    names = run(name)
    np.testing.assert_allclose(names["learned"], names["exact"], 0.03)


def test_the_energy_model_has_the_moments_of_its_data():
    names = run("energy_model")
    np.testing.assert_allclose(names["found"].value, names["exact"], atol=0.04)


def test_the_cipher_is_broken():
    names = run("cipher")
    assert len(names["plain"]) == 1000 and names["recovered"] >= 0.95


def test_the_riffle_table_matches_the_closed_form():
    names = run("riffle")
    np.testing.assert_allclose(names["distances"], names["exact"], 1e-10)
    np.testing.assert_allclose(names["distances"][6], 0.33406099946815154, 1e-10)


def test_the_quickstart_recovers_what_it_planted(capsys):
    names = run("quickstart")
    assert "slopes[2]" in capsys.readouterr().out
    slopes = names["result"].draws["slopes"]
    assert (abs(slopes.mean((0, 1)) - names["true_slopes"]) < 3 * slopes.std((0, 1))).all()
