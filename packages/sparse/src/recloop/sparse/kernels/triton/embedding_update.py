"""The fused table update. A program updates the rows whose segments start in its chunk of keys."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from recloop.sparse.kernels.triton import launch, segment_reduce
from recloop.sparse.kernels.triton.id_sort import SortedIds
from recloop.sparse.kernels.triton.launch import divide_up, wait_for_predecessor
from recloop.sparse.kernels.triton.layout import (
    EMBEDDING_DIM,
    ENTRY_SIZE,
    FIRST_ROW,
    WEIGHT_OFFSET,
    assume_aligned,
    get_row_shape,
)
from recloop.sparse.kernels.triton.segment_reduce import (
    CHUNK_SIZE,
    CHUNKS_PER_GROUP,
    continues_segment,
    load_id_gradients,
    sum_partials,
)

_ELEMENTS_PER_WARP = 512
_MAX_WARPS = 16
_IDS_IN_FLIGHT = tl.constexpr(3)


@triton.jit
def _sum_later_chunks(
    key: tl.tensor,
    keys: tl.tensor,
    chunk_sums: tl.tensor,
    group_sums: tl.tensor,
    key_count: tl.tensor,
    block_dim: tl.constexpr,
) -> tl.tensor:
    """Return the gradient of `key` in the rest of this chunk's group, and in later groups."""
    chunk = tl.program_id(0)
    group_size: tl.constexpr = CHUNKS_PER_GROUP * CHUNK_SIZE
    group = chunk // CHUNKS_PER_GROUP + 1
    group_end = tl.minimum(group * group_size, key_count)
    total = sum_partials(key, keys, chunk_sums, chunk + 1, group_end, CHUNK_SIZE, block_dim)
    while tl.load(keys + group * group_size, group * group_size < key_count, -1) == key:
        total += sum_partials(key, keys, group_sums, group, key_count, group_size, block_dim)
        group += CHUNKS_PER_GROUP
    return total


@triton.jit(do_not_specialize=["key_count", "row_count"])
def _update_rows(
    weights: tl.tensor,
    first_moments: tl.tensor,
    second_moments: tl.tensor,
    layout: tl.tensor,
    keys: tl.tensor,
    features: tl.tensor,
    gradient_inputs: tl.tuple,
    chunk_sums: tl.tensor,
    group_sums: tl.tensor,
    step_size: tl.tensor,
    skip: tl.tensor,
    step_count: tl.tensor,
    eps: tl.float32,
    one_minus_beta1: tl.float32,
    one_minus_beta2: tl.float32,
    key_count: tl.int32,
    row_count: tl.int64,
    optimizer_type: tl.constexpr,
    block_dim: tl.constexpr,
    vector_size: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    start = tl.program_id(0) * CHUNK_SIZE
    columns = tl.arange(0, block_dim)[None, :]
    positions = start + tl.arange(0, CHUNK_SIZE)[:, None]
    is_applied = tl.load(skip) == 0
    if step_count is not None:  # noqa: SIM102 (a compile-time condition around a run-time one)
        if is_applied & (start == 0):
            tl.atomic_add(step_count, 1.0, sem="relaxed")

    key = tl.load(keys + positions)
    entry = layout + tl.load(features + positions) * ENTRY_SIZE
    starts_segment = (key != tl.load(keys + positions - 1, positions > 0, -1)) & (key < row_count)
    is_same_key = key == tl.load(keys + start + tl.arange(0, CHUNK_SIZE)[None, :])
    lengths = tl.where(starts_segment, tl.sum(is_same_key.to(tl.int32), 1)[:, None], 0)
    max_length = tl.where(is_applied, tl.max(lengths), 0)
    if max_length > 0:
        dim = assume_aligned(tl.load(entry + EMBEDDING_DIM).to(tl.int32), vector_size)
        row_start = tl.load(entry + WEIGHT_OFFSET) + (key - tl.load(entry + FIRST_ROW)) * dim
        elements = assume_aligned(row_start, vector_size) + columns
        in_row = columns < dim
        mask = starts_segment & in_row
        weight = tl.load(weights + elements, mask, 0.0)

        gradient = load_id_gradients(
            gradient_inputs, positions, starts_segment, in_row, block_dim, vector_size
        )
        offset = 1
        while offset < max_length:
            for lookahead in tl.static_range(_IDS_IN_FLIGHT):
                is_present = offset + lookahead < lengths
                gradient += load_id_gradients(
                    gradient_inputs, positions + offset + lookahead, is_present, in_row,
                    block_dim, vector_size,
                )  # fmt: skip
            offset += _IDS_IN_FLIGHT
        if continues_segment(keys, start + CHUNK_SIZE, key_count, row_count):
            last_key = tl.load(keys + start + CHUNK_SIZE)
            rest = _sum_later_chunks(last_key, keys, chunk_sums, group_sums, key_count, block_dim)
            gradient += tl.where(key == last_key, rest, 0.0)

        # Several threads may read a value that one of them then writes, hence the barriers.
        if optimizer_type == "adagrad":
            total = tl.load(first_moments + elements, mask, 0.0) + gradient * gradient
            tl.debug_barrier()
            tl.store(first_moments + elements, total, mask)
            gradient /= tl.sqrt(total) + eps
        elif optimizer_type == "rowwise_adagrad":
            mean_square = tl.sum(gradient * gradient, 1)[:, None] / dim.to(tl.float32)
            total = tl.load(first_moments + key, starts_segment, 0.0) + mean_square
            tl.debug_barrier()
            tl.store(first_moments + key, total, starts_segment)
            gradient *= 1.0 / (tl.sqrt(total) + eps)
        elif optimizer_type == "adam":
            mean = tl.load(first_moments + elements, mask, 0.0)
            square = tl.load(second_moments + elements, mask, 0.0)
            mean += (gradient - mean) * one_minus_beta1
            square += (gradient * gradient - square) * one_minus_beta2
            tl.debug_barrier()
            tl.store(first_moments + elements, mean, mask)
            tl.store(second_moments + elements, square, mask)
            gradient = mean / (tl.sqrt(square) + eps)
        else:
            tl.debug_barrier()
        tl.store(weights + elements, weight - tl.load(step_size) * gradient, mask)


def update_tables(
    optimizer_type: str,
    step_size: Tensor,
    constants: Sequence[float],
    skip: Tensor,
    step_count: Tensor | None,
    arrays: Sequence[Tensor],
    layout: Tensor,
    embedding_dims: Sequence[int],
    row_count: int,
    sorted_ids: SortedIds,
    pooled: Tensor,
    pooled_gradient: Tensor,
) -> None:
    """Update each row in `sorted_ids` once, with its summed gradient.

    Args:
        constants: (eps, 1 - beta1, 1 - beta2).
        skip: A scalar. Nothing changes unless it is 0.
        step_count: A float64 scalar that is incremented if the update is applied.
        arrays: The flat weights, followed by the optimizer's moments.
        row_count: The number of rows in all tables.
        pooled: The lookup's result, which the L2 term reads.
    """
    weights, first_moments, second_moments, *_ = [*arrays, None, None]
    keys, features, sources, scales, decays = sorted_ids
    gradient_inputs: tuple[Tensor, ...] = sources, scales, pooled_gradient
    if decays is not None:
        gradient_inputs += decays, pooled
    row_shape = get_row_shape(embedding_dims)
    block_dim = row_shape["block_dim"]
    chunk_count = len(keys) // CHUNK_SIZE.value
    group_count = divide_up(chunk_count, CHUNKS_PER_GROUP.value)
    chunk_sums = scales.new_empty(chunk_count, block_dim)
    group_sums = scales.new_empty(group_count, block_dim)
    num_warps = min(max(CHUNK_SIZE.value * block_dim // _ELEMENTS_PER_WARP, 1), _MAX_WARPS)
    launch.launch_kernel(
        segment_reduce.sum_chunks, (chunk_count,), keys.device,
        keys, features, layout, gradient_inputs, chunk_sums, len(keys), row_count,
        **row_shape, num_warps=max(num_warps // 2, 1),
    )  # fmt: skip
    launch.launch_kernel(
        segment_reduce.sum_groups, (group_count,), keys.device,
        keys, chunk_sums, group_sums, len(keys), row_count, block_dim, num_warps=num_warps,
    )  # fmt: skip
    launch.launch_kernel(
        _update_rows, (chunk_count,), keys.device,
        weights, first_moments, second_moments, layout, keys, features, gradient_inputs,
        chunk_sums, group_sums, step_size, skip, step_count, *constants, len(keys), row_count,
        optimizer_type, **row_shape, num_warps=num_warps,
    )  # fmt: skip
