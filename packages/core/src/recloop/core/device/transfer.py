"""Host-to-device copies that overlap with computation."""

import collections
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

_MAX_COPIES_IN_FLIGHT = 8


class _HostToDeviceCopier:
    def __init__(self, device_index: int) -> None:
        self._copy_stream = torch.cuda.Stream(device_index)
        self._pending_events: collections.deque[torch.cuda.Event] = collections.deque()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        device = self._copy_stream.device
        compute_stream = torch.cuda.current_stream(device)
        # Backpressure: a fast host would otherwise fill device memory with batches.
        if len(self._pending_events) == _MAX_COPIES_IN_FLIGHT:
            self._pending_events.popleft().synchronize()
        with torch.cuda.stream(self._copy_stream):
            copies = [tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors]
        compute_stream.wait_stream(self._copy_stream)
        self._pending_events.append(compute_stream.record_event())
        for copy in copies:
            copy.record_stream(compute_stream)
        return copies


_get_copier = functools.cache(_HostToDeviceCopier)


def _can_be_pinned(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.is_contiguous() and not tensor.requires_grad


def copy_to_device(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy tensors to `device` without blocking the host.

    CUDA copies run from pinned memory on a side stream, concurrently with earlier steps. The
    results are safe to use on the current stream.
    """
    outputs = list(tensors)
    pinnable_indices = [index for index, tensor in enumerate(outputs) if _can_be_pinned(tensor)]
    if device.type == "cuda" and pinnable_indices:
        device_index = torch.cuda.current_device() if device.index is None else device.index
        copies = _get_copier(device_index)([outputs[index] for index in pinnable_indices])
        for index, copy in zip(pinnable_indices, copies, strict=True):
            outputs[index] = copy
    return [tensor.to(device, non_blocking=device.type != "cpu") for tensor in outputs]
