"""Parallel parsing of sources into Arrow tables that have one column type per role."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recloop.core.errors import UserError
from recloop.core.observability.console import log_info
from recloop.sparse.data.arrow_strings import InvalidCellError, get_string_buffers
from recloop.sparse.data.parallel_map import get_worker_count, ordered_map
from recloop.sparse.data.parsing.column_parsers import (
    ColumnParser,
    parse_dictionary_ids,
    parse_id_lists,
    parse_ids,
)
from recloop.sparse.data.parsing.column_roles import ColumnRoles
from recloop.sparse.data.parsing.datetime_parser import DatetimeParser, parse_sort_keys
from recloop.sparse.data.parsing.label_parser import LabelParser, LabelParsers
from recloop.sparse.data.parsing.number_parser import NumberParser, infer_decimal_mark
from recloop.sparse.data.parsing.speculation import Attempt, SpeculativeParser
from recloop.sparse.data.settings import DataSettings
from recloop.sparse.data.sources.base import Chunk, Source
from recloop.sparse.kernels.cpu.string_hash import hash_text

# Auxiliary output columns, whose source column may also be a feature. Normalized column names
# contain no spaces, so these cannot collide with one.
WEIGHT_COLUMN = "sample weight"
GROUP_COLUMN = "group id"
SORT_KEY_COLUMN = "sort key"
_MAX_MERGED_CHUNKS = 4
_MAX_MERGED_CELLS = 4_500_000


def create_feature_parsers(
    roles: ColumnRoles, settings: DataSettings, default_decimal: str | None
) -> dict[str, ColumnParser]:
    """Create a parser for each feature column. Parsers are stateful, and valid for one source."""
    parsers: dict[str, ColumnParser] = {}
    for name in roles.numeric:
        parsers[name] = NumberParser(settings.decimal, default_decimal)
    for name in roles.times:
        parsers[name] = DatetimeParser(settings.day_first, roles.day_first)
    for name in roles.categorical:
        parsers[name] = parse_dictionary_ids
    for name, separator in roles.lists.items():
        parsers[name] = functools.partial(parse_id_lists, separator=separator)
    return parsers


def _parse_labels(
    column: pa.Array, label_parser: LabelParser, number_parser: NumberParser
) -> NDArray[np.float32]:
    return label_parser(column, number_parser)


def _parse_weights(column: pa.Array, number_parser: NumberParser) -> NDArray[np.float64]:
    weights = number_parser(column)
    is_valid = (weights >= 0) & (weights < 1e30)
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise InvalidCellError(index, f"a weight must be in [0, 1e30), got {weights[index]}")
    return weights


def _hash_groups(column: pa.Array) -> NDArray[np.int64]:
    return hash_text(*get_string_buffers(parse_ids(column))).view(np.int64)


def _make_speculative(parser: ColumnParser) -> SpeculativeParser:
    if isinstance(parser, NumberParser | DatetimeParser):
        return SpeculativeParser(lambda column, parser_copy: parser_copy(column), parser)
    return SpeculativeParser(parser)


def _create_source_parsers(
    first_chunk: Chunk, roles: ColumnRoles, settings: DataSettings, label_parsers: LabelParsers
) -> dict[str, SpeculativeParser]:
    """Create a parser for each output column of one source."""
    default_decimal = infer_decimal_mark([first_chunk.columns[name] for name in roles.numeric])
    create_number_parser = functools.partial(NumberParser, settings.decimal, default_decimal)
    feature_parsers = create_feature_parsers(roles, settings, default_decimal)
    parsers = {name: _make_speculative(parser) for name, parser in feature_parsers.items()}
    for name, label_parser in label_parsers.items():
        parsers[name] = SpeculativeParser(_parse_labels, label_parser, create_number_parser())
    parsers[WEIGHT_COLUMN] = SpeculativeParser(_parse_weights, create_number_parser())
    parsers[GROUP_COLUMN] = SpeculativeParser(_hash_groups)
    datetime_parser = DatetimeParser(settings.day_first, roles.day_first)
    if settings.valid_by in roles.times:
        parsers[SORT_KEY_COLUMN] = _make_speculative(datetime_parser)
    else:
        parsers[SORT_KEY_COLUMN] = SpeculativeParser(parse_sort_keys, datetime_parser)
    return parsers


class _ParseTask:
    """Consecutive chunks of one source, which one worker thread parses.

    `parsers` and `source_columns` are keyed by output column.
    """

    def __init__(
        self,
        source: Source,
        chunks: Sequence[Chunk],
        parsers: Mapping[str, SpeculativeParser],
        source_columns: Mapping[str, str],
    ) -> None:
        self._source = source
        self._chunks = chunks
        self._parsers = parsers
        self._source_columns = source_columns
        self._merged_columns: dict[str, pa.DictionaryArray] = {}
        self._attempts: list[dict[str, Attempt]] = []

    def attempt_columns(self, mergeable_names: Collection[str]) -> None:
        """Parse speculatively. A mergeable column is stateless, and is parsed as one array."""
        if len(self._chunks) > 1:
            for name in mergeable_names:
                # On failure the column is parsed by chunk, which reports errors in serial order.
                with contextlib.suppress(InvalidCellError, pa.ArrowException):
                    column = pa.concat_arrays([chunk.columns[name] for chunk in self._chunks])
                    self._merged_columns[name] = parse_dictionary_ids(column)
        names = [name for name in self._source_columns if name not in self._merged_columns]
        self._attempts = [
            {name: self._attempt_column(chunk, name) for name in names} for chunk in self._chunks
        ]

    def _attempt_column(self, chunk: Chunk, name: str) -> Attempt:
        attempt = self._parsers[name].attempt_parse(chunk.columns[self._source_columns[name]])
        if isinstance(attempt.result, np.ndarray):
            return attempt._replace(result=pa.array(attempt.result))
        return attempt

    def commit_table(self) -> pa.Table:
        """Commit the attempts and return the parsed table. Must be called in task order.

        Raises:
            UserError: For the first invalid cell, ordered by chunk and then by column.
        """
        for chunk, attempts in zip(self._chunks, self._attempts, strict=True):
            self._commit_chunk(chunk, attempts)
        columns = self._merged_columns | {
            name: pa.chunked_array([attempts[name].result for attempts in self._attempts])
            for name in self._attempts[0]
        }
        names = list(self._source_columns)
        return pa.Table.from_arrays([columns[name] for name in names], names)

    def _commit_chunk(self, chunk: Chunk, attempts: dict[str, Attempt]) -> None:
        stale_names = [name for name in attempts if self._parsers[name].is_stale(attempts[name])]
        if stale_names:
            retries = ordered_map(functools.partial(self._attempt_column, chunk), stale_names)
            attempts.update(zip(stale_names, retries, strict=True))
        for name, attempt in attempts.items():
            result = attempt.result
            if isinstance(result, InvalidCellError):
                location = self._source.locate_row(int(chunk.row_indices[result.index]))
                source_column = self._source_columns[name]
                raise UserError(f"{self._source}, {location}, column {source_column!r}: {result}")
            if isinstance(result, Exception):
                raise result
            self._parsers[name].commit_state(attempt)


def parse_sources(
    sources: Sequence[Source],
    roles: ColumnRoles,
    settings: DataSettings,
    label_parsers: LabelParsers,
    auxiliary_columns: Mapping[str, str],
    *,
    merge_chunks: bool = False,
) -> Iterator[pa.Table]:
    """Yield tables of the parsed features, labels and auxiliary columns.

    Parsing is parallel, also across sources. Tables, errors and log messages are in serial order.

    Args:
        sources: Read in order.
        roles: The feature columns.
        settings: The decimal mark, the date order and `valid_by`.
        label_parsers: A parser for each label column. Their state is updated in place.
        auxiliary_columns: Maps `WEIGHT_COLUMN`, `GROUP_COLUMN` or `SORT_KEY_COLUMN` to its source
            column.
        merge_chunks: Yield several source chunks per table: fewer, larger arrays spend less time
            under the GIL. All but the categorical columns retain the source's chunk boundaries.

    Raises:
        UserError: If a source has no rows, or a cell is invalid.
    """
    source_columns = {name: name for name in (*roles.features, *label_parsers)}
    source_columns.update(auxiliary_columns)
    mergeable_names = [
        name for name in roles.categorical if name not in label_parsers and name not in roles.lists
    ]
    # With few threads the GIL is not the bottleneck, so merging would only cost memory.
    group_size = min(max(get_worker_count() // 4, 1), _MAX_MERGED_CHUNKS) if merge_chunks else 1

    def generate_tasks() -> Iterator[_ParseTask | str]:
        """Log messages pass through the same queue as tasks, which preserves their order."""
        for source in sources:
            parsers = None
            source_chunks = source.read_chunks(list(source_columns.values()))
            for chunks in _group_chunks(source_chunks, group_size):
                if parsers is None:
                    parsers = _create_source_parsers(chunks[0], roles, settings, label_parsers)
                yield _ParseTask(source, chunks, parsers, source_columns)
            if parsers is None:
                raise UserError(f"{source} has no rows")
            yield from source.get_log_messages()

    def run_task(task: _ParseTask | str) -> _ParseTask | str:
        if isinstance(task, _ParseTask):
            task.attempt_columns(mergeable_names)
        return task

    for task in ordered_map(run_task, generate_tasks()):
        if isinstance(task, _ParseTask):
            yield task.commit_table()
        else:
            log_info(task)


def _group_chunks(chunks: Iterable[Chunk], max_count: int) -> Iterator[list[Chunk]]:
    """Group consecutive chunks. An error from `chunks` is raised after the chunks before it."""
    group: list[Chunk] = []
    cell_count = 0
    try:
        for chunk in chunks:
            group.append(chunk)
            cell_count += len(chunk.row_indices) * len(chunk.columns)
            if len(group) == max_count or cell_count >= _MAX_MERGED_CELLS:
                yield group
                group = []
                cell_count = 0
    except Exception:
        if group:
            yield group
        raise
    if group:
        yield group
