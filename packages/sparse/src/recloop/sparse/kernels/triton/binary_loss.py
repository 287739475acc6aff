"""Weighted binary cross-entropy from logits, averaged over examples and labels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recloop.sparse.kernels.triton import launch
from recloop.sparse.kernels.triton.launch import divide_up, wait_for_predecessor

_FORWARD_BLOCK = tl.constexpr(2048)
_BACKWARD_BLOCK = tl.constexpr(256)


@triton.jit
def _load_terms(
    logits: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    elements: tl.tensor,
    element_count: tl.tensor,
    logit_stride: tl.tensor,
    label_count: tl.constexpr,
) -> tl.tuple:
    """Return logits, labels and weights. Elements out of range have weight 0."""
    mask = elements < element_count
    examples = elements // label_count
    logit_offsets = examples.to(tl.int64) * logit_stride + elements % label_count
    logit = tl.load(logits + logit_offsets, mask, 0.0).to(tl.float32)
    weight = mask.to(tl.float32)
    if weights is not None:
        weight = tl.load(weights + examples, mask, 0.0).to(tl.float32)
    return logit, tl.load(labels + elements, mask, 0.0).to(tl.float32), weight


@triton.jit(do_not_specialize=["element_count"])
def _loss_forward(
    logits: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    loss: tl.tensor,
    element_count: tl.int32,
    logit_stride: tl.int32,
    label_count: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    sums = tl.zeros((_FORWARD_BLOCK,), tl.float32)
    for start in range(0, element_count, _FORWARD_BLOCK):
        elements = start + tl.arange(0, _FORWARD_BLOCK)
        logit, label, weight = _load_terms(
            logits, labels, weights, elements, element_count, logit_stride, label_count
        )
        softplus = tl.maximum(logit, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(logit)))
        sums += weight * (softplus - logit * label)
    tl.store(loss, tl.sum(sums) / element_count.to(tl.float32))


@triton.jit(do_not_specialize=["element_count"])
def _loss_backward(
    logits: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    upstream: tl.tensor,
    gradient: tl.tensor,
    element_count: tl.int32,
    logit_stride: tl.int32,
    label_count: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    elements = tl.program_id(0) * _BACKWARD_BLOCK + tl.arange(0, _BACKWARD_BLOCK)
    logit, label, weight = _load_terms(
        logits, labels, weights, elements, element_count, logit_stride, label_count
    )
    scale = tl.load(upstream) / element_count.to(tl.float32)
    errors = 1.0 / (1.0 + tl.exp(-logit)) - label
    tl.store(gradient + elements, errors * weight * scale, elements < element_count)


def _get_shape_arguments(logits: Tensor) -> tuple[int, int, int]:
    return logits.numel(), logits.stride(0), logits.numel() // len(logits)


def compute_loss(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Return the float32 mean. `logits` and `labels` are [B] or [B, L], and `weights` is [B]."""
    loss = logits.new_empty((), dtype=torch.float32)
    arguments = logits, labels, weights, loss, *_get_shape_arguments(logits)
    launch.launch_kernel(_loss_forward, (1,), logits.device, *arguments, num_warps=16)
    return loss


def compute_loss_gradient(
    logits: Tensor, labels: Tensor, weights: Tensor | None, upstream: Tensor
) -> Tensor:
    gradient = logits.new_empty(logits.shape)
    arguments = logits, labels, weights, upstream, gradient, *_get_shape_arguments(logits)
    grid = (divide_up(logits.numel(), _BACKWARD_BLOCK.value),)
    launch.launch_kernel(_loss_backward, grid, logits.device, *arguments)
    return gradient
