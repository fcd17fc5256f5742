"""Work on the host's cores."""

import functools
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import jax
import threadpoolctl

from jaxmc.base.jaxprs import get_opaque_trace_state

CHUNK_SECONDS = 0.3
"""Compiled work returns to Python about this often, for progress and Ctrl-C. Cuts do not change results."""

CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
}
"""The widest vectors, and fewer passes of LLVM: a sixth less time to compile, for code that is as fast."""


def outermost_jit(function: Callable[..., Any], num_static: int) -> Callable[..., Any]:
    """`jax.jit` with the first arguments static, and with `CPU_OPTIONS`. It cannot be transformed."""
    return jax.jit(function, static_argnums=range(num_static), compiler_options=CPU_OPTIONS)


def on_cpu() -> bool:
    """Whether JAX computes on the host too."""
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def is_tracing() -> bool:
    """Whether the caller is under jit, vmap, grad or the like."""
    with jax.core.eval_context():
        outermost = get_opaque_trace_state()
    return get_opaque_trace_state() != outermost


def largest_divisor(number: int, most: int) -> int:
    """The largest size, up to `most`, of equal parts of `number`."""
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)


def in_this_context(work: Callable[[], Any]) -> Callable[[], Any]:
    """`work`, for another thread. JAX's contexts belong to a thread, so the caller's are set again."""
    settings: Any = (
        jax.enable_x64,
        jax.default_device,
        jax.default_matmul_precision,
        jax.numpy_dtype_promotion,
    )
    values = [setting.value for setting in settings]

    def in_context() -> Any:
        with ExitStack() as stack:
            for setting, value in zip(settings, values, strict=True):
                stack.enter_context(setting(value))
            return work()

    return in_context


def in_threads[T, R](function: Callable[[T], R], items: Sequence[T], num_threads: int) -> list[R]:
    """`function` of each item, on up to this many threads, each in the caller's JAX context."""
    if min(num_threads, len(items)) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(num_threads) as pool:
        futures = [pool.submit(in_this_context(functools.partial(function, item))) for item in items]
        return [future.result() for future in futures]


def serial_blas() -> Any:
    """A context in which BLAS starts no threads. They would spin on the cores that ours are using."""
    return _libraries("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas")


@functools.cache
def _libraries(with_scipy: bool) -> Any:
    """Finding them is slow. SciPy brings a BLAS of its own whenever it is first used."""
    return threadpoolctl.ThreadpoolController()
