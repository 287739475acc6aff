"""Snapshots of the state that a forward pass modifies: module buffers and the RNG."""

import torch
from torch import Tensor, nn


class BufferSnapshot:
    """The persistent buffers, such as BatchNorm statistics, of modules in training mode."""

    def __init__(self, model: nn.Module) -> None:
        self._buffer_locations = [
            (module, name)
            for module in model.modules()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        ]
        self._saved_buffers: list[tuple[nn.Module, str, Tensor, Tensor]] = []

    def save_buffers(self) -> None:
        self._saved_buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module, name in self._buffer_locations
            if module.training and (buffer := module._buffers[name]) is not None
        ]

    def restore_buffers(self) -> None:
        for module, name, buffer, saved_values in self._saved_buffers:
            module._buffers[name] = buffer  # the module may have reassigned the attribute
            buffer.data.copy_(saved_values)


class RngSnapshot:
    """PyTorch's RNG state, so that a retry draws the same random numbers as a first attempt."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._states = [generator.get_state() for generator in self._generators]

    def restore_state(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
