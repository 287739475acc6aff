"""Temporary storage of batches of rows, written in parallel and read by batch or by column."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recloop.sparse.data.parallel_map import ordered_map

_WRITE_BUFFER_BYTES = 1 << 18


class BatchFiles:
    """Writes `batches`, one or more Arrow tables of one schema, to `directory`.

    There is one file per batch, since file systems serialize buffered writes to a file. Each column
    in it is an Arrow IPC stream, which can be read without the other columns' dictionaries. Reads
    are thread-safe, and preserve each column's chunk boundaries.
    """

    def __init__(self, directory: Path, batches: Iterable[pa.Table]) -> None:
        remaining = iter(batches)
        first = next(remaining)
        directory.mkdir()
        self._directory = directory
        self._names = first.schema.names
        self._schemas = [pa.schema([field]) for field in first.schema]
        indexed_batches = enumerate(itertools.chain([first], remaining))
        written = list(ordered_map(lambda item: self._write_batch(*item), indexed_batches))
        self.row_counts = [row_count for row_count, _ in written]
        self._offsets = np.array([offsets for _, offsets in written])

    def _get_path(self, batch_index: int) -> str:
        return f"{self._directory}/{batch_index}.arrows"

    def _write_batch(self, batch_index: int, batch: pa.Table) -> tuple[int, NDArray[np.int64]]:
        """Return the row count, and the offset of each column and of the end of the file."""
        offsets = [0]
        options = pa.ipc.IpcWriteOptions()
        raw_file = pa.OSFile(self._get_path(batch_index), "wb")
        with pa.BufferedOutputStream(raw_file, _WRITE_BUFFER_BYTES) as file:
            for index, schema in enumerate(self._schemas):
                with pa.ipc.new_stream(file, schema, options=options) as writer:
                    writer.write_table(batch.select([index]))
                offsets.append(file.tell())
        return batch.num_rows, np.array(offsets)

    def get_column_bytes(self, name: str) -> int:
        index = self._names.index(name)
        return int((self._offsets[:, index + 1] - self._offsets[:, index]).sum())

    def read_column(self, name: str) -> Iterator[pa.ChunkedArray]:
        """Yield the column of each batch."""
        index = self._names.index(name)
        for batch_index in range(len(self.row_counts)):
            yield from self._read_columns(batch_index, index, index + 1)

    def pop_batch(self, batch_index: int) -> pa.Table:
        """Read a batch and delete its file, so that its disk space and page cache are reused."""
        columns = self._read_columns(batch_index, 0, len(self._names))
        Path(self._get_path(batch_index)).unlink()
        return pa.Table.from_arrays(columns, self._names)

    def _read_columns(self, batch_index: int, start: int, stop: int) -> list[pa.ChunkedArray]:
        *offsets, end = self._offsets[batch_index, start : stop + 1].tolist()
        with pa.OSFile(self._get_path(batch_index)) as file:
            file.seek(offsets[0])
            buffer = file.read_buffer(end - offsets[0])
        return [
            pa.ipc.open_stream(buffer.slice(offset - offsets[0])).read_all().column(0)
            for offset in offsets
        ]
