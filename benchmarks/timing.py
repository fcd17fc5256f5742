"""Clocks and tables for the benchmarks."""

import sys
import time

import jax


def timed(function, *args):
    """The value of a call, and its seconds."""
    start = time.perf_counter()
    value = jax.block_until_ready(function(*args))
    return value, time.perf_counter() - start


def best_of(repeats, function, *args):
    """The least seconds of several calls."""
    return min(timed(function, *args)[1] for _ in range(repeats))


def print_row(*cells, header=False):
    """One row of a Markdown table."""
    print(
        "|",
        " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )
    if header:
        print("|---" * len(cells) + "|")


def add_nutpie_option(parser):
    """nutpie has no build for Python 3.15, so its heats run in an environment of their own."""
    parser.add_argument("--nutpie-python", default=sys.executable, help="a Python with nutpie and jaxmc")


def python_for(sampler, options):
    """The interpreter of a sampler's heats."""
    return options.nutpie_python if sampler.startswith("nutpie") else sys.executable
