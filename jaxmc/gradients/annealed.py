"""A lower bound on the log evidence that can be differentiated and learned.

It is annealed importance sampling by Hamiltonian steps with no accept test (Geffner and Domke, arXiv
2107.04150; Zhang et al., arXiv 2107.10211). With no decisions, plain autodiff is unbiased.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxmc.base import arguments
from jaxmc.base.module import Array, Module, PyTree
from jaxmc.core.bridge import Gaussian, at_temperature, between
from jaxmc.core.composite import no_density
from jaxmc.core.integrator import integrate
from jaxmc.core.metrics import DiagonalMetric
from jaxmc.core.noise import scramble, step_key
from jaxmc.core.target import Target
from jaxmc.gradients.replicates import averaged
from jaxmc.kernels.mala import MALA

FIRST_STEP = 0.05
"""In widths of the Gaussian. It is stable on a target up to 40 times narrower."""

FIRST_PERSISTENCE = 2
"""As a logit: 88% of the momentum survives a step."""


class AnnealingPath(Module):
    """The settings of `evidence_bound`. Every value of every leaf is valid, so optax can move them freely.

    Attributes:
        centre, log_width: The Gaussian that particles start from, in unconstrained coordinates, shaped like
            them.
        log_step_sizes: One for each step, in widths of the Gaussian.
        log_rises: The inverse temperature rises, in each step, by their softmax.
        persistence: The logit of the share of momentum that survives a step.

    Example:
        >>> jaxmc.AnnealingPath.around(np.zeros(3), num_steps=8).log_step_sizes.shape
        (8,)
    """

    centre: PyTree
    log_width: PyTree
    log_step_sizes: Array
    log_rises: Array
    persistence: Array

    @classmethod
    def around(cls, position: PyTree, *, num_steps: int = 16, constraints: PyTree = None) -> Self:
        """A first guess: a standard normal in unconstrained coordinates, centred at a position on your
        scale."""
        zeros = jnp.zeros(arguments.count("num_steps", num_steps))
        kernel = MALA(no_density, constraints=constraints)
        centre = jax.tree.map(jnp.asarray, kernel.unconstrain(kernel.as_arrays("position", position)))
        log_width = jax.tree.map(jnp.zeros_like, centre)
        return cls(centre, log_width, zeros + jnp.log(FIRST_STEP), zeros, zeros[0] + FIRST_PERSISTENCE)


def evidence_bound(
    log_density: Callable[..., Any],
    path: AnnealingPath,
    *,
    key: jax.Array,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    num_particles: int = 64,
    replicates: bool = False,
) -> jax.Array:
    """An estimate whose mean is at most the log of the integral of `exp(log_density)`.

    Its gradient in `path` and in `args` is unbiased. Maximising it over `path` tightens it. The density must
    be positive everywhere in unconstrained coordinates. `replicates` is as for `expectation`.

    Example:
        >>> path = jaxmc.AnnealingPath.around(0.0, num_steps=8)
        >>> bound = jaxmc.evidence_bound(lambda x: -0.5 * x**2, path, key=jax.random.key(0))
        >>> round(float(bound), 1)
        0.9

    References:
        Geffner and Domke (2021), MCMC variational inference via uncorrected Hamiltonian annealing, arXiv
            2107.04150.
        Zhang, Hsu, Li, Finn and Grosse (2021), Differentiable annealed importance sampling and the perils of
            gradient noise, arXiv 2107.10211.
    """
    if not isinstance(path, AnnealingPath):
        raise TypeError(f"path must come from jaxmc.AnnealingPath.around(position), but is {path!r}.")
    target = Target(log_density, args=args, constraints=constraints)
    centre, width = ravel_pytree(path.centre)[0], jnp.exp(ravel_pytree(path.log_width)[0])
    base = Gaussian(centre, width, (True,) * len(jax.tree.leaves(path.centre)))
    kernel, bridge = MALA(log_density, metric=DiagonalMetric(width)), between(base, target)
    kept = jax.nn.sigmoid(path.persistence).astype(centre.dtype)
    words = scramble(arguments.key_words(key))
    shape = arguments.count("num_particles", num_particles), len(centre)

    def normal(index: Array) -> jax.Array:
        return jax.random.normal(step_key(words, index), shape, centre.dtype)

    @jax.checkpoint
    def step(carry: Any, stage: Any) -> Any:
        states, momenta, log_weights = carry
        index, power, size = stage
        tempered: Any = at_temperature(kernel, bridge, power)

        def move(state: Any, momentum: Array) -> Any:
            # The first kick uses the last stage's gradient. Any force that depends on position keeps volume.
            return integrate(tempered, state, momentum, size / 2, size, 1)

        momenta = kept * momenta + jnp.sqrt(1 - kept**2) * normal(index + 2)
        states, later = jax.vmap(move)(states, momenta)
        return (states, later, log_weights + jnp.sum(momenta**2 - later**2, 1) / 2), None

    free = jax.vmap(base.redraw, (None, 0))(path.centre, normal(0))
    start = jax.vmap(at_temperature(kernel, bridge, 0.0).evaluate)(free), normal(1), -jax.vmap(base)(free)
    powers = jnp.cumsum(jax.nn.softmax(path.log_rises))
    stages = jnp.arange(len(powers)), powers, jnp.exp(path.log_step_sizes)
    (states, _, log_weights), _ = jax.lax.scan(step, start, stages)
    return averaged(log_weights + jax.vmap(target.free_log_density)(states.free), replicates)
