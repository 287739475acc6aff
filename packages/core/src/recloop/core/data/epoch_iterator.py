"""Resumable iteration over successive epochs of any iterable."""

import collections
import itertools
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING, cast

import torch
from torch.utils.data import DataLoader, IterableDataset

from recloop.core import compat, rng_state
from recloop.core.errors import UserError
from recloop.core.state_types import StateDict

if TYPE_CHECKING:
    from torch.distributed.checkpoint.stateful import Stateful

_NO_BATCH = object()


def get_length(data: object) -> int | None:
    """Return `len(data)`, or None if it has no length."""
    try:
        return len(cast(Sized, data))
    except TypeError:  # also raised by a DataLoader over an unsized dataset
        return None


def get_data_fingerprint(data: Iterable[object]) -> dict[str, int | None]:
    """Return the properties of `data` that a resume can compare without reading it."""
    if isinstance(data, DataLoader):
        return {"examples": get_length(data.dataset), "batch_size": data.batch_size}
    return {"batches": get_length(data)}


class EpochIterator:
    """Iterates over `data` epoch after epoch, with a position that can be checkpointed.

    Before each epoch it calls `set_epoch` on the data, and on a DataLoader's sampler and dataset.
    Data that has `state_dict` and `load_state_dict` resumes through them. Other data restarts from
    the RNG state at the start of its epoch, and the consumed batches are skipped.
    """

    def __init__(self, data: Iterable[object]) -> None:
        self.epoch = 0
        """The number of completed epochs."""
        self.data_wait_s = 0.0
        self.first_batch: object = None
        self._data = data
        self._stateful_data: Stateful | None = None
        if hasattr(data, "state_dict") and hasattr(data, "load_state_dict"):
            self._stateful_data = cast("Stateful", data)
        self._iterator: Iterator[object] | None = None
        self._consumed_count = 0
        self._prefetched_batch = _NO_BATCH
        self._epoch_start_rng: StateDict = {}
        self._saved_position: StateDict | None = None
        self._components: list[object] = [data]
        if isinstance(data, DataLoader):
            inner_sampler = getattr(data.batch_sampler, "sampler", None)
            self._components += [data.batch_sampler, data.sampler, inner_sampler, data.dataset]

    def next_batch(self) -> object:
        """Return the next batch. Call `check_epoch_end` between consecutive calls."""
        if self._prefetched_batch is _NO_BATCH and not self._prefetch_batch():
            if self.epoch == 0:
                raise UserError("The training data has no batches.")
            raise UserError(
                f"The training data yielded no batches in epoch {self.epoch + 1}. An iterator can "
                "be consumed only once: pass a re-iterable object, or reduce steps or epochs."
            )
        batch = self._prefetched_batch
        self._prefetched_batch = _NO_BATCH
        self._saved_position = None
        self._consumed_count += 1
        if self.first_batch is None:
            self.first_batch = batch
        return batch

    def check_epoch_end(self, *, save_position: bool = False) -> bool:
        """Prefetch one batch. If there is none, advance `epoch` and return True.

        Args:
            save_position: Make `state_dict` return the position before the prefetched batch.
        """
        if self._consumed_count == 0:
            return False
        position = self.state_dict() if save_position else None
        if self._prefetch_batch():
            self._saved_position = position
            return False
        self.epoch += 1
        self._consumed_count = 0
        self._iterator = None
        return True

    def _prefetch_batch(self) -> bool:
        start_time_s = time.perf_counter()
        iterator = self._begin_epoch() if self._iterator is None else self._iterator
        self._prefetched_batch = next(iterator, _NO_BATCH)
        self.data_wait_s += time.perf_counter() - start_time_s
        return self._prefetched_batch is not _NO_BATCH

    def _begin_epoch(self, data_state: StateDict | None = None) -> Iterator[object]:
        self._epoch_start_rng = self._get_rng_state()
        for component in self._components:
            if hasattr(component, "set_epoch"):
                component.set_epoch(self.epoch)
        if data_state is not None:
            cast("Stateful", self._data).load_state_dict(data_state)
        self._source_iterator = iter(self._data)
        # `chain` never calls an exhausted iterator again, which might restart it.
        self._iterator = itertools.chain(self._source_iterator)
        return self._iterator

    def _get_generators(self) -> list[torch.Generator]:
        candidates = (getattr(component, "generator", None) for component in self._components)
        return [generator for generator in candidates if isinstance(generator, torch.Generator)]

    def _get_rng_state(self) -> StateDict:
        generator_states = [generator.get_state() for generator in self._get_generators()]
        return {"global": rng_state.get_rng_state(), "generators": generator_states}

    def _set_rng_state(self, state: StateDict) -> None:
        rng_state.set_rng_state(state["global"])
        for generator, saved in zip(self._get_generators(), state["generators"], strict=True):
            generator.set_state(saved)

    def state_dict(self) -> StateDict:
        """Return the position and RNG state after training on the last consumed batch."""
        if self._saved_position is not None:
            return self._saved_position
        if self._stateful_data is not None and self._iterator is None:
            self._begin_epoch()  # loaders interpret the state of an exhausted epoch differently
        is_in_epoch = self._iterator is not None
        return {
            "epoch": self.epoch,
            "batches": self._consumed_count,
            "epoch_start": self._epoch_start_rng if is_in_epoch else None,
            "data": None if self._stateful_data is None else self._stateful_data.state_dict(),
            "random": rng_state.get_rng_state(),
            "generators": [] if is_in_epoch else self._get_rng_state()["generators"],
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.epoch = state["epoch"]
        self._consumed_count = state["batches"]
        if self.epoch and self._stateful_data is None:
            self._replay_completed_epochs()
        if state["epoch_start"] is None:
            self._set_rng_state({"global": state["random"], "generators": state["generators"]})
            return
        self._set_rng_state(state["epoch_start"])
        self._begin_epoch(state["data"])
        if state["data"] is None:
            self._skip_batches(self._consumed_count)
        rng_state.set_rng_state(state["random"])

    def _get_map_style_loader(self) -> DataLoader[object] | None:
        data = self._data
        if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
            return data
        return None

    def _replay_completed_epochs(self) -> None:
        """Advance data without `set_epoch`, which may count epochs or have a private RNG."""
        data = self._data
        if getattr(data, "persistent_workers", False):
            iter(data)  # starting the workers draws a seed, which happens only in epoch 0
        if any(hasattr(component, "set_epoch") for component in self._components):
            return
        if (loader := self._get_map_style_loader()) is not None:
            data = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        for _ in range(self.epoch):
            collections.deque(data, maxlen=0)

    def _skip_batches(self, batch_count: int) -> None:
        iterator = self._source_iterator
        loader = self._get_map_style_loader()
        if loader is not None and loader.num_workers == 0:
            iterator = compat.get_sampler_iterator(iterator)  # skips indices without loading
        skipped_count = sum(1 for _ in itertools.islice(iterator, batch_count))
        if skipped_count < batch_count:
            raise UserError(
                f"Cannot resume after batch {batch_count} of the epoch: "
                f"the training data has only {skipped_count} batches."
            )
