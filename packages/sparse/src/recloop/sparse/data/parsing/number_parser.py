"""Parser for numeric columns, with a decimal point or a decimal comma."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recloop.sparse.data.arrow_strings import (
    InvalidCellError,
    get_byte_lengths,
    match_regex,
    trim_cells,
)
from recloop.sparse.data.parsing.column_parsers import MISSING_TOKENS, map_distinct_values

_BOOLEAN_TOKENS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_TOKEN_REPLACEMENTS = dict.fromkeys(MISSING_TOKENS, "") | _BOOLEAN_TOKENS
_FLOAT_PATTERN = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_COMMA_GROUPED_PATTERN = r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"  # 1,234.5
_DECIMAL_COMMA_PATTERN = r"^[+-]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?(e[+-]?\d+)?$"  # 1.234,5
_SPACE_GROUPED_PATTERN = r"^[+-]?\d{1,3}([ '\x{202f}]\d{3})+([.,]\d+)?$"  # 1 234,5
_SAMPLE_CELLS = 5000


def _is_numeric_type(data_type: pa.DataType) -> bool:
    return (
        pa.types.is_integer(data_type)
        or pa.types.is_floating(data_type)
        or pa.types.is_decimal(data_type)
        or pa.types.is_boolean(data_type)
    )


def normalize_numeric_text(text: pa.StringArray) -> pa.StringArray:
    """Lowercase `text`, replace missing and boolean tokens, and remove digit-grouping spaces."""
    text = pc.replace_substring(pc.utf8_lower(text), "\N{MINUS SIGN}", "-")
    token_indices = pc.index_in(text, pa.array(list(_TOKEN_REPLACEMENTS)))
    text = pc.coalesce(pa.array(list(_TOKEN_REPLACEMENTS.values())).take(token_indices), text)
    is_grouped = match_regex(text, _SPACE_GROUPED_PATTERN)
    ungrouped = pc.replace_substring_regex(text, r"[^\d.,+-]", "") if is_grouped.any() else text
    return pc.if_else(is_grouped, ungrouped, text)


def match_numbers(normalized_text: pa.StringArray) -> NDArray[np.bool_]:
    """Return a mask of the values that are numbers with either decimal mark."""
    pattern = f"{_FLOAT_PATTERN}|{_COMMA_GROUPED_PATTERN}|{_DECIMAL_COMMA_PATTERN}"
    return match_regex(normalized_text, pattern)


def _match_decimal_marks(
    normalized_text: pa.StringArray,
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return masks of the values that are valid with a decimal point, and with a decimal comma."""
    is_blank_or_infinite = match_regex(normalized_text, "^([+-]?inf(inity)?)?$")
    valid_with_point = match_regex(normalized_text, f"{_FLOAT_PATTERN}|{_COMMA_GROUPED_PATTERN}")
    valid_with_comma = match_regex(normalized_text, _DECIMAL_COMMA_PATTERN)
    return is_blank_or_infinite | valid_with_point, is_blank_or_infinite | valid_with_comma


def infer_decimal_mark(columns: Sequence[pa.Array]) -> str | None:
    """Return the decimal mark of the columns' first values, or None if it is ambiguous."""
    samples = [
        trim_cells(column[:_SAMPLE_CELLS]) for column in columns if pa.types.is_string(column.type)
    ]
    if not samples:
        return None
    normalized_text = normalize_numeric_text(pc.unique(pa.concat_arrays(samples)))
    valid_with_point, valid_with_comma = _match_decimal_marks(normalized_text)
    requires_point = (valid_with_point & ~valid_with_comma).any()
    requires_comma = (valid_with_comma & ~valid_with_point).any()
    if requires_point == requires_comma:
        return None
    return "." if requires_point else ","


@functools.cache
def _get_nan_scalar() -> pa.Scalar:
    """Not a module constant, since converting a Python value makes PyArrow import pandas."""
    return pa.scalar(np.nan)


class NumberParser:
    """Parses one column of one file as float64, with NaN for missing values.

    Args:
        decimal: The decimal mark. If None, the first unambiguous values determine it.
        default_decimal: The mark to assume until then, inferred from all of the file's columns.
    """

    def __init__(self, decimal: str | None = None, default_decimal: str | None = None) -> None:
        self._decimal = decimal
        self._default_decimal = default_decimal

    def __call__(self, column: pa.Array) -> NDArray[np.float64]:
        if _is_numeric_type(column.type) or (self._decimal or self._default_decimal) != ",":
            with contextlib.suppress(pa.ArrowException):
                values = pc.cast(column, pa.float64(), safe=False)
                # With nulls, `to_numpy` would allocate its copy while holding the GIL.
                if values.null_count:
                    values = pc.coalesce(values, _get_nan_scalar())
                return values.to_numpy()
        return map_distinct_values(column, self._parse_text)

    def _parse_text(self, cells: pa.StringArray) -> NDArray[np.float64]:
        def raise_if_any(is_invalid: NDArray[np.bool_], reason: str) -> None:
            if is_invalid.any():
                index = int(np.argmax(is_invalid))
                raise InvalidCellError(index, f"{cells[index].as_py()!r} {reason}")

        text = normalize_numeric_text(cells)
        is_blank = get_byte_lengths(text) == 0
        valid_with_point, valid_with_comma = _match_decimal_marks(text)
        raise_if_any(~valid_with_point & ~valid_with_comma, "is not a number")
        if self._decimal is None and not (valid_with_point.all() and valid_with_comma.all()):
            self._decimal = "." if valid_with_point.sum() >= valid_with_comma.sum() else ","
        decimal = self._decimal or self._default_decimal
        if decimal is None:
            reason = "has an ambiguous decimal mark; set data.decimal to '.' or ','"
            raise_if_any(match_regex(text, ","), reason)
        elif decimal == ",":
            reason = "is not a number with a decimal comma, which this column uses"
            raise_if_any(~valid_with_comma, reason)
            text = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
        else:
            reason = "is not a number with a decimal point, which this column uses"
            raise_if_any(~valid_with_point, reason)
            text = pc.replace_substring(text, ",", "")
        return pc.cast(pc.if_else(is_blank, "nan", text), pa.float64()).to_numpy()
