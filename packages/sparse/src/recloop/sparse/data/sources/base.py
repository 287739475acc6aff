"""The interface that every input format implements."""

import abc
import difflib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recloop.core.errors import UserError
from recloop.sparse.data.settings import normalize_column_name
from recloop.sparse.data.sources.discovery import Input

_CELLS_PER_CHUNK = 2_500_000
_MIN_CHUNK_ROWS = 2048
_MAX_LISTED_COLUMNS = 12


class Chunk(NamedTuple):
    """Consecutive rows of a source, before parsing."""

    columns: dict[str, pa.Array]
    row_indices: NDArray[np.int64]
    """The zero-based index of each row in its source. Skipped rows leave gaps."""


class Source(abc.ABC):
    """One file or in-memory table. Hive partition keys are exposed as constant columns."""

    def __init__(self, source_input: Input, column_names: Iterable[str]) -> None:
        self.input = source_input
        self._file_columns = tuple(column_names)
        self._partition_values = {
            name: value
            for key, value in source_input.partition.items()
            if (name := normalize_column_name(key)) not in self._file_columns
        }
        self.column_names = (*self._file_columns, *self._partition_values)

    def __str__(self) -> str:
        return str(self.input)

    def has_column(self, name: str) -> bool:
        return name in self.column_names

    def require_columns(self, names: Iterable[str]) -> None:
        """Raise `UserError` if one of `names` is missing or ambiguous."""
        for name in names:
            if self.column_names.count(name) > 1:
                raise UserError(f"{self} has more than one column named {name!r}")
            if not self.has_column(name):
                raise UserError(f"{self} has no column {name!r}; {self._suggest_columns(name)}")

    def _suggest_columns(self, name: str) -> str:
        if matches := difflib.get_close_matches(name, self.column_names, n=1):
            return f"did you mean {matches[0]!r}?"
        listed = [repr(column[:30]) for column in self.column_names[:_MAX_LISTED_COLUMNS]]
        if len(self.column_names) > _MAX_LISTED_COLUMNS:
            listed.append("...")
        return f"its columns are {', '.join(listed)}"

    def read_chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """Yield non-empty chunks that contain at least the columns `names`."""
        self.require_columns(names)
        file_columns = [name for name in dict.fromkeys(names) if name not in self._partition_values]
        if not file_columns:  # one column is needed for the row count
            file_columns = list(self._file_columns[:1])
        chunk_rows = max(_CELLS_PER_CHUNK // max(len(self.column_names), 20), _MIN_CHUNK_ROWS)
        for chunk in self._read_columns(file_columns, chunk_rows):
            if row_count := len(chunk.row_indices):
                partition_columns = {
                    name: pa.repeat(value, row_count)
                    for name, value in self._partition_values.items()
                }
                yield Chunk(chunk.columns | partition_columns, chunk.row_indices)

    @abc.abstractmethod
    def _read_columns(self, names: list[str], chunk_rows: int) -> Iterator[Chunk]:
        """Yield at least the columns `names`, about `chunk_rows` rows at a time."""

    def locate_row(self, row_index: int) -> str:
        """Return the row's one-based location for an error message. May reread the file."""
        return f"row {row_index + 1}"

    def get_log_messages(self) -> list[str]:
        """Return the messages to log after the source has been read to its end."""
        return []


def create_chunks(names: Sequence[str], batches: Iterable[Sequence[pa.Array]]) -> Iterator[Chunk]:
    """Name the columns of `batches`, and index their rows consecutively."""
    start = 0
    for columns in batches:
        stop = start + len(columns[0])
        yield Chunk(dict(zip(names, columns, strict=True)), np.arange(start, stop))
        start = stop
