"""Parsers for id and id-list columns. Their results do not depend on the source's column type."""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recloop.sparse.data.arrow_strings import (
    InvalidCellError,
    get_byte_lengths,
    get_string_buffers,
    trim_cells,
)

MISSING_TOKENS = ("", "?", "-", "--", "\\n", "#n/a", "<na>", "n/a", "na", "nan", "none", "null")
BRACKET_SEPARATOR = "[]"
"""The list separator that denotes bracketed text, such as `["a", "b"]`."""
_LIST_ITEM = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^,\s]+""")

type ParsedColumn = pa.Array | NDArray[np.generic]
type ColumnParser = Callable[[pa.Array], ParsedColumn]


def is_list_type(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def parse_ids(column: pa.Array) -> pa.StringArray:
    """Return each cell's canonical id string. 7, "7" and "7.0" are one id, and "007" is another."""
    if pa.types.is_floating(column.type):  # pandas converts integer columns with nulls to float
        values = pc.cast(column, pa.float64()).to_numpy(zero_copy_only=False)
        is_integer = (np.abs(values) < 2.0**63) & (values == np.floor(values))
        integer_text = trim_cells(pa.array(np.where(is_integer, values, 0).astype(np.int64)))
        float_text = pc.if_else(np.isnan(values), "", trim_cells(column))
        return pc.if_else(is_integer, integer_text, float_text)
    text = trim_cells(column)
    offsets, data = get_string_buffers(text)
    if (data[offsets[0] : offsets[-1]] == ord(".")).any():
        text = pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
    return text


def parse_dictionary_ids(column: pa.Array) -> pa.DictionaryArray:
    """Return `parse_ids(column)` dictionary-encoded, which is cheaper to store, count and look up.

    The dictionary may contain duplicates.
    """
    if not (pa.types.is_string(column.type) or pa.types.is_integer(column.type)):
        column = parse_ids(column)
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    ids = parse_ids(encoded.dictionary)
    return pa.DictionaryArray.from_arrays(encoded.indices, ids, safe=False)


def map_distinct_values[T: ParsedColumn](
    column: pa.Array, parse_values: Callable[[pa.StringArray], T]
) -> T:
    """Apply `parse_values` to the distinct trimmed cells, and expand the result to all rows."""
    encoded = pc.dictionary_encode(trim_cells(column))
    codes = encoded.indices.to_numpy()
    try:
        return cast(T, parse_values(encoded.dictionary).take(codes))
    except InvalidCellError as error:
        raise InvalidCellError(int(np.argmax(codes == error.index)), str(error)) from None


def _parse_bracketed_lists(cells: pa.StringArray) -> pa.ListArray:
    """Parse lists in JSON, Python or NumPy notation."""
    lists = []
    for index, cell in enumerate(cells.to_pylist()):
        if cell.startswith("[") and cell.endswith("]"):
            items = _LIST_ITEM.findall(cell[1:-1])
        elif cell.lower() in MISSING_TOKENS:
            items = []
        else:
            raise InvalidCellError(index, f"{cell[:80]!r} is not a list in brackets")
        lists.append([_unquote_item(item) for item in items if item not in ("null", "None")])
    return pa.array(lists, pa.list_(pa.string()))


def _unquote_item(item: str) -> str:
    if item[0] not in "'\"" or len(item) < 2:
        return item
    if "\\" in item:
        with contextlib.suppress(ValueError, SyntaxError):
            return json.loads(item) if item[0] == '"' else ast.literal_eval(item)
    return item[1:-1]


def parse_id_lists(column: pa.Array, separator: str | None) -> pa.ListArray:
    """Return each cell's non-blank ids. A `separator` of None reads text as bracketed lists."""
    if is_list_type(column.type):
        lists = column
    elif separator in (None, BRACKET_SEPARATOR):
        lists = map_distinct_values(column, _parse_bracketed_lists)
    else:
        lists = pc.split_pattern(trim_cells(column), separator)
    ids = parse_ids(lists.flatten())
    is_present = get_byte_lengths(ids) > 0
    lengths = pc.fill_null(pc.list_value_length(lists), 0).to_numpy()
    unfiltered_offsets = np.append(0, np.cumsum(lengths))
    offsets = np.append(0, np.cumsum(is_present))[unfiltered_offsets]
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), ids.filter(is_present))
