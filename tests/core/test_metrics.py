import jax
import numpy as np
import pytest

import jaxmc

RNG = np.random.default_rng(0)
SCALE, STRETCH = RNG.uniform(0.5, 2, 5), np.array([0.1, 4.0])
BASIS, FACTOR = np.linalg.qr(RNG.normal(size=(5, 2))).Q, RNG.normal(size=(5, 5))


@pytest.mark.parametrize(
    ("metric", "matrix"),
    [
        (jaxmc.DiagonalMetric(SCALE), np.diag(SCALE)),
        (
            jaxmc.LowRankMetric(SCALE, BASIS, STRETCH),
            SCALE[:, None] * (np.eye(5) + BASIS * (STRETCH - 1) @ BASIS.T),
        ),
        (jaxmc.DenseMetric(FACTOR), FACTOR),
        (jaxmc.DenseMetric.from_covariance(FACTOR @ FACTOR.T), np.linalg.cholesky(FACTOR @ FACTOR.T)),
    ],
)
def test_a_metric_and_its_transpose_are_the_documented_matrix(metric, matrix):
    identity = np.eye(5, dtype=np.float32)
    np.testing.assert_allclose(jax.vmap(metric.apply)(identity).T, matrix, atol=1e-5)
    np.testing.assert_allclose(jax.vmap(metric.transpose)(identity), matrix, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jaxmc.DiagonalMetric([1, 0]), "positive"),
        (lambda: jaxmc.DiagonalMetric(np.eye(2)), "a vector"),
        (lambda: jaxmc.LowRankMetric(SCALE, BASIS.T, STRETCH), r"shape \(5, 2\)"),
        (lambda: jaxmc.DenseMetric(BASIS), "square"),
        (lambda: jaxmc.DenseMetric.from_covariance([[1, 2], [2, 1]]), "positive definite"),
    ],
)
def test_bad_metrics_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
