"""Kernel launches, with programmatic dependent launch (PDL) on GPUs that support it.

With PDL a kernel is scheduled while its predecessor in the stream still runs, which hides most of
the launch latency in a chain of short kernels. Every kernel therefore takes `use_pdl` and calls
`wait_for_predecessor` before its first memory access.
"""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class DeviceProperties(NamedTuple):
    multiprocessor_count: int
    is_hopper_or_later: bool
    shared_memory_bytes: int


# The interpreter runs programs serially, so it is fastest with few large tiles.
_INTERPRETER = DeviceProperties(1, False, 0)


@functools.cache
def get_device_properties(device: torch.device) -> DeviceProperties:
    if device.type != "cuda":
        return _INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)
    return DeviceProperties(
        properties.multi_processor_count,
        properties.major >= 9,
        properties.shared_memory_per_block_optin,
    )


def launch_kernel(
    kernel: triton.JITFunction,
    grid: tuple[int, ...],
    device: torch.device,
    *args: object,
    **options: object,
) -> None:
    """Launch `kernel` on the current stream of `device`."""
    use_pdl = get_device_properties(device).is_hopper_or_later
    options |= {"use_pdl": use_pdl, "launch_pdl": use_pdl}
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if _compilers:
            _compilers[-1].submit(kernel, grid, args, options)
        else:
            kernel[grid](*args, **options)


class _ParallelCompiler:
    def __init__(self, executor: ThreadPoolExecutor) -> None:
        self._executor = executor
        self.futures: list[Future[None]] = []

    def submit(
        self,
        kernel: triton.JITFunction,
        grid: tuple[int, ...],
        args: tuple[object, ...],
        options: dict[str, object],
    ) -> None:
        device_index = torch.cuda.current_device()

        def compile_kernel() -> None:
            torch.cuda.set_device(device_index)
            compiled = kernel.run(*args, grid=grid, warmup=True, **options)
            compiled[grid]  # builds the launcher and loads the code

        self.futures.append(self._executor.submit(compile_kernel))


_compilers: list[_ParallelCompiler] = []  # not a context variable: backward has its own thread


@contextlib.contextmanager
def compile_without_running() -> Iterator[None]:
    """Compile the kernels that the block launches on all cores. Their outputs stay unwritten."""
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        compiler = _ParallelCompiler(executor)
        _compilers.append(compiler)
        try:
            yield
        finally:
            _compilers.pop()
        for future in compiler.futures:
            future.result()


def divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return divide_up(value, multiple) * multiple


@triton.jit
def wait_for_predecessor(use_pdl: tl.constexpr) -> None:
    if use_pdl:
        # In this order, so that a successor's wait also covers all earlier kernels.
        gdc_wait()
        gdc_launch_dependents()
