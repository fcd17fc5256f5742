"""Estimate the odds of the other values of discrete parameters that never moved.

Their conditional probabilities say nothing, since the real parameters have adapted to the present value. So
those are first moved to the matching point under the other value, by Newton steps with a diagonal Hessian.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.arrays import flatten_chains
from jaxmc.base.module import Array, PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State
from jaxmc.core.target import NotDifferentiableError, Target
from jaxmc.diagnostics.names import Names

LEAST_ODDS, LEAST_VISITS = 0.02, 20
"""A value counts as missed if its odds and its expected visits exceed these. The estimated odds are rough."""

NEWTON_STEPS, PROBES, CHAINS = 4, 3, 3
"""The steps, the random directions that measure the curvature, and the chains whose median odds count."""

OFFSETS = np.linspace(-2, 2, 65)
"""Passing these offsets to a kernel's `displace` lists a discrete parameter's values, if it has up to 64."""


def wrongly_frozen(kernel: Kernel, states: State, constant: Sequence[str], ess: float) -> str:
    """For a message, the `constant` parameters that are discrete and have other likely values."""
    real = jax.tree.leaves(kernel.real_leaves(states.free))
    if all(real):
        return ""
    names, free = Names.of_chains(states.free), jax.tree.map(lambda leaf: leaf[:CHAINS], states.free)
    points, one = flatten_chains(free).astype(float), jax.tree.map(lambda leaf: leaf[0], free)
    is_real = np.repeat(real, [leaf.size for leaf in jax.tree.leaves(one)])
    unmoved = set(constant)
    sites = [k for k in np.flatnonzero(~is_real).tolist() if names[k] in unmoved]
    others = flatten_chains(jax.device_get(_displaced(kernel, one))) if sites else points
    pairs = [(k, value) for k in sites for value in np.unique(others[:, k]) if value != points[0, k]]
    if not pairs:
        return ""
    places, values = map(np.array, zip(*pairs, strict=True))
    target = Target(kernel.log_density, args=kernel.args, constraints=kernel.constraints)
    try:
        odds = _log_odds(target, one, points, np.flatnonzero(is_real), places, values)
    except (NotImplementedError, ValueError, NotDifferentiableError):  # With no curvature, nothing is shown.
        odds = np.zeros((1, len(places)))
    missed = np.median(np.nan_to_num(odds, nan=-np.inf), 0) > np.log(max(LEAST_ODDS, LEAST_VISITS / ess))
    return names.listed(np.unique(places[missed])) if missed.any() else ""


@jax.jit
def _displaced(kernel: Kernel, free: PyTree) -> PyTree:
    return jax.vmap(lambda by: kernel.displace(free, jax.tree.map(lambda x: jnp.full(x.shape, by), free)))(
        OFFSETS
    )


def _log_odds(
    target: Target, like: PyTree, points: Array, real: Array, places: Array, values: Array
) -> Array:
    """At each of the `points`, the log odds of coordinate `places[k]` being `values[k]`, against its own."""
    leaves, structure = jax.tree.flatten(like)
    cuts = np.cumsum([leaf.size for leaf in leaves])[:-1]
    directions = np.random.default_rng(0).choice([-1.0, 1.0], (PROBES, len(real)))

    def log_density(target: Target, point: Array, moved: Array) -> Array:
        parts = zip(jnp.split(point.at[real].set(moved), cuts), leaves, strict=True)
        return target.free_log_density(
            jax.tree.unflatten(structure, [x.reshape(y.shape).astype(y.dtype) for x, y in parts])
        )

    def expansion(target: Target, point: Array) -> tuple[Array, Array]:
        slope, times_hessian = jax.linearize(
            lambda x: jax.grad(log_density, 2)(target, point, x), point[real]
        )
        return slope, jnp.sqrt(
            jnp.mean(jax.vmap(times_hessian)(directions.astype(point.dtype)) ** 2, 0)
        ) + 1e-30

    def from_point(target: Target, point: Array) -> Array:
        slope, curvature = expansion(target, point)

        def with_value(pair: Any) -> Array:
            other = point.at[pair[0]].set(pair[1])
            new_curvature = expansion(target, other)[1]
            wanted = slope * jnp.sqrt(new_curvature / curvature)

            def step(x: Array, _: None) -> tuple[Array, Array]:
                value, gradient = jax.value_and_grad(log_density, 2)(target, other, x)
                return x + (gradient - wanted) / new_curvature, value

            log_densities = jax.lax.scan(step, point[real], length=NEWTON_STEPS)[1]
            return jnp.nanmax(log_densities) + jnp.log(curvature / new_curvature).sum() / 2

        return jax.lax.map(with_value, (places, values), batch_size=16) - log_density(
            target, point, point[real]
        )

    return np.asarray(jax.jit(jax.vmap(from_point, (None, 0)))(target, points))
