"""JSON Lines. Values are read as strings, so that large integer ids lose no precision."""

import contextlib
import json
from collections.abc import Iterator

import duckdb
import pyarrow as pa

from recloop.core.errors import UserError
from recloop.sparse.data.duckdb_connection import connect_duckdb, escape_path
from recloop.sparse.data.settings import normalize_column_name
from recloop.sparse.data.sources.base import Chunk, Source, create_chunks
from recloop.sparse.data.sources.discovery import Input
from recloop.sparse.data.sources.text_io import locate_line, open_text

_READ_OBJECTS = "read_ndjson_objects($path, hive_partitioning = false)"
_MAX_KEYS = 5000


def _to_json_pointer(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")


class JsonLinesSource(Source):
    """A key that is absent from a line is null in that row. Opening scans the file for its keys."""

    def __init__(self, source_input: Input) -> None:
        self.input = source_input
        self._escaped_path = escape_path(str(source_input))
        query = f"""
            SELECT key, bool_or(type = 'ARRAY'), bool_or(type = 'OBJECT')
            FROM (SELECT unnest(json_keys(json)) AS key, unnest(json_type(json, '$.*')) AS type
                FROM {_READ_OBJECTS}
                WHERE json_type(json) = 'OBJECT' OR error('a line is not an object'))
            GROUP BY key ORDER BY key LIMIT {_MAX_KEYS + 1}
        """
        with self._open_connection() as connection:
            keys = connection.execute(query, {"path": self._escaped_path}).fetchall()
        if len(keys) > _MAX_KEYS:
            raise UserError(f"{source_input} has more than {_MAX_KEYS:,} distinct keys")
        self._keys_by_column: dict[str, list[str]] = {}
        self._list_columns: set[str] = set()
        self._struct_columns: set[str] = set()
        for key, has_array, has_object in keys:
            name = normalize_column_name(key)
            self._keys_by_column.setdefault(name, []).append(key)
            if has_array:
                self._list_columns.add(name)
            if has_object:
                self._struct_columns.add(name)
        super().__init__(source_input, self._keys_by_column)

    @contextlib.contextmanager
    def _open_connection(self) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            with connect_duckdb() as connection:
                yield connection
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            message = self._describe_first_invalid_line() or f"cannot read {self}: {error}"
            raise UserError(message) from None

    def _describe_first_invalid_line(self) -> str | None:
        with open_text(self.input) as file:
            for line_number, line in enumerate(file, 1):
                try:
                    if line.strip() and not isinstance(json.loads(line), dict):
                        return f"{self}, line {line_number}: not a JSON object"
                except json.JSONDecodeError as error:
                    return f"{self}, line {line_number}: invalid JSON ({error.msg})"
        return None

    def _read_columns(self, names: list[str], chunk_rows: int) -> Iterator[Chunk]:
        # Keys are bound as a parameter and referenced by position, so that none becomes SQL.
        pointers: list[str] = []
        expressions = []
        for column_index, name in enumerate(names):
            cells = []
            for key in self._keys_by_column[name]:
                pointers.append(_to_json_pointer(key))
                cells.append(f"cells[{len(pointers)}]")
            cell = f"coalesce({', '.join(cells)})"
            if name in self._struct_columns:  # role inference excludes a struct column
                cell = f"{{'text': {cell}}}"
            elif name in self._list_columns:
                items = f"json_extract_string(try_cast({cell} AS JSON), '$[*]')"
                cell = f"CASE WHEN starts_with({cell}, '[') THEN {items} ELSE [{cell}] END"
            expressions.append(f"{cell} AS c{column_index}")
        query = f"""
            SELECT {", ".join(expressions)}
            FROM (SELECT json_extract_string(json, $pointers) AS cells FROM {_READ_OBJECTS})
        """
        parameters = {"path": self._escaped_path, "pointers": pointers}
        with self._open_connection() as connection:
            reader = connection.sql(query, params=parameters).to_arrow_reader(chunk_rows)
            yield from create_chunks(names, (batch.columns for batch in reader))

    def locate_row(self, row_index: int) -> str:
        return locate_line(self.input, row_index, str.strip)
