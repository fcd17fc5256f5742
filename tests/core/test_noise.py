import jax
import numpy as np

from jaxmc.core import noise


def test_uniforms_reach_neither_end_so_normals_are_finite():
    # Half precision has so few values that these draws include the extreme ones.
    numbers = noise.uniforms(jax.random.key(0), (100_000,), np.float16)
    assert numbers.min() == 1 - numbers.max() == np.finfo(np.float16).eps / 2
    assert np.isfinite(noise.to_normal(numbers)).all()
