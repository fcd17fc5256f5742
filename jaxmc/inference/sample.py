"""`sample`: the one call from a log density to checked draws."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext, suppress
from typing import Any

import jax
import numpy as np

from jaxmc.core import arguments
from jaxmc.core.host import serial_blas
from jaxmc.core.kernel import Kernel
from jaxmc.core.module import PyTree
from jaxmc.core.target import NotDifferentiableError, Target
from jaxmc.diagnostics.estimators import SamplingWarning
from jaxmc.inference.fit import Request, fit
from jaxmc.inference.progress import Progress
from jaxmc.inference.result import Result
from jaxmc.kernels.categorical import Categorical
from jaxmc.kernels.gibbs import Gibbs
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.random_walk import RandomWalk

DEFAULT_ESS = 1000
"""Gives each mean to about 3% of its standard deviation."""


def sample(
    log_density: Callable[..., Any],
    init: PyTree,
    *,
    key: jax.Array,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    discrete: Any = None,
    kernel: Kernel | None = None,
    target_ess: float | None = None,
    num_chains: int | None = None,
    num_draws: int | None = None,
    num_warmup: int | None = None,
    thin: int | None = None,
    record: Callable[[PyTree], PyTree] | None = None,
    progress: bool = True,
) -> Result:
    """Draw from a distribution: disperse the starts, warm up, tune, sample until there is enough, and check.

    Args:
        log_density: `log_density(position, *args)`, a scalar, up to a constant.
        init: One position on your scale, any pytree of arrays.
        key: One random key.
        args: Data and parameters. They are traced, so new values never recompile.
        constraints: A pytree like `init`, of `jaxmc.positive`, `jaxmc.interval(a, b)` and the like.
        discrete: For each discrete entry of a dictionary `init`: its number of categories, its possible
            values, or a block for `Gibbs`. If all of `init` is discrete, one such value.
        kernel: The move to tune and use. It is aimed at `log_density`, and keeps its own args and constraints
            unless these are given. By default HMC, or a random walk if `log_density` has no derivative.
        target_ess: Sample until every quantity's bulk and tail ESS reach this, and R-hat passes.
            By default 1,000, unless `num_draws` is given.
        num_chains: By default 8 to 32 on a CPU, and up to 2,048 on an accelerator.
        num_draws: Draws to keep of each chain. With `target_ess`, the most to keep.
        num_warmup: Steps of warm-up. By default it ends once the tuning has settled. With 0, none is done.
        thin: Steps for each draw. By default 1, or more for a slow kernel that runs to `target_ess`.
        record: Keep, and check, `record(position)` in place of the position.
        progress: Show a progress bar.

    Each of `result.problems` is also raised as a `SamplingWarning`.
    """
    if arguments.is_traced((init, key, args)):
        raise TypeError(
            "sample steers its chains from Python, so it cannot be traced. Use run under jit and vmap."
        )
    if target_ess is None and num_draws is None:
        target_ess = DEFAULT_ESS
    if record is not None:
        arguments.function("record", record)
    if kernel is not None and discrete is not None:
        raise ValueError(
            "Pass discrete= or kernel=, not both. To choose the moves of a mixed model, use jaxmc.Gibbs."
        )
    target = Target(log_density, args=args, constraints=constraints)
    request = Request(
        _chosen(HMC, target, init, discrete) if kernel is None else _aimed(kernel, target),
        init,
        np.asarray(arguments.key_words(key)),
        None
        if target_ess is None
        else float(arguments.real_array("target_ess", target_ess, 0, positive=True)),
        None if num_chains is None else arguments.count("num_chains", num_chains),
        None if num_draws is None else arguments.count("num_draws", num_draws),
        None if num_warmup is None else arguments.count("num_warmup", num_warmup, least=0),
        None if thin is None else arguments.count("thin", thin),
        record,
    )
    # Tuning meets overflow and 0 / 0 on hard targets. It checks its results, so NumPy's warnings are noise.
    with closing(Progress(progress)) as bar, serial_blas(), np.errstate(all="ignore"):
        result = None
        with suppress(NotDifferentiableError) if kernel is None else nullcontext():
            result = fit(request, bar)
        result = result or fit(request._replace(kernel=_chosen(RandomWalk, target, init, discrete)), bar)
    for problem in result.problems:
        warnings.warn(problem, SamplingWarning, stacklevel=2)
    return result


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
        return _aimed(block(discrete), target)
    blocks: dict[Any, Any] = {name: block(values) for name, values in discrete.items()}
    if rest := tuple(name for name in init if name not in discrete):
        blocks[rest] = continuous
    return Gibbs(target.log_density, blocks, args=target.args, constraints=target.constraints)


def _aimed(kernel: Kernel, target: Target) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a kernel, such as jaxmc.RandomWalk(log_density), but is {kernel!r}.")
    return kernel.replace(
        log_density=target.log_density,
        args=target.args or kernel.args,
        constraints=kernel.constraints if target.constraints is None else target.constraints,
    )
