import numpy as np
import pytest
import torch

from recloop.sparse.kernels.buffer_pool import allocate_scratch


@pytest.mark.parametrize(
    "create_reference",
    [lambda array: array, lambda array: array[1:], lambda array: array.base, torch.from_numpy],
    ids=["array", "view", "base", "tensor"],
)
def test_allocate_scratch_with_live_reference_does_not_reuse_block(create_reference):
    for _ in range(200):  # enough calls for the interpreter to specialize the bytecode
        array = allocate_scratch(200_000, dtype=np.uint8)
        address, reference = array.ctypes.data, create_reference(array)
        del array
        assert allocate_scratch(200_000, dtype=np.uint8).ctypes.data != address
        del reference
        assert allocate_scratch(200_000, dtype=np.uint8).ctypes.data == address
