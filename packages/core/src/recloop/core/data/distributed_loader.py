"""A resumable data loader whose global batches do not depend on the world size."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from recloop.core import workers
from recloop.core.data.batch_ops import slice_batch
from recloop.core.errors import UserError


class MapStyleDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class SharedBatches:
    """Yields this rank's slice of each global batch of a map-style dataset.

    The order depends only on `seed` and the epoch, so a run resumes with any world size. No example
    is dropped, so a rank's slice of the last batch may be empty.

    Args:
        dataset: Examples that `default_collate` can batch.
        batch_size: The global batch size, summed over all ranks.
        shuffle: Whether to permute the examples in each epoch.
        seed: The seed of the permutations.

    Raises:
        UserError: If `batch_size` is less than 1.
    """

    suits_any_worker_count = True

    def __init__(
        self, dataset: MapStyleDataset, batch_size: int, *, shuffle: bool = True, seed: int = 0
    ) -> None:
        if batch_size < 1:
            raise UserError(f"batch_size must be at least 1, got {batch_size}.")
        self._dataset = dataset
        self._example_count = len(dataset)
        self._batch_size = batch_size
        self._shuffle = shuffle
        self._seed = seed
        self._epoch = 0
        self._next_batch_index = 0
        self._resume_batch_index = 0

    def __len__(self) -> int:
        return -(-self._example_count // self._batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Select the permutation of the next iteration."""
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        self._next_batch_index = self._resume_batch_index
        self._resume_batch_index = 0
        return self._iter_batches(self._next_batch_index)

    def _iter_batches(self, first_batch_index: int) -> Iterator[object]:
        order = np.arange(self._example_count)
        if self._shuffle:  # `RandomState` is stable across NumPy versions
            np.random.RandomState([self._seed, self._epoch]).shuffle(order)
        for batch_index in range(first_batch_index, len(self)):
            start = batch_index * self._batch_size
            global_indices = order[start : start + self._batch_size]
            local_indices = global_indices[workers.share(len(global_indices))]
            self._next_batch_index = batch_index + 1
            yield self._load_batch(torch.from_numpy(local_indices))
        self._epoch += 1  # for callers that never call `set_epoch`

    def _load_batch(self, indices: Tensor) -> object:
        if type(self._dataset) is TensorDataset:  # one gather instead of one call per example
            tensors = self._dataset.tensors
            return [tensor.index_select(0, indices.to(tensor.device)) for tensor in tensors]
        if not len(indices):
            return slice_batch(default_collate([self._dataset[0]]), slice(0), 1)
        return default_collate([self._dataset[index] for index in indices.tolist()])

    def _get_fingerprint(self) -> dict[str, int]:
        return {"examples": self._example_count, "batch_size": self._batch_size, "seed": self._seed}

    def state_dict(self) -> dict[str, int]:
        return {"batches": self._next_batch_index, **self._get_fingerprint()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Restore the position. Raises `UserError` if the length, batch size or seed changed."""
        for key, value in self._get_fingerprint().items():
            if state[key] != value:
                raise UserError(
                    f"Cannot resume: the data loader had {key} {state[key]}, and now has {value}."
                )
        self._resume_batch_index = state["batches"]
