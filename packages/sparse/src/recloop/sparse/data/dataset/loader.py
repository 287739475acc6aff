"""A resumable, shuffling batch loader over a store."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from recloop.core import workers
from recloop.sparse.batch.ranking_batch import Batch
from recloop.sparse.data.encoded_dataset import Store
from recloop.sparse.kernels.cpu.counter_rng import permute_indices
from recloop.sparse.kernels.seeds import derive_rng_key

SCORING_BATCH_SIZE = 2048
_BLOCK_ROWS = 32  # about one memory page of each array


class Batches:
    """Iterates over every row of a store once per epoch. The last batch may be smaller.

    The rows of a batch depend only on the seed, the epoch and the batch index. A batch unpacks as
    `numbers, bags, labels`: dense features of shape [B, D], feature-major embedding indices, and
    labels of shape [B], or [B, L] for several labels.

    Args:
        store: The encoded rows, such as `prepare(...).train`.
        batch_size: The global batch size.
        seed: The shuffle seed. None iterates in order.
        window: The shuffle window in rows, for a store that does not fit in memory. Each window is
            drawn from small blocks across the store, and shuffled internally.
        finish: A transform that is applied to every batch.
        shared: Whether each rank receives only its local slice of every batch, which may be empty.
    """

    def __init__(
        self,
        store: Store,
        batch_size: int = SCORING_BATCH_SIZE,
        *,
        seed: int | None = None,
        window: int | None = None,
        finish: Callable[[Batch], Batch] = lambda batch: batch,
        shared: bool = False,
    ) -> None:
        self.store = store
        self.batch_size = batch_size
        self.seed = seed
        self.suits_any_worker_count = shared
        self._window_rows = window
        self._transform = finish
        self._epoch = 0
        self._next_index = 0  # the index of the next batch
        self._resume_index = 0

    def __len__(self) -> int:
        return -(-len(self.store) // self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Select the shuffle order of subsequent iterations."""
        self._epoch = epoch

    def __iter__(self) -> Iterator[Batch]:
        self._next_index = self._resume_index
        self._resume_index = 0
        return self._iterate_from(self._next_index, self._epoch)

    def _iterate_from(self, first: int, epoch: int) -> Iterator[Batch]:
        """Yield the batches of `epoch` from batch index `first`, and advance `_next_index`."""
        row_count = len(self.store)
        for index in range(first, len(self)):
            start = index * self.batch_size
            stop = min(start + self.batch_size, row_count)
            global_batch_size = None
            if self.suits_any_worker_count:
                global_batch_size = stop - start
                local_slice = workers.share(global_batch_size)
                start, stop = start + local_slice.start, start + local_slice.stop
            rows = self.get_rows(start, stop, epoch)
            self._next_index = index + 1
            yield self._transform(Batch.from_examples(self.store.take(rows), global_batch_size))

    def get_rows(
        self,
        start: int,
        stop: int,
        epoch: int,
        create_range: Callable[[int, int], Any] = np.arange,
        permute: Callable[[Any, int, np.uint64], Any] = permute_indices,
    ) -> Any:
        """Return the store's row indices at positions `start` to `stop` of an epoch.

        `create_range` and `permute` determine the result: a NumPy array or a device tensor.
        """
        positions = create_range(start, stop)
        if self.seed is None:
            return positions
        row_count = len(self.store)
        key = derive_rng_key(self.seed, f"epoch/{epoch}")
        if self._window_rows is None or row_count <= self._window_rows or start == stop:
            return permute(positions, row_count, key)
        window_rows = -(-self._window_rows // _BLOCK_ROWS) * _BLOCK_ROWS
        for window_start in range(start - start % window_rows, stop, window_rows):
            view = positions[max(window_start - start, 0) : window_start + window_rows - start]
            window_size = min(row_count - window_start, window_rows)
            window_key = derive_rng_key(int(key), f"window/{window_start}")
            view[:] = window_start + permute(view - window_start, window_size, window_key)
        # A partial last block is outside the permutation's range, so it stays last.
        blocks = permute(positions // _BLOCK_ROWS, row_count // _BLOCK_ROWS, key)
        return blocks * _BLOCK_ROWS + positions % _BLOCK_ROWS

    def state_dict(self) -> dict[str, int]:
        """Return the epoch and the index of the next batch."""
        return {"epoch": self._epoch, "next": self._next_index}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next iteration resume at the position in `state`."""
        self._epoch = state["epoch"]
        self._resume_index = state["next"]
