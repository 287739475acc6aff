"""DLRM's pairwise dot products, computed one example at a time in the L1 cache.

An example's F vectors are its row of `dense` (one vector, or none if it has no columns) followed
by its row of `pooled`. An output row is the row of `dense`, then the strict upper triangle of the
F x F Gram matrix in row-major order.
"""

import numpy as np

from recloop.sparse.kernels.cpu.compilation import jit_kernel
from recloop.sparse.kernels.cpu.gemm import TILE_ROWS, multiply_tile, pack_panel
from recloop.sparse.kernels.cpu.kernel_types import Float32Array, FloatPointer, Vector
from recloop.sparse.kernels.cpu.llvm_calls import get_task_range, inline_helper, parallel_helper
from recloop.sparse.kernels.cpu.simd import (
    CACHE_LINE_FLOATS,
    NARROW_LANES,
    WIDE_LANES,
    add_offset,
    fma,
    get_aligned_pointer,
    get_pointer,
    load_masked,
    load_vector,
    narrow_zeros,
    prefetch_floats,
    store_masked,
    store_vector,
    transpose_block,
    wide_zeros,
)

_MATRIX = "f4[:, ::1]"


@inline_helper
def _copy_floats(source: FloatPointer, target: FloatPointer, count: int) -> None:
    for j in range(0, count, NARROW_LANES):
        store_masked(load_masked(narrow_zeros(), source, j, count - j), target, j, count - j)


@inline_helper
def _get_row(matrix: Float32Array, row: int) -> FloatPointer:
    return add_offset(get_pointer(matrix), row * matrix.shape[1])


@inline_helper
def _stack_vectors(
    dense: Float32Array, pooled: Float32Array, example: int, vectors: FloatPointer
) -> None:
    _copy_floats(_get_row(dense, example), vectors, dense.shape[1])
    _copy_floats(_get_row(pooled, example), add_offset(vectors, dense.shape[1]), pooled.shape[1])
    prefetch_floats(_get_row(pooled, example + 1), 0, pooled.shape[1])


@parallel_helper
def _run_forward_task(
    dense: Float32Array,
    pooled: Float32Array,
    out: Float32Array,
    dim: int,
    task_index: int,
    task_count: int,
) -> None:
    start, stop = get_task_range(len(out), task_index, task_count)
    dense_dim = dense.shape[1]
    vector_count = (dense_dim + pooled.shape[1]) // dim
    stride = -(-vector_count // NARROW_LANES) * NARROW_LANES
    padded_dim = -(-dim // NARROW_LANES) * NARROW_LANES
    buffer_size = 2 * stride * padded_dim + (stride + TILE_ROWS) * stride + CACHE_LINE_FLOATS
    buffer = np.zeros(buffer_size, np.float32)
    vectors = get_aligned_pointer(buffer)
    transposed = add_offset(vectors, stride * padded_dim)
    gram = add_offset(transposed, stride * padded_dim)
    for example in range(start, stop):
        _stack_vectors(dense, pooled, example, vectors)
        pack_panel(vectors, np.int64(1), dim, dim, vector_count, transposed, stride)
        for i in range(0, vector_count - 1, TILE_ROWS):
            tile_rows = min(TILE_ROWS, vector_count - i)
            a = add_offset(vectors, i * dim)
            for j in range((i + 1) // NARROW_LANES * NARROW_LANES, vector_count, NARROW_LANES):
                b = add_offset(transposed, j)
                sums = multiply_tile(fma, narrow_zeros(), a, dim, 1, tile_rows, b, stride, dim)
                for row in range(TILE_ROWS):
                    store_vector(sums[row], gram, (i + row) * stride + j)
        out_row = _get_row(out, example)
        _copy_floats(vectors, out_row, dense_dim)
        offset = dense_dim
        for i in range(vector_count - 1):
            products = add_offset(gram, i * stride + i + 1)
            _copy_floats(products, add_offset(out_row, offset), vector_count - i - 1)
            offset += vector_count - i - 1
    buffer[0] = 0  # keeps the buffer alive while pointers into it are used


@inline_helper
def _multiply_columns(
    zero: Vector,
    gram_grad: FloatPointer,
    stride: int,
    vector_count: int,
    vectors: FloatPointer,
    out: FloatPointer,
    sizes: tuple[int, int],
) -> None:
    """Compute as many columns of `out = gram_grad @ vectors` as `zero` has lanes."""
    dim, remaining_columns = sizes
    for i in range(0, vector_count, TILE_ROWS):
        tile_rows = min(TILE_ROWS, vector_count - i)
        a = add_offset(gram_grad, i * stride)
        sums = multiply_tile(fma, zero, a, stride, 1, tile_rows, vectors, dim, vector_count)
        for row in range(TILE_ROWS):
            if row < tile_rows:
                store_masked(sums[row], out, (i + row) * dim, remaining_columns)


@parallel_helper
def _run_backward_task(
    dense: Float32Array,
    pooled: Float32Array,
    output_grad: Float32Array,
    input_grads: tuple[Float32Array, Float32Array],
    dim: int,
    task_index: int,
    task_count: int,
) -> None:
    start, stop = get_task_range(len(output_grad), task_index, task_count)
    dense_grad, pooled_grad = input_grads
    dense_dim = dense.shape[1]
    zero = narrow_zeros()
    vector_count = (dense_dim + pooled.shape[1]) // dim
    stride = -(-vector_count // NARROW_LANES) * NARROW_LANES
    vectors_size = stride * dim + WIDE_LANES
    buffer = np.zeros(2 * vectors_size + 2 * stride * stride + CACHE_LINE_FLOATS, np.float32)
    vectors = get_aligned_pointer(buffer)
    vector_grads = add_offset(vectors, vectors_size)
    upper = add_offset(vectors, 2 * vectors_size)
    gram_grad = add_offset(upper, stride * stride)
    for example in range(start, stop):
        _stack_vectors(dense, pooled, example, vectors)
        grad_row = _get_row(output_grad, example)
        offset = dense_dim
        for i in range(vector_count - 1):
            source = add_offset(grad_row, offset)
            _copy_floats(source, add_offset(upper, i * stride + i + 1), vector_count - i - 1)
            offset += vector_count - i - 1
        prefetch_floats(_get_row(pooled_grad, example), 0, pooled.shape[1])
        # gram_grad = upper + upper.T
        for i in range(0, stride, NARROW_LANES):
            for j in range(i, stride, NARROW_LANES):
                upper_block = add_offset(upper, i * stride + j)
                lower_block = add_offset(gram_grad, j * stride + i)
                transpose_block(
                    upper_block, stride, NARROW_LANES, NARROW_LANES, lower_block, stride
                )
                for index in range(i * stride + j, (i + NARROW_LANES) * stride, stride):
                    lower = load_vector(zero, gram_grad, index) if i == j else zero
                    store_vector(load_vector(zero, upper, index) + lower, gram_grad, index)
        j = 0
        while j < dim:
            columns = add_offset(vectors, j)
            out = add_offset(vector_grads, j)
            sizes = (dim, dim - j)
            if dim - j > WIDE_LANES // 2:
                _multiply_columns(
                    wide_zeros(), gram_grad, stride, vector_count, columns, out, sizes
                )
                j += WIDE_LANES
            else:
                _multiply_columns(zero, gram_grad, stride, vector_count, columns, out, sizes)
                j += NARROW_LANES
        # `dense` is also copied to the output, so it receives that gradient too.
        for j in range(0, dense_dim, NARROW_LANES):
            product_grad = load_vector(zero, vector_grads, j)
            total = product_grad + load_masked(zero, grad_row, j, dense_dim - j)
            store_masked(total, _get_row(dense_grad, example), j, dense_dim - j)
        _copy_floats(
            add_offset(vector_grads, dense_dim), _get_row(pooled_grad, example), pooled.shape[1]
        )
    buffer[0] = 0  # keeps the buffer alive while pointers into it are used


@jit_kernel(f"{_MATRIX}, {_MATRIX}, {_MATRIX}, i8, i8", parallel=True)
def compute_dot_interaction(
    dense: Float32Array,
    pooled: Float32Array,
    out: Float32Array,
    embedding_dim: int,
    thread_count: int,
) -> None:
    """Write the interaction to `out`, of shape [B, dense.shape[1] + F * (F - 1) / 2]."""
    _run_forward_task(dense, pooled, out, embedding_dim, thread_count)


@jit_kernel(f"{_MATRIX}, {_MATRIX}, {_MATRIX}, {_MATRIX}, {_MATRIX}, i8, i8", parallel=True)
def compute_dot_interaction_gradients(
    dense: Float32Array,
    pooled: Float32Array,
    output_grad: Float32Array,
    dense_grad: Float32Array,
    pooled_grad: Float32Array,
    embedding_dim: int,
    thread_count: int,
) -> None:
    """Write the gradients of `dense` and `pooled` to `dense_grad` and `pooled_grad`."""
    input_grads = (dense_grad, pooled_grad)
    _run_backward_task(dense, pooled, output_grad, input_grads, embedding_dim, thread_count)
