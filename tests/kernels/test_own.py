"""Kernels written as docs/own-kernel.md says."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from tests.support import assert_follows, normal, sample

KEY = jax.random.key(0)
Law = enum.Enum("Law", ["normal", "laplace"])


class Walk(jaxmc.Kernel):
    """A random walk with a field of every kind."""

    step_size: float = 1
    tries: int = 2
    law: Law = Law.normal
    name: str = "walk"
    metropolis: bool = True
    axes: tuple[int, ...] = (0,)
    options: Any = None

    continuous = True

    def step(self, state, key):
        assert self.name == "walk" and self.options["tags"] == {"a"} and self.options["n"] in range(3)
        for noise_key, test_key in jax.random.split(key, (self.tries, 2)):
            noise = getattr(jax.random, self.law.name)(noise_key, state.free.shape).transpose(self.axes)
            new = self.evaluate(state.free + self.step_size * self.options["scales"] * noise)
            rate = jnp.minimum(1, jnp.exp(new.log_density - state.log_density)) if self.metropolis else 1
            accepted = jax.random.uniform(test_key) < rate
            state = jax.lax.cond(accepted, lambda new, _: new, lambda _, old: old, new, state)
        return state, jaxmc.Info(rate, accepted, False, -state.log_density, self.tries)


WALK = Walk(normal, options={"scales": np.full(2, 1e-3), "n": 1, "tags": {"a"}})


@pytest.mark.parametrize("first", [1, np.array([1e6, 2e6])])
def test_it_is_tuned_whatever_other_fields_it_has(first):
    result = sample(normal, np.zeros(2), kernel=WALK.replace(step_size=first))
    assert 0.2 < result.info.acceptance_rate.mean() < 0.45 and result.kernel.tries == 2
    assert np.ptp(result.kernel.step_size / first) < 1e-12
    assert_follows(result.draws, stats.norm())


def test_it_is_tuned_under_jit_and_as_a_part():
    tune = jax.jit(lambda kernel: jaxmc.warmup(kernel, np.zeros((16, 2)), key=KEY, num_steps=400)[0])
    assert 1000 < tune(jaxmc.Cycle(normal, [WALK])).parts[0].step_size < 4000


def test_only_floats_and_arrays_are_leaves():
    assert len(jax.tree.leaves(WALK)) == 2
    assert jax.tree.structure(WALK) == jax.tree.structure(jax.tree.map(lambda _: 0, WALK))
    assert jax.tree.structure(WALK) == jax.tree.structure(WALK.replace(step_size=0.5))
    assert jax.tree.structure(WALK) != jax.tree.structure(WALK.replace(tries=3))
    assert jax.vmap(lambda kernel: kernel.step_size * kernel.tries)(
        jax.tree.map(lambda leaf: np.stack([leaf] * 3), WALK)
    ).tolist() == [2, 2, 2]


def test_a_step_size_that_is_no_field_gets_a_warning():
    class Still(jaxmc.Kernel):
        step_size = 0.1

        def step(self, state, key):
            return state, jaxmc.Info(1.0, True, False, 0.0, 0)

    with pytest.warns(UserWarning, match="step_size: float = 0.1"):
        jaxmc.warmup(Still(normal), np.zeros(2), key=KEY, num_steps=2)


class Lifted(jaxmc.Kernel):
    """Gustafson's guided walk: it keeps its direction until a move is rejected."""

    continuous = True

    def evaluate(self, free):
        return super().evaluate(free)._replace(memory=jnp.ones_like(free))

    def step(self, state, key):
        size, uniform = jax.random.uniform(key, (2,), state.free.dtype)
        new = self.evaluate(state.free + size * state.memory)._replace(memory=state.memory)
        accepted = jnp.log(uniform) < new.log_density - state.log_density
        state = jax.lax.cond(accepted, lambda: new, lambda: state._replace(memory=-state.memory))
        return state, jaxmc.Info(1.0 * accepted, accepted, False, -state.log_density, 1)


def test_a_lifted_walk_is_told_that_its_direction_must_start_stationary():
    rng, kernel = np.random.default_rng(0), Lifted(normal)
    draws = rng.normal(size=5001)
    assert "must start stationary" in jaxmc.check_invariance(kernel, draws, key=KEY, num_steps=1).problem
    states = jax.vmap(kernel.init)(draws)._replace(memory=rng.choice([-1.0, 1.0], len(draws)))
    assert jaxmc.check_invariance(kernel, states, key=KEY, num_steps=1)


def test_a_ratio_that_is_nan_outside_the_support_is_tuned_as_a_rejection():
    class Plain(jaxmc.Kernel):
        step_size: float = 5.0
        continuous = True

        def step(self, state, key):
            noise_key, test_key = jax.random.split(key)
            new = self.evaluate(state.free + self.step_size * jax.random.normal(noise_key))
            rate = jnp.minimum(1, jnp.exp(new.log_density - state.log_density))
            accepted = jax.random.uniform(test_key) < rate
            state = jax.lax.cond(accepted, lambda: new, lambda: state)
            return state, jaxmc.Info(rate, accepted, False, -state.log_density, 1)

    def gamma(x):
        return 2 * jnp.log(x) - x

    assert_follows(sample(gamma, 3.0, kernel=Plain(gamma)).draws, stats.gamma(3))
