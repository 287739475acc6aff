"""Atomic writing of scores to a CSV or Parquet file."""

import contextlib
import csv
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray

from recloop.core.errors import UserError
from recloop.core.filesystem.atomic_write import write_file_atomically

type WriteScores = Callable[[NDArray[np.float32]], None]

_MAX_HEADER_LENGTH = 10_000


@contextlib.contextmanager
def open_prediction_writer(output_path: Path, labels: Sequence[str]) -> Iterator[WriteScores]:
    """Yield a function that appends scores of shape [N], or [N, L] for L labels.

    The column `score` holds the first label's scores. With several labels, each also has a column
    `score_LABEL`.

    Raises:
        UserError: If `output_path` has an unsupported suffix, or holds anything but scores.
    """
    suffix = output_path.suffix.lower()
    if suffix not in (".csv", ".parquet") or output_path.is_dir():
        raise UserError(f"the output must be a .csv or .parquet file, got {output_path}")
    is_multi_label = len(labels) > 1
    column_names = ["score"]
    if is_multi_label:
        column_names += [f"score_{label}" for label in labels]
    if output_path.exists() and _read_column_names(output_path) not in (
        [],
        ["score"],
        column_names,
    ):
        raise UserError(f"{output_path} is not a score file and will not be overwritten")
    schema = pa.schema(dict.fromkeys(column_names, pa.float32()))

    def write_scores(scores: NDArray[np.float32]) -> None:
        columns = [scores[:, 0], *scores.T] if is_multi_label else [scores]
        writer.write_table(pa.table(columns, schema))

    output_path.parent.mkdir(parents=True, exist_ok=True)
    with (
        write_file_atomically(output_path) as temporary_path,
        temporary_path.open("wb") as file,
        _create_table_writer(file, suffix, schema) as writer,
    ):
        yield write_scores


def _create_table_writer(
    file: BinaryIO, suffix: str, schema: pa.Schema
) -> pyarrow.parquet.ParquetWriter | pyarrow.csv.CSVWriter:
    if suffix == ".parquet":
        return pyarrow.parquet.ParquetWriter(file, schema)
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(schema.names)  # Arrow would quote every name
    file.write(header.getvalue().encode())
    options = pyarrow.csv.WriteOptions(include_header=False)
    return pyarrow.csv.CSVWriter(file, schema, write_options=options)


def _read_column_names(path: Path) -> list[str]:
    """Return the column names of a Parquet or CSV file. Only an empty file has none."""
    with contextlib.suppress(pa.ArrowException):
        return pyarrow.parquet.read_schema(path).names
    with path.open(encoding="utf-8", errors="replace") as file:
        header = file.readline(_MAX_HEADER_LENGTH)
    if not header:
        return []
    return next(csv.reader([header.strip()])) or [""]
