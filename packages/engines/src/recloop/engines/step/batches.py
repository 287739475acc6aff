"""Batch size inference, device transfer and splitting for nested batches."""

import collections
import itertools
from collections.abc import Sized

import torch
from torch import Tensor

from recloop.core.device.transfer import copy_to_device
from recloop.core.errors import UserError
from recloop.engines.tree_map import ARRAY_TYPES, map_leaves


class UnsplittableError(UserError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"cannot split the batch: {reason}. Pass a split function to Engines")


def move_batch[T](batch: T, device: torch.device) -> T:
    """Return new containers, with every leaf that has a `to` method moved to `device`."""

    def move_leaf(leaf: object) -> object:
        if isinstance(leaf, Tensor) and device.type == "cuda":
            return copy_to_device([leaf], device)[0]
        to_device = getattr(leaf, "to", None)
        return to_device(device) if callable(to_device) else leaf

    return map_leaves(move_leaf, batch)


def _get_row_count(leaf: object) -> int | None:
    if isinstance(leaf, ARRAY_TYPES):
        return len(leaf) if leaf.ndim else None
    return len(leaf) if isinstance(leaf, list | tuple) else None


def _find_batch_size_candidates(batch: object) -> list[int]:
    """Return the arrays' common length or, if they have none, the most frequent leaf lengths."""
    array_lengths: list[int] = []
    list_lengths: list[int] = []

    def record_length(leaf: object) -> None:
        row_count = _get_row_count(leaf)
        if row_count is not None:
            lengths = array_lengths if isinstance(leaf, ARRAY_TYPES) else list_lengths
            lengths.append(row_count)

    map_leaves(record_length, batch, columns_are_leaves=True)
    if len(set(array_lengths)) == 1:
        return array_lengths[:1]
    frequencies = collections.Counter(array_lengths + list_lengths)
    max_frequency = max(frequencies.values(), default=0)
    return [length for length, frequency in frequencies.items() if frequency == max_frequency]


def infer_batch_size(batch: object) -> int:
    """Return the most frequent leaf length, falling back to `len(batch)` and then to 1."""
    if candidates := _find_batch_size_candidates(batch):
        return candidates[0]
    return len(batch) if isinstance(batch, Sized) else 1


def split_batch[T](batch: T, micro_batch_count: int) -> list[T]:
    """Split `batch` along dimension 0 into at most `micro_batch_count` micro-batches.

    A leaf whose length is not the batch size is passed unchanged to every micro-batch.

    Raises:
        UnsplittableError: If the batch size is ambiguous.
    """
    candidates = _find_batch_size_candidates(batch)
    if not candidates:
        raise UnsplittableError("no leaf has a batch dimension")
    if len(candidates) > 1:
        raise UnsplittableError(f"the leaf lengths {candidates} are equally frequent")
    batch_size = candidates[0]
    split_count = max(min(micro_batch_count, batch_size), 1)
    offsets = [-(-batch_size * index // split_count) for index in range(split_count + 1)]

    def slice_rows(start: int, stop: int) -> T:
        return map_leaves(
            lambda leaf: leaf[start:stop] if _get_row_count(leaf) == batch_size else leaf,
            batch,
            columns_are_leaves=True,
        )

    return [slice_rows(start, stop) for start, stop in itertools.pairwise(offsets)]
