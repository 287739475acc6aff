"""Staging of GPU tensors for a checkpoint, overlapped with training."""

import torch
from torch import Tensor

from recloop.core.device.memory import get_free_bytes

_MAX_FREE_MEMORY_FRACTION = 0.5


class DeviceSnapshot:
    """Clones tensors on their device, which is about 30 times faster than a copy to the host.

    Training blocks only on the tensors that exceed the device memory budget.
    """

    def __init__(self) -> None:
        self._available_bytes: dict[torch.device, float] = {}
        self._pending_copies: list[tuple[Tensor, Tensor]] = []
        self._clone_events: dict[torch.device, torch.cuda.Event] = {}

    def stage_copy(self, host_buffer: Tensor, block: Tensor) -> Tensor:
        """Return `host_buffer`, which holds the current values of `block` after `finish_copies`."""
        device = block.device
        if block.is_cuda and device not in self._available_bytes:
            self._available_bytes[device] = _MAX_FREE_MEMORY_FRACTION * get_free_bytes(device)
        if block.nbytes >= self._available_bytes.get(device, 0):
            return host_buffer.copy_(block)
        self._available_bytes[device] -= block.nbytes
        try:
            clone = block.clone(memory_format=torch.contiguous_format)
        except torch.OutOfMemoryError:  # a CUDA graph's private pool is reported as free
            self._available_bytes[device] = 0
            return host_buffer.copy_(block)
        self._pending_copies.append((host_buffer, clone))
        self._clone_events[device] = torch.cuda.current_stream(device).record_event()
        return host_buffer

    def finish_copies(self) -> None:
        """Copy each clone to the host and free it. Called on the writer thread."""
        # PyTorch pools streams by priority, and one of default priority may be capturing a graph.
        streams = {device: torch.cuda.Stream(device, priority=-1) for device in self._clone_events}
        for device, event in self._clone_events.items():
            streams[device].wait_event(event)
        while self._pending_copies:
            host_buffer, clone = self._pending_copies.pop()
            with torch.cuda.stream(streams[clone.device]):
                pinned_copy = clone.to("cpu", non_blocking=True)
            streams[clone.device].record_event().synchronize()
            host_buffer.copy_(pinned_copy)
