"""Heuristics that infer a column's role from its name, its type and a sample of its values."""

import re
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recloop.core.errors import UserError
from recloop.sparse.data.arrow_strings import InvalidCellError, match_regex
from recloop.sparse.data.parsing.column_parsers import (
    BRACKET_SEPARATOR,
    is_list_type,
    parse_id_lists,
    parse_ids,
)
from recloop.sparse.data.parsing.datetime_parser import convert_numeric_timestamps, match_datetimes
from recloop.sparse.data.parsing.number_parser import (
    NumberParser,
    match_numbers,
    normalize_numeric_text,
)

_ID_NAME = re.compile(
    r"(ids?|(^|[^a-z])(ad|advertiser|app|brand|campaign|category|code|customer|device|item|key"
    r"|movie|product|publisher|session|shop|site|sku|user|zip|zipcode))$"
)
_NON_ID_NAME = re.compile(r"(paid|valid|(^|[^a-z])(bid|grid|kid|mid)s?|per[^a-z]\w+)$")
_ROW_ID_NAME = re.compile(r"(row|line|record)_?(n|nr|no|num|number)?|index|idx|#")
_TIME_NAME = re.compile(r"time|date|epoch|(^|[^a-z])(ts|dt|day|at|when|created|updated)($|[^a-z])")
_NUMBER_WITH_UNIT_PATTERN = r"^-?([$€£¥] ?-?[\d.,]+|[\d.,]+( ?[%$€£¥]|\s[a-z]{1,3}))$"
_MIN_UNIX_TIME = 1e8  # 1973
_MAX_UNIX_TIME = 4.2e9  # 2103
_MIN_ROWS_FOR_ROW_ID = 100
_MIN_CARDINALITY_FOR_ID_TEST = 200
_MIN_ROWS_PER_CATEGORY = 20
ROW_ID_REASON = "a row id: no value repeats"

type Role = Literal["numeric", "categorical", "list", "time", "excluded"]


class InferredRole(NamedTuple):
    role: Role
    separator: str | None = None
    """The separator of a list column. None for a typed list."""
    reason: str = ""
    """Why the column is excluded. The text is stored in spec.json."""
    warning: str | None = None


def infer_role(name: str, column: pa.Array, source_name: str) -> InferredRole | None:
    """Infer a role from one chunk of a column. Return None if all its values are missing.

    Raises:
        UserError: If the column mixes numbers with text, so that any role would lose information.
    """
    data_type = column.type
    if is_list_type(data_type):
        item_type = data_type.value_type
        if pa.types.is_floating(item_type) or pa.types.is_nested(item_type):
            return InferredRole("excluded", reason=f"lists of {item_type} are not ids")
        return InferredRole("list")
    if pa.types.is_date(data_type) or pa.types.is_timestamp(data_type):
        return InferredRole("time")
    if pa.types.is_nested(data_type) or pa.types.is_temporal(data_type):
        return InferredRole("excluded", reason=f"type {data_type} is not supported")
    try:
        return _infer_role_from_text(name, parse_ids(column), source_name)
    except InvalidCellError as error:
        return InferredRole("excluded", reason=str(error))


def _infer_role_from_text(
    name: str, cells: pa.StringArray, source_name: str
) -> InferredRole | None:
    distinct = pc.unique(cells)
    normalized_text = normalize_numeric_text(distinct)
    is_present = pc.not_equal(normalized_text, "")
    distinct = distinct.filter(is_present)
    normalized_text = normalized_text.filter(is_present)
    if len(distinct) == 0:
        return None
    if match_datetimes(distinct[:1000]).mean() > 0.9:
        return InferredRole("time")

    is_numeric = match_numbers(normalized_text)
    if is_numeric.mean() < 0.9 and (separator := _infer_list_separator(distinct)):
        return InferredRole("list", separator)
    has_id_name = _ID_NAME.search(name) and not _NON_ID_NAME.search(name)
    if _TIME_NAME.search(name) and not has_id_name and _are_numeric_timestamps(normalized_text):
        return InferredRole("time")

    has_fraction = match_regex(normalized_text, r"[.,]\d*[1-9]").any()
    # A float64 would lose a leading zero, or the last of 16 or more digits.
    has_id_format = match_regex(normalized_text, r"^(0\d+|-?\d{16,})$").any()
    if (has_id_name or has_id_format) and not has_fraction:
        return InferredRole("categorical")
    if is_numeric.all():
        if match_regex(normalized_text, r"^-?\d+$").all():
            return _infer_integer_role(name, NumberParser()(cells))
        return InferredRole("numeric")

    has_unit = match_regex(normalized_text, _NUMBER_WITH_UNIT_PATTERN) & (len(distinct) >= 20)
    if (is_numeric | has_unit).mean() < 0.9:
        return InferredRole("categorical")
    example = distinct[int(is_numeric.argmin())].as_py()
    message = f"{source_name}: column {name!r} is mostly numeric, but contains {example!r}"
    text_has_digits = match_regex(distinct.filter(~is_numeric), r"\d").any()
    # If values recur this often, a vocabulary loses no information.
    if not text_has_digits and len(distinct) * _MIN_ROWS_PER_CATEGORY <= len(cells):
        return InferredRole("categorical", warning=f"{message}; treating it as categorical")
    raise UserError(f"{message}; correct it, or pass the column to --categorical or --ignore")


def _are_numeric_timestamps(normalized_text: pa.StringArray) -> bool:
    if not match_regex(normalized_text, r"^\d+(\.\d+)?$").all():
        return False
    seconds = convert_numeric_timestamps(normalized_text.cast(pa.float64()).to_numpy())
    return bool(((seconds > _MIN_UNIX_TIME) & (seconds < _MAX_UNIX_TIME)).mean() > 0.9)


def _infer_integer_role(name: str, values: NDArray[np.float64]) -> InferredRole:
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) == len(values) >= _MIN_ROWS_FOR_ROW_ID:
        is_dense = np.ptp(distinct) < 2 * len(distinct)
        if is_dense or _ROW_ID_NAME.fullmatch(name):
            return InferredRole("excluded", reason=ROW_ID_REASON)
    if len(distinct) >= _MIN_CARDINALITY_FOR_ID_TEST:
        # Adjacent values of a quantity have similar frequencies, so the statistic is chi-squared
        # with one degree of freedom (median 0.45). Adjacent ids have unrelated frequencies.
        median_chi_squared = np.median(np.diff(counts) ** 2 / (counts[1:] + counts[:-1]))
        if median_chi_squared > 3:
            return InferredRole("categorical")
    return InferredRole("numeric")


def _infer_list_separator(distinct: pa.StringArray) -> str | None:
    """Return a separator that splits the cells into integers or into recurring items."""
    if match_regex(distinct, r"(?s)^\[.*\]$").all():
        return BRACKET_SEPARATOR
    for separator in "|;, ":
        lists = parse_id_lists(distinct, separator)
        lengths = lists.value_lengths().to_numpy()
        if (lengths > 1).mean() < 0.2:
            continue
        items = pc.unique(lists.flatten())
        if match_regex(items, r"^\d+$").all():
            return separator
        if separator == "|":  # rare in natural text, so weaker evidence suffices
            is_list = len(items) <= len(distinct) or 2 * len(items) < lengths.sum()
        else:
            is_list = len(items) <= len(distinct) / 2 and np.ptp(lengths) > 0
        if is_list:
            return separator
    return None
