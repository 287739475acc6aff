"""Context managers for GPU determinism and matmul precision."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def use_deterministic_algorithms() -> Iterator[None]:
    """Select deterministic kernels for operators that would otherwise use atomic additions."""
    previous_mode = torch.get_deterministic_debug_mode()
    # Unlike `use_deterministic_algorithms`, this does not import the compiler.
    torch.set_deterministic_debug_mode(previous_mode or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous_mode)


@contextlib.contextmanager
def use_tf32() -> Iterator[None]:
    """Run float32 CUDA matmuls on tensor cores, with their inputs rounded to TF32."""
    matmul = torch.backends.cuda.matmul
    with contextlib.ExitStack() as stack:
        # Only `fp32_precision` is always readable, and only `allow_tf32` sets both APIs' flags.
        if matmul.fp32_precision != "tf32":
            matmul.allow_tf32 = True
            stack.callback(setattr, matmul, "allow_tf32", False)
        yield
