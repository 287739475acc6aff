"""Pooled embedding lookup, and the validation that makes its unchecked row access safe.

All tables are stored in one flat array, which `layout` describes with one row per feature. Bag
`feature * batch_size + example` is `ids[offsets[bag] : offsets[bag + 1]]`.
"""

import numpy as np

from recloop.sparse.kernels.cpu.compilation import jit_kernel
from recloop.sparse.kernels.cpu.kernel_types import (
    Float32Array,
    FloatPointer,
    Int64Array,
    IntPointer,
    Vector,
)
from recloop.sparse.kernels.cpu.llvm_calls import get_task_range, inline_helper, parallel_helper
from recloop.sparse.kernels.cpu.simd import (
    NARROW_LANES,
    WIDE_LANES,
    add_offset,
    get_pointer,
    load_masked,
    narrow_zeros,
    prefetch_floats,
    splat,
    store_masked,
    wide_zeros,
)

# The columns of `layout`.
WEIGHT_OFFSET = 0  # the table's offset in the flat array
NUM_EMBEDDINGS = 1  # its number of embeddings
EMBEDDING_DIM = 2  # its embedding dimension
OUTPUT_COLUMN = 3  # the feature's first column in the pooled output
IS_MEAN_POOLED = 4  # 1 for mean pooling, 0 for sum pooling
FIRST_ROW = 5  # the table's first row, counted over all tables
FIRST_FEATURE = 6  # the first feature that reads the same table

BAG_ARGUMENT_TYPES = "i8[:, ::1], i8[::1], i8[::1]"  # layout, ids, offsets

ALL_VALID = -1
INVALID_OFFSETS = -2

_PREFETCH_IDS = 24
_PREFETCH_OUTPUT_ROWS = 8


@jit_kernel(BAG_ARGUMENT_TYPES)
def find_invalid_feature(layout: Int64Array, ids: Int64Array, offsets: Int64Array) -> int:
    """Return ALL_VALID, INVALID_OFFSETS, or the first feature that has an out-of-range id."""
    has_invalid_offsets = offsets[0] != 0 or offsets[-1] != len(ids)
    for bag in range(len(offsets) - 1):
        has_invalid_offsets |= offsets[bag] > offsets[bag + 1]
    if has_invalid_offsets:
        return INVALID_OFFSETS
    batch_size = (len(offsets) - 1) // len(layout)
    for feature in range(len(layout)):
        feature_ids = ids[offsets[feature * batch_size] : offsets[(feature + 1) * batch_size]]
        max_id = np.uint64(0)
        for i in range(len(feature_ids)):
            max_id = max(max_id, np.uint64(feature_ids[i]))  # a negative id wraps above 2**63
        if max_id >= np.uint64(layout[feature, NUM_EMBEDDINGS]):
            return feature
    return ALL_VALID


@inline_helper
def _pool_columns(
    zero: Vector,
    table: tuple[FloatPointer, int, int],
    bags: tuple[IntPointer, int, IntPointer, int],
    out: FloatPointer,
    out_stride: int,
    column_count: int,
) -> None:
    """Pool `column_count` columns, at most one vector, of each bag of one feature."""
    weights, embedding_dim, is_mean = table
    ids, last_index, offsets, example_count = bags
    for i in range(offsets[0], min(offsets[0] + _PREFETCH_IDS, last_index)):
        prefetch_floats(weights, ids[i] * embedding_dim, column_count)
    for example in range(example_count):
        start, stop = offsets[example], offsets[example + 1]
        total = zero
        for i in range(start, stop):
            prefetch_row = ids[min(i + _PREFETCH_IDS, last_index)]
            prefetch_floats(weights, prefetch_row * embedding_dim, column_count)
            total = total + load_masked(zero, weights, ids[i] * embedding_dim, column_count)
        if is_mean and stop - start > 1:
            total = total / splat(zero, stop - start)
        prefetch_floats(out, (example + _PREFETCH_OUTPUT_ROWS) * out_stride, column_count)
        store_masked(total, out, example * out_stride, column_count)


@parallel_helper
def _run_lookup_task(
    weights: Float32Array,
    layout: Int64Array,
    ids: Int64Array,
    offsets: Int64Array,
    out: Float32Array,
    task_index: int,
    task_count: int,
) -> None:
    batch_size, out_stride = out.shape
    start, stop = get_task_range(batch_size, task_index, task_count)
    for feature in range(len(layout)):
        task_offsets = add_offset(get_pointer(offsets), feature * batch_size + start)
        bags = (get_pointer(ids), task_offsets[stop - start] - 1, task_offsets, stop - start)
        dim = layout[feature, EMBEDDING_DIM]
        j = 0
        while j < dim:
            columns = add_offset(get_pointer(weights), layout[feature, WEIGHT_OFFSET] + j)
            table = (columns, dim, layout[feature, IS_MEAN_POOLED])
            target = add_offset(
                get_pointer(out), start * out_stride + layout[feature, OUTPUT_COLUMN] + j
            )
            if dim - j > NARROW_LANES:
                _pool_columns(
                    wide_zeros(), table, bags, target, out_stride, min(dim - j, WIDE_LANES)
                )
            else:
                _pool_columns(narrow_zeros(), table, bags, target, out_stride, dim - j)
            j += WIDE_LANES


@jit_kernel(f"f4[::1], {BAG_ARGUMENT_TYPES}, f4[:, ::1], i8", parallel=True)
def lookup_pooled(
    weights: Float32Array,
    layout: Int64Array,
    ids: Int64Array,
    offsets: Int64Array,
    out: Float32Array,
    thread_count: int,
) -> None:
    """Write the pooled embeddings to `out`, of shape [B, sum(embedding_dims)].

    `ids` and `offsets` must have passed `find_invalid_feature`.
    """
    _run_lookup_task(weights, layout, ids, offsets, out, thread_count)


@jit_kernel(f"f4[::1], {BAG_ARGUMENT_TYPES}")
def count_row_uses(
    counts: Float32Array, layout: Int64Array, ids: Int64Array, offsets: Int64Array
) -> None:
    """Add the occurrences of each id to `counts`, which is laid out like tables of dimension 1."""
    batch_size = (len(offsets) - 1) // len(layout)
    for feature in range(len(layout)):
        table_counts = counts[layout[feature, WEIGHT_OFFSET] :]
        for i in range(offsets[feature * batch_size], offsets[(feature + 1) * batch_size]):
            table_counts[ids[i]] += 1


@jit_kernel(f"f4[::1], {BAG_ARGUMENT_TYPES}, f4[:, ::1]")
def compute_bag_means(
    values: Float32Array,
    layout: Int64Array,
    ids: Int64Array,
    offsets: Int64Array,
    out: Float32Array,
) -> None:
    """Like `lookup_pooled`, for mean-pooled tables of dimension 1. `out` has shape [B, F]."""
    batch_size = len(out)
    ids_pointer = get_pointer(ids)
    offsets_pointer = get_pointer(offsets)
    for feature in range(len(layout)):
        table = add_offset(get_pointer(values), layout[feature, WEIGHT_OFFSET])
        for example in range(batch_size):
            bag = feature * batch_size + example
            total = np.float32(0)
            length = offsets_pointer[bag + 1] - offsets_pointer[bag]
            for i in range(offsets_pointer[bag], offsets_pointer[bag + 1]):
                total += table[ids_pointer[i]]
            mean = total / np.float32(length) if length > 1 else total
            get_pointer(out)[example * len(layout) + feature] = mean
