"""Adaptive tempered sequential Monte Carlo: the evidence, and updates for new data."""

import warnings
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy
from jax.tree_util import Partial
from jax.typing import DTypeLike

from jaxmc.adapt import controller
from jaxmc.adapt.parts import adapter_of
from jaxmc.base import arguments
from jaxmc.base.estimate import Estimate
from jaxmc.base.host import serial_blas
from jaxmc.base.memory import check_fits
from jaxmc.base.module import PyTree
from jaxmc.core.bridge import at_temperature, between, bridge
from jaxmc.core.composite import Composite, no_density
from jaxmc.core.kernel import Kernel
from jaxmc.core.noise import chain_keys
from jaxmc.core.posterior import Posterior
from jaxmc.core.target import NotDifferentiableError, Target
from jaxmc.core.tracing import trial
from jaxmc.diagnostics.estimators import SamplingWarning
from jaxmc.direct.resampling import leading_shape, systematic
from jaxmc.functions.precision import snapshot, working_in
from jaxmc.functions.user_code import call
from jaxmc.kernels.compositions import Cycle
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.random_walk import RandomWalk
from jaxmc.sampling.backend import Backend
from jaxmc.sampling.devices import backend_for
from jaxmc.sampling.engine import Engine
from jaxmc.sampling.layout import COPIES, choose_layout
from jaxmc.sampling.starts import check_inside

ISLANDS = 32
"""Groups of particles that are resampled separately. Their spread gives the standard error."""

KEPT_ESS = 0.7
"""Each rise in temperature keeps this share of the effective sample size."""

MOVES, MOST_ROUNDS, DECORRELATED = 4, 40, 0.1
"""Resampled particles take rounds of `MOVES` moves, until the correlation between their old and new log
likelihoods is below `DECORRELATED`."""

PLATEAU = 1.1
"""Within separate modes that correlation never falls. So moves also end once doubling their number multiplies
the median change in log likelihood by less than this."""

LEAST_MOVING, MOST_UNEVEN = 0.2, 4
"""A run is not trusted if a smaller share of the particles move, or if the islands' normalised weights have a
greater mean square, which leaves an effective number of 8 islands."""

MOST_STAGES = 2000
"""The most temperatures, which bounds the running time."""


class Particles(NamedTuple):
    """What sequential Monte Carlo returns.

    Attributes:
        draws: Equally weighted, with leaves shaped (32, draw, ...), as if from chains.
        log_evidence: With its standard error.
        inverse_temperatures: The stages that it took.
    """

    draws: PyTree
    log_evidence: Estimate
    inverse_temperatures: np.ndarray


class Outcome(NamedTuple):
    """The `particles` of one pass, and whether they `mixed`."""

    particles: Particles
    mixed: bool


def evidence(
    posterior: Posterior,
    draw_prior: Callable[[jax.Array], PyTree],
    *,
    key: jax.Array,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    kernel: Kernel | None = None,
    num_particles: int = 4096,
    dtype: DTypeLike = np.float64,
) -> Particles:
    """The log evidence (marginal likelihood) and posterior draws, by tempered sequential Monte Carlo.

    Args:
        posterior: The likelihood must keep its constant terms. The prior need not.
        draw_prior: `draw_prior(key)` is one exact draw from the prior.
        kernel: The move to tune. By default HMC, or a random walk if there is no derivative.
        num_particles: Rounded up to a multiple of 32. The standard error falls as its square root.
        dtype: As for `sample`.

    Example:
        >>> posterior = jaxmc.Posterior(lambda m: -0.5 * m**2, lambda m: jax.scipy.stats.norm.logpdf(1.0, m))
        >>> particles = jaxmc.evidence(posterior, jax.random.normal, key=jax.random.key(0))
        >>> round(float(particles.log_evidence.value), 1)
        -1.5

    References:
        Del Moral, Doucet and Jasra (2006), Sequential Monte Carlo samplers.
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(
            "posterior must be a jaxmc.Posterior(log_prior, log_likelihood), to keep the two apart."
        )
    arguments.function("draw_prior", draw_prior)
    with working_in(dtype):
        rng = arguments.generator(key)
        target = snapshot(Target(posterior, args=args, constraints=constraints))
        starts = jax.vmap(partial(call, draw_prior))(chain_keys(key, (whole_islands(num_particles),)))
        return _warned(_on_users_scale(bridge(target, None), target, starts, kernel, rng))


def update(
    log_density: Callable[..., Any],
    draws: PyTree,
    *,
    key: jax.Array,
    args: tuple[Any, ...],
    new_args: tuple[Any, ...],
    constraints: PyTree = None,
    kernel: Kernel | None = None,
    num_particles: int = 4096,
    dtype: DTypeLike = np.float64,
) -> Particles:
    """Carry `draws` of `log_density(position, *args)` to `log_density(position, *new_args)`.

    `new_args` holds all the data, old and new, and `draws` is shaped (chain, draw, ...). `log_evidence` is
    the log ratio of the two integrals: how well the old data predicted the new. The rest is as in `evidence`.

    Example:
        >>> def log_density(mean, y):
        ...     return -0.5 * jnp.sum((y - mean) ** 2)
        >>> draws, y = np.random.default_rng(0).normal(size=(4, 1024)), np.array([0.0, 2.0])
        >>> particles = jaxmc.update(log_density, draws, key=jax.random.key(0), args=(y[:1],), new_args=(y,))
        >>> round(float(particles.draws.mean()), 1)
        1.0

    References:
        Chopin (2002), A sequential particle filter method for static models.
    """
    rng, size = arguments.generator(key), int(np.prod(leading_shape("draws", draws, 2)))
    if size < 2 * ISLANDS:
        raise ValueError(f"draws must hold at least {2 * ISLANDS} draws, but holds {size}.")
    # In order, so that islands are runs of draws, and their spread shows the chains' autocorrelation too.
    rows = systematic(np.zeros(size), whole_islands(num_particles), rng)
    starts = jax.tree.map(lambda leaf: np.reshape(leaf, (size, *leaf.shape[2:]))[rows], draws)
    with working_in(dtype):
        old, new = (snapshot(Target(log_density, args=x, constraints=constraints)) for x in (args, new_args))
        path = between(Partial(Target.free_log_density, old), new)
        return _warned(_on_users_scale(path, new, starts, kernel, rng))


def whole_islands(num_particles: int) -> int:
    """The number of particles, rounded up."""
    count = -(-arguments.count("num_particles", num_particles, least=4 * ISLANDS) // ISLANDS) * ISLANDS
    check_fits(f"{count:,} particles", 8 * COPIES * count, "Lower num_particles.")
    return count


def _warned(outcome: Outcome) -> Particles:
    """The particles, after a warning to the caller of a public function if they cannot be trusted."""
    warn_unless_mixed(outcome.mixed, depth=4)
    return outcome.particles


def warn_unless_mixed(mixed: bool, depth: int = 3) -> None:
    """Warn the caller of a public function, who is `depth` frames up."""
    if not mixed:
        warnings.warn(
            "The particles did not mix, or a few groups of them carry all the weight, so the evidence and "
            "its error cannot be trusted. Raise num_particles, or pass a better kernel.",
            SamplingWarning,
            stacklevel=depth,
        )


def log_mean(logs: np.ndarray) -> Estimate:
    """The log of the mean of independent replicates, from their logs."""
    value = scipy.special.logsumexp(logs) - np.log(len(logs))
    return Estimate(value, Estimate.of(np.exp(logs - value)).standard_error)


def temper(path: Posterior, free: PyTree, kernel: Kernel | None, rng: np.random.Generator) -> Outcome:
    """Move unconstrained draws of `path` at inverse temperature 0 to inverse temperature 1."""
    if kernel is None:
        try:  # As a part, HMC is tuned to the shape within a mode, and not to the distance between modes.
            return temper(path, free, Cycle(no_density, [HMC]), rng)
        except NotDifferentiableError:
            return temper(path, free, RandomWalk(no_density), rng)
    if not isinstance(kernel, Kernel) or kernel.ensemble or not kernel.exact:
        raise TypeError(
            "kernel must be an exact kernel for single chains, such as jaxmc.HMC(log_density), "
            f"but is {kernel!r}."
        )
    free = kernel.as_arrays("The particles", free)
    with serial_blas(), np.errstate(all="ignore"), closing(backend_for(None, ())) as backend:
        return _temper(path, free, snapshot(kernel), rng, backend)


def _on_users_scale(path: Posterior, target: Target, starts: PyTree, kernel: Any, rng: Any) -> Outcome:
    if kernel is None and any(leaf.dtype.kind != "f" for leaf in jax.tree.leaves(starts)):
        raise TypeError("The draws hold integers, so pass a kernel that can move them, such as jaxmc.Gibbs.")
    starts = snapshot(starts, "draws", integers=False)
    free = jax.device_get(jax.vmap(target.unconstrain)(starts))
    check_inside(target, starts, (free, jax.vmap(target.constrain)(free)[0]), "The draws")
    outcome = temper(path, free, kernel, rng)
    draws, _ = jax.vmap(jax.vmap(target.constrain))(outcome.particles.draws)
    return outcome._replace(particles=outcome.particles._replace(draws=jax.device_get(draws)))


def _temper(
    path: Posterior, free: PyTree, kernel: Kernel, rng: np.random.Generator, backend: Backend
) -> Outcome:
    one, count = jax.tree.map(lambda leaf: leaf[0], free), len(jax.tree.leaves(free)[0])
    moves = kernel.aimed(Target(no_density))
    moves = moves.sized(one) if isinstance(moves, Composite) else moves
    work = trial(first := at_temperature(moves, path, 0.5), one, None)
    work.check_indices(first, free, None)
    version, layout = work.version, choose_layout(arguments.tree_size(one), work, count, None)
    words = rng.integers(2**32, size=(layout.num_groups, 2), dtype=np.uint32)
    engine = Engine(backend, first, layout, work._replace(draw=None), _nothing, words, MOVES)
    states = jax.device_get(_states(at_temperature(moves, path, 0.0), free, version))
    schedule = controller.Schedule(adapter_of(first, states), MOVES, 3 * MOVES)
    warmup = backend.call(controller.begin, schedule, moves, states)
    powers, log_weights, unmixed, steps = [0.0], np.zeros(ISLANDS), 0, 0

    def log_likelihoods_at(free: PyTree) -> np.ndarray:
        return np.asarray(_log_likelihoods(path, free, version), float).reshape(ISLANDS, -1)

    def move(rows: np.ndarray, before: np.ndarray) -> tuple[PyTree, np.ndarray, bool]:
        """Resample the particles at `rows`, and move them until they decorrelate from `before`."""
        nonlocal warmup, steps
        engine.target = at_temperature(moves, path, powers[-1])
        states = jax.device_get(_states(engine.target, jax.tree.map(lambda leaf: leaf[rows], free), version))
        distances, before = [], before.ravel()[rows]
        for _ in range(MOST_ROUNDS):
            tuned, thin = (
                backend.call(controller.applied, schedule, warmup.tuning, moves),
                int(warmup.course.thin),
            )
            states, window, _, _ = engine.explore(
                at_temperature(tuned, path, powers[-1]), states, (steps, MOVES, thin)
            )
            warmup, steps = (
                backend.call(controller.follow, schedule, warmup, tuned, window),
                steps + MOVES * thin,
            )
            moved = backend.fetch(states.free)
            after = log_likelihoods_at(moved)
            distances.append(np.median(abs(after.ravel() - before)))
            plateaued = (
                len(distances) > 1 and 0 < distances[-1] < PLATEAU * distances[len(distances) // 2 - 1]
            )
            if plateaued or not np.corrcoef(before, after.ravel())[0, 1] > DECORRELATED + 2 / np.sqrt(count):
                return moved, after, True
        return moved, after, bool(window.info.accepted.any(0).mean() > LEAST_MOVING)

    log_likes = log_likelihoods_at(free)
    if not np.isfinite(log_likes).any(1).all():
        raise ValueError(
            f"The likelihood is zero or NaN at {np.isinf(log_likes).sum():,} of {count:,} starting "
            "draws, which is too many. Check the data for NaN, or raise num_particles."
        )
    while powers[-1] < 1:
        rise = _next_rise(log_likes.ravel(), 1 - powers[-1]) if len(powers) < MOST_STAGES else 1 - powers[-1]
        powers.append(1.0 if rise == 1 - powers[-1] else powers[-1] + rise)
        log_weights += scipy.special.logsumexp(rise * log_likes, axis=1) - np.log(log_likes.shape[1])
        rows = [k * len(own) + systematic(rise * own, len(own), rng) for k, own in enumerate(log_likes)]
        free, log_likes, mixed = move(np.concatenate(rows), log_likes)
        unmixed += not mixed
    # Islands count in proportion to their evidence.
    free, *_ = move(systematic(np.repeat(log_weights, log_likes.shape[1]), count, rng), log_likes)

    estimate = log_mean(log_weights)
    shares = np.exp(log_weights - estimate.value)
    failed = unmixed or (shares**2).mean() > MOST_UNEVEN or len(powers) > MOST_STAGES
    draws = jax.tree.map(lambda leaf: leaf.reshape(ISLANDS, -1, *leaf.shape[1:]), free)
    return Outcome(Particles(draws, estimate, np.array(powers)), not failed)


def _next_rise(log_likes: np.ndarray, most: float) -> float:
    """The rise in inverse temperature, up to `most`, that keeps `KEPT_ESS` of the effective sample size."""
    log_likes = log_likes[np.isfinite(log_likes)]

    def spare(log_rise: float) -> float:
        weights = np.exp(np.exp(log_rise) * (log_likes - log_likes.max()))
        return weights.mean() ** 2 / (weights**2).mean() - KEPT_ESS

    if spare(np.log(most)) >= 0:
        return most
    return float(np.exp(scipy.optimize.brentq(spare, -700, np.log(most), xtol=1e-3)))


@partial(jax.jit, static_argnums=2)
def _log_likelihoods(path: Posterior, free: PyTree, version: bytes) -> jax.Array:
    return jax.vmap(path.terms)(free)[1]


@partial(jax.jit, static_argnums=2)
def _states(kernel: Kernel, free: PyTree, version: bytes) -> Any:
    return jax.vmap(kernel.evaluate)(free)


def _nothing(position: PyTree) -> None:
    """Moves between stages keep no draws."""
