"""`sample`: the one call from a log density to checked draws."""

import warnings
from collections.abc import Callable
from contextlib import closing
from typing import Any

import jax
import numpy as np

from jaxmc.core import arguments
from jaxmc.core.host import serial_blas
from jaxmc.core.kernel import Kernel
from jaxmc.core.module import PyTree
from jaxmc.diagnostics.estimators import SamplingWarning
from jaxmc.inference.fit import Request, fit
from jaxmc.inference.progress import Progress
from jaxmc.inference.result import Result
from jaxmc.kernels.hmc import HMC

DEFAULT_ESS = 1000
"""Gives each mean to about 3% of its standard deviation."""


def sample(
    log_density: Callable[..., Any],
    init: PyTree,
    *,
    key: jax.Array,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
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
        kernel: The move to tune and use, by default HMC. It is aimed at `log_density`, and keeps its own
            args and constraints unless these are given.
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
    request = Request(
        _aimed(kernel, log_density, args, constraints),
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
        result = fit(request, bar)
    for problem in result.problems:
        warnings.warn(problem, SamplingWarning, stacklevel=2)
    return result


def _aimed(kernel: Kernel | None, log_density: Callable[..., Any], args: Any, constraints: PyTree) -> Kernel:
    if kernel is None:
        return HMC(log_density, args=args, constraints=constraints)
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a kernel, such as jaxmc.RandomWalk(log_density), but is {kernel!r}.")
    return kernel.replace(
        log_density=log_density,
        args=kernel.args if isinstance(args, tuple) and not args else args,
        constraints=kernel.constraints if constraints is None else constraints,
    )
