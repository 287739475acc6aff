"""Conversion of pandas, Polars and Arrow tables to Arrow tables with a uniform set of types."""

from typing import Any, Protocol, TypeGuard

import pyarrow as pa


class ArrowStreamExportable(Protocol):
    """A table that implements the Arrow PyCapsule interface."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


def is_table(data: object) -> TypeGuard[ArrowStreamExportable]:
    is_convertible = hasattr(data, "__arrow_c_stream__") or hasattr(data, "to_parquet")
    return is_convertible and getattr(data, "ndim", 2) == 2


def convert_to_arrow(data: ArrowStreamExportable) -> pa.Table:
    """Convert a table, and normalize its column types. A named pandas index becomes a column."""
    table = _convert_dataframe(data) if hasattr(data, "iloc") else pa.table(data)
    columns = [
        pa.chunked_array(list(map(normalize_array, column.chunks)), _normalize_type(column.type))
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, table.column_names)


def normalize_array(array: pa.Array) -> pa.Array:
    """Decode dictionaries and cast view and large types, which few Arrow kernels support."""
    if pa.types.is_dictionary(array.type):
        return normalize_array(array.dictionary).take(array.indices)
    data_type = _normalize_type(array.type)
    return array if array.type == data_type else array.cast(data_type)


def _normalize_type(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(data_type):
        return _normalize_type(data_type.value_type)
    if isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return pa.list_(_normalize_type(data_type.value_type))
    return pa.string() if data_type in (pa.string_view(), pa.large_string()) else data_type


def _convert_dataframe(frame: Any) -> pa.Table:  # pandas is not a dependency
    if any(frame.index.names):
        frame = frame.reset_index()
    columns = []
    for index in range(frame.shape[1]):
        series = frame.iloc[:, index]
        try:
            column = pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # mixed types, or integers wider than 64 bits
            column = pa.array(series.astype(object).map(str, na_action="ignore"), from_pandas=True)
        columns.append(column)
    return pa.Table.from_arrays(columns, [str(name) for name in frame.columns])
