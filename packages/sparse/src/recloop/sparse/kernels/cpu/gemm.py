"""Register-tiled GEMM with a fused epilogue: bias, activation or the activation's gradient.

One thread sums each output in a fixed order, so the result depends neither on the thread count
nor on the other rows in the batch. Strides count elements.
"""

from collections.abc import Callable

import numpy as np

from recloop.sparse.kernels.cpu.compilation import jit_kernel
from recloop.sparse.kernels.cpu.gemm_bf16 import fma_bf16_pairs
from recloop.sparse.kernels.cpu.kernel_types import Float32Array, FloatPointer, Vector
from recloop.sparse.kernels.cpu.llvm_calls import (
    get_task_range,
    inline_helper,
    jit_helper,
    parallel_helper,
)
from recloop.sparse.kernels.cpu.simd import (
    CACHE_LINE_FLOATS,
    NARROW_LANES,
    WIDE_LANES,
    add_offset,
    exp,
    fma,
    get_aligned_pointer,
    get_pointer,
    load_masked,
    load_vector,
    narrow_zeros,
    prefetch,
    select_less_equal,
    splat,
    store_masked,
    store_vector,
    transpose_block,
    wide_zeros,
)

TILE_ROWS = 6
_PANEL_DEPTH = 512  # a packed panel stays in the L2 cache
_PACK_PREFETCH_ROWS = 16
_SUM_BLOCK_ROWS = 16

# Epilogues. `derivative` is a matrix with the layout of the output.
NO_EPILOGUE = 0
BIAS = 1
BIAS_RELU = 2
BIAS_SILU = 3  # also writes `derivative`; this and the following epilogues access it
RELU_BACKWARD = 4  # zero where `derivative`, here the ReLU's output, is zero
MULTIPLY_DERIVATIVE = 5

_MultiplyAdd = Callable[[Vector, Vector, Vector], Vector]


@inline_helper
def multiply_tile(
    multiply_add: _MultiplyAdd,
    zero: Vector,
    a: FloatPointer,
    a_row_stride: int,
    a_column_stride: int,
    row_count: int,
    b: FloatPointer,
    b_row_stride: int,
    depth: int,
) -> tuple[Vector, ...]:
    """Return the TILE_ROWS rows of `a[:TILE_ROWS, :depth] @ b[:depth, :lanes]`.

    If `row_count` is smaller, the last row is repeated, so nothing outside `a` is read.
    """
    last_row = row_count - 1
    a1 = add_offset(a, min(1, last_row) * a_row_stride)
    a2 = add_offset(a, min(2, last_row) * a_row_stride)
    a3 = add_offset(a, min(3, last_row) * a_row_stride)
    a4 = add_offset(a, min(4, last_row) * a_row_stride)
    a5 = add_offset(a, min(5, last_row) * a_row_stride)
    c0 = c1 = c2 = c3 = c4 = c5 = zero
    for k in range(depth):
        b_row = load_vector(zero, b, k * b_row_stride)
        a_index = k * a_column_stride
        c0 = multiply_add(splat(zero, a[a_index]), b_row, c0)
        c1 = multiply_add(splat(zero, a1[a_index]), b_row, c1)
        c2 = multiply_add(splat(zero, a2[a_index]), b_row, c2)
        c3 = multiply_add(splat(zero, a3[a_index]), b_row, c3)
        c4 = multiply_add(splat(zero, a4[a_index]), b_row, c4)
        c5 = multiply_add(splat(zero, a5[a_index]), b_row, c5)
    return c0, c1, c2, c3, c4, c5


@jit_helper
def pack_panel(
    b: FloatPointer,
    row_stride: int | np.int64,
    column_stride: int,
    depth: int,
    column_count: int,
    panel: FloatPointer,
    panel_stride: int,
) -> None:
    """Copy `b[:depth, :column_count]` into zero-padded rows of `panel_stride` elements.

    One of the strides of `b` must be 1. `panel` must hold `depth` rows, rounded up to a multiple
    of NARROW_LANES.
    """
    if column_stride == 1 or column_count == 1:
        for k in range(depth):
            for j in range(0, panel_stride, NARROW_LANES):
                prefetch(b, (k + _PACK_PREFETCH_ROWS) * row_stride + j)
                values = load_masked(narrow_zeros(), b, k * row_stride + j, column_count - j)
                store_vector(values, panel, k * panel_stride + j)
        return
    for j in range(0, panel_stride, NARROW_LANES):
        for k in range(0, depth, NARROW_LANES):
            source = add_offset(b, j * column_stride + k)
            target = add_offset(panel, k * panel_stride + j)
            transpose_block(
                source, column_stride, column_count - j, depth - k, target, panel_stride
            )


@inline_helper
def _apply_epilogue(
    total: Vector,
    epilogue: int,
    bias: FloatPointer,
    derivative: FloatPointer,
    offset: int,
    count: int,
) -> Vector:
    zero = splat(total, 0.0)
    if epilogue == NO_EPILOGUE:
        return total
    if epilogue == RELU_BACKWARD:
        return select_less_equal(load_masked(zero, derivative, offset, count), zero, zero, total)
    if epilogue == MULTIPLY_DERIVATIVE:
        return total * load_masked(zero, derivative, offset, count)
    total = total + load_masked(zero, bias, 0, count)
    if epilogue == BIAS_RELU:
        return select_less_equal(total, zero, zero, total)
    if epilogue == BIAS_SILU:
        one = splat(zero, 1.0)
        sigmoid = one / (one + exp(zero - total))
        total = total * sigmoid
        store_masked(fma(total, one - sigmoid, sigmoid), derivative, offset, count)
    return total


@inline_helper
def _multiply_panel(
    multiply_add: _MultiplyAdd,
    zero: Vector,
    lanes: int,
    a_block: tuple[FloatPointer, int, int, int],
    panel: FloatPointer,
    depth: int,
    out_block: tuple[FloatPointer, int, int],
    epilogue_args: tuple[bool, int, FloatPointer, FloatPointer],
) -> None:
    """Multiply a block of rows of `a` by one packed panel of `b`, tile by tile."""
    a, a_row_stride, a_column_stride, row_count = a_block
    out, out_stride, column_count = out_block
    accumulate, epilogue, bias, derivative = epilogue_args
    for first_row in range(0, row_count, TILE_ROWS):
        tile_rows = min(TILE_ROWS, row_count - first_row)
        for row in range(first_row, first_row + tile_rows):
            for j in range(0, lanes, CACHE_LINE_FLOATS):
                prefetch(out, row * out_stride + j)
                if epilogue >= BIAS_SILU:
                    prefetch(derivative, row * out_stride + j)
        a_tile = add_offset(a, first_row * a_row_stride)
        sums = multiply_tile(
            multiply_add,
            zero,
            a_tile,
            a_row_stride,
            a_column_stride,
            tile_rows,
            panel,
            lanes,
            depth,
        )
        for row in range(tile_rows):
            total = sums[row]
            offset = (first_row + row) * out_stride
            if accumulate:
                total = total + load_masked(zero, out, offset, column_count)
            result = _apply_epilogue(total, epilogue, bias, derivative, offset, column_count)
            store_masked(result, out, offset, column_count)


@parallel_helper
def _run_gemm_task(
    multiply_add: _MultiplyAdd,
    a: Float32Array,
    b: Float32Array,
    out: Float32Array,
    epilogue: int,
    bias: Float32Array,
    derivative: Float32Array,
    task_index: int,
    task_count: int,
) -> None:
    """Compute a contiguous range of output tiles, which are numbered in column-major order."""
    row_count, depth = a.shape
    column_count = b.shape[1]
    a_row_stride, a_column_stride = a.strides[0] >> 2, a.strides[1] >> 2
    out_stride = out.strides[0] >> 2
    b_row_stride, b_column_stride = b.strides[0] >> 2, b.strides[1] >> 2
    buffer = np.empty(_PANEL_DEPTH * WIDE_LANES + CACHE_LINE_FLOATS, np.float32)
    panel = get_aligned_pointer(buffer)
    tiles_per_column = -(-row_count // TILE_ROWS)
    tile_count = tiles_per_column * -(-column_count // WIDE_LANES)
    tile, end_tile = get_task_range(tile_count, task_index, task_count)
    while tile < end_tile:
        first_column = tile // tiles_per_column * WIDE_LANES
        first_row = tile % tiles_per_column * TILE_ROWS
        block_tiles = min(end_tile - tile, tiles_per_column - tile % tiles_per_column)
        block_rows = min(block_tiles * TILE_ROWS, row_count - first_row)
        block_columns = min(WIDE_LANES, column_count - first_column)
        out_offset = first_row * out_stride + first_column
        out_block = (add_offset(get_pointer(out), out_offset), out_stride, block_columns)
        for k in range(0, depth, _PANEL_DEPTH):
            panel_depth = min(_PANEL_DEPTH, depth - k)
            b_start = add_offset(get_pointer(b), k * b_row_stride + first_column * b_column_stride)
            a_start = add_offset(get_pointer(a), first_row * a_row_stride + k * a_column_stride)
            a_block = (a_start, a_row_stride, a_column_stride, block_rows)
            epilogue_args = (
                k > 0,
                epilogue if k + panel_depth == depth else NO_EPILOGUE,
                add_offset(get_pointer(bias), first_column),
                add_offset(get_pointer(derivative), out_offset),
            )
            lanes = WIDE_LANES if block_columns > NARROW_LANES else NARROW_LANES
            pack_panel(
                b_start, b_row_stride, b_column_stride, panel_depth, block_columns, panel, lanes
            )
            if lanes == WIDE_LANES:
                _multiply_panel(
                    multiply_add,
                    wide_zeros(),
                    WIDE_LANES,
                    a_block,
                    panel,
                    panel_depth,
                    out_block,
                    epilogue_args,
                )
            else:
                _multiply_panel(
                    multiply_add,
                    narrow_zeros(),
                    NARROW_LANES,
                    a_block,
                    panel,
                    panel_depth,
                    out_block,
                    epilogue_args,
                )
        tile += block_tiles
    buffer[0] = 0  # keeps the buffer alive while `panel` points into it


_GEMM_TYPES = "f4[:, :], f4[:, :], f4[:, ::1], i8, f4[::1], f4[:, ::1], i8"


@jit_kernel(_GEMM_TYPES, parallel=True)
def multiply_matrices(
    a: Float32Array,
    b: Float32Array,
    out: Float32Array,
    epilogue: int,
    bias: Float32Array,
    derivative: Float32Array,
    thread_count: int,
) -> None:
    """Compute `out = epilogue(a @ b)`.

    Args:
        a: Shape [M, K], with any strides.
        b: Shape [K, N]; contiguous, or the transpose of a contiguous matrix.
        out: Shape [M, N].
        epilogue: One of this module's epilogue constants.
        bias: Shape [N]. Only the `BIAS*` epilogues read it.
        derivative: Shape [M, N]. BIAS_SILU writes it, and the two backward epilogues read it.
        thread_count: The result of `sync_thread_count()`.
    """
    _run_gemm_task(fma, a, b, out, epilogue, bias, derivative, thread_count)


@jit_kernel(_GEMM_TYPES, parallel=True)
def multiply_bf16_pairs(
    a: Float32Array,
    b: Float32Array,
    out: Float32Array,
    epilogue: int,
    bias: Float32Array,
    derivative: Float32Array,
    thread_count: int,
) -> None:
    """Like `multiply_matrices`, for `a` and `b` that `pack_bf16_pairs` has paired along K."""
    _run_gemm_task(fma_bf16_pairs, a, b, out, epilogue, bias, derivative, thread_count)


@jit_kernel("f4[:, ::1]")
def sum_columns(matrix: Float32Array) -> Float32Array:
    """Return `matrix.sum(axis=0)`. Summing blocks of rows limits cache misses and rounding."""
    row_count, column_count = matrix.shape
    zero = wide_zeros()
    sums = np.zeros(column_count, np.float32)
    for first_row in range(0, row_count, _SUM_BLOCK_ROWS):
        for j in range(0, column_count, WIDE_LANES):
            total = zero
            count = column_count - j
            for row in range(first_row, min(first_row + _SUM_BLOCK_ROWS, row_count)):
                offset = row * column_count + j
                total = total + load_masked(zero, get_pointer(matrix), offset, count)
            updated = total + load_masked(zero, get_pointer(sums), j, count)
            store_masked(updated, get_pointer(sums), j, count)
    return sums
