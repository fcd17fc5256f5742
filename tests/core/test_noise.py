import jax
import jax.extend.random
import numpy as np
import pytest
from scipy import stats

from jaxmc.core import noise


def test_uniforms_reach_neither_end_so_normals_are_finite():
    # Half precision has so few values that these draws include the extreme ones.
    numbers = noise.uniforms(jax.random.key(0), (100_000,), np.float16)
    assert numbers.min() == 1 - numbers.max() == np.finfo(np.float16).eps / 2
    assert np.isfinite(noise.normals(jax.random.key(0), (), 100_000, 0, np.float16)[0]).all()


def test_the_unrolled_generator_is_threefry():
    words, counts = np.array([7, 2**32 - 5], np.uint32), np.arange(100, dtype=np.uint32)
    expected = jax.extend.random.threefry_2x32(words, np.concatenate([0 * counts, counts]))
    np.testing.assert_array_equal(np.concatenate(noise.threefry(words, 100)), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normals_have_the_right_law_tails_and_independence(dtype, float64):
    vectors, extra = noise.normals(jax.random.key(0), (250_000,), 4, 1, dtype)
    vectors, (extra,) = np.asarray(vectors, float), np.asarray(extra, float)
    assert stats.kstest(vectors.ravel(), "norm").pvalue > 1e-3
    assert stats.kstest(extra, "uniform").pvalue > 1e-3
    assert stats.binomtest(np.sum(abs(vectors) > 3.5), vectors.size, 2 * stats.norm.sf(3.5)).pvalue > 1e-3
    correlations = np.corrcoef([*vectors.T, *vectors.T**2, extra]) - np.eye(9)
    assert abs(correlations).max() < 4.5 / 250_000**0.5
