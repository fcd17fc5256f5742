"""`sample`: the one call from a log density to checked draws."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxmc.base import arguments
from jaxmc.base.host import serial_blas
from jaxmc.base.module import PyTree
from jaxmc.core.composite import is_class
from jaxmc.core.kernel import Kernel
from jaxmc.core.target import NotDifferentiableError, Target
from jaxmc.functions.precision import snapshot, working_in
from jaxmc.kernels.categorical import Categorical
from jaxmc.kernels.gibbs import Gibbs
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.random_walk import RandomWalk
from jaxmc.sampling.blobs import check_blobs, with_blobs
from jaxmc.sampling.devices import backend_for
from jaxmc.sampling.fit import fit
from jaxmc.sampling.prior import Prior
from jaxmc.sampling.progress import Progress
from jaxmc.sampling.request import Request, Resources, folder, length, positive
from jaxmc.sampling.result import Result

REPAIRS = 4
"""How often the default kernel may be changed in a row. Each change can uncover more: a tail, then a mode."""


def sample(
    log_density: Callable[..., Any],
    init: PyTree,
    *,
    key: jax.Array,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    discrete: Any = None,
    kernel: Kernel | type[Kernel] | None = None,
    starts: PyTree = None,
    target_acceptance: float | None = None,
    target_ess: float | None = None,
    num_chains: int | None = None,
    num_draws: int | None = None,
    num_warmup: int | None = None,
    thin: int | None = None,
    record: Callable[[PyTree], PyTree] | None = None,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    max_seconds: float | None = None,
    spill: str | os.PathLike[str] | None = None,
    devices: Any = None,
    dtype: DTypeLike = np.float64,
) -> Result:
    """Draw from a distribution: disperse the starts, warm up, tune, sample until there is enough, and check.

    Args:
        log_density: `log_density(position, *args)`, a scalar, up to a constant.
        init: One position on your scale, any pytree of arrays.
        key: One random key, or an integer seed.
        args: Data and parameters. They are traced, so new values never recompile.
        constraints: A pytree like `init`, of `jaxmc.positive`, `jaxmc.interval(a, b)` and the like.
        discrete: For each discrete entry of a dictionary `init`: its number of categories, its possible
            values, or a block for `Gibbs`. If all of `init` is discrete, one such value.
        kernel: The move to tune and use, or its class. Its own log density is replaced by `log_density`, and
            its args and constraints by any that are given. By default HMC, then what its failure calls for.
        starts: A start for each chain: a pytree like `init`, with a leading axis of chains. By default they
            are dispersed around `init`.
        target_acceptance: The mean acceptance rate that tuning aims for. By default the kernel's own.
        target_ess: Sample until every parameter's bulk and tail ESS reach this, and R-hat passes.
            By default 1,000, unless `num_draws` is given.
        num_chains: By default 8 to 32 on a CPU, and up to 2,048 on an accelerator.
        num_draws: Draws to keep of each chain. With `target_ess`, the most to keep.
        num_warmup: Steps of warm-up. By default it ends once the tuning has settled. With 0, none is done.
        thin: Steps for each draw. By default 1, or more for a slow kernel that runs to `target_ess`.
        record: Keep, and check, `record(position)` in place of the position.
        progress: Show a progress bar.
        checkpoint: A file to record the run in. The same call resumes from it, to the same draws.
        max_seconds: Stop after about this long, with the draws so far.
        spill: A folder on whose disk to keep the draws, if memory cannot hold them.
        devices: Spread the chains over these: `jax.devices()` or a mesh. They may be on several hosts.
        dtype: The precision of the data, the arithmetic and the draws. `numpy.float32` can be faster, and can
            bias the posterior.

    Each of `result.problems` is also raised as a `SamplingWarning`. Ctrl-C returns the draws so far.

    Example:
        >>> def log_density(rate, waits):
        ...     return jnp.sum(jnp.log(rate) - rate * waits)
        >>> waits = np.array([0.8, 2.1, 0.7, 1.4])
        >>> result = jaxmc.sample(log_density, 1.0, key=0, args=(waits,), constraints=jaxmc.positive)
        >>> result.converged, round(float(result.draws.mean()), 1)
        (True, 1.0)
    """
    budget = time.monotonic(), positive("max_seconds", max_seconds)
    counts = target_ess, num_chains, num_draws, num_warmup, thin
    with working_in(dtype):
        request = make_request(
            log_density,
            init,
            key,
            args,
            constraints,
            discrete,
            kernel,
            *counts,
            record,
            starts,
            target_acceptance,
        )
        path, spill = None if checkpoint is None else Path(checkpoint), folder(spill)
        with (
            closing(backend_for(devices, request.kernel.args)) as backend,
            closing(Progress(progress)) as bar,
            serial_blas(),
        ):
            result = carry_out(request, discrete, Resources(bar, backend, path, spill, *budget))
    return result._announced()


def make_request(
    log_density: Callable[..., Any],
    init: PyTree,
    key: jax.Array,
    args: tuple[Any, ...],
    constraints: PyTree = None,
    discrete: Any = None,
    kernel: Any = None,
    target_ess: float | None = None,
    num_chains: int | None = None,
    num_draws: int | None = None,
    num_warmup: int | None = None,
    thin: int | None = None,
    record: Callable[[PyTree], PyTree] | None = None,
    starts: PyTree = None,
    target_acceptance: float | None = None,
) -> Request:
    """Check the arguments of `sample` that decide its draws."""
    if arguments.is_traced((init, key, args)):
        raise TypeError(
            "sample steers its chains from Python, so it cannot be traced. Use run under jit and vmap, "
            "sample_each for many data sets, and expectation for derivatives."
        )
    if any(map(arguments.is_key, jax.tree.leaves(init))):
        raise TypeError(
            "init holds a random key, which sample cannot check or store. Write log_density(position, key, "
            "*args), and pass kernel=jaxmc.Noisy(log_density). run accepts keys in a position."
        )
    if record is not None:
        arguments.function("record", record)
    check_blobs(log_density, record)
    if (rate := positive("target_acceptance", target_acceptance)) and rate >= 1:
        raise ValueError(f"target_acceptance must be between 0 and 1, but is {rate}.")
    if kernel is not None and discrete is not None:
        raise ValueError(
            "Pass discrete= or kernel=, not both. To choose the moves of a mixed model, use jaxmc.Gibbs."
        )
    target = Target(log_density, args=args, constraints=constraints)
    chosen = snapshot(_chosen(HMC, target, init, discrete) if kernel is None else _retargeted(kernel, target))
    prior, starts = (starts, None) if isinstance(starts, Prior) else (None, starts)
    if starts is not None:
        starts, num_chains = _checked_starts(chosen, init, starts, num_chains)
    return Request(
        chosen,
        init,
        np.asarray(arguments.key_words(key)),
        *length(target_ess, num_draws),
        None if num_chains is None else arguments.count("num_chains", num_chains),
        None if num_warmup is None else arguments.count("num_warmup", num_warmup, least=0),
        None if thin is None else arguments.count("thin", thin),
        record,
        automatic=kernel is None,
        patient=kernel is not None,
        inits=starts,
        prior=prior,
        target_acceptance=rate,
        repairs=REPAIRS * (kernel is None),
    )


def _checked_starts(
    kernel: Kernel, init: PyTree, starts: PyTree, num_chains: int | None
) -> tuple[PyTree, int]:
    """In the types of `init`, and their number."""
    init, starts = (
        snapshot(kernel.as_arrays(*each), integers=False) for each in (("init", init), ("starts", starts))
    )
    count = (*np.shape(jax.tree.leaves(starts)[0]), 0)[0]
    wanted = jax.tree.map(lambda leaf: (num_chains or count, *leaf.shape), init)
    if (found := jax.tree.map(np.shape, starts)) != wanted or not count:
        raise ValueError(
            f"starts must be like init with a leading axis of chains, {wanted}, but has shapes {found}."
        )
    return starts, count


def carry_out(request: Request, discrete: Any, resources: Resources) -> Result:
    """`fit`, by a random walk if the default kernel finds no derivative."""
    # Tuning meets overflow and 0 / 0 on hard targets. It checks its results, so NumPy's warnings are noise.
    with np.errstate(all="ignore"):
        with suppress(*[NotDifferentiableError] * request.automatic):
            return with_blobs(fit(request, resources))
        walk = _chosen(RandomWalk, request.kernel, request.init, discrete)
        request = request.noting("log_density has no derivative, so a random walk was used.", kernel=walk)
        return with_blobs(fit(request, resources))


def _chosen(continuous: type[Kernel], target: Target, init: PyTree, discrete: Any) -> Kernel:
    """The default kernel, given the one for real parameters."""

    def block(values: Any) -> Any:
        return values if callable(values) else Categorical(target.log_density, values)

    if discrete is None:
        return continuous(target.log_density, args=target.args, constraints=target.constraints)
    if isinstance(init, Mapping) != isinstance(discrete, Mapping):
        raise TypeError(
            "For a dictionary init, and only then, discrete maps names to values: discrete={'z': 3}."
        )
    if not isinstance(discrete, Mapping):
        return _retargeted(block(discrete), target)
    blocks: dict[Any, Any] = {name: block(values) for name, values in discrete.items()}
    if rest := tuple(name for name in init if name not in discrete):
        blocks[rest] = continuous
    return Gibbs(target.log_density, blocks, args=target.args, constraints=target.constraints)


def _retargeted(kernel: Any, target: Target) -> Kernel:
    if is_class(kernel):
        kernel = kernel(target.log_density)
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a kernel, such as jaxmc.RandomWalk(log_density), but is {kernel!r}.")
    return kernel.replace(
        log_density=target.log_density,
        args=target.args or kernel.args,
        constraints=kernel.constraints if target.constraints is None else target.constraints,
    )
