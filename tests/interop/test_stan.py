"""Stan programs, and black boxes with a gradient."""

import json

import arviz
import jax
import numpy as np
import pandas as pd
import pytest
import stanli
from scipy import stats

import jaxmc
from tests.support import assert_follows, assert_mean, sample

OPTIONS = {"key": jax.random.key(0), "progress": False}
DATA = {"N": 4, "y": np.array([3, 1, 4, 2]), "centre": np.arange(6.0).reshape(2, 3)}
PROGRAM = """
data { int N; array[N] int<lower=0> y; matrix[2, 3] centre; }
parameters { real<lower=0> rate; matrix[2, 3] table; array[2] simplex[3] shares; }
transformed parameters { real wait = 1 / rate; }
model {
  rate ~ gamma(2, 1);
  y ~ poisson(rate);
  to_vector(table) ~ normal(to_vector(centre), 1);
  for (k in 1:2) shares[k] ~ dirichlet([k, 2, 3]');
}
generated quantities {
  int again = poisson_rng(rate);
  array[2] vector[3] doubled = {2 * shares[1], 2 * shares[2]};
  vector[N] log_lik;
  for (n in 1:N) log_lik[n] = poisson_lpmf(y[n] | rate);
}
"""


@pytest.fixture
def written(tmp_path):
    def write(text=PROGRAM):
        (path := tmp_path / "model.stan").write_text(text)
        return path

    return write


def test_all_three_blocks_come_back_named_and_exact(written):
    result = jaxmc.sample_stan(written(), DATA, **OPTIONS)
    draws, weights = result.draws, np.array([[1, 2, 3], [2, 2, 3]])
    assert result.converged and list(draws) == [
        "rate",
        "table",
        "shares",
        "wait",
        "again",
        "doubled",
        "log_lik",
    ]
    assert_follows(draws["rate"], stats.gamma(12, scale=1 / 5))
    assert_follows(draws["table"], stats.norm(DATA["centre"]))
    assert_follows(draws["shares"], stats.beta(weights, weights.sum(1, keepdims=True) - weights))
    assert_mean(draws["again"] == 0, (5 / 6) ** 12)
    np.testing.assert_allclose(draws["wait"], 1 / draws["rate"])
    np.testing.assert_allclose(draws["doubled"], 2 * draws["shares"])
    assert arviz.loo(result.to_arviz()).n_data_points == 4
    longer = result.extend(10, progress=False).draws["again"]
    np.testing.assert_array_equal(longer[:, :-10], draws["again"])


def test_data_in_any_form_give_the_same_draws(written, tmp_path):
    (file := tmp_path / "data.json").write_text(json.dumps(DATA, default=np.ndarray.tolist))
    table = DATA | {"N": np.int8(4), "y": pd.Series(DATA["y"]), "centre": pd.DataFrame(DATA["centre"])}
    path, options = written(), OPTIONS | {"init": {"rate": 2.0}}
    first = jaxmc.sample_stan(path, DATA, checkpoint=tmp_path / "run", **options).draws
    for given in ((path, file), (str(path), table), (stanli.bridgestan_model(stan_file=path, data=DATA),)):
        np.testing.assert_array_equal(jaxmc.sample_stan(*given, **options).draws["table"], first["table"])
    np.testing.assert_array_equal(jaxmc.load(tmp_path / "run").draws["rate"], first["rate"])
    with pytest.raises(jaxmc.StorageError, match="different set of args"):
        jaxmc.sample_stan(path, DATA | {"y": [0, 0, 0, 0]}, checkpoint=tmp_path / "run", **options)


def test_a_rejection_rejects_the_move(written):
    text = 'parameters { real x; } model { if (x < -1) reject("too low"); x ~ std_normal(); }'
    assert_follows(jaxmc.sample_stan(written(text), **OPTIONS).draws["x"], stats.truncnorm(-1, np.inf))


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ("parameters { real x } model {}", None, "(?i)Stan said: .*syntax error"),
        (PROGRAM, DATA | {"y": [1, 2, 3]}, r"Stan said: .*\by\b"),
        (PROGRAM, DATA | {"y": [1, 2, 3, -1]}, r"Stan said: .*\by\b"),
        (PROGRAM, {"N": 4}, r"Stan said: .*\by\b"),
        (PROGRAM, DATA | {"y": np.ma.masked_equal(DATA["y"], 1)}, "masked entries"),
        ('parameters { real x; } model { if (x < 1e300) reject("never"); }', None, "no valid start.*never"),
        ("generated quantities { real x = 1; }", None, "no parameter"),
    ],
)
def test_a_bad_program_or_bad_data_give_stans_message(written, text, data, message):
    with pytest.raises(ValueError, match="(?si)" + message.removeprefix("(?i)")):
        jaxmc.sample_stan(written(text), data, **OPTIONS)


def test_an_index_out_of_range_is_no_rejection(written):
    text = "parameters { vector[2] x; } model { x ~ std_normal(); target += 0 * x[x[1] > 1 ? 3 : 1]; }"
    with pytest.raises(IndexError, match="out of range"):
        jaxmc.sample_stan(written(text), **OPTIONS)


def test_a_black_box_gives_hmc_its_gradient():
    def function(p, shape):
        slopes = {"rate": (shape - 1) / p["rate"] - 1, "pair": -p["pair"]}
        return (shape - 1) * np.log(p["rate"]) - p["rate"] - p["pair"] @ p["pair"] / 2, slopes

    box, init = jaxmc.black_box(function, gradient=True), {"rate": 1.0, "pair": np.zeros(2)}
    result = sample(box, init, args=(3.0,), constraints={"rate": jaxmc.positive})
    assert type(result.kernel) is jaxmc.HMC and result.num_evaluations < 20_000
    assert_follows(result.draws["rate"], stats.gamma(3))
    assert_follows(result.draws["pair"], stats.norm())
    with pytest.raises(NotImplementedError, match="none in its args"):
        jax.grad(box, 1)(init, 3.0)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: 0.0, r"return \(value, gradient\)"), (lambda x: (0.0, x[:1]), r"shape \(2,\)")],
)
def test_a_missing_or_misshapen_gradient_is_named(function, message):
    with pytest.raises(ValueError, match=message):
        sample(jaxmc.black_box(function, gradient=True), np.zeros(2))


def test_a_funnel_in_a_black_box_is_standardised():
    def funnel(x):
        v, z = x[:, :1], x[:, 1:] * np.exp(-x[:, :1])
        slope = (z**2 - 1).sum(1, keepdims=True) - v / 4
        return -(v[:, 0] ** 2) / 8 - (z**2 / 2 + v).sum(1), np.hstack([slope, -z * np.exp(-v)])

    result = sample(jaxmc.black_box(funnel, gradient=True, vectorized=True), np.zeros(10))
    assert isinstance(result.kernel, jaxmc.StandardisedHMC)
    assert_follows(result.draws[..., 0], stats.norm(0, 2))


def test_starts_are_on_the_programs_own_scale(tmp_path):
    (path := tmp_path / "scale.stan").write_text(
        "parameters { real<lower=0> s; } model { s ~ normal(0, 1); }"
    )
    still = {"kernel": jaxmc.RandomWalk(abs, 1e-9), "num_warmup": 0, "num_draws": 4, "progress": False}
    with pytest.warns(jaxmc.SamplingWarning):
        result = jaxmc.sample_stan(path, key=0, starts={"s": [0.5, 3.0]}, **still)
    np.testing.assert_allclose(result.draws["s"][:, 0], [0.5, 3], 1e-6)


@pytest.mark.parametrize(("bound", "is_guessed"), [("3", True), ("a", False), ("fmin(a, 9)", False)])
def test_later_blocks_are_right_whether_or_not_the_constraints_can_be_guessed(tmp_path, bound, is_guessed):
    (path := tmp_path / "bounds.stan").write_text(
        f"""parameters {{ real<lower=1> a; real<upper=2> b; real<lower=-1, upper={bound}> c; real d; }}
        model {{ [a, b, c, d] ~ normal(0, 3); }}
        generated quantities {{ real total = a + b + c + d; }}"""
    )
    model, calls = stanli.bridgestan_model(stan_file=str(path), data={}), []
    unconstrain = model.param_unconstrain
    model.param_unconstrain = lambda values: calls.append(1) or unconstrain(values)
    draws = jaxmc.sample_stan(model, **OPTIONS).draws
    np.testing.assert_allclose(draws["total"], sum(draws[name] for name in "abcd"), atol=1e-8)
    assert (len(calls) < 0.1 * draws["a"].size) == is_guessed
