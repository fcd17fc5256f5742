"""An index out of range is an error, unless it is meant or changes nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxmc
from tests.support import assert_mean, normal, sample

KEY, GROUPS, INIT = jax.random.key(0), np.array([1, 2, 3, 3]), np.zeros(3)
STRAY = pytest.raises(IndexError, match=r"Index 3 is out of range for an axis of size 3, at .*test_indices")


def model(x, groups):
    return normal(x) + normal(x[groups] - 1)


def numpyro_model(groups):
    x = numpyro.sample("x", dist.Normal().expand([3]))
    numpyro.sample("y", dist.Normal(x[groups]), obs=np.ones(4))


def run(log_density, *args):
    return jaxmc.run(jaxmc.MALA(log_density, 0.5, args=args), np.zeros((4, 3)), key=KEY, num_steps=2)


@pytest.mark.parametrize(
    "call",
    [
        lambda: sample(model, INIT, args=(GROUPS,)),
        lambda: sample(lambda x: model(x, GROUPS), INIT),
        lambda: sample(normal, INIT, record=lambda x: x[GROUPS]),
        lambda: sample(lambda p: -jnp.arange(3.0)[p["z"]], {"z": 1}, discrete={"z": [1, 2, 3]}),
        lambda: jaxmc.sample_each(model, INIT, key=KEY, args=[(GROUPS - 1,), (GROUPS,)], progress=False),
        lambda: jaxmc.sample_numpyro(numpyro_model, GROUPS, key=KEY, progress=False),
        lambda: jax.jit(lambda: run(model, GROUPS))(),
        lambda: jaxmc.find_modes(model, INIT, key=KEY, args=(GROUPS,)),
        lambda: jaxmc.evidence(
            jaxmc.Posterior(normal, model), lambda key: jax.random.normal(key, (3,)), key=KEY, args=(GROUPS,)
        ),
        lambda: jax.grad(lambda a: jaxmc.log_normaliser(lambda x: a * model(x, GROUPS), np.ones((2, 2, 3))))(
            1.0
        ),
        lambda: jaxmc.monte_carlo(lambda x: x[GROUPS], lambda key: jax.random.normal(key, (3,)), key=KEY),
        lambda: jaxmc.predict(lambda key, x: x[GROUPS], np.ones((2, 2, 3)), key=KEY),
        lambda: jaxmc.transition_matrix(jaxmc.Categorical(lambda z: -jnp.arange(3.0)[z], 4), np.arange(4)),
    ],
)
def test_groups_coded_from_one_are_refused_by_every_entry(call):
    with STRAY:
        call()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, g: x[g],
        lambda x, g: x[3],
        lambda x, g: jnp.outer(x + 1, x + 1)[0, g],
        lambda x, g: jnp.take(x, g),
        lambda x, g: jnp.take_along_axis(x, g, 0),
        lambda x, g: jax.vmap(lambda k: x[k])(g),
        lambda x, g: jax.jit(lambda x: jax.nn.relu(x[g] + 1))(x),
        lambda x, g: jax.checkpoint(lambda x: x[g])(x),
        lambda x, g: jax.lax.scan(lambda total, k: (total + x[k], None), 0.0, g)[0],
        lambda x, g: jax.lax.cond(g[0] > 0, lambda: x[g], lambda: g + 0 * x[0]),
        lambda x, g: x - jax.ops.segment_sum(jnp.ones(4), g, 3),
        lambda x, g: x - jnp.bincount(g, length=3),
        lambda x, g: x.at[g].add(1.0),
    ],
)
def test_each_way_to_index_is_checked(use, quick_compilation):
    log_density = lambda x, groups: normal(use(x, groups))  # noqa: E731
    with STRAY:
        run(log_density, GROUPS)


def test_a_negative_index_is_named_as_it_was_written():
    run(model, np.array([-3, -1]))
    with pytest.raises(IndexError, match="Index -4 is"):
        run(model, np.array([-4, -1]))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, g: jnp.where(g < 3, x[g], 0),
        lambda x, g: (g < 3) * x[g],
        lambda x, g: jnp.take(x, g, mode="clip"),
        lambda x, g: x.at[g].get(mode="fill", fill_value=0),
        lambda x, g: jnp.take(x, g, fill_value=0),
        lambda x, g: x.at[g].add(1.0, mode="drop"),
        lambda x, g: x + jax.ops.segment_sum(jnp.ones(4), g - 2, 3),
        lambda x, g: x + jax.ops.segment_sum((g < 3) * 1.0, g, 3),
        lambda x, g: jnp.repeat(x + 1, g[:3], total_repeat_length=2),
        lambda x, g: jnp.interp(x + 9, jnp.arange(3.0), x) + jnp.searchsorted(g, 9),
        lambda x, g: jax.lax.scan(lambda last, k: (x[k + 1], last), x[0], jnp.arange(3))[1],
        lambda x, g: jax.lax.cond(g[0] > 5, lambda: x[g], lambda: g + x[0]),
    ],
)
def test_an_index_that_is_meant_or_masked_passes(use, quick_compilation):
    assert np.isfinite(run(lambda x, groups: normal(use(x, groups)), GROUPS).state.log_density).all()


def test_a_masked_index_does_not_hide_a_wrong_one():
    with STRAY:
        run(lambda x, g: normal(jnp.where(g < 0, x[g + 9], 0)) + normal(x[g]), GROUPS)


def test_new_groups_are_checked_without_compiling(compilations):
    assert_mean(sample(model, INIT, args=(GROUPS - 1,)).draws, [1 / 2, 1 / 2, 2 / 3])
    compilations.clear()
    sample(model, INIT, args=(3 - GROUPS,))
    assert not compilations
    with STRAY:
        sample(model, INIT, args=(GROUPS,))
