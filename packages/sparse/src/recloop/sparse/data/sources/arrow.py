"""Sources with typed columns: Parquet files and in-memory tables."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from recloop.core.errors import UserError
from recloop.sparse.data.settings import normalize_column_name
from recloop.sparse.data.sources.base import Chunk, Source, create_chunks
from recloop.sparse.data.sources.discovery import Input
from recloop.sparse.data.sources.table_conversion import normalize_array


class TableSource(Source):
    def __init__(self, source_input: Input) -> None:
        assert source_input.table is not None
        self._table = source_input.table
        super().__init__(source_input, map(normalize_column_name, self._table.column_names))

    def _read_columns(self, names: list[str], chunk_rows: int) -> Iterator[Chunk]:
        table = self._table.select([self.column_names.index(name) for name in names])
        slices = (table.slice(start, chunk_rows) for start in range(0, len(table), chunk_rows))
        batches = ([column.combine_chunks() for column in rows.columns] for rows in slices)
        return create_chunks(names, batches)


class ParquetSource(Source):
    def __init__(self, source_input: Input) -> None:
        self.input = source_input
        with self._open_file() as file:
            self._source_names = file.schema_arrow.names
        super().__init__(source_input, map(normalize_column_name, self._source_names))

    def _open_file(self) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(self.input.path, buffer_size=1 << 20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"cannot read {self} as Parquet: {error}") from None

    def _read_columns(self, names: list[str], chunk_rows: int) -> Iterator[Chunk]:
        source_names = [self._source_names[self.column_names.index(name)] for name in names]
        with self._open_file() as file:
            try:
                batches = (
                    [normalize_array(batch[name]) for name in source_names]
                    for batch in file.iter_batches(chunk_rows, columns=source_names)
                )
                yield from create_chunks(names, batches)
            except (pa.ArrowException, OSError) as error:
                raise UserError(f"cannot read {self} as Parquet: {error}") from None
