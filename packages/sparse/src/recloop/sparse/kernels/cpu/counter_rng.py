"""Counter-based RNG for initial weights and permutations, independent of library versions."""

import numpy as np

from recloop.sparse.kernels.cpu.compilation import jit_kernel
from recloop.sparse.kernels.cpu.kernel_types import Float32Array, Int64Array
from recloop.sparse.kernels.cpu.llvm_calls import inline_helper

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment
_FEISTEL_ROUNDS = 6


@inline_helper
def mix_bits(x: np.uint64) -> np.uint64:
    """Apply SplitMix64's output function."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


@jit_kernel("f4[:, ::1], u8, f4, i8, i8")
def fill_uniform(
    out: Float32Array, key: np.uint64, scale: float, first_index: int, row_stride: int
) -> None:
    """Fill `out`, a block of a larger matrix, with uniform values in [-scale, scale).

    Each value depends only on `key` and its flat index in the full matrix, which is
    `first_index + row * row_stride + column`. Initialization is thus independent of sharding.
    """
    for row in range(len(out)):
        for column in range(out.shape[1]):
            counter = np.uint64(first_index + row * row_stride + column)
            bits = np.int32(mix_bits(key + counter * _GOLDEN_GAMMA) >> np.uint64(40))
            out[row, column] = np.float32(bits - np.int32(2**23)) * (scale / np.float32(2**23))


def get_permuted_range(start: int, stop: int, size: int, key: np.uint64) -> Int64Array:
    """Return `permutation[start:stop]` for the permutation of `range(size)` that `key` selects."""
    return permute_indices(np.arange(start, stop), size, key)


@jit_kernel("i8[::1], i8, u8")
def permute_indices(indices: Int64Array, size: int, key: np.uint64) -> Int64Array:
    """Return `permutation[indices]` for the permutation of `range(size)` that `key` selects.

    Indices of `size` or more are returned unchanged. A Feistel network with cycle walking
    computes each entry without materializing the permutation.
    """
    half_bits = np.uint64(1)
    while np.uint64(1) << (half_bits + half_bits) < np.uint64(size):
        half_bits += np.uint64(1)
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    out = np.empty(len(indices), np.int64)
    for i in range(len(indices)):
        value = np.uint64(indices[i])
        while indices[i] < size:
            left, right = value >> half_bits, value & mask
            for round_index in range(_FEISTEL_ROUNDS):
                round_key = key + np.uint64(round_index) * _GOLDEN_GAMMA
                left, right = right, left ^ mix_bits(round_key + right) & mask
            value = left << half_bits | right
            if value < np.uint64(size):
                break
        out[i] = value
    return out
