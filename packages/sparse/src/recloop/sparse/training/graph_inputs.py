"""Batches at the fixed addresses that CUDA graphs read."""

from collections.abc import Hashable

import torch
from torch import Tensor

from recloop.sparse.batch.packed_batch import PackedBatch

_MAX_GRAPH_INPUTS = 32


class GraphInput:
    """A batch at a fixed address."""

    def __init__(self, packed: PackedBatch) -> None:
        self.layout = packed.layout
        self.data = torch.empty_like(packed.data)
        self.batch = PackedBatch(self.layout, self.data).to(self.data.device)


class GraphInputs:
    """One `GraphInput` for each batch shape, up to a limit."""

    def __init__(self) -> None:
        self._inputs: list[GraphInput] = []
        self._targets: dict[Hashable, tuple[GraphInput, Tensor]] = {}

    def load_batch(self, packed: PackedBatch) -> GraphInput | None:
        """Copy `packed` into an input and return it, or None if there are too many shapes."""
        if packed.layout not in self._targets:
            graph_input = self._find_or_create(packed)
            if graph_input is None:
                return None
            self._targets[packed.layout] = graph_input, graph_input.data[: len(packed.data)]
        graph_input, target = self._targets[packed.layout]
        target.copy_(packed.data)
        return graph_input

    def _find_or_create(self, packed: PackedBatch) -> GraphInput | None:
        fields, capacity = packed.layout.fields, packed.layout.id_capacity
        for candidate in self._inputs:
            has_capacity = capacity <= candidate.layout.id_capacity <= 2 * capacity
            if candidate.layout.fields == fields and has_capacity:
                return candidate
        if len(self._inputs) == _MAX_GRAPH_INPUTS:
            return None
        self._inputs.append(GraphInput(packed))
        return self._inputs[-1]
