"""Encoded rows, in memory or memory-mapped, in a row-major layout for fast random access."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recloop.core.errors import UserError
from recloop.core.filesystem.atomic_write import read_versioned_json
from recloop.sparse.kernels.cpu.gather_batch import gather_bags

FORMAT = "recloop-store"
VERSION = 2
MANIFEST_FILE = "store.json"
ARRAY_DTYPES = {
    "labels": "<f4",
    "numbers": "<f4",
    "single": "<i4",
    "list_ends": "<i8",
    "list_ids": "<i4",
    "weights": "<f4",
    "groups": "<i8",
}
_SAMPLE_ROWS = 4096
_TRANSPOSE_BLOCK_ROWS = 4096  # a block stays in the CPU cache


class Examples(NamedTuple):
    """A batch of B examples as NumPy arrays. `ids` and `offsets` are feature-major, like `Bags`."""

    numbers: NDArray[np.float32]
    """Dense features of shape [B, D]."""
    ids: NDArray[np.int64]
    offsets: NDArray[np.int64]
    """Shape [F * B + 1], for F sparse features."""
    labels: NDArray[np.float32]
    weights: NDArray[np.float32] | None = None
    groups: NDArray[np.int64] | None = None


@dataclasses.dataclass(frozen=True)
class Store:
    """N encoded rows. On disk, each field is the file `FIELD.bin`."""

    labels: NDArray[np.float32]
    """Shape [N], or [N, L] for several labels."""
    numbers: NDArray[np.float32]
    """Dense features of shape [N, D]."""
    single: NDArray[np.int32]
    """Embedding indices of the one-hot features, of shape [N, one-hot feature count]."""
    list_ends: NDArray[np.int64]
    """Offsets into `list_ids`, of shape [N * list feature count + 1], by row, then by feature."""
    list_ids: NDArray[np.int32]
    """The concatenated embedding indices of the list features."""
    weights: NDArray[np.float32] | None = None
    """Sample weights of shape [N]."""
    groups: NDArray[np.int64] | None = None
    """Hashed group ids of shape [N]."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def _list_feature_count(self) -> int:
        return (len(self.list_ends) - 1) // len(self)

    @classmethod
    def from_columns(
        cls,
        labels: NDArray[np.float32],
        dense_features: NDArray[np.float32],
        one_hot_columns: Sequence[NDArray[np.int32]],
        list_columns: Sequence[tuple[NDArray[np.integer], NDArray[np.int32]]],
    ) -> "Store":
        """Create a store from feature-major data.

        Args:
            labels: Shape [N] or [N, L].
            dense_features: Shape [N, D].
            one_hot_columns: Indices of shape [N] for each one-hot feature.
            list_columns: Lengths of shape [N], and concatenated indices, for each list feature.
        """
        row_count = len(labels)
        list_count = len(list_columns)
        all_lengths = np.array([lengths for lengths, _ in list_columns], np.int64)
        offsets = np.append(0, all_lengths.reshape(list_count, row_count).T.cumsum())
        list_ids = np.empty(offsets[-1], np.int32)
        for index, (lengths, ids) in enumerate(list_columns):
            shifts = offsets[index:-1:list_count] - (lengths.cumsum() - lengths)
            list_ids[np.arange(len(ids)) + shifts.repeat(lengths)] = ids

        one_hot_ids = np.empty((row_count, len(one_hot_columns)), np.int32)
        if one_hot_columns:
            for start in range(0, row_count, _TRANSPOSE_BLOCK_ROWS):
                rows = slice(start, start + _TRANSPOSE_BLOCK_ROWS)
                one_hot_ids[rows] = np.array([column[rows] for column in one_hot_columns]).T
        return cls(labels, dense_features, one_hot_ids, offsets, list_ids)

    def get_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays that are present, by field name."""
        return {name: array for name, array in vars(self).items() if array is not None}

    def filter_rows(self, mask: NDArray[np.bool_]) -> "Store":
        """Return a store of the rows where `mask`, of shape [N], is true."""
        lengths = np.diff(self.list_ends)
        list_mask = mask.repeat(self._list_feature_count)
        offsets = np.append(0, lengths[list_mask].cumsum())
        list_ids = self.list_ids[list_mask.repeat(lengths)]
        return self._create_subset(np.flatnonzero(mask), offsets, list_ids)

    def select_rows(self, rows: NDArray[np.int64]) -> "Store":
        """Return a store of `rows`, in that order.

        Raises:
            UserError: If a list offset is out of range.
        """
        list_count = self._list_feature_count
        list_indices = (rows[:, None] * list_count + np.arange(list_count)).ravel()
        starts = self.list_ends[list_indices]
        lengths = self.list_ends[list_indices + 1] - starts
        if ((starts < 0) | (lengths < 0) | (starts + lengths > len(self.list_ids))).any():
            raise UserError("the prepared store is corrupt; delete it")
        offsets = np.append(0, lengths.cumsum())
        positions = np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)
        return self._create_subset(rows, offsets, self.list_ids.take(positions))

    def _create_subset(
        self, rows: NDArray[np.int64], list_ends: NDArray[np.int64], list_ids: NDArray[np.int32]
    ) -> "Store":
        return Store(
            labels=self.labels.take(rows, axis=0),
            numbers=self.numbers.take(rows, axis=0),
            single=self.single.take(rows, axis=0),
            list_ends=list_ends,
            list_ids=list_ids,
            weights=None if self.weights is None else self.weights.take(rows),
            groups=None if self.groups is None else self.groups.take(rows),
        )

    def take(self, rows: NDArray[np.int64]) -> Examples:
        """Gather `rows`, of shape [B], into a batch.

        Raises:
            IndexError: If a row index is outside [0, N).
        """
        # These two steps bounds-check `rows`, which the kernel does not.
        labels = self.labels.take(rows, axis=0)
        if rows.min(initial=0) < 0:
            raise IndexError(f"rows must be in [0, {len(self)}), got {rows.min()}")
        ids, offsets = gather_bags(
            rows, self.single, self.list_ends, self.list_ids, self._list_feature_count
        )
        weights = None if self.weights is None else self.weights.take(rows)
        groups = None if self.groups is None else self.groups.take(rows)
        return Examples(self.numbers.take(rows, axis=0), ids, offsets, labels, weights, groups)

    def iterate_batches(self, batch_size: int) -> Iterator[Examples]:
        """Yield all rows in order. The last batch may be smaller."""
        for start in range(0, len(self), batch_size):
            yield self.take(np.arange(start, min(start + batch_size, len(self))))

    def estimate_pooling_factors(self) -> list[float]:
        """Estimate each sparse feature's pooling factor (mean bag length) from a sample of rows."""
        stride = -(-len(self) // _SAMPLE_ROWS)
        rows = np.arange(0, len(self), stride)
        feature_offsets = self.take(rows).offsets[:: len(rows)]
        return (np.diff(feature_offsets) / len(rows)).tolist()

    @classmethod
    def open(cls, directory: Path) -> "Store":
        """Memory-map the store in `directory`, read-only.

        Raises:
            UserError: If a file is missing or does not have the shape in the manifest.
        """
        shapes = read_versioned_json(directory / MANIFEST_FILE, FORMAT, VERSION)["shapes"]
        arrays = {}
        for name in ARRAY_DTYPES.keys() & shapes.keys():
            path = directory / f"{name}.bin"
            try:
                arrays[name] = _map_array(path, ARRAY_DTYPES[name], shapes[name])
            except (OSError, ValueError):
                raise UserError(
                    f"{path} is missing or corrupt; delete {directory.parent}"
                ) from None
        if not len(arrays["labels"]) == len(arrays["numbers"]) == len(arrays["single"]):
            raise UserError(
                f"{directory} is corrupt: its arrays differ in length; delete {directory.parent}"
            )
        return cls(**arrays)


def _map_array(path: Path, dtype: str, shape: Sequence[int]) -> NDArray[Any]:
    if 0 in shape:  # an empty file cannot be memory-mapped
        return np.zeros(0, dtype).reshape(shape)
    return np.asarray(np.memmap(path, dtype, "r")).reshape(shape)
