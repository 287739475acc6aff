"""Partial gradient sums, which keep a frequently used row from serializing the table update.

Sorted keys are split into chunks, and chunks into groups. Where a chunk or a group begins inside
a row's segment of keys, its part of that segment is summed beforehand, in parallel. Nothing is
atomic, so a row's gradients are always added in the same order.
"""

import triton
import triton.language as tl

from recloop.sparse.kernels.triton.launch import wait_for_predecessor
from recloop.sparse.kernels.triton.layout import EMBEDDING_DIM, ENTRY_SIZE, assume_aligned

CHUNK_SIZE = tl.constexpr(16)
CHUNKS_PER_GROUP = tl.constexpr(32)


@triton.jit
def continues_segment(
    keys: tl.tensor, position: tl.tensor, key_count: tl.tensor, row_count: tl.tensor
) -> tl.tensor:
    """Return whether the key at `position` is a row, and equals the previous key."""
    is_inside = (position > 0) & (position < key_count)
    key = tl.load(keys + position, is_inside, -1)
    return (key == tl.load(keys + position - 1, is_inside, -2)) & (key < row_count)


@triton.jit
def load_id_gradients(
    gradient_inputs: tl.tuple,
    positions: tl.tensor,
    position_mask: tl.tensor,
    column_mask: tl.tensor,
    block_dim: tl.constexpr,
    vector_size: tl.constexpr,
) -> tl.tensor:
    """Return each sorted id's gradient in float32, with the L2 term if there are decays."""
    sources = tl.load(gradient_inputs[0] + positions, position_mask, 0)
    elements = assume_aligned(sources, vector_size) + tl.arange(0, block_dim)[None, :]
    mask = position_mask & column_mask
    gradients = tl.load(gradient_inputs[2] + elements, mask, 0.0).to(tl.float32)
    if len(gradient_inputs) > 3:
        pooled = tl.load(gradient_inputs[4] + elements, mask, 0.0).to(tl.float32)
        gradients += pooled * tl.load(gradient_inputs[3] + positions, position_mask, 0.0)
    return gradients * tl.load(gradient_inputs[1] + positions, position_mask, 0.0)


@triton.jit(do_not_specialize=["key_count", "row_count"])
def sum_chunks(
    keys: tl.tensor,
    features: tl.tensor,
    layout: tl.tensor,
    gradient_inputs: tl.tuple,
    chunk_sums: tl.tensor,
    key_count: tl.int32,
    row_count: tl.int64,
    block_dim: tl.constexpr,
    vector_size: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """`gradient_inputs` is (sources, scales, pooled gradient), optionally + (decays, pooled)."""
    wait_for_predecessor(use_pdl)
    chunk = tl.program_id(0)
    start = chunk * CHUNK_SIZE
    if continues_segment(keys, start, key_count, row_count):
        columns = tl.arange(0, block_dim)[None, :]
        positions = start + tl.arange(0, CHUNK_SIZE)[:, None]
        dim = tl.load(layout + tl.load(features + start) * ENTRY_SIZE + EMBEDDING_DIM).to(tl.int32)
        in_segment = tl.load(keys + positions) == tl.load(keys + start)
        column_mask = columns < assume_aligned(dim, vector_size)
        gradients = load_id_gradients(
            gradient_inputs, positions, in_segment, column_mask, block_dim, vector_size
        )
        targets = chunk_sums + chunk.to(tl.int64) * block_dim + columns
        tl.store(targets, tl.sum(gradients, 0)[None, :])


@triton.jit
def sum_partials(
    key: tl.tensor,
    keys: tl.tensor,
    partial_sums: tl.tensor,
    first_span: tl.tensor,
    end_position: tl.tensor,
    span_size: tl.constexpr,
    block_dim: tl.constexpr,
) -> tl.tensor:
    """Add the sums of up to `CHUNKS_PER_GROUP` spans of keys that begin with `key`."""
    spans = first_span.to(tl.int64) + tl.arange(0, CHUNKS_PER_GROUP)[:, None]
    matches = tl.load(keys + spans * span_size, spans * span_size < end_position, -1) == key
    sums = tl.load(
        partial_sums + spans * block_dim + tl.arange(0, block_dim)[None, :], matches, 0.0
    )
    return tl.sum(sums, 0)[None, :]


@triton.jit(do_not_specialize=["key_count", "row_count"])
def sum_groups(
    keys: tl.tensor,
    chunk_sums: tl.tensor,
    group_sums: tl.tensor,
    key_count: tl.int32,
    row_count: tl.int64,
    block_dim: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    group = tl.program_id(0)
    first_chunk = group * CHUNKS_PER_GROUP
    if continues_segment(keys, first_chunk * CHUNK_SIZE, key_count, row_count):
        key = tl.load(keys + first_chunk * CHUNK_SIZE)
        total = sum_partials(key, keys, chunk_sums, first_chunk, key_count, CHUNK_SIZE, block_dim)
        targets = group_sums + group.to(tl.int64) * block_dim + tl.arange(0, block_dim)[None, :]
        tl.store(targets, total)
