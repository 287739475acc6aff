"""Low-latency encoding of a single record, with the same result as encoding a file.

Values in canonical form take a fast path. All others go through the column parsers.
"""

import datetime
import functools
import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recloop.core.errors import UserError
from recloop.sparse.data.arrow_strings import InvalidCellError
from recloop.sparse.data.encoded_dataset import Examples
from recloop.sparse.data.features.encoders import OOV_INDEX, IdFeature, NumberFeature
from recloop.sparse.data.features.spec import FeatureSpec
from recloop.sparse.data.parsing.column_parsers import BRACKET_SEPARATOR, parse_ids
from recloop.sparse.data.parsing.datetime_parser import convert_numeric_timestamps
from recloop.sparse.data.parsing.record_batches import create_feature_parsers
from recloop.sparse.data.settings import normalize_column_name

# Printable ASCII that `parse_ids` would not change: no surrounding spaces and no `.0` suffix.
_CANONICAL_ID = re.compile(r"(?![\d-]+\.0\Z)([!-~]+( +[!-~]+)*)?\Z")
_CANONICAL_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?\Z")
_ISO_DATETIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:[0-5]\d)?)?\Z")
_normalize_field_name = functools.lru_cache(4096)(normalize_column_name)


def _parse_canonical_id(value: object) -> str | None:
    """Return the id string, or None if `value` needs the column parser."""
    if type(value) is str:
        return value if _CANONICAL_ID.match(value) else None
    if type(value) is int:
        return str(value)
    return "" if value is None else None


def _parse_id(value: object) -> str:
    return _parse_canonical_id(value) or parse_ids(_to_column(value))[0].as_py()


def _to_column(value: object) -> pa.Array:
    """Return a one-row column. Integers may exceed 64 bits, and a list may mix types."""
    if isinstance(value, list | tuple | np.ndarray):
        return pa.array([[_parse_id(item) for item in value]], pa.list_(pa.string()))
    return pa.array([str(value) if type(value) is int else value], from_pandas=True)


def _split_canonical_list(value: object, separator: str | None) -> list[object] | None:
    """Return the items of a list feature, or None if `value` needs the column parser."""
    if type(value) is list:
        return value
    if value is None:
        return []
    is_delimited = separator not in (None, BRACKET_SEPARATOR)
    if is_delimited and type(value) is str and _CANONICAL_ID.match(value):
        return list(value.split(separator))
    return None


class RecordEncoder:
    """Encodes one raw record, such as a scoring request, as a batch of one example."""

    def __init__(self, spec: FeatureSpec) -> None:
        self._spec = spec
        self._roles = spec.roles

    def __call__(self, record: Mapping[str, object]) -> Examples:
        """Encode `record`, which maps column names to raw values, with None for missing values.

        Raises:
            UserError: If a field is absent or has an invalid value.
        """
        spec = self._spec
        fields = {_normalize_field_name(name): value for name, value in record.items()}
        try:
            self._add_joined_attributes(fields)
            numeric_columns = [
                self._parse_numeric_field(feature, fields[feature.name])
                for feature in spec.numeric_features
            ]
            id_bags = [
                feature.encode_strings(self._parse_id_field(feature, fields[feature.name]))
                for feature in spec.ids
            ]
        except KeyError as error:
            raise UserError(
                f"the record has no field {error}; pass None for a missing value"
            ) from None
        dense_features, derived_bags = spec.encode_numeric_columns(numeric_columns, 1)
        # The empty first bag yields offset 0, and promotes the ids to int64.
        bags: list[NDArray[np.integer]] = [np.zeros(0, np.int64), *derived_bags, *id_bags]
        offsets = np.cumsum([len(bag) for bag in bags])
        return Examples(dense_features, np.concatenate(bags), offsets, np.zeros(1, np.float32))

    def _add_joined_attributes(self, fields: dict[str, object]) -> None:
        for join in self._spec.joins:
            absent_names = [name for name in join.attributes if name not in fields]
            if not absent_names:
                continue
            code = int(join.key_encoder.encode_strings([_parse_id(fields[join.key])])[0])
            for name in absent_names:
                column = join.attributes[name]
                fields[name] = None if code == OOV_INDEX else column[code - 1].as_py()

    def _run_column_parser(self, name: str, value: object) -> pa.Array:
        try:
            parsers = create_feature_parsers(self._roles, self._spec.settings, None)
            return parsers[name](_to_column(value))
        except (InvalidCellError, pa.ArrowException) as error:
            raise UserError(f"field {name!r}: {error}") from None

    def _parse_numeric_field(self, feature: NumberFeature, value: object) -> NDArray[np.float64]:
        if value is None or (type(value) is str and not value):
            return np.array([np.nan])
        if feature.is_time and type(value) is str and _ISO_DATETIME.match(value):
            try:
                parsed = datetime.datetime.fromisoformat(value).replace(microsecond=0)
            except ValueError:
                return self._run_column_parser(feature.name, value)
            return np.array([parsed.replace(tzinfo=parsed.tzinfo or datetime.UTC).timestamp()])
        has_decimal_point = self._spec.settings.decimal != ","
        if (
            type(value) is float
            or (type(value) is int and abs(value) < 2**63)
            or (type(value) is str and has_decimal_point and _CANONICAL_NUMBER.match(value))
        ):
            column = np.array([float(value)])
            return convert_numeric_timestamps(column) if feature.is_time else column
        return self._run_column_parser(feature.name, value)

    def _parse_id_field(self, feature: IdFeature, value: object) -> list[str]:
        if not feature.is_list:
            canonical_id = _parse_canonical_id(value)
            if canonical_id is not None:
                return [canonical_id]
            return self._run_column_parser(feature.name, value).to_pylist()
        items = _split_canonical_list(value, feature.separator)
        if items is not None:
            ids = [_parse_canonical_id(item) for item in items]
            if None not in ids:
                return [item for item in ids if item]
        return self._run_column_parser(feature.name, value).flatten().to_pylist()
