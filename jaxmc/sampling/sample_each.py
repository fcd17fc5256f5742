"""`sample_each`: one model, fitted to many data sets."""

import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxmc.base import arguments
from jaxmc.base.host import in_this_context, serial_blas
from jaxmc.base.module import PyTree
from jaxmc.diagnostics.estimators import SamplingWarning
from jaxmc.functions.precision import working_in
from jaxmc.sampling.batch import Batch
from jaxmc.sampling.progress import Progress
from jaxmc.sampling.request import Resources
from jaxmc.sampling.result import Result
from jaxmc.sampling.sample import carry_out, make_request
from jaxmc.storage.journal import Journal


def sample_each(
    log_density: Callable[..., Any],
    init: PyTree,
    *,
    key: jax.Array,
    args: Sequence[tuple[Any, ...]],
    batch_size: int = 32,
    progress: bool = True,
    dtype: DTypeLike = np.float64,
    **options: Any,
) -> list[Result]:
    """`sample` for each tuple in `args`, with `batch_size` fits in one compiled program at a time.

    Each fit has its own key, tuning, length and verdict. `options` are those of `sample` that decide its
    draws.
    """
    if not isinstance(args, list) or not args:
        raise TypeError(
            "args must be a list with a tuple for each data set, as in [(y,) for y in data], but is "
            f"{type(args).__name__}."
        )
    seeds = arguments.generator(key).integers(2**32, size=(len(args), 2), dtype=np.uint32)
    with working_in(dtype):
        requests = [make_request(log_density, init, *own, **options) for own in zip(seeds, args, strict=True)]
    width = min(arguments.count("batch_size", batch_size), len(args))
    batch, pending, results = Batch(width), enumerate(requests), {}
    resources = Resources(Progress(False), batch, Journal(), None, time.monotonic(), None)

    def work() -> None:
        try:
            for index, request in pending:
                try:
                    results[index] = carry_out(request, options.get("discrete"), resources)
                except Exception as error:
                    error.add_note(f"This was for args[{index}].")
                    list(pending)  # The other threads start no more fits.
                    raise
                bar.advance(1)
        finally:
            batch.leave()

    with (
        working_in(dtype),
        closing(Progress(progress)) as bar,
        serial_blas(),
        ThreadPoolExecutor(width) as pool,
    ):
        bar.fitting(len(args))
        try:
            for future in [pool.submit(in_this_context(work)) for _ in range(width)]:
                future.result()
        finally:
            batch.cancel()
    if failed := [index for index in range(len(args)) if not results[index].converged]:
        first, share = failed[0], f"{len(failed):,} of {len(args):,}"
        message = f"{share} fits did not converge. For args[{first}]: {results[first].problems[0]}"
        warnings.warn(message, SamplingWarning, stacklevel=2)
    return [results[index] for index in range(len(args))]
