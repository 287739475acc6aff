"""Left joins that add the columns of an attribute table to every row."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recloop.core.errors import UserError
from recloop.sparse.data.arrow_strings import InvalidCellError, get_byte_lengths
from recloop.sparse.data.features.encoders import OOV_INDEX, IdFeature
from recloop.sparse.data.parallel_map import ordered_map
from recloop.sparse.data.parsing.column_parsers import parse_ids
from recloop.sparse.data.settings import DataSettings, JoinSettings
from recloop.sparse.data.sources.base import Chunk, Source
from recloop.sparse.data.sources.discovery import Input
from recloop.sparse.data.sources.format_detection import open_source


@dataclasses.dataclass(frozen=True, eq=False)
class Join:
    """An in-memory attribute table with unique keys."""

    key: str
    """The name of the key column in the data that the attributes are added to."""
    key_values: pa.StringArray
    attributes: dict[str, pa.Array]
    """Unparsed columns, aligned with `key_values`."""
    source_names: dict[str, str]
    """Maps each attribute to its name in the file. A name collision adds the prefix `KEY.`."""

    @classmethod
    def from_inputs(
        cls, inputs: Sequence[Input], settings: JoinSettings, reserved_names: Collection[str]
    ) -> "Join":
        """Read an attribute table. `reserved_names` are the columns that the data already has.

        Raises:
            UserError: If the table has no attributes, or has conflicting rows for one key.
        """
        file_key = settings.file_key or settings.key
        read_settings = DataSettings(label=file_key, columns=settings.columns)
        sources = [open_source(source_input, read_settings, [file_key]) for source_input in inputs]
        names = [name for name in sources[0].column_names if name and name != file_key]
        chunks = [
            chunk.columns for source in sources for chunk in source.read_chunks([file_key, *names])
        ]
        if not chunks or not names:
            raise UserError(f"{sources[0]} has no attributes to join")
        try:
            columns = {name: pa.concat_arrays([chunk[name] for chunk in chunks]) for name in names}
            keys = pa.concat_arrays([parse_ids(chunk[file_key]) for chunk in chunks])
        except (pa.ArrowException, InvalidCellError) as error:
            raise UserError(f"cannot join {sources[0]}: {error}") from None
        rows = _deduplicate_keys(keys, columns.values(), file_key, str(sources[0]))
        source_names = {
            f"{settings.key}.{name}" if name in reserved_names else name: name for name in names
        }
        attributes = {name: columns[source_names[name]].take(rows) for name in source_names}
        return cls(settings.key, keys.take(rows), attributes, source_names)

    def select_attributes(self, names: Collection[str]) -> "Join":
        """Return a join with only the attributes in `names`."""
        attributes = {name: column for name, column in self.attributes.items() if name in names}
        source_names = {name: self.source_names[name] for name in attributes}
        return Join(self.key, self.key_values, attributes, source_names)

    def reload_attributes(self, inputs: Sequence[Input], settings: JoinSettings) -> "Join":
        """Return a join with the same attributes, read from `inputs`."""
        reloaded = Join.from_inputs(inputs, settings, reserved_names=())
        if missing_names := set(self.source_names.values()) - set(reloaded.attributes):
            raise UserError(f"{inputs[0]} has no column {min(missing_names)!r}")
        attributes = {
            name: reloaded.attributes[source_name]
            for name, source_name in self.source_names.items()
        }
        return Join(self.key, reloaded.key_values, attributes, self.source_names)

    @functools.cached_property
    def key_encoder(self) -> IdFeature:
        """Maps `key_values[i]` to `i + 1`, and any other key to `OOV_INDEX`."""
        return IdFeature(self.key, self.key_values)


def _deduplicate_keys(
    keys: pa.StringArray, columns: Collection[pa.Array], key_name: str, source_name: str
) -> NDArray[np.int64]:
    """Return the first row of each non-blank key. All rows of one key must be identical."""
    codes = pc.dictionary_encode(keys).indices.to_numpy()
    _, first_rows = np.unique(codes, return_index=True)
    has_key = get_byte_lengths(keys) > 0
    duplicate_rows = np.flatnonzero((first_rows[codes] != np.arange(len(keys))) & has_key)
    for column in columns:
        duplicates = column.take(duplicate_rows).to_pylist()
        originals = column.take(first_rows[codes[duplicate_rows]]).to_pylist()
        for row, duplicate, original in zip(duplicate_rows, duplicates, originals, strict=True):
            if repr(duplicate) != repr(original):  # unlike `!=`, treats NaN as equal to NaN
                key = keys[int(row)].as_py()
                raise UserError(
                    f"cannot join {source_name}: it has conflicting rows for {key_name} {key!r}"
                )
    return first_rows[has_key[first_rows]]


def read_joins(
    join_inputs: Sequence[Sequence[Input]], settings: DataSettings, source: Source
) -> tuple[Join, ...]:
    """Read the attribute table of each of `settings.join`, for a join with `source`."""
    joins = []
    reserved_names = list(source.column_names)
    for inputs, join_settings in zip(join_inputs, settings.join, strict=True):
        join = Join.from_inputs(inputs, join_settings, reserved_names)
        joins.append(join)
        reserved_names.extend(join.attributes)
    return tuple(joins)


class JoinedSource(Source):
    """A source with the attributes of `join` added. Its existing columns take precedence.

    With `require_match`, reading raises `UserError` if no row's key is in the attribute table.
    """

    def __init__(self, source: Source, join: Join, *, require_match: bool) -> None:
        self._source = source
        self._join = join
        self._require_match = require_match
        self._added_columns = [name for name in join.attributes if not source.has_column(name)]
        self._row_count = 0
        self._unmatched_count = 0
        self.input = source.input
        self.column_names = (*source.column_names, *self._added_columns)
        if self._added_columns:
            source.require_columns([join.key])

    def has_column(self, name: str) -> bool:
        return name in self._added_columns or self._source.has_column(name)

    def read_chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        self.require_columns(names)
        return self._read_columns(list(names), chunk_rows=0)  # the inner source sets the size

    def _read_columns(self, names: list[str], chunk_rows: int) -> Iterator[Chunk]:
        self._row_count = 0
        self._unmatched_count = 0
        attribute_names = [name for name in names if name in self._added_columns]
        if not attribute_names:
            yield from self._source.read_chunks(names)
            return
        join = self._join

        def add_attributes(chunk: Chunk) -> tuple[Chunk, int]:
            try:
                codes = join.key_encoder.encode(parse_ids(chunk.columns[join.key]))
            except InvalidCellError as error:
                raise UserError(f"{self}, column {join.key!r}: {error}") from None
            indices = pa.array(codes - 1, mask=codes == OOV_INDEX)
            for name in attribute_names:
                chunk.columns[name] = join.attributes[name].take(indices)
            return chunk, indices.null_count

        join.key_encoder.build_index()
        source_columns = [name for name in names if name not in attribute_names]
        chunks = self._source.read_chunks([*source_columns, join.key])
        for chunk, unmatched_count in ordered_map(add_attributes, chunks):
            self._row_count += len(chunk.row_indices)
            self._unmatched_count += unmatched_count
            yield chunk
        if self._require_match and 0 < self._row_count == self._unmatched_count:
            example = join.key_values[0].as_py() if len(join.key_values) else ""
            raise UserError(
                f"no {join.key!r} of {self} is in the joined table, whose keys are like {example!r}"
            )

    def locate_row(self, row_index: int) -> str:
        return self._source.locate_row(row_index)

    def get_log_messages(self) -> list[str]:
        messages = self._source.get_log_messages()
        if self._unmatched_count:
            messages.append(
                f"{self}: {self._unmatched_count:,} of {self._row_count:,} rows have no match for "
                f"{self._join.key!r} in the joined table; their attributes are missing values"
            )
        return messages


def apply_joins(source: Source, joins: Sequence[Join], *, require_match: bool = False) -> Source:
    """Apply `joins` in order, so that one may use an attribute of an earlier one as its key."""
    for join in joins:
        source = JoinedSource(source, join, require_match=require_match)
    return source
