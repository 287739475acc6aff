"""The view of the parsed training rows that fitting needs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import pyarrow as pa


class TrainingColumns(Protocol):
    """Parsed training rows, readable by column, repeatedly and from several threads."""

    @property
    def directory(self) -> Path:
        """A temporary directory for spill files."""

    @property
    def training_row_count(self) -> int: ...

    def read_training_column(self, name: str) -> Iterator[pa.Array]:
        """Yield the column in chunks, without the validation rows."""

    def get_column_bytes(self, name: str) -> int: ...
