"""Parsed rows staged on disk, so that text is parsed once and then fitted column by column."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recloop.sparse.data.dataset.batch_files import BatchFiles
from recloop.sparse.data.dataset.validation_split import select_latest_rows, select_random_rows
from recloop.sparse.data.parsing.record_batches import SORT_KEY_COLUMN
from recloop.sparse.data.settings import DataSettings


class StagedDataset:
    """Writes `batches` to `directory`, and splits them into training and validation rows.

    Implements `TrainingColumns`.
    """

    def __init__(
        self, directory: Path, batches: Iterable[pa.Table], settings: DataSettings, seed: int
    ) -> None:
        self.directory = directory
        self.files = BatchFiles(directory, batches)
        validation_rows = self._select_validation_rows(settings, seed)
        self.validation_row_count = len(validation_rows)
        self.training_row_count = sum(self.files.row_counts) - len(validation_rows)
        self._validation_rows_by_batch = []
        for start, stop in itertools.pairwise(np.cumsum([0, *self.files.row_counts])):
            first, last = validation_rows.searchsorted([start, stop])
            self._validation_rows_by_batch.append(validation_rows[first:last] - start)

    def _select_validation_rows(self, settings: DataSettings, seed: int) -> NDArray[np.int64]:
        row_count = sum(self.files.row_counts)
        count = 0
        if settings.valid_share:
            requested_count = max(round(settings.valid_share * row_count), 1)
            count = min(requested_count, settings.valid_max_rows, row_count - 1)
        if count and settings.valid_by is not None:
            return select_latest_rows(count, settings.valid_by, self._read_sort_keys)
        return select_random_rows(count, row_count, seed)

    def _read_sort_keys(self) -> Iterator[NDArray[np.float64]]:
        for column in self.files.read_column(SORT_KEY_COLUMN):
            for chunk in column.chunks:
                yield chunk.to_numpy()

    def get_training_mask(self, batch_index: int) -> NDArray[np.bool_]:
        mask = np.ones(self.files.row_counts[batch_index], bool)
        mask[self._validation_rows_by_batch[batch_index]] = False
        return mask

    def read_training_column(self, name: str) -> Iterator[pa.Array]:
        """Yield each chunk of the column, without its validation rows."""
        for batch_index, column in enumerate(self.files.read_column(name)):
            if len(self._validation_rows_by_batch[batch_index]) == 0:
                yield from column.chunks
                continue
            mask = self.get_training_mask(batch_index)
            start = 0
            for chunk in column.chunks:
                yield chunk.filter(mask[start : start + len(chunk)])
                start += len(chunk)

    def get_column_bytes(self, name: str) -> int:
        return self.files.get_column_bytes(name)
