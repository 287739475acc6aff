"""Expansion of paths, directories, globs and in-memory tables into a list of inputs."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import xxhash

from recloop.core.errors import UserError
from recloop.core.filesystem.checksums import compute_checksum
from recloop.sparse.data.sources.table_conversion import (
    ArrowStreamExportable,
    convert_to_arrow,
    is_table,
)

_NON_DATA_NAME = re.compile(r"[._].*|(readme|licen[sc]e)\b.*|.*\.(md|crc)", re.IGNORECASE)
_CHECKSUM_BLOCK_ROWS = 1 << 16


@dataclasses.dataclass(frozen=True, eq=False)
class Input:
    """One file or in-memory table. Exactly one of `path` and `table` is set."""

    path: Path | None = None
    table: pa.Table | None = None
    partition: dict[str, str] = dataclasses.field(default_factory=dict)
    """Hive partition values, from the file's `name=value` parent directories."""

    def __str__(self) -> str:
        return "the table" if self.path is None else str(self.path)

    def compute_checksum(self) -> str:
        """Return a checksum of the contents, independent of the path and of table chunking."""
        if self.path is not None:
            suffix = "".join(f"/{name}={value}" for name, value in self.partition.items())
            return compute_checksum(self.path) + suffix
        assert self.table is not None
        digest = xxhash.xxh3_128(str(self.table.schema.remove_metadata()).encode())
        for start in range(0, len(self.table), _CHECKSUM_BLOCK_ROWS):
            for column in self.table.slice(start, _CHECKSUM_BLOCK_ROWS).columns:
                values = pa.concat_arrays(column.chunks)
                digest.update(pa.record_batch({"": values}).serialize())
        return digest.hexdigest()


type Files = str | os.PathLike[str] | Input | ArrowStreamExportable | Iterable[Files]
"""A file, a directory, a glob, a pandas, Polars or Arrow table, or an iterable of these."""


def resolve_inputs(data: Files) -> list[Input]:
    """Expand `data` into files and tables. Directories and globs are in natural sort order.

    Raises:
        UserError: If `data` has an unsupported type, or a path has no readable data file.
    """
    if isinstance(data, Input):
        return [data]
    if is_table(data):
        return [Input(table=convert_to_arrow(data))]
    if isinstance(data, str | os.PathLike):
        return _expand_path(Path(data))
    if isinstance(data, dict | bytes) or not isinstance(data, Iterable):
        raise UserError(
            f"data must be paths or a pandas, Polars or Arrow table, got {type(data).__name__}"
        )
    return [source_input for item in data for source_input in resolve_inputs(item)]


def _sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort digit sequences by value, so that `day_2` precedes `day_10`."""

    def get_sort_key(path: Path) -> tuple[str, str]:
        return re.sub(r"\d+", lambda match: match[0].zfill(30), str(path)), str(path)

    return sorted(paths, key=get_sort_key)


def _expand_path(path: Path) -> list[Input]:
    if not path.exists():
        return _expand_glob(str(path))
    inputs = list(_walk_data_files(path, {}))
    if not inputs:
        raise UserError(f"{path} has no data files")
    return inputs


def _expand_glob(pattern: str) -> list[Input]:
    matches = _sort_naturally(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    matches = [match for match in matches if not _NON_DATA_NAME.fullmatch(match.name)]
    if not matches:
        reason = "matches no file" if "*" in pattern else "does not exist"
        raise UserError(f"{pattern} {reason}")
    # A recursive pattern can match both a directory and the files in it.
    inputs_by_path = {
        source_input.path: source_input
        for match in matches
        for source_input in _expand_path(match)
        if source_input.path is not None
    }
    return [inputs_by_path[path] for path in _sort_naturally(inputs_by_path)]


def _walk_data_files(path: Path, partition: dict[str, str]) -> Iterator[Input]:
    if not os.access(path, os.R_OK):
        raise UserError(f"no permission to read {path}")
    if path.is_file():
        yield Input(path, partition=partition)
        return
    if not path.is_dir():
        raise UserError(f"{path} is not a regular file or a directory")
    if (path / "run.json").exists():  # a run directory
        return
    for entry in _sort_naturally(path.iterdir()):
        if _NON_DATA_NAME.fullmatch(entry.name):
            continue
        name, equals_sign, value = map(unquote, entry.name.partition("="))
        if value == "__HIVE_DEFAULT_PARTITION__":
            value = ""
        is_partition = equals_sign and entry.is_dir()
        yield from _walk_data_files(entry, partition | {name: value} if is_partition else partition)
