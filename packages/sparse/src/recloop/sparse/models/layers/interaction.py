"""Feature interactions: DLRM's pairwise dot products and DeepFM's factorization machine.

Shapes use B for the batch size, F for the feature count, D for the embedding dimension and L for
the label count.
"""

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recloop.sparse.kernels.buffer_pool import allocate_scratch
from recloop.sparse.kernels.cpu.compilation import sync_thread_count
from recloop.sparse.kernels.cpu.dot_interaction import (
    compute_dot_interaction,
    compute_dot_interaction_gradients,
)
from recloop.sparse.kernels.cpu.fm_interaction import compute_fm_gradients, compute_fm_logits
from recloop.sparse.kernels.triton.step_context import get_active_step
from recloop.sparse.models.layers.dispatch import AutogradContext, supports_cpu_kernels, to_numpy
from recloop.sparse.models.layers.elementwise import matmul_fp32

_FM_BLOCK_ROWS = 128  # a constant, so that the summation order ignores the thread count


class _DotInteractionContext(AutogradContext):
    embedding_dim: int


class _CpuDotInteraction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _DotInteractionContext, dense: Tensor, pooled: Tensor, embedding_dim: int
    ) -> Tensor:
        vector_count = (dense.shape[1] + pooled.shape[1]) // embedding_dim
        pair_count = vector_count * (vector_count - 1) // 2
        out = allocate_scratch(len(pooled), dense.shape[1] + pair_count)
        compute_dot_interaction(
            to_numpy(dense), to_numpy(pooled), out, embedding_dim, sync_thread_count()
        )
        ctx.embedding_dim = embedding_dim
        ctx.save_for_backward(dense, pooled)
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: _DotInteractionContext, output_grad: Tensor) -> tuple[Tensor, Tensor, None]:
        dense, pooled = map(to_numpy, ctx.saved_tensors)
        dense_grad = allocate_scratch(*dense.shape)
        pooled_grad = allocate_scratch(*pooled.shape)
        compute_dot_interaction_gradients(
            dense,
            pooled,
            to_numpy(output_grad),
            dense_grad,
            pooled_grad,
            ctx.embedding_dim,
            sync_thread_count(),
        )
        return torch.from_numpy(dense_grad), torch.from_numpy(pooled_grad), None


def compute_pairwise_interaction(dense: Tensor, pooled: Tensor, embedding_dim: int) -> Tensor:
    """Return `dense`, followed by the dot product of each pair of vectors in both inputs.

    Args:
        dense: The embedded dense features, of shape [B, D].
        pooled: The pooled embeddings, of shape [B, F * D].
        embedding_dim: D.

    Returns:
        A tensor of shape [B, D + (F + 1) * F / 2].

    Raises:
        ValueError: If the batch sizes differ, or a column count is not a multiple of D.
    """
    if (
        len(dense) != len(pooled)
        or dense.shape[1] % embedding_dim
        or pooled.shape[1] % embedding_dim
    ):
        raise ValueError(
            f"dense and pooled must have the same batch size and hold vectors of {embedding_dim=}, "
            f"got shapes {tuple(dense.shape)} and {tuple(pooled.shape)}."
        )
    if step := get_active_step():
        from recloop.sparse.models.layers.triton_functions import DotInteraction

        vector_count = (dense.shape[1] + pooled.shape[1]) // embedding_dim
        if DotInteraction.supports_shape(vector_count, embedding_dim):
            return DotInteraction.apply(step, dense, pooled, embedding_dim)
    if supports_cpu_kernels(dense, pooled):
        return _CpuDotInteraction.apply(dense, pooled, embedding_dim)
    vectors = torch.cat([dense, pooled.to(dense.dtype)], dim=1).unflatten(1, (-1, embedding_dim))
    vector_count = vectors.shape[1]
    rows, columns = torch.triu_indices(vector_count, vector_count, offset=1, device=vectors.device)
    products = (vectors @ vectors.mT).flatten(1).index_select(1, rows * vector_count + columns)
    return torch.cat([dense, products], dim=1)


class _CpuFactorizationMachine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, pooled: Tensor, importance: Tensor, scales: Tensor) -> Tensor:
        out = allocate_scratch(len(pooled), len(importance))
        compute_fm_logits(
            to_numpy(pooled), to_numpy(importance), to_numpy(scales), out, sync_thread_count()
        )
        ctx.save_for_backward(pooled, importance, scales)
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, logit_grad: Tensor) -> tuple[Tensor, Tensor, None]:
        pooled, importance, scales = map(to_numpy, ctx.saved_tensors)
        block_count = -(-len(pooled) // _FM_BLOCK_ROWS)
        partial_sums = np.zeros((block_count, *importance.shape, len(scales)), np.float32)
        pooled_grad = allocate_scratch(*pooled.shape)
        compute_fm_gradients(
            pooled, importance, scales, to_numpy(logit_grad), pooled_grad, partial_sums
        )
        importance_grad = partial_sums.sum(axis=0).sum(axis=2)
        return torch.from_numpy(pooled_grad), torch.from_numpy(importance_grad), None


def compute_fm_terms(pooled: Tensor, importance: Tensor) -> Tensor:
    """Return the factorization machine's linear and pairwise terms, of shape [B, L].

    The first L dimensions of an embedding are its linear weights, and the pairwise term uses the
    others. That term is divided by sqrt(F), so that it does not dominate with many features.

    Args:
        pooled: The pooled embeddings, of shape [B, F * D].
        importance: The weight of each feature in the pairwise term, of shape [L, F].

    Raises:
        ValueError: If the column count of `pooled` is not a multiple of F, or D is less than L.
    """
    label_count, feature_count = importance.shape
    embedding_dim = pooled.shape[1] // feature_count
    if pooled.shape[1] % feature_count or label_count > embedding_dim:
        raise ValueError(
            f"pooled must have shape (B, {feature_count} * D) with D >= {label_count} (the label "
            f"count), got {tuple(pooled.shape)}."
        )
    is_pairwise_dim = torch.arange(embedding_dim, device=pooled.device) >= label_count
    scales = is_pairwise_dim * feature_count**-0.5
    if supports_cpu_kernels(pooled, importance):
        return _CpuFactorizationMachine.apply(pooled, importance, scales)
    vectors = pooled.unflatten(1, (feature_count, embedding_dim))
    pair_sums = (importance @ vectors).square() - importance.square() @ vectors.square()
    return vectors[:, :, :label_count].sum(dim=1) + (pair_sums * scales).sum(dim=2) / 2


def add_shallow_terms(
    logits: Tensor,
    dense_features: Tensor,
    dense_weights: Tensor,
    pooled: Tensor,
    importance: Tensor,
) -> Tensor:
    """Return `logits + dense_features @ dense_weights + compute_fm_terms(pooled, importance)`.

    Args:
        logits: Shape [B, L].
        dense_features: Shape [B, N]. N may be 0.
        dense_weights: Shape [N, L].
        pooled: Shape [B, F * D]. F may be 0.
        importance: Shape [L, F].
    """
    feature_count = importance.shape[1]
    if feature_count and (step := get_active_step()):
        from recloop.sparse.models.layers.triton_functions import ShallowTerms

        embedding_dim = pooled.shape[1] // feature_count
        if ShallowTerms.supports_shape(len(dense_weights), feature_count, embedding_dim):
            return ShallowTerms.apply(
                step, logits, dense_features, dense_weights, pooled, importance
            )
    if len(dense_weights):
        logits = logits + matmul_fp32(dense_features, dense_weights)
    if feature_count:
        logits = logits + compute_fm_terms(pooled, importance)
    return logits
