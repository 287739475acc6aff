"""Hashing and exact vocabulary lookup for Arrow string arrays, passed as offsets and bytes."""

import numpy as np

from recloop.sparse.kernels.cpu.compilation import get_readonly_type, jit_kernel
from recloop.sparse.kernels.cpu.counter_rng import mix_bits
from recloop.sparse.kernels.cpu.kernel_types import Int32Array, IntPointer, UInt8Array, UInt64Array
from recloop.sparse.kernels.cpu.llvm_calls import inline_helper
from recloop.sparse.kernels.cpu.simd import get_pointer, prefetch

_STRING_ARRAY_TYPES = f"{get_readonly_type('i4')}, {get_readonly_type('u1')}"
_PREFETCH_DISTANCE = 16


@jit_kernel(_STRING_ARRAY_TYPES)
def hash_text(offsets: Int32Array, data: UInt8Array) -> UInt64Array:
    """Return the 64-bit FNV-1a hash of each string, finalized by SplitMix64's output function.

    Stored runs depend on these hashes, so the function must never change.
    """
    hashes = np.empty(len(offsets) - 1, np.uint64)
    data_pointer = get_pointer(data)
    for index in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)
        for i in range(offsets[index], offsets[index + 1]):
            state = (state ^ np.uint64(data_pointer[i])) * np.uint64(0x100000001B3)
        hashes[index] = mix_bits(state)
    return hashes


@jit_kernel("u8[::1], i4[::1]")
def build_index(hashes: UInt64Array, slots: Int32Array) -> None:
    """Fill a linear-probing hash table with each vocabulary entry's index plus 1.

    `slots` must be zeroed, and its length must be a power of two greater than `len(hashes)`.
    """
    mask = len(slots) - 1
    for index in range(len(hashes)):
        slot = np.int64(hashes[index]) & mask
        while slots[slot]:
            slot = (slot + 1) & mask
        slots[slot] = index + 1


@inline_helper
def _are_bytes_equal(a: IntPointer, a_start: int, b: IntPointer, b_start: int, length: int) -> bool:
    difference = 0
    for i in range(length):
        difference |= a[a_start + i] ^ b[b_start + i]
    return difference == 0


@jit_kernel(f"u8[::1], {_STRING_ARRAY_TYPES}, i4[::1], {_STRING_ARRAY_TYPES}")
def find_rows(
    hashes: UInt64Array,
    offsets: Int32Array,
    data: UInt8Array,
    slots: Int32Array,
    vocabulary_offsets: Int32Array,
    vocabulary_data: UInt8Array,
) -> Int32Array:
    """Return each string's vocabulary index plus 1, or 0 if it is out of vocabulary.

    `hashes` is the result of `hash_text(offsets, data)`, and `build_index` has filled `slots`.
    """
    rows = np.empty(len(hashes), np.int32)
    mask = len(slots) - 1
    last_index = len(hashes) - 1
    for index in range(len(hashes)):
        prefetch(
            get_pointer(slots), np.int64(hashes[min(index + _PREFETCH_DISTANCE, last_index)]) & mask
        )
        slot = np.int64(hashes[index]) & mask
        length = offsets[index + 1] - offsets[index]
        while slots[slot]:
            start = vocabulary_offsets[slots[slot] - 1]
            if vocabulary_offsets[slots[slot]] - start == length and _are_bytes_equal(
                get_pointer(data), offsets[index], get_pointer(vocabulary_data), start, length
            ):
                break
            slot = (slot + 1) & mask
        rows[index] = slots[slot]
    return rows
