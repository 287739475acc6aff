"""Detection of the separator and the header row of delimited text.

Unlike a general CSV sniffer, it knows some of the column names, which resolves most ambiguities.
"""

import collections
import contextlib
import csv
import io
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from recloop.core.errors import UserError
from recloop.sparse.data.settings import DataSettings, normalize_column_name
from recloop.sparse.data.sources.discovery import Input

_STANDARD_SEPARATORS = (",", "\t", ";", "|", "::", " ")
_UNIT_SEPARATOR = "\x1f"
_SAMPLE_ROWS = 100
_MAX_TITLE_ROWS = 30


class Dialect(NamedTuple):
    separator: str
    column_names: tuple[str, ...]
    skip_rows: int
    """The number of title and blank rows above the table."""
    first_row: list[str]
    """The raw fields of the header, or of the first data row if there is no header."""
    has_header: bool


class CsvReader(Protocol):
    @property
    def line_num(self) -> int: ...

    def __iter__(self) -> Iterator[list[str]]: ...


class _Row(NamedTuple):
    row_index: int
    fields: list[str]


class _HeaderScore(NamedTuple):
    """Compared lexicographically."""

    has_match: bool
    has_typical_field_count: bool
    match_count: int
    field_count: int


def create_csv_reader(lines: Iterable[str], separator: str) -> CsvReader:
    delimiter = separator
    if len(separator) > 1:  # the csv module supports only single-character delimiters
        delimiter = _UNIT_SEPARATOR
        lines = (line.replace(separator, delimiter) for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")


def _parse_sample_rows(sample: str, separator: str) -> list[_Row]:
    """Return the first non-blank rows."""
    lines = itertools.islice(io.StringIO(sample, newline=""), 10 * _SAMPLE_ROWS)
    rows = []
    # If this separator is selected, the strict read reports the error.
    with contextlib.suppress(csv.Error):
        for row_index, fields in enumerate(create_csv_reader(lines, separator)):
            if any(field.strip() for field in fields):
                rows.append(_Row(row_index, fields))
            if len(rows) == _SAMPLE_ROWS:
                break
    return rows


def _score_header(rows: list[_Row], index: int, expected_columns: Collection[str]) -> _HeaderScore:
    field_count = len(rows[index].fields)
    names = {normalize_column_name(field) for field in rows[index].fields}
    match_count = len(names.intersection(expected_columns))
    data_rows = rows[index + 1 :]
    consistent_count = sum(len(row.fields) == field_count for row in data_rows)
    is_typical = bool(data_rows) and field_count > 1 and 2 * consistent_count >= len(data_rows)
    return _HeaderScore(match_count > 0, is_typical, match_count, field_count)


def _detect_header(
    rows_by_separator: Mapping[str, list[_Row]], expected_columns: Collection[str]
) -> tuple[Dialect, int]:
    """Return the most likely dialect with a header, and the number of expected columns in it."""
    scores = {
        (separator, index): _score_header(rows, index, expected_columns)
        for separator, rows in rows_by_separator.items()
        for index in range(min(len(rows), _MAX_TITLE_ROWS))
    }
    separator, index = max(scores, key=scores.__getitem__)
    score = scores[separator, index]
    rows = rows_by_separator[separator]
    header = rows[index]
    if score.match_count == 1 and score.field_count > 2:
        # A single match may be a cell value, so prefer an earlier row without blank fields.
        for row in rows[:index]:
            if len(row.fields) == score.field_count and all(row.fields[1:]):
                header = row
                break
    names = tuple(map(normalize_column_name, header.fields))
    dialect = Dialect(separator, names, header.row_index, header.fields, has_header=True)
    return dialect, score.match_count


def _is_title_row(row: _Row, field_count: int) -> bool:
    first, *others = (field.strip() for field in row.fields)
    return len(row.fields) < field_count and not any(others) and any(map(str.isalpha, first))


def _detect_headerless_dialect(
    source_input: Input, rows_by_separator: Mapping[str, list[_Row]], settings: DataSettings
) -> Dialect:
    # A file for prediction may omit the label columns.
    feature_columns = tuple(name for name in settings.columns if name not in settings.labels)
    names_by_field_count = {len(names): names for names in (feature_columns, settings.columns)}
    row_counts = collections.Counter(
        (separator, len(row.fields))
        for separator, rows in rows_by_separator.items()
        for row in rows
    )
    candidates = [
        (separator, field_count)
        for (separator, field_count), row_count in row_counts.items()
        if field_count in names_by_field_count
        and 2 * row_count >= len(rows_by_separator[separator])
    ]
    if not candidates:
        _, field_count = max(row_counts, key=lambda key: (key[1] > 1, row_counts[key]))
        raise UserError(
            f"{source_input} has {field_count} fields in a row, not {len(settings.columns)} "
            "as in data.columns"
        )
    separator, field_count = max(candidates, key=lambda key: (key[1] > 1, row_counts[key], key[1]))
    rows = rows_by_separator[separator]
    title_rows = list(itertools.takewhile(lambda row: _is_title_row(row, field_count), rows))
    first_row = rows[len(title_rows)]
    skip_rows = first_row.row_index if title_rows else 0
    names = names_by_field_count[field_count]
    return Dialect(separator, names, skip_rows, first_row.fields, has_header=False)


def detect_dialect(
    source_input: Input,
    sample: str,
    settings: DataSettings,
    expected_columns: Sequence[str],
    *,
    allow_other_separators: bool,
) -> Dialect:
    """Detect the dialect from `sample`, the start of the file. See `open_source`."""
    separators: tuple[str, ...]
    if not settings.separator:
        separators = _STANDARD_SEPARATORS
    elif allow_other_separators:
        separators = (settings.separator, *_STANDARD_SEPARATORS)
    else:
        separators = (settings.separator,)
    if not sample.strip(" \r\n" + "".join(separators)):
        raise UserError(f"{source_input} is empty")
    rows_by_separator = {
        separator: _parse_sample_rows(sample, separator) for separator in separators
    }
    if not any(rows_by_separator.values()):
        raise UserError(f"{source_input} starts with a field too long to be a header")
    dialect, match_count = _detect_header(rows_by_separator, settings.columns or expected_columns)
    if settings.columns and 2 * match_count <= len(settings.columns):
        return _detect_headerless_dialect(source_input, rows_by_separator, settings)
    return dialect
