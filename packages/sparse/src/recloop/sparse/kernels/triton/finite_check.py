"""Checking many tensors for infinity and NaN in one launch."""

import itertools
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from recloop.sparse.kernels.triton import launch
from recloop.sparse.kernels.triton.launch import divide_up, wait_for_predecessor

_BLOCK_SIZE = tl.constexpr(4096)
_MAX_TENSORS_PER_LAUNCH = 48


@triton.jit
def _flag_non_finite(tensors: tl.tuple, flag: tl.tensor, use_pdl: tl.constexpr) -> None:
    wait_for_predecessor(use_pdl)
    block = tl.program_id(0).to(tl.int64)
    for index in tl.static_range(len(tensors)):
        block_count = (tensors[index][1] + _BLOCK_SIZE - 1) // _BLOCK_SIZE
        if (block >= 0) & (block < block_count):
            elements = block * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
            values = tl.load(tensors[index][0] + elements, elements < tensors[index][1], 0.0)
            is_finite = tl.abs(values.to(tl.float32)) < float("inf")
            if tl.min(is_finite.to(tl.int32)) == 0:
                tl.store(flag, 1.0)
        block -= block_count


def flag_non_finite(tensors: Sequence[Tensor], flag: Tensor) -> None:
    """Set the float32 scalar `flag` to 1 if any value is not finite. It is never cleared."""
    non_empty = (tensor.contiguous() for tensor in tensors if tensor.numel())
    for group in itertools.batched(non_empty, _MAX_TENSORS_PER_LAUNCH):
        block_count = sum(divide_up(tensor.numel(), _BLOCK_SIZE.value) for tensor in group)
        arguments = tuple((tensor, tensor.numel()) for tensor in group)
        launch.launch_kernel(_flag_non_finite, (block_count,), flag.device, arguments, flag)
