"""Reference embedding lookup and update in eager PyTorch, for tests and for any device.

No shape depends on a value on the device, so there is no host-device synchronization. Tables with
the same embedding dimension are rows of one matrix and are processed together.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recloop.core.device.precision import use_deterministic_algorithms
from recloop.sparse.batch.bags import ValidatedBags
from recloop.sparse.kernels.cpu.embedding_forward import (
    EMBEDDING_DIM,
    FIRST_ROW,
    IS_MEAN_POOLED,
    WEIGHT_OFFSET,
)


class _FeatureGroup(NamedTuple):
    """Adjacent features with one embedding dimension, and their slice of each array."""

    feature_count: int
    embedding_dim: int
    ids: slice
    bags: slice
    columns: slice


class _BatchIndex:
    """The bag, feature and matrix row of each id in a batch."""

    def __init__(self, layout: Tensor, embedding_dims: Sequence[int], bags: ValidatedBags) -> None:
        feature_count = len(embedding_dims)
        self.batch_size = (len(bags.offsets) - 1) // feature_count
        lengths = bags.offsets.diff()
        self.bag_indices = torch.repeat_interleave(lengths, output_size=len(bags.ids))
        self.feature_indices = self.bag_indices // max(self.batch_size, 1)
        self.row_indices = (
            bags.ids + (layout[:, WEIGHT_OFFSET] // layout[:, EMBEDDING_DIM])[self.feature_indices]
        )
        mean_lengths = (
            lengths.view(feature_count, self.batch_size) * layout[:, IS_MEAN_POOLED, None]
        )
        self.bag_divisors = mean_lengths.clamp(min=1).view(-1, 1)
        self.groups = _group_features(embedding_dims, bags.edges, self.batch_size)


def _group_features(
    embedding_dims: Sequence[int], id_offsets: Sequence[int], batch_size: int
) -> list[_FeatureGroup]:
    groups = []
    first_feature = 0
    first_column = 0
    for embedding_dim, members in itertools.groupby(embedding_dims):
        feature_count = len(list(members))
        end_feature = first_feature + feature_count
        end_column = first_column + feature_count * embedding_dim
        groups.append(
            _FeatureGroup(
                feature_count,
                embedding_dim,
                ids=slice(id_offsets[first_feature], id_offsets[end_feature]),
                bags=slice(first_feature * batch_size, end_feature * batch_size),
                columns=slice(first_column, end_column),
            )
        )
        first_feature = end_feature
        first_column = end_column
    return groups


def _view_as_matrix(flat: Tensor, embedding_dim: int) -> Tensor:
    return flat[: len(flat) // embedding_dim * embedding_dim].view(-1, embedding_dim)


def lookup_pooled(
    weights: Tensor, layout: Tensor, embedding_dims: Sequence[int], bags: ValidatedBags
) -> Tensor:
    """Return the pooled embeddings, of shape [B, sum(embedding_dims)].

    Args:
        weights: All tables in one flat tensor. Each starts at a multiple of its dimension.
        layout: One row per feature, as `cpu.embedding_forward` defines it.
        embedding_dims: The embedding dimension of each feature.
        bags: Feature-major ids and offsets, with `edges`.
    """
    index = _BatchIndex(layout, embedding_dims, bags)
    outputs = []
    for group in index.groups:
        offsets = bags.offsets[group.bags] - group.ids.start
        matrix = _view_as_matrix(weights, group.embedding_dim)
        pooled = torch.nn.functional.embedding_bag(
            index.row_indices[group.ids], matrix, offsets, mode="sum"
        )
        pooled = pooled / index.bag_divisors[group.bags]
        pooled = pooled.view(group.feature_count, index.batch_size, group.embedding_dim)
        outputs.append(pooled.transpose(0, 1).flatten(1))
    return torch.cat(outputs, dim=1)


def _gather_id_gradients(pooled_grad: Tensor, index: _BatchIndex, group: _FeatureGroup) -> Tensor:
    """Return the gradient of each id's embedding, of shape [id_count, embedding_dim]."""
    bag_grads = pooled_grad[:, group.columns].unflatten(1, (-1, group.embedding_dim))
    bag_grads = bag_grads.transpose(0, 1).flatten(0, 1)
    bag_grads = bag_grads / index.bag_divisors[group.bags]
    return bag_grads[index.bag_indices[group.ids] - group.bags.start]


def _sum_duplicate_gradients(rows: Tensor, id_grads: Tensor) -> Tensor:
    """Return, for each id, the sum of the gradients of all ids with the same row."""
    slots = torch.searchsorted(rows.sort().values, rows)
    sums = torch.zeros_like(id_grads)
    with use_deterministic_algorithms():
        return sums.index_add_(0, slots, id_grads)[slots]


def update_tables(
    optimizer_type: str,
    hyperparameters: Sequence[float | Tensor],
    skip: Tensor | None,
    flat_tensors: Sequence[Tensor],
    layout: Tensor,
    embedding_dims: Sequence[int],
    bags: ValidatedBags,
    pooled_grad: Tensor,
) -> None:
    """Apply one optimizer step, in place, to the rows that `bags` refers to.

    Args:
        optimizer_type: `sgd`, `adagrad`, `rowwise_adagrad` or `adam`.
        hyperparameters: (step size, eps, 1 - beta1, 1 - beta2). Adam's step size includes the
            bias correction.
        skip: An optional scalar. If it is not 0, no tensor changes.
        flat_tensors: The weights, then the optimizer's moments.
        layout: One row per feature, as `cpu.embedding_forward` defines it.
        embedding_dims: The embedding dimension of each feature.
        bags: Feature-major ids and offsets, with `edges`.
        pooled_grad: The gradient of the pooled embeddings, of shape [B, sum(embedding_dims)].
    """
    index = _BatchIndex(layout, embedding_dims, bags)
    for embedding_dim in dict.fromkeys(embedding_dims):
        groups = [group for group in index.groups if group.embedding_dim == embedding_dim]
        rows = torch.cat([index.row_indices[group.ids] for group in groups])
        targets = [(_view_as_matrix(flat, embedding_dim), rows) for flat in flat_tensors]
        if optimizer_type == "rowwise_adagrad":
            global_rows = bags.ids + layout[:, FIRST_ROW][index.feature_indices]
            state_rows = torch.cat([global_rows[group.ids] for group in groups])
            targets[1] = flat_tensors[1][:, None], state_rows
        old_values = [matrix[indices] for matrix, indices in targets]
        grads = torch.cat([_gather_id_gradients(pooled_grad, index, group) for group in groups])
        grads = _sum_duplicate_gradients(rows, grads)
        new_values = _compute_step(optimizer_type, hyperparameters, grads, *old_values)
        # Duplicate indices write the same value, so the result is deterministic.
        for (matrix, indices), old, new in zip(targets, old_values, new_values, strict=True):
            matrix[indices] = new if skip is None else torch.where(skip == 0, new, old)


def _compute_step(
    optimizer_type: str,
    hyperparameters: Sequence[float | Tensor],
    grad: Tensor,
    weight: Tensor,
    *moments: Tensor,
) -> tuple[Tensor, ...]:
    """Return the new weight, then the new moments."""
    step_size, eps, one_minus_beta1, one_minus_beta2 = hyperparameters
    if optimizer_type == "sgd":
        return weight - step_size * grad, *moments
    if optimizer_type == "adam":
        exp_avg = moments[0].lerp(grad, one_minus_beta1)
        exp_avg_sq = moments[1].lerp(grad.square(), one_minus_beta2)
        direction = exp_avg / (exp_avg_sq.sqrt() + eps)
        return weight - step_size * direction, exp_avg, exp_avg_sq
    squared_grad = grad.square()
    if optimizer_type == "rowwise_adagrad":
        squared_grad = squared_grad.mean(dim=1, keepdim=True)
    accumulator = moments[0] + squared_grad
    direction = grad / (accumulator.sqrt() + eps)
    return weight - step_size * direction, accumulator
