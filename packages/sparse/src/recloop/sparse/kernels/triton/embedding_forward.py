"""Pooled embedding lookup. A program sums a few bags of one feature in registers."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from recloop.sparse.kernels.triton import launch
from recloop.sparse.kernels.triton.launch import divide_up, wait_for_predecessor
from recloop.sparse.kernels.triton.layout import (
    EMBEDDING_DIM,
    ENTRY_SIZE,
    IS_MEAN_POOLED,
    OUTPUT_COLUMN,
    WEIGHT_OFFSET,
    assume_aligned,
    get_row_shape,
)

_TILE_ELEMENTS = 1024
_MAX_BAGS_PER_PROGRAM = 32
_ROWS_IN_FLIGHT = tl.constexpr(4)


@triton.jit(do_not_specialize=["batch_size", "pooled_stride"])
def _pool_bags(
    weights: tl.tensor,
    layout: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    pooled: tl.tensor,
    batch_size: tl.int32,
    pooled_stride: tl.int32,
    block_bags: tl.constexpr,
    block_dim: tl.constexpr,
    vector_size: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    feature = tl.program_id(1)
    entry = layout + feature * ENTRY_SIZE
    examples = tl.program_id(0) * block_bags + tl.arange(0, block_bags)[:, None]
    columns = tl.arange(0, block_dim)[None, :]
    dim = assume_aligned(tl.load(entry + EMBEDDING_DIM).to(tl.int32), vector_size)
    table = weights + assume_aligned(tl.load(entry + WEIGHT_OFFSET), vector_size) + columns
    bags = offsets + feature * batch_size + examples
    starts = tl.load(bags, examples < batch_size, 0)
    lengths = tl.load(bags + 1, examples < batch_size, 0) - starts

    # The first id is outside the unrolled loop, which one-hot features then never enter.
    rows = tl.load(ids + starts, lengths > 0, 0).to(tl.int64)
    sums = tl.load(table + rows * dim, (lengths > 0) & (columns < dim), 0.0)
    max_length = tl.max(lengths)
    position = 1
    while position < max_length:
        for lookahead in tl.static_range(_ROWS_IN_FLIGHT):
            is_present = position + lookahead < lengths
            rows = tl.load(ids + starts + position + lookahead, is_present, 0).to(tl.int64)
            sums += tl.load(table + rows * dim, is_present & (columns < dim), 0.0)
        position += _ROWS_IN_FLIGHT
    if tl.load(entry + IS_MEAN_POOLED) != 0:
        sums /= tl.maximum(lengths, 1).to(tl.float32)
    targets = examples.to(tl.int64) * pooled_stride + tl.load(entry + OUTPUT_COLUMN)
    mask = (examples < batch_size) & (columns < dim)
    tl.store(pooled + assume_aligned(targets, vector_size) + columns, sums, mask)


def lookup_pooled(
    weights: Tensor,
    layout: Tensor,
    embedding_dims: Sequence[int],
    ids: Tensor,
    offsets: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """Return the pooled embeddings, of shape [B, sum(embedding_dims)] and type `dtype`.

    `ids` and `offsets` must be int32 and already validated. Ids beyond the last offset are padding.
    """
    batch_size = (len(offsets) - 1) // len(embedding_dims)
    pooled = weights.new_empty(batch_size, sum(embedding_dims), dtype=dtype)
    if len(ids) == 0:
        return pooled.zero_()
    row_shape = get_row_shape(embedding_dims)
    block_bags = min(_TILE_ELEMENTS // row_shape["block_dim"], _MAX_BAGS_PER_PROGRAM)
    grid = divide_up(batch_size, block_bags), len(embedding_dims)
    launch.launch_kernel(
        _pool_bags, grid, weights.device,
        weights, layout, ids, offsets, pooled, *pooled.shape, block_bags, **row_shape,
    )  # fmt: skip
    return pooled
