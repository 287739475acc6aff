"""Casting, padding, concatenating and summing several matrices in one launch."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from recloop.sparse.kernels.triton import launch
from recloop.sparse.kernels.triton.launch import divide_up, wait_for_predecessor

_BLOCK_ROWS = tl.constexpr(8)
_BLOCK_COLUMNS = tl.constexpr(128)


@triton.jit
def _copy_tile(
    tile: tl.tensor, copy: tl.tuple, partial_count: tl.tensor, is_sum: tl.constexpr
) -> None:
    source, source_rows, source_columns, partial_stride, source_stride = copy[:5]
    target, target_rows, target_columns, target_stride = copy[5:]
    tiles_per_row = (target_columns + _BLOCK_COLUMNS - 1) // _BLOCK_COLUMNS
    rows = (tile // tiles_per_row).to(tl.int64) * _BLOCK_ROWS + tl.arange(0, _BLOCK_ROWS)[:, None]
    columns = tile % tiles_per_row * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS)[None, :]
    pointers = source + rows * source_stride + columns
    in_source = (rows < source_rows) & (columns < source_columns)
    values = tl.load(pointers, in_source, 0.0).to(tl.float32)
    if is_sum:
        for _ in range(1, partial_count):
            pointers += partial_stride
            values += tl.load(pointers, in_source, 0.0)
    in_target = (rows < target_rows) & (columns < target_columns)
    tl.store(target + rows * target_stride + columns, values, in_target)


@triton.jit(do_not_specialize=["partial_count"])
def _copy_matrices(
    copies: tl.tuple, partial_count: tl.int32, is_sum: tl.constexpr, use_pdl: tl.constexpr
) -> None:
    wait_for_predecessor(use_pdl)
    tile = tl.program_id(0)
    for index in tl.static_range(len(copies)):
        tile_count = (copies[index][6] + _BLOCK_ROWS - 1) // _BLOCK_ROWS
        tile_count *= (copies[index][7] + _BLOCK_COLUMNS - 1) // _BLOCK_COLUMNS
        if (tile >= 0) & (tile < tile_count):
            _copy_tile(tile, copies[index], partial_count, is_sum)
        tile -= tile_count


def _launch_copies(pairs: Sequence[tuple[Tensor, Tensor]], is_sum: bool) -> None:
    copies = []
    tile_count = 0
    for source, target in pairs:
        partial_stride = source.stride(0) if is_sum else 0
        copies.append((
            source, *source.shape[-2:], partial_stride, source.stride(-2),
            target, *target.shape, target.stride(0),
        ))  # fmt: skip
        row_tiles = divide_up(target.shape[0], _BLOCK_ROWS.value)
        tile_count += row_tiles * divide_up(target.shape[1], _BLOCK_COLUMNS.value)
    first_source = pairs[0][0]
    partial_count = len(first_source) if is_sum else 1
    launch.launch_kernel(
        _copy_matrices, (tile_count,), first_source.device, tuple(copies), partial_count, is_sum
    )


def copy_matrices(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy each source [R, C] into the top left of its target, and zero the rest of the target.

    Types may differ. Columns must have stride 1.
    """
    _launch_copies(pairs, is_sum=False)


def sum_matrices(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Like `copy_matrices` for float32 sources [S, R, C], which are summed over the same S."""
    _launch_copies(pairs, is_sum=True)
