"""The plots of finite chains, read back from their artists."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.sparse as sp
from matplotlib.patches import Circle, FancyArrowPatch
from scipy.spatial.distance import pdist

import jaxmc
from jaxmc import plot
from jaxmc.mixing.bounds import MixingBound

PLOTS = [plot.graph, plot.matrix, plot.eigenvalues, plot.total_variation]
DRIFT = jaxmc.MarkovChain([[0.5, 0.5, 0], [0, 0.7, 0.3], [0.2, 0, 0.8]], ["a", r"$\nonsense{$", "c"])


def line_of(size):
    steps = sp.diags_array([1.0, 2.0, 1.0], offsets=[-1, 0, 1], shape=(size, size))
    return jaxmc.MarkovChain.from_weights(steps.tocsr())


def labelled(ax):
    return {artist.get_label(): artist for artist in [*ax.lines, *ax.patches, *ax.collections]}


def patches(ax, kind):
    return [patch for patch in ax.patches if isinstance(patch, kind)]


@pytest.mark.parametrize("function", PLOTS)
def test_each_returns_its_axes_and_keeps_labels_as_text(function):
    for chain in DRIFT, jaxmc.MarkovChain([[1.0]]):
        figure, ax = plt.subplots()
        assert function(chain, ax=ax) is ax
        figure.canvas.draw()


def test_arrows_join_the_right_states_and_carry_their_chances():
    ax = plot.graph(DRIFT, positions=dict(zip(DRIFT.states, [(0, 0), (1, 0), (0, 1)], strict=True)))
    centres = np.array([circle.center for circle in patches(ax, Circle)])
    assert [text.get_text() for text in ax.texts[:3]] == list(DRIFT.states)
    found = np.zeros((3, 3))
    for arrow, text in zip(patches(ax, FancyArrowPatch), ax.texts[3:], strict=True):
        ends = arrow.get_path().vertices[[0, 3]]
        found[*np.linalg.norm(ends[:, None] - centres, axis=-1).argmin(1)] = float(text.get_text())
    np.testing.assert_allclose(found, DRIFT.matrix)


def test_classes_have_their_own_colours():
    ax = plot.graph(jaxmc.MarkovChain([[1, 0, 0, 0], [0.5, 0, 0.5, 0], [0, 1e-4, 0, 0.9999], [0, 0, 0, 1]]))
    lost, low, high, won = (circle.get_edgecolor() for circle in patches(ax, Circle))
    assert low == high and len({lost, low, won}) == 3
    assert "0.9999" in [text.get_text() for text in ax.texts]


@pytest.mark.parametrize("links", [[(i, j) for i in "ab" for j in "cdefghijkl"], ["ab", "cd", "ef", "gh"]])
def test_the_layout_keeps_twins_and_separate_parts_apart(links):
    chain = jaxmc.MarkovChain.from_graph([pair for i, j in links for pair in [(i, j), (j, i)]])
    circles = patches(plot.graph(chain), Circle)
    assert pdist([circle.center for circle in circles]).min() > 2 * circles[0].radius


def test_a_dense_graph_says_what_it_leaves_out():
    ax = plot.graph(jaxmc.MarkovChain.from_weights(np.ones((30, 30))))
    assert len(patches(ax, FancyArrowPatch)) == 800 and "800 of 900" in ax.get_title()


def test_the_matrix_masks_zeros_and_keeps_a_thin_diagonal():
    cells = plot.matrix(DRIFT).images[0].get_array()
    np.testing.assert_array_equal(cells.filled(0), DRIFT.matrix)
    np.testing.assert_array_equal(cells.mask, DRIFT.matrix == 0)
    cells = plot.matrix(line_of(1000), log=True).images[0].get_array()
    assert cells.shape == (200, 200) and (cells.diagonal()[1:-1] == 0.5).all() and cells.count() == 598


def test_eigenvalues_lie_in_their_discs():
    ax, exact = plot.eigenvalues(DRIFT), np.linalg.eigvals(DRIFT.matrix)
    dots = ax.collections[0].get_offsets().data @ [1, 1j]
    np.testing.assert_allclose(np.sort_complex(dots), np.sort_complex(exact))
    circles = [(circle.center[0], circle.radius) for circle in ax.patches]
    np.testing.assert_allclose(circles, [(0.5, 0.5), (0.7, 0.3), (0.8, 0.2), (0, 1), (0, abs(exact).min())])


def test_the_largest_of_many_discs_is_kept():
    chain = jaxmc.MarkovChain.from_weights(np.random.default_rng(0).random((40, 40)))
    ax = plot.eigenvalues(chain, k=3)
    assert len(ax.patches) == 12 and len(ax.collections[0].get_offsets()) == 3
    assert ax.patches[0].radius == chain.gershgorin().radii.max()


@pytest.mark.parametrize("chain", [DRIFT, line_of(30)], ids=["irreversible", "reversible"])
def test_the_distance_lies_between_its_bounds(chain):
    lines, time = labelled(plot.total_variation(chain, eps=0.1)), chain.mixing_time(0.1)
    steps, distances = lines["from the worst start"].get_data()
    np.testing.assert_allclose(distances, [chain.distance(int(step)) for step in steps], atol=1e-12)
    assert lines[f"mixing time to 0.1: {time}"].get_xdata()[0] == time
    lower, upper = (lines[f"spectral {side} bound"].get_ydata() for side in ("lower", "upper"))
    np.testing.assert_allclose(lower, (1 - chain.spectral_gap()) ** steps / 2)
    assert (lower <= distances).all() and (distances <= upper).all()
    np.testing.assert_allclose(chain.mixing_time_bounds(upper[-1]).upper, steps[-1])


def test_a_start_has_no_lower_bound_and_allows_a_large_chain():
    assert "spectral lower bound" not in labelled(plot.total_variation(DRIFT, start="c"))
    curve = plot.total_variation(large := line_of(3000), start=0, num_steps=20).lines[0]
    np.testing.assert_allclose(curve.get_ydata(), large.distance_curve(20, 0))


def test_chains_that_never_or_hardly_mix():
    lines = labelled(plot.total_variation(jaxmc.MarkovChain([[0, 1], [1, 0]])))
    assert "mixing time to 0.25: never" in lines and (lines["from the worst start"].get_ydata() == 0.5).all()
    curve = plot.total_variation(jaxmc.MarkovChain([[1, 1e-20], [1e-20, 1]])).lines[0]
    np.testing.assert_allclose(curve.get_ydata(), np.exp(-2e-20 * curve.get_xdata()) / 2, 1e-6)


def test_a_mixing_bound_is_drawn_with_its_time():
    bound = MixingBound(20.0 + np.random.default_rng(0).geometric(0.2, 1000), 20, 0.1)
    curve, time, eps = plot.total_variation(bound).lines
    np.testing.assert_array_equal(curve.get_ydata(), bound.distance.value)
    assert (time.get_xdata()[0], eps.get_ydata()[0]) == (bound.steps, 0.1)
    unmet = plot.total_variation(MixingBound(np.append(np.ones(99), np.inf), 1, 0.25))
    assert labelled(unmet)["no bound: 1 of 100 pairs never met"].get_ydata()[0] == 1


def test_a_million_states_are_refused_before_any_work():
    chain = jaxmc.MarkovChain(sp.eye_array(10**6, format="csr"))
    for function in PLOTS:
        with pytest.raises(ValueError, match="the chain has 1,000,000"):
            function(chain)
    assert not plt.get_fignums() and not vars(chain).get("_memory")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.matrix(np.eye(2)), r"pass jaxmc.MarkovChain\(matrix\)"),
        (lambda: plot.graph(DRIFT, positions={"a": (0, 0)}), "no point for the state"),
        (lambda: plot.graph(DRIFT, positions=np.zeros((3, 2))), "distinct"),
        (lambda: plot.total_variation(jaxmc.MarkovChain(np.eye(2))), "2 closed classes"),
        (lambda: plot.total_variation(DRIFT, eps=2), "eps must be"),
        (lambda: plot.total_variation(MixingBound(np.ones(99), 1, 0.25), start=0), "takes no start"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
