"""Fused embedding backward pass and optimizer step.

Each table's ids are sorted stably, so one thread sums a row's gradients in a fixed order and the
result does not depend on the thread count. `embedding_forward` defines the layout and the bags.
A table is identified by the index of its FIRST_FEATURE feature.

A sort key is `row << 32 | example << feature_bits | feature`.
"""

import numpy as np

from recloop.sparse.kernels.cpu.compilation import jit_kernel
from recloop.sparse.kernels.cpu.embedding_forward import (
    BAG_ARGUMENT_TYPES,
    EMBEDDING_DIM,
    FIRST_FEATURE,
    FIRST_ROW,
    IS_MEAN_POOLED,
    NUM_EMBEDDINGS,
    OUTPUT_COLUMN,
    WEIGHT_OFFSET,
)
from recloop.sparse.kernels.cpu.kernel_types import (
    Float32Array,
    FloatPointer,
    Int64Array,
    IntPointer,
    Vector,
)
from recloop.sparse.kernels.cpu.llvm_calls import inline_helper, jit_helper, parallel_helper
from recloop.sparse.kernels.cpu.simd import (
    CACHE_LINE_FLOATS,
    NARROW_LANES,
    WIDE_LANES,
    add_offset,
    fetch_and_increment,
    fma,
    get_aligned_pointer,
    get_pointer,
    load_masked,
    load_vector,
    narrow_zeros,
    prefetch,
    prefetch_floats,
    splat,
    sqrt,
    store_masked,
    store_vector,
    sum_lanes,
    wide_zeros,
)

OPTIMIZER_TYPES = ("sgd", "adagrad", "rowwise_adagrad", "adam")
SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = range(4)

# The limits of a sort key's fields.
MAX_ROWS = 2**31
MAX_BAGS = 2**31

_BAG_MASK = 2**32 - 1
_MAX_DIGIT_BITS = 11
_PREFETCH_KEYS = 24
_CHUNKS_PER_TASK = 8

# Step size, eps, 1 - beta1, 1 - beta2.
_Hyperparameters = tuple[float, ...]
# Pooled gradient, its row stride, layout, offsets, batch size, feature bits.
_GradientSource = tuple[FloatPointer, int, IntPointer, IntPointer, int, int]
# Sort keys, the two atomic work counters (sort, update), each table's offset in the keys.
_Workspace = tuple[Int64Array, Int64Array, Int64Array]


@jit_helper
def _ceil_log2(count: int) -> int:
    bits = 0
    while 1 << bits < count:
        bits += 1
    return bits


@jit_helper
def _sort_table(
    layout: Int64Array,
    table: int,
    ids: IntPointer,
    offsets: Int64Array,
    key_offsets: Int64Array,
    keys: IntPointer,
    scratch: IntPointer,
) -> None:
    """Build one table's keys and sort them by row, with an LSD radix sort.

    The digit size is limited by the key count, so that small batches use small histograms.
    """
    start, stop = key_offsets[table], key_offsets[table + 1]
    row_bits = _ceil_log2(layout[table, NUM_EMBEDDINGS])
    pass_count = -(-row_bits // min(max(_ceil_log2(stop - start), 4), _MAX_DIGIT_BITS))
    # The last pass must write to `keys`.
    source, target = (scratch, keys) if pass_count % 2 else (keys, scratch)
    batch_size = (len(offsets) - 1) // len(layout)
    feature_bits = _ceil_log2(len(layout))
    position = start
    for feature in range(table, len(layout)):
        if layout[feature, FIRST_FEATURE] == table:
            feature_offsets = add_offset(get_pointer(offsets), feature * batch_size)
            shift = position - feature_offsets[0]
            for example in range(batch_size):
                for i in range(feature_offsets[example], feature_offsets[example + 1]):
                    source[i + shift] = ids[i] << 32 | example << feature_bits | feature
            position = feature_offsets[batch_size] + shift
    digit_bits = -(-row_bits // max(pass_count, 1))
    buffer = np.empty(1 << digit_bits, np.int64)
    positions = get_pointer(buffer)
    mask = (1 << digit_bits) - 1
    for pass_index in range(pass_count):
        shift = 32 + pass_index * digit_bits
        for bucket in range(mask + 1):
            positions[bucket] = 0
        for i in range(start, stop):
            positions[source[i] >> shift & mask] += 1
        position = start
        for bucket in range(mask + 1):  # exclusive prefix sum of the histogram
            positions[bucket], position = position, position + positions[bucket]
        for i in range(start, stop):
            key = source[i]
            bucket = key >> shift & mask
            target[positions[bucket]] = key
            positions[bucket] += 1
        source, target = target, source
    buffer[0] = 0  # keeps the buffer alive while `positions` points into it


@inline_helper
def _sum_row_gradient(
    zero: Vector,
    keys: IntPointer,
    start: int,
    stop: int,
    source: _GradientSource,
    column: int,
    count: int,
) -> Vector:
    """Sum up to `count` columns, from `column`, of the gradients of `keys[start:stop]`."""
    grad, grad_stride, layout, offsets, batch_size, feature_bits = source
    total = zero
    for i in range(start, stop):
        example = (keys[i] & _BAG_MASK) >> feature_bits
        feature = keys[i] & (1 << feature_bits) - 1
        entry = add_offset(layout, feature * (FIRST_FEATURE + 1))
        bag_grad = load_masked(
            zero, grad, example * grad_stride + entry[OUTPUT_COLUMN] + column, count
        )
        if entry[IS_MEAN_POOLED]:
            bag = feature * batch_size + example
            bag_grad = bag_grad / splat(zero, offsets[bag + 1] - offsets[bag])
        total = total + bag_grad
    return total


@inline_helper
def _apply_optimizer(
    optimizer: int,
    hyperparameters: _Hyperparameters,
    row_grad: FloatPointer,
    dim: int,
    weights: FloatPointer,
    moment1: FloatPointer,
    moment2: FloatPointer,
) -> None:
    """Update one row's weights and moments. `row_grad` is zero-padded to full vectors."""
    step_size, eps, one_minus_beta1, one_minus_beta2 = hyperparameters
    zero = narrow_zeros()
    if optimizer == ROWWISE_ADAGRAD:
        squares = zero
        for j in range(0, dim, NARROW_LANES):
            squares = fma(load_vector(zero, row_grad, j), load_vector(zero, row_grad, j), squares)
        moment1[0] += sum_lanes(squares) / np.float32(dim)
        step_size = step_size / (np.sqrt(moment1[0]) + eps)
    for j in range(0, dim, NARROW_LANES):
        count = dim - j
        direction = load_vector(zero, row_grad, j)
        if optimizer == ADAGRAD:
            accumulator = fma(direction, direction, load_masked(zero, moment1, j, count))
            store_masked(accumulator, moment1, j, count)
            direction = direction / (sqrt(accumulator) + splat(zero, eps))
        elif optimizer == ADAM:
            exp_avg = load_masked(zero, moment1, j, count)
            exp_avg_sq = load_masked(zero, moment2, j, count)
            exp_avg = fma(direction - exp_avg, splat(zero, one_minus_beta1), exp_avg)
            exp_avg_sq = fma(
                direction * direction - exp_avg_sq, splat(zero, one_minus_beta2), exp_avg_sq
            )
            store_masked(exp_avg, moment1, j, count)
            store_masked(exp_avg_sq, moment2, j, count)
            direction = exp_avg / (sqrt(exp_avg_sq) + splat(zero, eps))
        updated = fma(direction, splat(zero, -step_size), load_masked(zero, weights, j, count))
        store_masked(updated, weights, j, count)


@jit_helper
def _update_rows(
    optimizer: int,
    hyperparameters: _Hyperparameters,
    table: tuple[FloatPointer, FloatPointer, FloatPointer, int],
    source: _GradientSource,
    keys: IntPointer,
    key_range: tuple[int, int, int, int],
    row_grad: FloatPointer,
) -> None:
    """Update the rows whose first key is in `keys[start:stop]`, a part of one table's keys."""
    weights, moment1, moment2, dim = table
    table_start, start, stop, table_stop = key_range
    state_dim = 1 if optimizer == ROWWISE_ADAGRAD else dim
    # A row that starts in the previous chunk belongs to that chunk.
    while table_start < start < stop and keys[start] >> 32 == keys[start - 1] >> 32:
        start += 1
    while start < stop:
        row = keys[start] >> 32
        end = start
        while end < table_stop and keys[end] >> 32 == row:
            prefetch_row = keys[min(end + _PREFETCH_KEYS, table_stop - 1)] >> 32
            prefetch_floats(weights, prefetch_row * dim, dim)
            if optimizer == ROWWISE_ADAGRAD:
                prefetch(moment1, prefetch_row)
            elif optimizer != SGD:
                prefetch_floats(moment1, prefetch_row * dim, dim)
                if optimizer == ADAM:
                    prefetch_floats(moment2, prefetch_row * dim, dim)
            end += 1
        for j in range(0, dim, WIDE_LANES):
            if dim - j > NARROW_LANES:
                wide_sum = _sum_row_gradient(wide_zeros(), keys, start, end, source, j, dim - j)
                store_vector(wide_sum, row_grad, j)
            else:
                narrow_sum = _sum_row_gradient(narrow_zeros(), keys, start, end, source, j, dim - j)
                store_vector(narrow_sum, row_grad, j)
        state_offset = row * state_dim
        row_moment1 = add_offset(moment1, state_offset)
        row_moment2 = add_offset(moment2, state_offset)
        row_weights = add_offset(weights, row * dim)
        _apply_optimizer(
            optimizer, hyperparameters, row_grad, dim, row_weights, row_moment1, row_moment2
        )
        start = end


@parallel_helper
def _run_sort_task(
    layout: Int64Array,
    ids: Int64Array,
    offsets: Int64Array,
    table_order: Int64Array,
    workspace: _Workspace,
    _task_index: int,
    _task_count: int,
) -> None:
    """Take tables from the shared counter and sort them, until none remains."""
    keys, counters, key_offsets = workspace
    scratch = add_offset(get_pointer(keys), len(ids))
    while True:
        work_index = fetch_and_increment(get_pointer(counters))
        if work_index >= len(layout):
            return
        if key_offsets[table_order[work_index]] < key_offsets[table_order[work_index] + 1]:
            table = table_order[work_index]
            _sort_table(
                layout, table, get_pointer(ids), offsets, key_offsets, get_pointer(keys), scratch
            )


@parallel_helper
def _run_update_task(
    optimizer: int,
    hyperparameters: _Hyperparameters,
    flat_arrays: tuple[Float32Array, Float32Array, Float32Array],
    bags: tuple[Int64Array, Int64Array],
    grad: Float32Array,
    workspace: _Workspace,
    _task_index: int,
    task_count: int,
) -> None:
    """Take chunks of sorted keys from the shared counter and update their rows."""
    weights, moment1, moment2 = flat_arrays
    layout, offsets = bags
    keys, counters, key_offsets = workspace
    chunk_size = offsets[-1] // (_CHUNKS_PER_TASK * task_count) + 1
    batch_size, grad_stride = grad.shape
    feature_bits = _ceil_log2(len(layout))
    source = (
        get_pointer(grad),
        grad_stride,
        get_pointer(layout),
        get_pointer(offsets),
        batch_size,
        feature_bits,
    )
    buffer = np.empty(grad_stride + WIDE_LANES + CACHE_LINE_FLOATS, np.float32)
    row_grad = get_aligned_pointer(buffer)
    while True:
        chunk_start = fetch_and_increment(add_offset(get_pointer(counters), 1)) * chunk_size
        if chunk_start >= offsets[-1]:
            break
        for table in range(len(layout)):
            table_start, table_stop = key_offsets[table], key_offsets[table + 1]
            key_range = (
                table_start,
                max(table_start, chunk_start),
                min(table_stop, chunk_start + chunk_size),
                table_stop,
            )
            if key_range[1] >= key_range[2]:
                continue
            state_offset = layout[
                table, FIRST_ROW if optimizer == ROWWISE_ADAGRAD else WEIGHT_OFFSET
            ]
            table_data = (
                add_offset(get_pointer(weights), layout[table, WEIGHT_OFFSET]),
                add_offset(get_pointer(moment1), state_offset),
                add_offset(get_pointer(moment2), state_offset),
                layout[table, EMBEDDING_DIM],
            )
            _update_rows(
                optimizer,
                hyperparameters,
                table_data,
                source,
                get_pointer(keys),
                key_range,
                row_grad,
            )
    buffer[0] = 0  # keeps the buffer alive while `row_grad` points into it


@jit_helper
def _compute_key_offsets(layout: Int64Array, offsets: Int64Array) -> Int64Array:
    """Return each table's offset in the keys. Only its FIRST_FEATURE has a non-empty range."""
    batch_size = (len(offsets) - 1) // len(layout)
    key_offsets = np.zeros(len(layout) + 1, np.int64)
    for feature in range(len(layout)):
        key_offsets[layout[feature, FIRST_FEATURE] + 1] += (
            offsets[(feature + 1) * batch_size] - offsets[feature * batch_size]
        )
    for table in range(len(layout)):
        key_offsets[table + 1] += key_offsets[table]
    return key_offsets


@jit_helper
def _order_tables_by_size(key_offsets: Int64Array) -> Int64Array:
    """Return the tables by descending key count, which balances the load of the sort tasks."""
    sizes = np.empty(len(key_offsets) - 1, np.int64)
    order = np.empty(len(key_offsets) - 1, np.int64)
    for table in range(len(order)):  # insertion sort
        size = key_offsets[table + 1] - key_offsets[table]
        i = table
        while i > 0 and sizes[i - 1] < size:
            sizes[i], order[i] = sizes[i - 1], order[i - 1]
            i -= 1
        sizes[i], order[i] = size, table
    return order


@jit_kernel(
    f"i8, UniTuple(f4, 4), f4[::1], f4[::1], f4[::1], {BAG_ARGUMENT_TYPES}, "
    "f4[:, ::1], i8[::1], i8",
    parallel=True,
)
def update_tables(
    optimizer: int,
    hyperparameters: _Hyperparameters,
    weights: Float32Array,
    moment1: Float32Array,
    moment2: Float32Array,
    layout: Int64Array,
    ids: Int64Array,
    offsets: Int64Array,
    pooled_grad: Float32Array,
    keys: Int64Array,
    thread_count: int,
) -> None:
    """Apply one optimizer step, in place, to the rows that `ids` refers to.

    Args:
        optimizer: An index into OPTIMIZER_TYPES.
        hyperparameters: (step size, eps, 1 - beta1, 1 - beta2). Adam's step size includes the
            bias correction.
        weights: All tables in one flat array.
        moment1: Adagrad's accumulator or Adam's first moment, laid out like `weights`. Row-wise
            Adagrad has one element per row, and SGD does not access it.
        moment2: Adam's second moment. The other optimizers do not access it.
        layout: One row per feature.
        ids: Feature-major ids that have passed `find_invalid_feature`.
        offsets: Shape [F * B + 1].
        pooled_grad: The gradient of the pooled embeddings, of shape [B, sum(embedding_dims)].
        keys: Scratch space of shape [2 * len(ids)].
        thread_count: The result of `sync_thread_count()`.
    """
    key_offsets = _compute_key_offsets(layout, offsets)
    table_order = _order_tables_by_size(key_offsets)
    counters = np.empty(2, np.int64)
    counters[0] = counters[1] = 0
    workspace = (keys, counters, key_offsets)
    _run_sort_task(layout, ids, offsets, table_order, workspace, thread_count)
    flat_arrays = (weights, moment1, moment2)
    bags = (layout, offsets)
    _run_update_task(
        optimizer, hyperparameters, flat_arrays, bags, pooled_grad, workspace, thread_count
    )
