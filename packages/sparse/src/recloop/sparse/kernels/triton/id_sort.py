"""Sorting a step's ids by table row. It needs no gradient, so it overlaps the dense model."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from recloop.sparse.kernels.triton import launch
from recloop.sparse.kernels.triton.launch import divide_up, round_up, wait_for_predecessor
from recloop.sparse.kernels.triton.layout import (
    ENTRY_SIZE,
    FIRST_ROW,
    IS_MEAN_POOLED,
    OUTPUT_COLUMN,
)
from recloop.sparse.kernels.triton.segment_reduce import CHUNK_SIZE

_BLOCK_IDS = tl.constexpr(256)


class SortedIds(NamedTuple):
    """One entry for each id, in a stable order by row, padded to whole chunks."""

    keys: Tensor
    """The row among those of all tables. Padding has the total row count, and sorts last."""
    features: Tensor
    sources: Tensor
    """The offset of the id's bag in the pooled matrix."""
    scales: Tensor
    """The id's weight in its bag: 1, or 1 / length with mean pooling."""
    decays: Tensor | None
    """The L2 coefficient of the id's bag."""


@triton.jit(do_not_specialize=["key_count", "batch_size", "bag_count", "max_stride", "row_count"])
def _compute_keys(
    layout: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    keys: tl.tensor,
    bags: tl.tensor,
    key_count: tl.int32,
    batch_size: tl.int32,
    bag_count: tl.int32,
    max_stride: tl.int32,
    row_count: tl.int64,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    positions = tl.program_id(0) * _BLOCK_IDS + tl.arange(0, _BLOCK_IDS)
    is_id = positions < tl.load(offsets + bag_count)
    # While all bags have one id, a position is its own bag. Otherwise a binary search finds it.
    bag = tl.where(is_id, tl.minimum(positions, bag_count - 1), 0)
    is_in_bag = (tl.load(offsets + bag) <= positions) & (positions < tl.load(offsets + bag + 1))
    if tl.max((is_id & ~is_in_bag).to(tl.int32)) > 0:
        bag = tl.zeros((_BLOCK_IDS,), tl.int32)
        stride = max_stride
        while stride > 0:
            probe = tl.minimum(bag + stride, bag_count)
            bag = tl.where(is_id & (tl.load(offsets + probe) <= positions), probe, bag)
            stride //= 2
    first_rows = tl.load(layout + bag // batch_size * ENTRY_SIZE + FIRST_ROW)
    rows = first_rows + tl.load(ids + positions, is_id, 0)
    tl.store(keys + positions, tl.where(is_id, rows, row_count), positions < key_count)
    tl.store(bags + positions, bag, positions < key_count)


@triton.jit(do_not_specialize=["key_count", "batch_size", "feature_count", "pooled_stride"])
def _locate_bags(
    order: tl.tensor,
    bags: tl.tensor,
    layout: tl.tensor,
    offsets: tl.tensor,
    bag_decays: tl.tensor,
    features: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    decays: tl.tensor,
    key_count: tl.int32,
    batch_size: tl.int32,
    feature_count: tl.int32,
    pooled_stride: tl.int32,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    positions = tl.program_id(0) * _BLOCK_IDS + tl.arange(0, _BLOCK_IDS)
    mask = positions < key_count
    bag = tl.load(bags + tl.load(order + positions, mask, 0))
    feature = bag // batch_size
    example = (bag % batch_size).to(tl.int64)
    entry = layout + feature * ENTRY_SIZE
    length = tl.maximum(tl.load(offsets + bag + 1) - tl.load(offsets + bag), 1)
    scale = tl.where(tl.load(entry + IS_MEAN_POOLED) != 0, 1.0 / length.to(tl.float32), 1.0)
    tl.store(features + positions, feature, mask)
    tl.store(sources + positions, example * pooled_stride + tl.load(entry + OUTPUT_COLUMN), mask)
    tl.store(scales + positions, scale, mask)
    if decays is not None:
        tl.store(decays + positions, tl.load(bag_decays + example * feature_count + feature), mask)


def sort_ids(
    layout: Tensor,
    row_count: int,
    pooled_dim: int,
    ids: Tensor,
    offsets: Tensor,
    bag_decays: Tensor | None,
) -> SortedIds:
    """Sort the ids of `lookup_pooled`.

    Args:
        row_count: The number of rows in all tables.
        pooled_dim: The number of columns of the pooled matrix.
        bag_decays: L2 coefficients of shape [B, F].
    """
    feature_count = len(layout)
    bag_count = len(offsets) - 1
    batch_size = bag_count // feature_count
    key_count = round_up(len(ids), CHUNK_SIZE.value)
    keys = ids.new_empty(key_count, dtype=torch.int32 if row_count < 2**31 else torch.int64)
    bags = ids.new_empty(key_count)
    grid = (divide_up(key_count, _BLOCK_IDS.value),)
    max_stride = 1 << bag_count.bit_length() - 1
    launch.launch_kernel(
        _compute_keys, grid, ids.device,
        layout, ids, offsets, keys, bags, key_count, batch_size, bag_count, max_stride, row_count,
    )  # fmt: skip
    keys, order = keys.sort(stable=True)
    sorted_ids = SortedIds(
        keys,
        features=torch.empty_like(bags),
        sources=torch.empty_like(order),
        scales=ids.new_empty(key_count, dtype=torch.float32),
        decays=None if bag_decays is None else ids.new_empty(key_count, dtype=torch.float32),
    )
    bag_decays = None if bag_decays is None else bag_decays.contiguous()
    launch.launch_kernel(
        _locate_bags, grid, ids.device,
        order, bags, layout, offsets, bag_decays, *sorted_ids[1:],
        key_count, batch_size, feature_count, pooled_dim,
    )  # fmt: skip
    return sorted_ids
