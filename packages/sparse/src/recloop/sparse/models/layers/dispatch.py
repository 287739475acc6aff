"""When a layer can use the CPU kernels, and conversions for their autograd functions."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from recloop.sparse.kernels.buffer_pool import allocate_scratch
from recloop.sparse.kernels.cpu.kernel_types import Float32Array
from recloop.sparse.kernels.cpu.simd import HAS_BF16_GEMM, HAS_WIDE_REGISTERS
from recloop.sparse.kernels.triton.step_context import get_active_step


class AutogradContext(FunctionCtx):
    """The static type of `ctx`, with the attributes that `FunctionCtx` does not declare."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]


def is_bf16_autocast() -> bool:
    """Return whether CPU autocast is set to bf16 and the bf16 GEMM kernel supports this CPU."""
    return (
        torch.is_autocast_enabled("cpu")
        and torch.get_autocast_dtype("cpu") == torch.bfloat16
        and HAS_BF16_GEMM
    )


def supports_cpu_kernels(*tensors: Tensor) -> bool:
    """Return whether the Numba kernels can process `tensors`, of which the first is batched."""
    return (
        HAS_WIDE_REGISTERS
        and get_active_step() is None
        and not torch.compiler.is_compiling()
        and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
        and len(tensors[0]) > 0
        and (not torch.is_autocast_enabled("cpu") or is_bf16_autocast())
        and not torch.jit.is_tracing()
    )


def to_numpy(tensor: Tensor) -> Float32Array:
    """Return a contiguous array. Grad mode must be off, as it is inside an autograd function."""
    return tensor.contiguous().numpy()


def allocate_like(tensor: Tensor) -> Tensor:
    """Return an uninitialized float32 tensor of the same shape from the buffer pool."""
    return torch.from_numpy(allocate_scratch(*tensor.shape))
