"""The fitted features of a run, which encode any later input as the training data was encoded."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from recloop.core.errors import UserError
from recloop.core.filesystem.atomic_write import (
    read_versioned_json,
    write_file_atomically,
    write_json,
)
from recloop.core.filesystem.checksums import compute_checksum, verify_checksum
from recloop.core.observability.console import log_info
from recloop.sparse.data.encoded_dataset import Store
from recloop.sparse.data.features.encoders import IdFeature, Lookup, NumberFeature
from recloop.sparse.data.features.joins import Join, apply_joins
from recloop.sparse.data.parallel_map import ordered_map
from recloop.sparse.data.parsing.column_roles import ColumnRoles
from recloop.sparse.data.parsing.label_parser import LabelParser, LabelParsers
from recloop.sparse.data.parsing.record_batches import GROUP_COLUMN, WEIGHT_COLUMN, parse_sources
from recloop.sparse.data.settings import DataSettings
from recloop.sparse.data.sources.base import Source
from recloop.sparse.data.sources.discovery import Files, resolve_inputs
from recloop.sparse.data.sources.format_detection import open_source

FORMAT = "recloop-features"
VERSION = 2
_SPEC_FILE = "spec.json"
_VOCABULARY_FILE = "vocabularies.parquet"
_JOIN_FILE = "join-{index}.parquet"
_JOIN_KEY_COLUMN = ""  # no attribute has an empty name


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """Every parsing and encoding decision that was fitted on the training rows."""

    settings: DataSettings
    numeric_features: tuple[NumberFeature, ...]
    """Numeric and time features, sorted by name."""
    ids: tuple[IdFeature, ...]
    """Categorical features, then list features."""
    left_out: dict[str, str]
    """Maps each excluded column to the reason."""
    negative_labels: dict[str, list[str]]
    """Maps each label to its negative values in the training data."""
    joins: tuple[Join, ...] = ()
    mean_weight: float = 1.0
    """The mean sample weight of the training rows, which normalizes all weights."""
    day_first: bool | None = None
    """The date order of the training data."""

    @property
    def roles(self) -> ColumnRoles:
        """The role of every column."""
        return ColumnRoles(
            numeric=tuple(feature.name for feature in self.numeric_features if not feature.is_time),
            categorical=tuple(feature.name for feature in self.ids if not feature.is_list),
            lists={feature.name: feature.separator for feature in self.ids if feature.is_list},
            excluded=self.left_out,
            times=tuple(feature.name for feature in self.numeric_features if feature.is_time),
            day_first=self.day_first,
        )

    @functools.cached_property
    def dense_dim(self) -> int:
        """The number of dense features, including missing-value indicators."""
        return sum(feature.dense_dim for feature in self.numeric_features)

    @property
    def lookups(self) -> list[Lookup]:
        """The sparse features, in the order of a batch's bags."""
        derived = [lookup for feature in self.numeric_features for lookup in feature.lookups]
        return [*derived, *(feature.lookup for feature in self.ids)]

    def create_label_parsers(self, positive: Sequence[str] = ()) -> LabelParsers:
        """Create a parser for each label, with the rules of training.

        Args:
            positive: Overrides the positive values of the only label, or of every label that was
                trained with positive values.
        """
        parsers = {}
        for name in self.settings.labels:
            training_positive, threshold = self.settings.get_label_rule(name)
            if positive and (len(self.settings.labels) == 1 or training_positive):
                parsers[name] = LabelParser(positive)
            else:
                negatives = self.negative_labels[name]
                parsers[name] = LabelParser(training_positive, threshold, negatives)
        return parsers

    def encode_numeric_columns(
        self, columns: Sequence[NDArray[np.float64]], row_count: int
    ) -> tuple[NDArray[np.float32], list[NDArray[np.int32]]]:
        """Encode one column of shape [row_count] for each of `numeric_features`.

        Returns:
            Dense features of shape [row_count, number_inputs], and embedding indices of shape
            [row_count] for each derived lookup.
        """
        dense_features = np.empty((row_count, self.dense_dim), np.float32)
        indices = []
        start = 0
        for feature, column in zip(self.numeric_features, columns, strict=True):
            stop = start + feature.dense_dim
            indices += feature.encode(column, dense_features[:, start:stop])
            start = stop
        return dense_features, indices

    def initialize_encoders(self) -> None:
        """Load the kernels and build the vocabulary indexes, which threads would each repeat."""
        self.encode_numeric_columns([np.zeros(1)] * len(self.numeric_features), 1)
        if not self.ids:
            return
        smallest, *others = sorted(
            self.ids, key=lambda feature: (feature.vocabulary is None, feature.num_embeddings)
        )
        smallest.build_index()  # loads the kernels that the others use
        list(ordered_map(IdFeature.build_index, reversed(others)))

    def encode_table(self, table: pa.Table) -> Store:
        """Encode a table from `parse_sources`. Without label columns, the labels are zeros."""
        (batch,) = table.combine_chunks().to_batches()
        names = batch.schema.names
        numeric_columns = [batch[feature.name].to_numpy() for feature in self.numeric_features]
        dense_features, one_hot_ids = self.encode_numeric_columns(numeric_columns, batch.num_rows)
        lists = []
        for feature in self.ids:
            column = batch[feature.name]
            if feature.is_list:
                lists.append((column.value_lengths().to_numpy(), feature.encode(column.flatten())))
            else:
                one_hot_ids.append(feature.encode(column))

        label_columns = [batch[name].to_numpy() for name in self.settings.labels if name in names]
        if not label_columns:
            labels = np.zeros(batch.num_rows, np.float32)
        elif len(label_columns) == 1:
            labels = label_columns[0]
        else:
            labels = np.stack(label_columns, axis=1)

        groups = batch[GROUP_COLUMN].to_numpy() if GROUP_COLUMN in names else None
        weights = None
        if WEIGHT_COLUMN in names:
            weights = (batch[WEIGHT_COLUMN].to_numpy() / self.mean_weight).astype(np.float32)
        store = Store.from_columns(labels, dense_features, one_hot_ids, lists)
        return dataclasses.replace(store, weights=weights, groups=groups)

    def read_encoded_chunks(self, data: Files, labels: LabelParsers | None) -> Iterator[Store]:
        """Parse and encode `data`, and yield it in chunks, in order.

        Args:
            data: Paths or tables. All their columns are checked before any row is read.
            labels: From `create_label_parsers()`, or None to skip labels, weights and groups.

        Raises:
            UserError: If there is no input, a column is missing or a cell is invalid.
        """
        roles = self.roles
        label_parsers = labels or {}
        required_columns = (*roles.features, *label_parsers)
        expected_columns = (*required_columns, *(join.key for join in self.joins))
        sources = []
        for source_input in resolve_inputs(data):
            source = open_source(
                source_input,
                self.settings,
                expected_columns,
                training_columns=required_columns,
                allow_other_separators=True,
            )
            sources.append(apply_joins(source, self.joins))
        if not sources:
            raise UserError("data is empty; expected at least one file or table")
        auxiliary_columns = self._find_auxiliary_columns(sources) if label_parsers else {}
        for source in sources:
            source.require_columns([*required_columns, *auxiliary_columns.values()])
        tables = parse_sources(sources, roles, self.settings, label_parsers, auxiliary_columns)
        self.initialize_encoders()
        yield from ordered_map(self.encode_table, tables)

    def _find_auxiliary_columns(self, sources: Sequence[Source]) -> dict[str, str]:
        """Return the weight and group columns that `sources` have. Both are optional."""
        candidates = {WEIGHT_COLUMN: self.settings.weight, GROUP_COLUMN: self.settings.group}
        columns = {}
        for output_name, name in candidates.items():
            if name is None:
                continue
            if any(source.has_column(name) for source in sources):
                columns[output_name] = name
            else:
                log_info(f"{sources[0]} has no column {name!r}, so metrics use no {output_name}s")
        return columns

    def save(self, directory: Path) -> None:
        """Write spec.json, the concatenated vocabularies and the joined tables to `directory`."""
        directory.mkdir(exist_ok=True)
        vocabularies = []
        id_records: list[_IdRecord] = []
        for feature in self.ids:
            vocabulary = feature.vocabulary
            if vocabulary is None or feature.shared_table:
                vocabulary = pa.array([], pa.string())
            vocabularies.append(vocabulary)
            id_records.append(
                {
                    "name": feature.name,
                    "values": len(vocabulary),
                    "hash_rows": feature.hash_rows,
                    "is_list": feature.is_list,
                    "separator": feature.separator,
                    "shares": feature.shared_table,
                }
            )
        values = pa.chunked_array(vocabularies, pa.string())
        tables = {_VOCABULARY_FILE: pa.table({"value": values})}
        for index, join in enumerate(self.joins):
            columns = {_JOIN_KEY_COLUMN: join.key_values, **join.attributes}
            tables[_JOIN_FILE.format(index=index)] = pa.table(columns)
        for name, table in tables.items():
            with write_file_atomically(directory / name) as temporary_path:
                pq.write_table(table, temporary_path, use_dictionary=False)
        record = {
            "format": FORMAT,
            "version": VERSION,
            "settings": self.settings.dump_fingerprint(),
            "numbers": [dataclasses.asdict(feature) for feature in self.numeric_features],
            "ids": id_records,
            "joins": [{"key": join.key, "spelt": join.source_names} for join in self.joins],
            "left_out": self.left_out,
            "negative_labels": self.negative_labels,
            "mean_weight": self.mean_weight,
            "day_first": self.day_first,
            "checksums": {name: compute_checksum(directory / name) for name in tables},
        }
        write_json(directory / _SPEC_FILE, record)

    @classmethod
    def load(cls, directory: Path) -> "FeatureSpec":
        """Load a spec that `save` wrote, in this or an earlier format version.

        Raises:
            UserError: If a file is missing or corrupt, or the format version is unsupported.
        """
        record = read_versioned_json(directory / _SPEC_FILE, FORMAT, VERSION)
        if record["version"] == 1:
            record = _migrate_version_1(record)

        def read_table(name: str) -> pa.Table:
            verify_checksum(directory / name, record["checksums"])
            return pq.ParquetFile(directory / name).read()

        id_features = _load_id_features(record["ids"], read_table(_VOCABULARY_FILE)["value"])
        joins = []
        for index, entry in enumerate(record["joins"]):
            table = read_table(_JOIN_FILE.format(index=index))
            attributes = {name: table[name].combine_chunks() for name in table.column_names}
            key_values = attributes.pop(_JOIN_KEY_COLUMN)
            joins.append(Join(entry["key"], key_values, attributes, entry["spelt"]))
        numeric_features = []
        for entry in record["numbers"]:
            tuple_fields = {key: tuple(entry.get(key, ())) for key in ("edges", "cycles")}
            numeric_features.append(NumberFeature(**entry | tuple_fields))
        return cls(
            settings=DataSettings.load(record["settings"]),
            numeric_features=tuple(numeric_features),
            ids=id_features,
            left_out=record["left_out"],
            negative_labels=record["negative_labels"],
            joins=tuple(joins),
            mean_weight=record["mean_weight"],
            day_first=record["day_first"],
        )


class _IdRecord(TypedDict):
    """An entry of `ids` in spec.json."""

    name: str
    values: int
    hash_rows: int | None
    is_list: bool
    separator: str | None
    shares: NotRequired[str | None]


def _load_id_features(
    records: Sequence[_IdRecord], values: pa.ChunkedArray
) -> tuple[IdFeature, ...]:
    vocabularies = {}
    offset = 0
    for record in records:
        if not record["hash_rows"]:
            vocabularies[record["name"]] = values.slice(offset, record["values"]).combine_chunks()
        offset += record["values"]
    return tuple(
        IdFeature(
            name=record["name"],
            vocabulary=vocabularies.get(record.get("shares") or record["name"]),
            hash_rows=record["hash_rows"],
            is_list=record["is_list"],
            separator=record["separator"],
            shared_table=record.get("shares"),
        )
        for record in records
    )


def _migrate_version_1(record: dict[str, Any]) -> dict[str, Any]:
    return record | {
        "checksums": {_VOCABULARY_FILE: record["vocabularies_checksum"]},
        "negative_labels": {record["settings"]["label"]: record["negative_labels"]},
        "joins": [],
        "mean_weight": 1.0,
        "day_first": None,
    }
