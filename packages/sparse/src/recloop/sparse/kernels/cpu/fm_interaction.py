"""DeepFM's linear and pairwise terms, with one pass over the pooled embeddings in each direction.

With `v[f]` the embedding of feature `f` and `u[f] = importance[k, f] * v[f]`, label `k` has

    logit[k] = sum_f v[f, k] + sum_{f < g} sum_d scales[d] * u[f, d] * u[g, d]
"""

import numpy as np

from recloop.sparse.kernels.cpu.compilation import jit_kernel
from recloop.sparse.kernels.cpu.kernel_types import Float32Array
from recloop.sparse.kernels.cpu.llvm_calls import get_task_range, parallel_helper
from recloop.sparse.kernels.cpu.simd import (
    NARROW_LANES,
    add_offset,
    fma,
    get_pointer,
    load_masked,
    narrow_zeros,
    splat,
    store_masked,
    sum_lanes,
)


@parallel_helper
def _run_forward_task(
    pooled: Float32Array,
    importance: Float32Array,
    scales: Float32Array,
    out: Float32Array,
    task_index: int,
    task_count: int,
) -> None:
    label_count, feature_count = importance.shape
    dim = len(scales)
    zero = narrow_zeros()
    values = get_pointer(pooled)
    start, stop = get_task_range(len(pooled), task_index, task_count)
    for row in range(start, stop):
        for label in range(label_count):
            row_offset = row * feature_count * dim
            logit = np.float32(0)
            for feature in range(feature_count):
                logit += values[row_offset + feature * dim + label]
            for j in range(0, dim, NARROW_LANES):
                total = pair_sum = zero
                for feature in range(feature_count):
                    vector = load_masked(zero, values, row_offset + feature * dim + j, dim - j)
                    vector = vector * splat(zero, importance[label, feature])
                    pair_sum = fma(vector, total, pair_sum)
                    total = total + vector
                logit += sum_lanes(pair_sum * load_masked(zero, get_pointer(scales), j, dim - j))
            out[row, label] = logit


@parallel_helper
def _run_backward_task(
    pooled: Float32Array,
    importance: Float32Array,
    scales: Float32Array,
    logit_grad: Float32Array,
    input_grads: tuple[Float32Array, Float32Array],
    task_index: int,
    task_count: int,
) -> None:
    label_count, feature_count = importance.shape
    dim = len(scales)
    zero = narrow_zeros()
    values = get_pointer(pooled)
    pooled_grad = get_pointer(input_grads[0])
    partial_sums = add_offset(
        get_pointer(input_grads[1]), task_index * label_count * feature_count * dim
    )
    start, stop = get_task_range(len(pooled), task_index, task_count)
    for row in range(start, stop):
        row_offset = row * feature_count * dim
        for label in range(label_count):
            for j in range(0, dim, NARROW_LANES):
                total = zero
                count = dim - j
                scale = load_masked(zero, get_pointer(scales), j, count)
                scaled_grad = scale * splat(zero, logit_grad[row, label])
                for feature in range(feature_count):
                    vector = load_masked(zero, values, row_offset + feature * dim + j, count)
                    total = fma(vector, splat(zero, importance[label, feature]), total)
                for feature in range(feature_count):
                    offset = row_offset + feature * dim + j
                    weight = splat(zero, importance[label, feature])
                    vector = load_masked(zero, values, offset, count)
                    weighted_grad = (total - vector * weight) * scaled_grad
                    previous = load_masked(zero, pooled_grad, offset, count) if label else zero
                    store_masked(fma(weighted_grad, weight, previous), pooled_grad, offset, count)
                    offset = (label * feature_count + feature) * dim + j
                    partial = load_masked(zero, partial_sums, offset, count)
                    store_masked(fma(weighted_grad, vector, partial), partial_sums, offset, count)
        for label in range(label_count):
            for feature in range(feature_count):
                pooled_grad[row_offset + feature * dim + label] += logit_grad[row, label]


_INPUT_TYPES = "f4[:, ::1], f4[:, ::1], f4[::1]"  # pooled, importance, scales


@jit_kernel(f"{_INPUT_TYPES}, f4[:, ::1], i8", parallel=True)
def compute_fm_logits(
    pooled: Float32Array,
    importance: Float32Array,
    scales: Float32Array,
    out: Float32Array,
    thread_count: int,
) -> None:
    """Write the logits to `out`.

    Args:
        pooled: Shape [B, F * D].
        importance: Shape [L, F], for L labels.
        scales: Shape [D]. Zero for the first L dimensions, which hold the linear weights.
        out: Shape [B, L].
        thread_count: The result of `sync_thread_count()`.
    """
    _run_forward_task(pooled, importance, scales, out, thread_count)


@jit_kernel(f"{_INPUT_TYPES}, f4[:, ::1], f4[:, ::1], f4[:, :, :, ::1]", parallel=True)
def compute_fm_gradients(
    pooled: Float32Array,
    importance: Float32Array,
    scales: Float32Array,
    logit_grad: Float32Array,
    pooled_grad: Float32Array,
    partial_sums: Float32Array,
) -> None:
    """Write the gradient of `pooled`, and partial sums of the gradient of `importance`.

    `partial_sums` must be zeroed and have shape [block_count, L, F, D]; the caller sums over its
    first and last axes. Each block of rows is one task. For results that are independent of the
    thread count, `block_count` must be too.
    """
    input_grads = (pooled_grad, partial_sums)
    _run_backward_task(pooled, importance, scales, logit_grad, input_grads, len(partial_sums))
