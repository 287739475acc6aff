"""The batches of `Batches`, shuffled and gathered on the device."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recloop.core.device.memory import get_free_bytes
from recloop.sparse.batch.packed_batch import PackedBatch
from recloop.sparse.data.dataset.loader import Batches
from recloop.sparse.data.encoded_dataset import Store
from recloop.sparse.data.parallel_map import ordered_map
from recloop.sparse.embeddings.l2_penalty import compute_row_penalties
from recloop.sparse.embeddings.tables import EmbeddingTables
from recloop.sparse.kernels.triton.counter_rng import permute_indices
from recloop.sparse.loaders.device_store import DeviceStore, count_row_uses, stage_store

_MAX_FREE_MEMORY_FRACTION = 0.4  # the rest is for activations and a checkpoint's snapshot
_RESIDENT_BLOCK_BYTES = 128 << 20
_STREAMED_BLOCK_BYTES = 32 << 20
_MAX_BATCHES_PER_BLOCK = 1024
_STREAMING_THREADS = 8


class DeviceBatches(Batches):
    """Yields `PackedBatch`es with the same rows, penalties and saved position as `Batches`.

    A store that fits stays in device memory. A larger one is streamed: threads gather the rows of
    many batches into pinned blocks ahead of the device. Either way, a block of batches costs a few
    kernel launches.

    Args:
        l2_penalty: The strength of `L2PenaltyTransform`, or 0 for batches without penalties.
    """

    def __init__(
        self,
        store: Store,
        batch_size: int,
        tables: EmbeddingTables | None,
        device: torch.device,
        *,
        seed: int | None = None,
        window: int | None = None,
        l2_penalty: float = 0.0,
    ) -> None:
        super().__init__(store, batch_size, seed=seed, window=window, shared=True)
        self._tables = tables
        self._device = device
        store_bytes = sum(array.nbytes for array in store.get_arrays().values())
        self._resident = None
        block_bytes = _STREAMED_BLOCK_BYTES
        if store_bytes <= _MAX_FREE_MEMORY_FRACTION * get_free_bytes(device):
            self._resident = DeviceStore.from_store(store, tables, device)
            block_bytes = _RESIDENT_BLOCK_BYTES
        batches_per_block = block_bytes * len(store) // (store_bytes * batch_size)
        self._block_rows = batch_size * min(max(batches_per_block, 1), _MAX_BATCHES_PER_BLOCK)
        self._row_penalties = None
        if l2_penalty and tables is not None:
            stores: Iterable[DeviceStore] = (
                self._stream_blocks(self._split_into_blocks(0), np.arange)
                if self._resident is None
                else [self._resident]
            )
            self._row_penalties = compute_row_penalties(count_row_uses(stores, tables), l2_penalty)

    def _split_into_blocks(self, first_batch: int) -> list[tuple[int, int]]:
        """Return ranges of positions in the epoch. A short last batch is a block by itself."""
        row_count = len(self.store)
        full_rows = row_count - row_count % self.batch_size
        starts = range(first_batch * self.batch_size, full_rows, self._block_rows)
        blocks = [(start, min(start + self._block_rows, full_rows)) for start in starts]
        if full_rows < row_count and first_batch < len(self):
            blocks.append((full_rows, row_count))
        return blocks

    def _stream_blocks(
        self, blocks: Iterable[tuple[int, int]], get_rows: Callable[[int, int], Any]
    ) -> Iterator[DeviceStore]:
        def stage_block(block: tuple[int, int]) -> dict[str, Tensor]:
            return stage_store(self.store.select_rows(get_rows(*block)), self._device)

        for staged in ordered_map(stage_block, blocks, _STREAMING_THREADS):
            yield DeviceStore.from_staged(staged, self._tables, self._device)

    def _create_range(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self._device)

    def _iterate_blocks(self, first_batch: int, epoch: int) -> Iterator[tuple[DeviceStore, Tensor]]:
        """Yield a store and the indices of a block's rows in it."""
        blocks = self._split_into_blocks(first_batch)
        if self._resident is None:
            for store in self._stream_blocks(blocks, partial(self.get_rows, epoch=epoch)):
                yield store, self._create_range(0, len(store))
            return
        for block in blocks:
            yield self._resident, self.get_rows(*block, epoch, self._create_range, permute_indices)

    def _iterate_from(self, first: int, epoch: int) -> Iterator[PackedBatch]:  # type: ignore[override]
        for store, rows in self._iterate_blocks(first, epoch):
            rows = rows.view(-1, min(self.batch_size, len(rows)))
            for batch in store.gather_batches(rows, self._row_penalties):
                self._next_index += 1
                yield batch
