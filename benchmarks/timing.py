"""Clocks and tables for the benchmarks."""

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
