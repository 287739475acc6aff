"""Splitting one step's batch into micro-batches, and moving them to the device."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from recloop.core.errors import UserError
from recloop.engines.step.batches import move_batch

type SplitFn[Batch] = Callable[[Batch, int], Sequence[Batch]]
type SizeFn[Batch] = Callable[[Batch], int]


class MicroBatch[Batch](NamedTuple):
    data: Batch
    size: int


class MicroBatchSplitter[Batch]:
    """Holds one step's local batch, and splits it again for each engine and each retry."""

    def __init__(
        self,
        batch: Batch,
        split_fn: SplitFn[Batch],
        size_fn: SizeFn[Batch],
        device: torch.device,
        offload: bool,
    ) -> None:
        self._batch = batch
        self._split_fn = split_fn
        self._size_fn = size_fn
        self._device = device
        self._needs_move_to_host = offload
        self._needs_move_to_device = not offload and device.type != "cpu"

    @functools.cached_property
    def batch_size(self) -> int:
        # Lazy, so that an error in `size_fn` is raised where it is reported to the other ranks.
        return self._size_fn(self._batch)

    def split_batch(self, micro_batch_count: int) -> list[MicroBatch[Batch]]:
        """Return between 1 and `micro_batch_count` micro-batches."""
        if self._needs_move_to_host:
            self._batch = move_batch(self._batch, torch.device("cpu"))
            self._needs_move_to_host = False
        if micro_batch_count == 1:
            if self._needs_move_to_device:  # one transfer for all engines
                self._batch = move_batch(self._batch, self._device)
                self._needs_move_to_device = False
            return [MicroBatch(self._batch, self.batch_size)]
        micro_batches = [
            MicroBatch(data, self._size_fn(data))
            for data in self._split_fn(self._batch, micro_batch_count)
        ]
        sizes = [micro_batch.size for micro_batch in micro_batches]
        if sum(sizes) != self.batch_size:
            raise UserError(
                f"split returned micro-batches of sizes {sizes}, which do not sum to "
                f"the batch size {self.batch_size}"
            )
        non_empty = [micro_batch for micro_batch in micro_batches if micro_batch.size]
        return non_empty or [MicroBatch(self._batch, 0)]

    def can_split_further(self, micro_batch_count: int) -> bool:
        """Return whether doubling `micro_batch_count` yields more micro-batches."""
        doubled_count = len(self.split_batch(2 * micro_batch_count))
        return doubled_count > len(self.split_batch(micro_batch_count))

    def move_to_device(self, data: Batch) -> Batch:
        return move_batch(data, self._device)
