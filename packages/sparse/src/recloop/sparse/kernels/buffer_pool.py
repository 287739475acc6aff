"""Cache-line-aligned allocation, and a per-thread pool of scratch buffers."""

import math
import sys
import threading
from typing import overload

import numpy as np
from numpy.typing import NDArray

_CACHE_LINE_BYTES = 64
_MIN_POOLED_BYTES = 1 << 16  # the C allocator already reuses smaller blocks
_MAX_POOL_BYTES = 1 << 30
_MAX_BLOCKS_PER_SIZE = 64  # bounds the linear search when a caller retains its results


def _align_to_cache_line(buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES :]


def allocate_aligned_zeros(element_count: int) -> NDArray[np.float32]:
    """Return zeros that start on a cache line. NumPy requests huge pages for large arrays."""
    byte_count = 4 * element_count
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    return _align_to_cache_line(buffer)[:byte_count].view(np.float32)


def _count_base_references(block: NDArray[np.uint8]) -> int:
    return sys.getrefcount(block.base)


# Measured, because whether a call's argument counts as a reference depends on the interpreter.
_UNUSED_REFERENCE_COUNT = _count_base_references(
    _align_to_cache_line(np.empty(_CACHE_LINE_BYTES, np.uint8))
)


class _BufferPool(threading.local):
    """Blocks in power-of-two size classes. A block is free once no view refers to it."""

    def __init__(self) -> None:
        self.blocks_by_size: dict[int, list[NDArray[np.uint8]]] = {}
        self.pooled_bytes = 0

    def acquire_block(self, byte_count: int) -> NDArray[np.uint8]:
        block_size = 1 << (byte_count - 1).bit_length()  # untouched pages use no physical memory
        blocks = self.blocks_by_size.setdefault(block_size, [])
        for block in blocks:
            # Every view of a block, and so every tensor over one, holds a reference to its base.
            if _count_base_references(block) == _UNUSED_REFERENCE_COUNT:
                return block
        block = _align_to_cache_line(np.empty(block_size + _CACHE_LINE_BYTES, np.uint8))
        if self.pooled_bytes + block_size > _MAX_POOL_BYTES or len(blocks) >= _MAX_BLOCKS_PER_SIZE:
            self.blocks_by_size.clear()
            self.pooled_bytes = 0
        else:
            blocks.append(block)
            self.pooled_bytes += block_size
        return block


_pool = _BufferPool()


@overload
def allocate_scratch(*shape: int) -> NDArray[np.float32]: ...
@overload
def allocate_scratch[T: np.generic](*shape: int, dtype: type[T]) -> NDArray[T]: ...
def allocate_scratch(*shape: int, dtype: type[np.generic] = np.float32) -> NDArray[np.generic]:
    """Return an uninitialized array, reusing already mapped pages to avoid page faults."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count < _MIN_POOLED_BYTES:
        return np.empty(shape, dtype)
    return _pool.acquire_block(byte_count)[:byte_count].view(dtype).reshape(shape)
