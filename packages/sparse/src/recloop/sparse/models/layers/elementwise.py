"""Memory-bound tensor operations.

On the CPU their outputs come from the buffer pool, because page faults on newly allocated memory
cost more than the operations.
"""

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recloop.sparse.kernels.buffer_pool import allocate_scratch
from recloop.sparse.models.layers.dispatch import (
    AutogradContext,
    allocate_like,
    is_bf16_autocast,
    supports_cpu_kernels,
)


class _ConcatContext(AutogradContext):
    column_counts: list[int]


class _BufferedConcat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _ConcatContext, *matrices: Tensor) -> Tensor:
        ctx.column_counts = [matrix.shape[1] for matrix in matrices]
        out = torch.from_numpy(allocate_scratch(len(matrices[0]), sum(ctx.column_counts)))
        return torch.cat(matrices, dim=1, out=out)

    @staticmethod
    def backward(ctx: _ConcatContext, grad: Tensor) -> tuple[Tensor, ...]:
        return grad.split(ctx.column_counts, dim=1)


def concat_features(*matrices: Tensor) -> Tensor:
    """Return `torch.cat(matrices, dim=1)` for matrices of shape [B, *]."""
    if supports_cpu_kernels(*matrices):
        return _BufferedConcat.apply(*matrices)
    return torch.cat(matrices, dim=1)


class _BufferedAddcmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, base: Tensor, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return torch.addcmul(base, a, b, out=allocate_like(base))

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        a, b = ctx.saved_tensors
        a_grad = torch.mul(grad, b, out=allocate_like(a))
        b_grad = torch.mul(grad, a, out=allocate_like(b))
        return grad, a_grad, b_grad


def addcmul_pooled(base: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return `base + a * b` for matrices of the same shape."""
    if supports_cpu_kernels(base, a, b):
        return _BufferedAddcmul.apply(base, a, b)
    return torch.addcmul(base, a, b)


def matmul_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight` without CPU bf16 autocast, which is slower for few output columns."""
    if supports_cpu_kernels(x, weight) and is_bf16_autocast():
        with torch.autocast("cpu", enabled=False):
            return x @ weight
    return x @ weight


def squeeze_logits(logits: Tensor) -> Tensor:
    """Return logits of shape [B, 1] as [B], and those of any other shape unchanged."""
    return logits.squeeze(1) if logits.shape[1:] == (1,) else logits
