import torch

from recloop.sparse.kernels.buffer_pool import allocate_scratch


def test_allocate_scratch_reuses_buffer_only_after_last_view_is_released():
    buffer = allocate_scratch(300, 300)
    address = buffer.ctypes.data
    view = torch.from_numpy(buffer)[5:].t()
    del buffer
    later_buffers = [allocate_scratch(300, 300) for _ in range(20)]
    assert address not in [later_buffer.ctypes.data for later_buffer in later_buffers]
    del view
    assert allocate_scratch(300, 300).ctypes.data == address
