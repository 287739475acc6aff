"""Parser for binary labels."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recloop.sparse.data.arrow_strings import InvalidCellError
from recloop.sparse.data.parsing.column_parsers import parse_ids
from recloop.sparse.data.parsing.number_parser import NumberParser

_STANDARD_LABELS = {"0": 0, "-1": 0, "false": 0, "no": 0, "1": 1, "+1": 1, "true": 1, "yes": 1}
_MAX_NEGATIVE_VALUES = 1000


class LabelParser:
    """Parses a label column as 0.0 and 1.0.

    Without `positive` or `threshold`, the labels must be 0/1, -1/1, true/false or yes/no.

    Args:
        positive: Case-insensitive values of the positive class.
        threshold: The minimum value of the positive class.
        training_negatives: If set, the only values accepted beside `positive`. A positive label
            that is formatted differently than in training would otherwise count as negative.

    Attributes:
        negative_values: The normalized negative values seen so far.
    """

    def __init__(
        self,
        positive: Sequence[str] = (),
        threshold: float | None = None,
        training_negatives: Sequence[str] | None = None,
    ) -> None:
        self._positive_values = frozenset(map(_normalize_label, positive))
        self._threshold = threshold
        self._training_negatives = training_negatives
        self.negative_values: frozenset[str] = frozenset()  # immutable for `SpeculativeParser`

    def __call__(self, column: pa.Array, number_parser: NumberParser) -> NDArray[np.float32]:
        if self._threshold is not None:
            values = number_parser(column)
            is_missing = np.isnan(values)
            if is_missing.any():
                raise InvalidCellError(int(np.argmax(is_missing)), "the label is blank")
            return (values >= self._threshold).astype(np.float32)
        encoded = pc.dictionary_encode(parse_ids(column))
        codes = encoded.indices.to_numpy()
        classes = []
        for code, value in enumerate(encoded.dictionary.to_pylist()):
            try:
                classes.append(self._classify_value(value))
            except ValueError as error:
                raise InvalidCellError(int(np.argmax(codes == code)), str(error)) from None
        return np.array(classes, np.float32)[codes]

    def _classify_value(self, value: str) -> int:
        key = _normalize_label(value)
        if not key:
            raise ValueError("the label is blank")
        if key in self._positive_values:
            return 1
        if not self._positive_values and _STANDARD_LABELS.get(key):
            return 1
        if key not in self.negative_values:
            self.negative_values |= {key}
        if not self._positive_values:
            if key not in _STANDARD_LABELS or {"0", "-1"} <= self.negative_values:
                raise ValueError(
                    f"with {value!r}, the labels are not 0/1, -1/1, true/false or yes/no; "
                    "define the positive class with --positive or --threshold"
                )
        elif self._training_negatives is not None and key not in self._training_negatives:
            raise ValueError(f"training never saw the label {value!r}; pass --positive")
        if len(self.negative_values) > _MAX_NEGATIVE_VALUES:
            raise ValueError(
                f"the label has more than {_MAX_NEGATIVE_VALUES} distinct values; pass --threshold"
            )
        return 0


type LabelParsers = Mapping[str, LabelParser]


def _normalize_label(value: str) -> str:
    """Case-fold `value`, and drop a fractional part of zeros: `1.00` becomes `1`."""
    key = value.strip().casefold()
    integer_part, _, fraction = key.replace(",", ".").partition(".")
    if fraction and not fraction.strip("0") and integer_part.lstrip("+-").isdigit():
        return integer_part
    return key
