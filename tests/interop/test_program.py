import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmc.interop.program import Bound

POSITION = np.zeros(3, np.float32)


def in_a_loop(data):
    return lambda x: jax.lax.scan(lambda total, row: (total + x @ data + row, None), 0.0, data)[0]


def in_jit(data):
    return jax.jit(lambda x: x @ data)


def in_a_derivative_rule(data):
    function = jax.custom_jvp(lambda x: x @ data)
    function.defjvp(lambda x, dx: (x[0] @ data, dx[0] @ data))
    return function


def in_a_callback(data):
    @jax.custom_jvp
    def function(x):
        return jax.pure_callback(lambda x: np.float32(x @ data), jax.ShapeDtypeStruct((), np.float32), x)

    function.defjvp(lambda x, dx: (function(*x), dx[0].sum()))
    return function


@pytest.mark.parametrize(
    "make",
    [lambda data: lambda x: x.sum() * float(data[0]), in_a_loop, in_jit, in_a_derivative_rule, in_a_callback],
)
def test_a_shared_program_never_holds_old_data(make):
    cached = jax.jit(lambda program, x, data: jax.value_and_grad(program)(x, data), static_argnums=0)
    for data in (np.float32([1, 2, 3]), np.float32([4, 5, 6])):
        traced = Bound.of(make(data), POSITION)
        found, expected = (
            cached(traced.program, POSITION + 1, traced.data),
            jax.jit(jax.value_and_grad(make(data)))(POSITION + 1),
        )
        assert jax.tree.all(jax.tree.map(np.allclose, found, expected))


def test_matrix_products_keep_full_precision():
    traced = Bound.of(lambda x: jnp.dot(np.ones((3, 3)), x), POSITION)
    assert "HIGHEST" in str(jax.make_jaxpr(traced)(POSITION))
