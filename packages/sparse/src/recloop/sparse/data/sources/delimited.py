"""Delimited text, read by DuckDB in strict mode with every column as a string."""

import contextlib
import csv
import itertools
from collections.abc import Iterator, Sequence

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recloop.core.errors import UserError
from recloop.sparse.data.arrow_strings import get_byte_lengths, trim_cells
from recloop.sparse.data.duckdb_connection import connect_duckdb, escape_path
from recloop.sparse.data.sources.base import Chunk, Source, create_chunks
from recloop.sparse.data.sources.dialect import Dialect, create_csv_reader
from recloop.sparse.data.sources.discovery import Input
from recloop.sparse.data.sources.text_io import open_text

_MAX_REJECTED_LINES = 100_000
_READ_ERRORS = (duckdb.Error, pa.ArrowException, OSError)

type _RejectedLine = tuple[int, str, str]  # line number, error type, text


def _find_empty_rows(columns: Sequence[pa.Array]) -> NDArray[np.int64]:
    candidates = np.arange(len(columns[0]))
    for column in columns:
        cells = column if len(candidates) == len(column) else column.take(candidates)
        candidates = candidates[get_byte_lengths(trim_cells(cells)) == 0]
        if len(candidates) == 0:
            break
    return candidates


def _fetch_rejected_lines(connection: duckdb.DuckDBPyConnection) -> list[_RejectedLine]:
    query = "SELECT line, error_type, csv_line FROM reject_errors ORDER BY line"
    return connection.execute(query).fetchall()


class DelimitedSource(Source):
    """A CSV, TSV or similar file.

    Spreadsheets export an empty row as separators only. Such a row is skipped if the file has
    `non_null_column`. Otherwise it may be an example with all values missing, and is retained.
    """

    def __init__(self, source_input: Input, dialect: Dialect, non_null_column: str | None) -> None:
        super().__init__(source_input, dialect.column_names)
        self._dialect = dialect
        self._non_null_column = non_null_column if non_null_column in dialect.column_names else None
        self._empty_row_count = 0

    def _read_columns(self, names: list[str], chunk_rows: int) -> Iterator[Chunk]:
        self._empty_row_count = 0
        if self._non_null_column is not None:
            # A row is empty only if all its cells are. The first column rules out most rows.
            unique_names = [
                name for name in self._file_columns if self._file_columns.count(name) == 1
            ]
            names = list(dict.fromkeys([self._non_null_column, *names, *unique_names]))
        column_indices = [self._file_columns.index(name) for name in names]
        for chunk in create_chunks(names, self._read_batches(column_indices, chunk_rows)):
            yield chunk if self._non_null_column is None else self._drop_empty_rows(chunk)

    def _drop_empty_rows(self, chunk: Chunk) -> Chunk:
        empty_rows = _find_empty_rows(list(chunk.columns.values()))
        if len(empty_rows) == 0:
            return chunk
        self._empty_row_count += len(empty_rows)
        retained_rows = np.delete(np.arange(len(chunk.row_indices)), empty_rows)
        columns = {name: column.take(retained_rows) for name, column in chunk.columns.items()}
        return Chunk(columns, chunk.row_indices[retained_rows])

    def get_log_messages(self) -> list[str]:
        messages = []
        if self._dialect.skip_rows:
            messages.append(f"{self}: skipped {self._dialect.skip_rows:,} row(s) above the table")
        if self._empty_row_count:
            messages.append(f"{self}: skipped {self._empty_row_count:,} empty row(s)")
        return messages

    def locate_row(self, row_index: int) -> str:
        dialect = self._dialect
        with open_text(self.input) as file:
            reader = create_csv_reader(file, dialect.separator)
            line_numbers = (
                reader.line_num
                for fields in itertools.islice(reader, dialect.skip_rows, None)
                if len(fields) >= len(dialect.column_names)
            )
            record_index = row_index + dialect.has_header
            try:
                line_number = next(itertools.islice(line_numbers, record_index, None))
            except (csv.Error, StopIteration):
                return super().locate_row(row_index)
        return f"line {line_number}, row {row_index + 1}"

    def _build_query(
        self, connection: duckdb.DuckDBPyConnection, column_indices: list[int], has_header: bool
    ) -> duckdb.DuckDBPyRelation:
        # Columns are named by index, so that no text from the file or the user becomes SQL. The
        # read is always parallel, since the serial reader silently stops at an unclosed quote.
        schema = ", ".join(f"c{index}: 'VARCHAR'" for index in range(len(self._file_columns)))
        query = f"""
            SELECT {", ".join(f"c{index}" for index in column_indices)}
            FROM read_csv($path, columns = {{{schema}}}, delim = $separator, skip = $skip,
                header = $header, quote = '"', escape = '"', comment = '', auto_detect = false,
                strict_mode = true, parallel = true, hive_partitioning = false,
                buffer_size = 8388608, store_rejects = true, rejects_limit = {_MAX_REJECTED_LINES})
        """
        parameters = {
            "path": escape_path(str(self.input)),
            "separator": self._dialect.separator,
            "skip": self._dialect.skip_rows,
            "header": has_header,
        }
        return connection.sql(query, params=parameters)

    def _read_batches(self, column_indices: list[int], chunk_rows: int) -> Iterator[list[pa.Array]]:
        try:
            if self._dialect.skip_rows:
                self._validate_first_row()
            yield from self._stream_with_serial_retry(column_indices, chunk_rows)
        except _READ_ERRORS as error:
            cause = str(error).splitlines()[0]
            if "invalid state" in cause:
                cause = "it has mixed line endings (LF, CRLF) or an unescaped quote"
            raise UserError(f"cannot read {self}: {cause}") from None

    def _stream_with_serial_retry(
        self, column_indices: list[int], chunk_rows: int
    ) -> Iterator[list[pa.Array]]:
        """Read in parallel. On failure, resume on one thread to report the file's first error.

        A failed parallel read discards its read-ahead batches, which may contain an invalid cell.
        One that reaches `_MAX_REJECTED_LINES` retains an arbitrary subset of the rejected lines.
        """
        yielded_rows = 0
        with contextlib.suppress(*_READ_ERRORS), connect_duckdb() as connection:
            query = self._build_query(connection, column_indices, self._dialect.has_header)
            for batch in query.to_arrow_reader(chunk_rows):
                yielded_rows += len(batch)
                yield batch.columns
            rejected_lines = _fetch_rejected_lines(connection)
            if len(rejected_lines) < _MAX_REJECTED_LINES:
                self._validate_rejected_lines(rejected_lines)
                return
        rows_to_skip = yielded_rows
        with connect_duckdb(thread_count=1) as connection:
            query = self._build_query(connection, column_indices, self._dialect.has_header)
            for batch in query.to_arrow_reader(chunk_rows):
                if rows_to_skip < len(batch):
                    yield batch.slice(rows_to_skip).columns
                rows_to_skip = max(rows_to_skip - len(batch), 0)
            self._validate_rejected_lines(_fetch_rejected_lines(connection))

    def _validate_first_row(self) -> None:
        """After an unescaped quote in a title row, DuckDB would silently skip data rows."""
        column_indices = list(range(len(self._file_columns)))
        with connect_duckdb() as connection:
            query = self._build_query(connection, column_indices, has_header=False)
            actual = [(cell or "").strip() for row in query.limit(1).fetchall() for cell in row]
        expected = [cell.strip() for cell in self._dialect.first_row]
        if actual != expected:
            raise UserError(f"{self}: cannot skip the lines above the table; remove them")

    def _validate_rejected_lines(self, rejected_lines: Sequence[_RejectedLine]) -> None:
        """Raise for the first line that has anything but whitespace and separators."""
        for line_number, error_type, text in rejected_lines:
            if not text.replace(self._dialect.separator, "").strip():
                continue
            cause = error_type.lower().replace("unquoted value", "an unescaped or unclosed quote")
            if "columns" in cause:
                cause += f" (expected {len(self._file_columns)}): {text.strip()[:80]!r}"
            raise UserError(f"{self}, line {line_number}: {cause}")
        if len(rejected_lines) >= _MAX_REJECTED_LINES:
            raise UserError(
                f"{self} has {_MAX_REJECTED_LINES:,} or more lines of only whitespace or "
                "separators; remove them"
            )
