"""The generators of `kernels.mixing` on a GPU, with bit-identical results."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from recloop.sparse.kernels.triton import launch
from recloop.sparse.kernels.triton.launch import divide_up, wait_for_predecessor

_BLOCK_SIZE = tl.constexpr(1024)
_GOLDEN_RATIO = tl.constexpr(0x9E3779B97F4A7C15)
_FEISTEL_ROUNDS = tl.constexpr(6)


@triton.jit
def _mix_bits(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


@triton.jit(do_not_specialize=["element_count", "key"])
def _fill_uniform(
    output: tl.tensor,
    element_count: tl.int64,
    key: tl.int64,
    scale: tl.float32,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    elements = tl.program_id(0).to(tl.int64) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    counters = key.to(tl.uint64) + elements.to(tl.uint64) * _GOLDEN_RATIO
    bits = (_mix_bits(counters) >> 40).to(tl.int32)
    values = (bits - 2**23).to(tl.float32) * 2.0**-23 * scale
    tl.store(output + elements, values, elements < element_count)


@triton.jit(do_not_specialize=["index_count", "size", "half_bits", "key"])
def _permute_indices(
    indices: tl.tensor,
    output: tl.tensor,
    index_count: tl.int64,
    size: tl.int64,
    half_bits: tl.int64,
    key: tl.int64,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    positions = tl.program_id(0).to(tl.int64) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    values = tl.load(indices + positions, positions < index_count, 0).to(tl.uint64)
    shift = half_bits.to(tl.uint64)
    half_mask = (tl.full((), 1, tl.uint64) << shift) - 1
    is_pending = values < size.to(tl.uint64)
    while tl.max(is_pending.to(tl.int32)) > 0:
        left = values >> shift
        right = values & half_mask
        round_key = key.to(tl.uint64)
        for _ in tl.static_range(_FEISTEL_ROUNDS):
            left, right = right, left ^ _mix_bits(round_key + right) & half_mask
            round_key += _GOLDEN_RATIO
        values = tl.where(is_pending, left << shift | right, values)
        is_pending &= values >= size.to(tl.uint64)
    tl.store(output + positions, values.to(tl.int64), positions < index_count)


def _to_int64(key: np.uint64) -> int:
    return int(key.astype(np.int64))


def fill_uniform(output: Tensor, key: np.uint64, scale: float) -> None:
    """Fill a whole contiguous float32 table with values in [-scale, scale)."""
    grid = (divide_up(output.numel(), _BLOCK_SIZE.value),)
    arguments = output, output.numel(), _to_int64(key), float(scale)
    launch.launch_kernel(_fill_uniform, grid, output.device, *arguments)


def permute_indices(indices: Tensor, size: int, key: np.uint64) -> Tensor:
    """Apply the permutation of `range(size)` that `key` selects. Larger indices are unchanged."""
    output = torch.empty_like(indices)
    half_bits = max(divide_up((size - 1).bit_length(), 2), 1)
    grid = (divide_up(len(indices), _BLOCK_SIZE.value),)
    arguments = indices, output, len(indices), size, half_bits, _to_int64(key)
    launch.launch_kernel(_permute_indices, grid, indices.device, *arguments)
    return output
