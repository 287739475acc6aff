"""Operations on Arrow string arrays, shared by the sources and the parsers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


class InvalidCellError(Exception):
    """An invalid value at `index` in its chunk. The caller adds the file, row and column."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


def match_regex(text: pa.StringArray, pattern: str) -> NDArray[np.bool_]:
    """Return a mask of the values that contain a match of the RE2 `pattern`."""
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def get_byte_lengths(text: pa.StringArray) -> NDArray[np.int32]:
    return pc.binary_length(text).to_numpy()


def get_string_buffers(text: pa.StringArray) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Return zero-copy views of the offsets, of shape [len(text) + 1], and the UTF-8 data."""
    _, offset_buffer, data_buffer = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[text.offset : text.offset + len(text) + 1]
    return offsets, np.frombuffer(data_buffer or b"", np.uint8)


def trim_cells(column: pa.Array) -> pa.StringArray:
    """Cast `column` to strings without surrounding whitespace. A null becomes the empty string.

    Raises:
        InvalidCellError: If the column's type has no cast to string.
    """
    try:
        text = column if pa.types.is_string(column.type) else pc.cast(column, pa.string())
    except pa.ArrowException:
        # Role inference stores this message in spec.json as an exclusion reason.
        raise InvalidCellError(0, f"values of type {column.type} cannot be read as text") from None
    if text.null_count:
        text = pc.fill_null(text, "")
    offsets, data = get_string_buffers(text)
    # As int8, non-ASCII bytes are negative, so one scan detects both them and whitespace.
    min_byte = data[offsets[0] : offsets[-1]].view(np.int8).min(initial=127)
    if min_byte < 0:
        text = pc.replace_substring(text, "\N{NO-BREAK SPACE}", " ")
    return text if min_byte > ord(" ") else pc.utf8_trim_whitespace(text)
