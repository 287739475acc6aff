"""Gather rows of an example-major encoded dataset into feature-major bags."""

import numpy as np

from recloop.sparse.kernels.cpu.compilation import get_readonly_type, jit_kernel
from recloop.sparse.kernels.cpu.kernel_types import Int32Array, Int64Array
from recloop.sparse.kernels.cpu.simd import get_pointer, prefetch

_BLOCK_EXAMPLES = 8  # eight int64 ids of one feature fill a cache line


@jit_kernel(
    f"i8[::1], {get_readonly_type('i4', 2)}, {get_readonly_type('i8')}, "
    f"{get_readonly_type('i4')}, i8"
)
def gather_bags(
    rows: Int64Array,
    single_ids: Int32Array,
    list_offsets: Int64Array,
    list_ids: Int32Array,
    list_feature_count: int,
) -> tuple[Int64Array, Int64Array]:
    """Return the (ids, offsets) of a batch: single-valued features first, then list features.

    Args:
        rows: The dataset row of each example, of shape [B].
        single_ids: The ids of the single-valued features, of shape [row_count, feature_count].
        list_offsets: List `k` of `row` is `list_ids[list_offsets[i] : list_offsets[i + 1]]`,
            where `i = row * list_feature_count + k`.
        list_ids: The concatenated ids of all lists.
        list_feature_count: The number of list features.

    Raises:
        ValueError: If a list's offsets decrease or lie outside `list_ids`.
    """
    batch_size = len(rows)
    single_count = single_ids.shape[1]
    offsets = np.empty((single_count + list_feature_count) * batch_size + 1, np.int64)
    for bag in range(single_count * batch_size + 1):
        offsets[bag] = bag
    for feature in range(list_feature_count):
        for example in range(batch_size):
            list_index = rows[example] * list_feature_count + feature
            bag = (single_count + feature) * batch_size + example
            start, stop = list_offsets[list_index], list_offsets[list_index + 1]
            if not 0 <= start <= stop <= len(list_ids):
                raise ValueError(
                    "The prepared dataset is corrupt: list offsets must be non-decreasing and "
                    "within the list ids. Delete it and prepare the data again."
                )
            offsets[bag + 1] = offsets[bag] + stop - start
    ids = np.empty(offsets[-1], np.int64)
    for block_start in range(0, batch_size, _BLOCK_EXAMPLES):
        block_stop = min(block_start + _BLOCK_EXAMPLES, batch_size)
        for example in range(block_stop, min(block_stop + _BLOCK_EXAMPLES, batch_size)):
            for column in range(0, single_count + 15, 16):  # a cache line holds 16 int32 ids
                prefetch(get_pointer(single_ids), rows[example] * single_count + column)
        for feature in range(single_count):
            for example in range(block_start, block_stop):
                ids[feature * batch_size + example] = single_ids[rows[example], feature]
    source = get_pointer(list_ids)
    target = get_pointer(ids)
    for example in range(batch_size):
        for feature in range(list_feature_count):
            bag = (single_count + feature) * batch_size + example
            start = list_offsets[rows[example] * list_feature_count + feature]
            for i in range(offsets[bag + 1] - offsets[bag]):
                target[offsets[bag] + i] = source[start + i]
    return ids, offsets
