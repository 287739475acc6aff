"""Lazy compilation, on-disk caching and thread counts of the CPU kernels."""

import contextlib
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import numba
import xxhash

from recloop.core.observability.console import log_info
from recloop.sparse.kernels.cpu.numba_compat import (
    Dispatcher,
    configure_cache,
    global_compiler_lock,
    has_cached_code,
)

_thread_state = threading.local()  # Numba's thread count is per calling thread


class _KernelDecorator(Protocol):
    def __call__[**P, R](self, function: Callable[P, R], /) -> Callable[P, R]: ...


@functools.cache
def _compute_source_digest() -> str:
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in paths))


@functools.cache
def _log_compilation_once() -> None:
    log_info("compiling kernels for this CPU; later runs load them from the cache")


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Numba allocates so many objects that collections would take a quarter of its time."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


def _load_kernel(
    function: Callable[..., object], argument_types: str, parallel: bool
) -> Dispatcher:
    """Load `function` from the on-disk cache, or compile it and cache the result."""
    if parallel:
        sync_thread_count()  # starts the thread pool, whose symbols the kernel links to
    jit = numba.njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    dispatcher = jit(function)
    configure_cache(dispatcher, _compute_source_digest())
    if parallel and not has_cached_code(dispatcher):
        _log_compilation_once()
    dispatcher.compile(f"({argument_types},)")
    dispatcher.disable_compile()
    return dispatcher


def jit_kernel(argument_types: str, *, parallel: bool = False) -> _KernelDecorator:
    """Declare a kernel that Python can call. Its first call, in any thread, compiles or loads it.

    Args:
        argument_types: Comma-separated Numba types. A call with other types raises `TypeError`.
        parallel: Must be True if the kernel calls a `parallel_helper`.
    """

    def decorate[**P, R](function: Callable[P, R], /) -> Callable[P, R]:
        dispatcher: Dispatcher | None = None

        def get_dispatcher() -> Dispatcher:
            nonlocal dispatcher
            if dispatcher is None:
                with global_compiler_lock, _pause_garbage_collection():
                    if dispatcher is None:  # another thread may have loaded it during the wait
                        dispatcher = _load_kernel(function, argument_types, parallel)
            return dispatcher

        @functools.wraps(function)
        def call_kernel(*args: P.args, **kwargs: P.kwargs) -> R:
            return get_dispatcher()(*args, **kwargs)

        return call_kernel

    return decorate


def get_thread_count() -> int:
    """Return PyTorch's thread count, or the CPU count if it is not imported, as in a scorer."""
    torch = sys.modules.get("torch")
    if torch:
        return torch.get_num_threads()
    return os.cpu_count() or 1


def sync_thread_count() -> int:
    """Set Numba's thread count to PyTorch's, capped at the pool size, and return it."""
    import torch

    requested_count = torch.get_num_threads()
    if getattr(_thread_state, "requested_count", None) != requested_count:
        _thread_state.requested_count = requested_count
        _thread_state.thread_count = min(requested_count, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(_thread_state.thread_count)
        torch.set_num_threads(requested_count)  # starting Numba's pool resets OpenMP's count
    return _thread_state.thread_count


def get_readonly_type(dtype: str, ndim: int = 1) -> str:
    """Return the Numba type of a contiguous array that may be a memory map or an Arrow buffer."""
    return f"Array({dtype}, {ndim}, 'C', readonly=True)"
