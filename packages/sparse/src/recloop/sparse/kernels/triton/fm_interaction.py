"""DeepFM's linear and pairwise terms and their gradients. A program handles one example."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recloop.sparse.kernels.triton import launch
from recloop.sparse.kernels.triton.launch import wait_for_predecessor

_MAX_TILE_ELEMENTS = 8192


@triton.jit(do_not_specialize=["dense_count", "feature_count"])
def _fm_interaction(
    dense_features: tl.tensor,
    slopes: tl.tensor,
    vectors: tl.tensor,
    importance: tl.tensor,
    deep_logits: tl.tensor,
    logits: tl.tensor,
    vector_gradient: tl.tensor,
    parameter_gradients: tl.tensor,
    dense_count: tl.int32,
    feature_count: tl.int32,
    deep_stride: tl.int32,
    pair_scale: tl.float32,
    dim: tl.constexpr,
    label_count: tl.constexpr,
    block_dense: tl.constexpr,
    block_features: tl.constexpr,
    block_dim: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """Write `logits`, or with `vector_gradient` read it as the gradient of the logits."""
    wait_for_predecessor(use_pdl)
    example = tl.program_id(0).to(tl.int64)
    features = tl.arange(0, block_features)[:, None]
    columns = tl.arange(0, block_dim)[None, :]
    in_features = features < feature_count
    elements = (example * feature_count + features) * dim + columns
    mask = in_features & (columns < dim)
    tile = tl.load(vectors + elements, mask, 0.0).to(tl.float32)
    dense_indices = tl.arange(0, block_dense)
    in_dense = dense_indices < dense_count
    dense = tl.load(dense_features + example * dense_count + dense_indices, in_dense, 0.0)
    # A vector's first entries are linear weights, and take no part in the dot products.
    scales = tl.where(columns >= label_count, pair_scale, 0.0)

    gradient = tl.zeros((block_features, block_dim), tl.float32)
    for label in tl.static_range(label_count):
        weights = tl.load(importance + label * feature_count + features, in_features, 0.0)
        weighted = weights * tile
        others = (tl.sum(weighted, 0)[None, :] - weighted) * scales
        logit = logits + example * label_count + label
        slope_indices = dense_indices * label_count + label
        if vector_gradient is None:
            total = tl.sum(0.5 * weighted * others + tl.where(columns == label, tile, 0.0))
            total += tl.sum(dense * tl.load(slopes + slope_indices, in_dense, 0.0))
            tl.store(logit, total + tl.load(deep_logits + example * deep_stride + label))
        else:
            upstream = tl.load(logit)
            gradient += upstream * (weights * others + tl.where(columns == label, 1.0, 0.0))
            row = parameter_gradients + example * (feature_count + dense_count) * label_count
            importance_gradient = upstream * tl.sum(tile * others, 1)[:, None]
            tl.store(row + label * feature_count + features, importance_gradient, in_features)
            tl.store(row + label_count * feature_count + slope_indices, upstream * dense, in_dense)
    if vector_gradient is not None:
        tl.store(vector_gradient + elements, gradient, mask)


def supports_shape(dense_count: int, feature_count: int, dim: int) -> bool:
    tile_elements = triton.next_power_of_2(feature_count) * triton.next_power_of_2(dim)
    return max(tile_elements, dense_count) <= _MAX_TILE_ELEMENTS


def _launch_interaction(inputs: tuple[Tensor, ...], *buffers: Any) -> None:
    dense_features, _, vectors, importance = inputs
    label_count, feature_count = importance.shape
    dense_count = dense_features.shape[1]
    dim = vectors.shape[1] // feature_count
    blocks = [triton.next_power_of_2(max(size, 2)) for size in (dense_count, feature_count, dim)]
    deep_stride = 0 if buffers[0] is None else buffers[0].stride(0)
    launch.launch_kernel(
        _fm_interaction, (len(vectors),), vectors.device,
        *inputs, *buffers, dense_count, feature_count, deep_stride, feature_count**-0.5,
        dim, label_count, *blocks, num_warps=min(max(blocks[1] * blocks[2] // 1024, 1), 8),
    )  # fmt: skip


def compute_logits(inputs: tuple[Tensor, ...], deep_logits: Tensor) -> Tensor:
    """Return `deep_logits` [B, L] plus the linear and pairwise terms, in float32.

    Args:
        inputs: Contiguous dense features [B, N], slopes [N, L], vectors [B, F * D] and
            importance [L, F].
    """
    logits = deep_logits.new_empty(deep_logits.shape, dtype=torch.float32)
    _launch_interaction(inputs, deep_logits, logits, None, None)
    return logits


def compute_gradients(inputs: tuple[Tensor, ...], gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient of the vectors, and each example's gradient of the parameters.

    A row of the second is the flattened gradient of the importance, and then that of the slopes.
    """
    _, slopes, vectors, importance = inputs
    vector_gradient = torch.empty_like(vectors)
    parameter_gradients = gradient.new_empty(len(gradient), importance.numel() + slopes.numel())
    _launch_interaction(inputs, None, gradient, vector_gradient, parameter_gradients)
    return vector_gradient, parameter_gradients
