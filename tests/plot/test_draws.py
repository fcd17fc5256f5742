"""The plots of draws, read back from their artists."""

import runpy
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import jaxmc
from jaxmc import plot

NOT_MATHS = r"$\nonsense{$"


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def titles(axes):
    return [ax.get_title("left") for ax in axes]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def result_of(kernel, draws, last=None, diverging=None):
    """A result without the wait for `sample`."""
    zeros = np.zeros(draws.shape[:2])
    info = jaxmc.Info(zeros, zeros, zeros if diverging is None else diverging, zeros, zeros)
    state = jaxmc.State(draws[:, -1] if last is None else last, zeros[:, 0])
    return jaxmc.Result(
        draws,
        [],
        zeros,
        info,
        kernel or jaxmc.Kernel(sum),
        state,
        zeros[:, 0],
        1,
        0,
        0,
        [],
        None if last is None and kernel else abs,
        zeros,
    )


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        runpy.run_path(plot.__file__)


def test_a_result_a_trace_and_bare_draws_give_a_line_for_each_chain():
    draws = normal(3, 20)
    for source in [draws, list(draws), jaxmc.Trace(draws, None, None), result_of(None, draws)]:
        ax = plt.subplot()
        assert plot.trace(source, ax=ax) is ax
        np.testing.assert_array_equal([line.get_ydata() for line in ax.lines[-3:]], draws)


def test_one_stuck_chain_in_4096_is_drawn_and_named():
    draws = normal(4096, 40)
    draws[1234] = 6
    (trace,), (rank,), (lags,) = (f(draws) for f in (plot.trace, plot.rank, plot.autocorrelation))
    for ax in trace, rank, lags:
        assert legend(ax) == ["4,096 chains", "chain 0", "most atypical: 1234"]
        assert len(ax.lines) + len(ax.collections) <= 6
    assert (trace.lines[1].get_ydata() == 6).all() and (lags.lines[1].get_ydata() == 1).all()
    np.testing.assert_array_equal(rank.lines[1].get_ydata()[::2], [0, 0, 0, 4])
    whole, most, half = (band.get_paths()[0].vertices[:, 1] for band in trace.collections)
    assert (whole.min(), whole.max()) == (draws.min(), 6)
    np.testing.assert_allclose([abs(most).mean(), abs(half).mean()], stats.norm.ppf([0.95, 0.75]), 0.02)


def test_a_long_chain_keeps_its_ends_and_every_spike():
    draws, spikes = normal(1, 100_001), np.arange(7, 100_000, 997)
    draws[0, spikes] = 9 * (-1) ** spikes
    steps, values = plot.trace(draws)[0].lines[0].get_data()
    assert len(steps) <= 4002 and {0, 100_000, *spikes} <= set(steps)
    np.testing.assert_array_equal(values, draws[0, steps])


def test_ties_leave_the_ranks_of_mixed_chains_level():
    (ax,) = plot.rank(normal(4, 10_000) > 1)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines[:4]], 1, atol=0.15)


def test_autocorrelation_is_the_diagnostic():
    draws = normal(2, 200).cumsum(1)
    (ax,) = plot.autocorrelation(draws, max_lag=7)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines[:2]], jaxmc.autocorrelation(draws, 7))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("sd", ["sd"]),
        (["layer.w[1, 2]", "sd", "sd"], ["layer.w[1,2]", "sd"]),
        ("layer.w[:,-1]", ["layer.w[0,2]", "layer.w[1,2]"]),
        ("s", ["s.a"]),
    ],
)
def test_parameters_are_chosen_by_name(names, expected):
    w = normal(1, 5, 2, 3)
    axes = plot.trace({"sd": w[..., 1, 2], "s": {"a": w[..., 0, 2]}, "layer": {"w": w}}, names=names)
    assert titles(axes) == expected
    row = 0 if expected[0] in ("s.a", "layer.w[0,2]") else 1
    np.testing.assert_array_equal(axes[0].lines[0].get_ydata(), w[0, :, row, 2])


def test_a_million_parameters_are_capped_with_a_warning():
    draws = np.broadcast_to(normal(2, 5, 1), (2, 5, 10**6))
    with pytest.warns(UserWarning, match=r"first 12 of 1,000,000 parameters.*names='x\[12\]'") as caught:
        assert len(plot.trace(draws)) == 12
    assert caught[0].filename == __file__
    assert titles(plot.trace(draws, names="x[999999]")) == ["x[999999]"]


def test_a_histogram_meets_its_density_without_the_constant():
    rng = np.random.default_rng(0)
    draws = {"heavy": rng.standard_cauchy((4096, 50)), "whole": rng.poisson(3, (4096, 50))}
    densities = {"heavy": lambda x: 7 - np.log1p(x**2), "whole": stats.poisson(3).logpmf}
    heavy, whole = plot.histogram(draws, densities)
    for ax, exact in [(heavy, stats.cauchy.pdf), (whole, stats.poisson(3).pmf)]:
        points, density = ax.lines[0].get_data()
        np.testing.assert_allclose(density, exact(points), 0.01)
    heights, edges, _ = heavy.patches[0].get_data()
    np.testing.assert_allclose(heights * np.diff(edges), np.diff(stats.cauchy.cdf(edges)), atol=0.004)
    assert (
        f"({np.sum((draws['heavy'] < edges[0]) | (draws['heavy'] > edges[-1])):,} outside)"
        in legend(heavy)[0]
    )
    np.testing.assert_array_equal(whole.patches[0].get_data().edges[:3], [-0.5, 0.5, 1.5])


def test_a_result_brings_its_density_with_constraints_and_without_jacobian():
    kernel = jaxmc.RandomWalk(lambda x, rate: -rate * x, args=(2.0,), constraints=jaxmc.positive)
    stuck = np.random.default_rng(0).uniform(0.2, 0.6, (4, 100))
    points, density = plot.histogram(result_of(kernel, stuck))[0].lines[0].get_data()
    assert points[0] < 0 and points[-1] > 1.9  # It shows the mass that the chains missed.
    np.testing.assert_allclose(density, stats.expon.pdf(points, scale=0.5), 0.03)
    assert not plot.histogram(result_of(kernel, stuck**2, last=stuck[:, -1]))[0].lines


def test_a_joint_density_gives_marginals_whatever_the_limits():
    draws = normal(100, 1000, 2).cumsum(-1)
    (ax,) = plot.histogram(
        draws, lambda x: -(x[0] ** 2 + (x[1] - x[0]) ** 2) / 2, names="x[1]", limits=(0, 1)
    )
    points, density = ax.lines[0].get_data()
    np.testing.assert_allclose(density, stats.norm.pdf(points, scale=2**0.5), 0.02)


def test_a_vague_prior_is_cropped_and_a_conflicting_one_is_not():
    z = normal(4, 2000)
    conflict, vague = plot.prior_posterior({"a": z, "b": 1000 * z}, {"a": 9 + z / 10, "b": 3 + z})
    assert conflict.get_xlim()[0] < -3 and conflict.get_xlim()[1] > 9.3
    assert np.ptp(vague.get_xlim()) < 60
    peaks = [bars.get_data().values.max() for bars in vague.patches]
    np.testing.assert_allclose(peaks, [0.4 / 1000, 0.4], 0.1)


def test_pairs_marks_the_divergences_even_far_out():
    draws, diverging = normal(4096, 5, 3), np.zeros((4096, 5), bool)
    draws[7, 2, 0], diverging[7, 2], diverging[9, 0] = -30, True, True
    axes = plot.pairs(result_of(None, draws, diverging=diverging))
    counts, dots = axes[2, 0].collections
    np.testing.assert_array_equal(dots.get_offsets(), draws[diverging][:, [0, 2]])
    assert 4096 * 5 - 3 <= counts.get_array().sum() <= 4096 * 5 and axes[2, 0].get_xlim()[0] == -30
    assert legend(axes[0, 1]) == ["2 of 20,480\ndraws diverged"]
    assert (axes[2, 1].get_xlabel(), axes[2, 0].get_ylabel()) == ("x[1]", "x[2]")


def test_a_walk_lies_over_contours_of_known_mass_in_the_order_named():
    draws = {"a": normal(4096, 10), "b": 3 * normal(10, 4096).T}
    ax = plot.walk(draws, lambda p: -(p["a"] ** 2 + p["b"] ** 2 / 9) / 2, names=["b", "a"], num_draws=6)
    assert len(ax.lines) == 3 and ax.get_xlabel() == "b"
    np.testing.assert_array_equal(ax.lines[2].get_data(), [draws["b"][2, :6], draws["a"][2, :6]])
    half = ax.collections[0].get_paths()[-1].vertices
    np.testing.assert_allclose(np.hypot(half[:, 0] / 3, half[:, 1]), stats.chi(2).median(), 0.02)


def test_labels_are_not_mathtext_and_constant_draws_can_be_drawn():
    draws = {NOT_MATHS: np.ones((8, 1)), "b": np.zeros((8, 1), int)}
    for function in [plot.trace, plot.rank, plot.autocorrelation, plot.histogram, plot.pairs, plot.walk]:
        ax = np.ravel(function(draws))[0]
        ax.figure.set_layout_engine("none")
        ax.figure.canvas.draw()
        assert NOT_MATHS in (ax.get_title("left"), ax.get_xlabel(), ax.get_ylabel())


THREE = normal(2, 5, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.trace(np.zeros(5)), r"shaped \(chain, draw"),
        (lambda: plot.trace("draws.csv"), "must be a Result"),
        (lambda: plot.trace(np.zeros((2, 0))), "holds no numbers"),
        (lambda: plot.trace({"a": THREE, "b": THREE[:1]}), "must share"),
        (lambda: plot.trace({"a": np.array([[0, np.nan]])}), "a is not finite .* chain 0 at draw 1"),
        (
            lambda: plot.trace({"beta": THREE}, names="bet"),
            "No parameter is named 'bet'. The draws hold beta",
        ),
        (lambda: plot.trace(THREE, names="x[3]"), r"x has shape \(3,\)"),
        (lambda: plot.trace(THREE, names=0), "names must be"),
        (lambda: plot.trace(THREE, ax=plt.subplot()), "needs 3 axes"),
        (lambda: plot.trace(THREE, ax=plt.figure()), "must be matplotlib Axes"),
        (lambda: jax.eval_shape(plot.trace, THREE), "outside jit"),
        (lambda: plot.rank(THREE[:1]), "two or more"),
        (lambda: plot.histogram(THREE, jnp.sum), "one or two parameters"),
        (lambda: plot.histogram(THREE, limits=(1, 0)), "limits must be"),
        (lambda: plot.histogram(THREE[..., 0], lambda x: np.log(-abs(x))), "not finite anywhere"),
        (lambda: plot.prior_posterior({"a": THREE}, {"b": THREE}), "prior must have draws"),
        (lambda: plot.pairs(THREE, names="x[0]"), "Use histogram"),
        (lambda: plot.pairs(THREE, diverging=[True]), "diverging must be shaped"),
        (lambda: plot.walk(THREE), "Choose two"),
        (lambda: plot.walk(THREE[..., :2], jnp.square), "must return a scalar"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
