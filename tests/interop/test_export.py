import dataclasses
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import arviz
import equinox as eqx
import flax.linen as linen
import jax
import numpy as np
import pytest
import scipy.sparse as sp
from scipy import stats

import jaxmc
from jaxmc.results.summary import Summary
from tests.support import assert_follows, normal, sample

DATA = np.random.default_rng(0).normal(size=20)
NASTY, ESCAPED = "<b>&", "&lt;b&gt;&amp;"


@pytest.fixture(scope="module")
def result():
    def likelihood(position, data):
        return jax.scipy.stats.norm.logpdf(data, position[NASTY][0])

    posterior = jaxmc.Posterior(normal, likelihood)
    return sample(
        posterior, {NASTY: np.zeros(2)}, args=(DATA,), kernel=jaxmc.NUTS(posterior), target_ess=4000
    )


def test_loo_of_a_posterior_is_the_exact_one(result):
    # Without one observation, the mean has precision 20 about the sum of the others over 20.
    exact = stats.norm((DATA.sum() - DATA) / 20, np.sqrt(1 + 1 / 20)).logpdf(DATA).sum()
    loo = arviz.loo(result.to_arviz())
    assert loo["elpd"] == pytest.approx(exact, abs=0.1)


def test_the_statistics_have_their_standard_names(result):
    found = result.to_arviz(log_likelihood=False).sample_stats
    names = {"lp", "acceptance_rate", "step_size", "n_steps", "tree_depth", "diverging", "energy"}
    names.add("reached_max_treedepth")
    assert set(found.data_vars) == names and found["diverging"].dtype == bool
    assert np.all(
        (2 ** (found["tree_depth"] - 1) <= found["n_steps"]) & (found["n_steps"] < 2 ** found["tree_depth"])
    )
    np.testing.assert_array_equal(found["lp"], result.log_density)


def test_labels_and_a_log_likelihood_can_be_given(result):
    def terms(draw, data):
        return {"y": data + shift}

    for shift in (0, 1):
        found = result.to_arviz(log_likelihood=terms, dims={NASTY: ["k"], "y": ["row"]}, coords={"k": "ab"})
        np.testing.assert_allclose(found.log_likelihood["y"].isel(chain=-1, draw=-1), DATA + shift, atol=1e-6)
    np.testing.assert_array_equal(found.posterior[NASTY].sel(k="b"), result.draws[NASTY][..., 1])
    with pytest.raises(ValueError, match="has 3 labels"):
        result.to_arviz(log_likelihood=False, dims={NASTY: ["k"]}, coords={"k": "abc"})


def test_recorded_draws_are_not_taken_for_positions(result):
    recorded = dataclasses.replace(result, draws={NASTY: 2 * result.draws[NASTY]}, record=abs)
    assert not hasattr(recorded.to_arviz(), "log_likelihood")
    with pytest.raises(ValueError, match="without record="):
        recorded.to_arviz(log_likelihood=True)


def test_a_summary_converts_to_pandas_with_all_rows_and_its_labels(result):
    notes = {"dims": {NASTY: ["k"]}, "coords": {"k": ["a", "b"]}}
    summary = Summary(result.draws, result.log_density.shape[1], "", 1, notes)
    frame = summary.to_pandas()
    assert list(frame.columns) == list(summary) and list(frame.index) == [f"{NASTY}[a]", f"{NASTY}[b]"]
    np.testing.assert_allclose(frame["mean"], result.draws[NASTY].mean((0, 1), float), atol=1e-6)


def test_html_is_escaped(result, monkeypatch):
    troubled = dataclasses.replace(result, problems=[f"Look at {NASTY}."])
    page = troubled._repr_html_()
    assert f"<th>{ESCAPED}[1]</th>" in page and f"Look at {ESCAPED}." in page and NASTY not in page
    monkeypatch.setattr("jaxmc.sampling.export.HTML_NUMBERS", 10)
    page = troubled._repr_html_()
    assert "NOT CONVERGED" in page and ESCAPED in page and "<table>" not in page


def test_a_chain_shows_the_corner_of_its_matrix():
    chain = jaxmc.MarkovChain([[0.75, 0.25], [1, 0]], [NASTY, ("a", 1)])
    assert f"<tr><th>{ESCAPED}</th><td>0.75</td><td>0.25</td></tr>" in chain._repr_html_()
    assert NASTY not in chain._repr_html_()
    page = jaxmc.MarkovChain(sp.eye_array(100_000))._repr_html_()
    assert "100,000 states" in page and page.count("<td>1</td>") == 12
    assert jax.tree.map(lambda matrix: np.stack([matrix] * 2), chain)._repr_html_() is None


def test_equinox_and_flax_parameters_are_positions():
    key, dense, one = jax.random.key(0), linen.Dense(1), np.ones(1)
    network, rest = eqx.partition(eqx.nn.MLP(1, 1, 1, 0, key=key), eqx.is_inexact_array)
    init = {"equinox": network, "linen": dense.init(key, one)}
    apply = {"equinox": lambda own: eqx.combine(own, rest)(one), "linen": lambda own: dense.apply(own, one)}
    with suppress(ImportError):  # NNX reads JAX's private names, so it lags behind the newest JAX.
        from flax import nnx

        graph, init["nnx"], other = nnx.split(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), nnx.Param, ...)
        apply["nnx"] = lambda own: nnx.merge(graph, own, other)(one)

    result = sample(lambda x: normal(x) + normal([apply[name](x[name]) for name in x]), init)
    assert jax.tree.structure(result.draws) == jax.tree.structure(init)
    for leaf in jax.tree.leaves(result.draws):
        assert_follows(leaf, stats.norm(0, np.sqrt(2 / 3)))
    assert {"equinox.layers.0.weight", "linen.params.kernel"} < set(result.to_arviz().posterior.data_vars)


def test_a_missing_package_gets_its_install_command(result, monkeypatch):
    from jaxmc.interop.numpyro import sample_numpyro
    from jaxmc.interop.pymc import sample_pymc

    for package, call in {
        "xarray": lambda: result.to_arviz(),
        "pandas": lambda: result.summary(show=False).to_pandas(),
        "numpyro": lambda: sample_numpyro(normal, key=None),
        "pymc": lambda: sample_pymc(key=None),
    }.items():
        with monkeypatch.context() as patch, pytest.raises(ImportError, match=f"pip install {package}$"):
            patch.setitem(sys.modules, package, None)
            call()


def test_importing_loads_no_optional_package():
    optional = "arviz blackjax equinox flax matplotlib networkx numpyro pandas pymc pytensor xarray"
    program = (
        "import sys, jaxmc;"
        "from jaxmc.interop import blackjax, numpyro, pymc;"
        f"assert not (loaded := set({optional.split()}) & set(sys.modules)), loaded"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2]).returncode == 0


def test_only_hamiltonian_kernels_export_an_energy_and_nuts_its_depth_limit():
    assert "energy" not in sample(normal, 0.0, kernel=jaxmc.RandomWalk(normal)).to_arviz().sample_stats
    for depth, reached in ((2, 1), (10, 0)):
        kernel = jaxmc.NUTS(normal, 0.3, max_depth=depth)
        found = sample(normal, np.zeros(5), kernel=kernel, num_warmup=0, thin=2).to_arviz().sample_stats
        assert float(found["reached_max_treedepth"].mean()) == pytest.approx(reached, abs=0.05)
