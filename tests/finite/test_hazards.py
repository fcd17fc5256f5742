"""Nothing that the user gave is narrowed, wrapped, clamped or left stale."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
import scipy.sparse as sp
import threadpoolctl
from jax.extend.core import jaxprs_in_params

import jaxmc
from jaxmc import MarkovChain
from tests.finite.support import OZ, close, quick_jit, random_matrix

KEY = jax.random.key(0)


def precisions(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield equation.params["precision"]
        for inner in jaxprs_in_params(equation.params):
            yield from precisions(inner)


PRODUCTS = {
    "cuts": lambda c: (c.conductance([0]), c.cheeger_bounds()),
    "gap": lambda c: c.spectral_gap(),
    "vectors": lambda c: (c.eigenvectors(2), c.perron_frobenius([0, 1])),
    "averages": lambda c: (c.entropy_rate(), c.asymptotic_variance([1, 2, 4]), c.kemeny()),
    "passage": lambda c: (c.fundamental_matrix(), c.mean_first_passage(), c.committor(0, 1)),
    "evolution": lambda c: (c.distance_curve(3, 0), c.power(5), c.mixing_time(start=0)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_have_full_precision_in_values_and_derivatives(name):
    @jax.jit
    def total(matrix):
        return sum(part.real.sum() for part in jax.tree.leaves(PRODUCTS[name](MarkovChain(matrix))))

    found = set(precisions(jax.make_jaxpr(jax.value_and_grad(total))(np.array(OZ)).jaxpr))
    assert found == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize("call", [MarkovChain.stationary, lambda chain: chain.hitting_time(0)])
def test_sparse_solves_start_no_blas_threads(call, monkeypatch):
    threads, solve = set(), scipy.sparse.linalg.gcrotmk

    def watched(*args, **options):
        threads.update(
            each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"
        )
        return solve(*args, **options)

    monkeypatch.setattr(scipy.sparse.linalg, "gcrotmk", watched)
    chain = MarkovChain(sp.csr_array(random_matrix(1200, density=0.01)))
    with threadpoolctl.threadpool_limits(2):
        call(chain)
    assert threads == {1}


def test_one_chain_serves_both_precisions():
    chain = MarkovChain(random_matrix(3))
    narrow = quick_jit(lambda state: (chain.distribution(state, 2), chain.conductance(state)))
    narrow(1)
    with jax.enable_x64(True):
        law, cut = quick_jit(lambda state: (chain.distribution(state, 2), chain.conductance(state)))(1)
    close(law, chain.distribution(1, 2), 1e-14)
    close(cut, chain.conductance(1), 1e-14)


def test_an_array_changed_in_place_is_read_again():
    values, law, kept = np.array([1.0, 2, 4]), np.array([1.0, 0, 0]), []

    def answers():
        kept.append(
            quick_jit(
                lambda p: (MarkovChain(p).asymptotic_variance(values), jaxmc.total_variation(p[0], law))
            )
        )
        return kept[-1](np.array(OZ))

    before = answers()
    values *= 2
    law[:] = OZ[0]
    close(answers(), [4 * before[0], 0], 1e-5)


def test_repeated_entries_of_a_narrow_type_do_not_wrap():
    counts = sp.coo_array((np.array([200, 100, 100, 1], np.uint8), ([0, 0, 0, 1], [0, 0, 1, 0])))
    close(MarkovChain.from_weights(counts).matrix.toarray(), [[0.75, 0.25], [1, 0]])


def test_large_labels_keep_every_digit():
    labels = [-1, 2**63 + 1, 3_000_000_000]
    assert MarkovChain(OZ, labels).label([1, 2]).tolist() == labels[1:]
    assert MarkovChain.from_graph(np.array([[1e19, 2e19], [2e19, 1e19]])).states == (1e19, 2e19)
    # 2**32 + 7 would wrap to 7, and the two dates are one float32.
    assert jax.jit(MarkovChain(OZ, [2**32 + 7, 7, 5]).index)(7) == 1
    assert jax.jit(MarkovChain(OZ, [2458123.01, 2458123.02, 5]).index)(2458123.02) == -1


def test_a_long_period_and_many_steps_are_exact(float64):
    lengths = [3, 5, 7, 11, 13, 17, 19, 23]
    rings = scipy.linalg.block_diag(*(np.roll(np.eye(length), 1, 1) for length in lengths))
    assert int(quick_jit(lambda matrix: MarkovChain(matrix).period())(rings)) == math.prod(lengths)
    assert MarkovChain(rings).distribution(8, np.int64(3_000_000_000)).argmax() == 8 + 3_000_000_000 % 7


def test_a_position_out_of_range_never_becomes_a_state(float64):
    chain = MarkovChain(OZ)
    assert jax.jit(chain.init)(np.int64(2**32 + 1)).position == -1
    with pytest.raises(ValueError, match="3 is not a state"):
        chain.evaluate(jnp.asarray(3))


def test_masked_numbers_are_not_read():
    with pytest.raises(ValueError, match=r"matrix\[1, 1\] is nan"):
        MarkovChain(np.ma.masked_equal(OZ, 0))
    with pytest.raises(ValueError, match="finite"):
        MarkovChain(OZ).asymptotic_variance(np.ma.masked_equal([1, -999, 2], -999))


def test_callbacks_keep_float64_on_another_thread():
    matrix = np.pad(random_matrix(4), (0, 1))
    matrix[-1, 0] = 1  # A transient state, which sends the stationary law to the host.

    @jax.jit
    def late(square):
        # What waits for a large product is run by one of the threads that computed it.
        chain = MarkovChain(matrix + 0 * jnp.sort(jnp.sin(square @ square).ravel())[0])
        return chain.prepare(0)[0].table.slots, chain.stationary(), square @ square

    known = MarkovChain(matrix)
    with jax.enable_x64(True):
        for _ in range(8):
            slots, law, _ = late(jnp.ones((700, 700)))
            close(np.asarray(slots, float), known.prepare(0)[0].table.slots.astype(float), 0, 4)
            close(law, known.stationary(), 1e-14)
