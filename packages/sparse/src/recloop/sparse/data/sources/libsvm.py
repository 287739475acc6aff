"""libSVM and libFM text, `label [qid:N] index:value ...`, exposed as columns.

A column's name defines its contents, so any file can provide the columns that training derived:

- `x12` is the value at index 12, or 0.
- `ids_0_942` lists the non-zero indices from 0 to 942, and `ids_943_up` lists those from 943.
- `levels` lists each index whose value is not 1, with the value's sign and binary exponent.
"""

import contextlib
import itertools
import re
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recloop.core.errors import UserError
from recloop.sparse.data.arrow_strings import match_regex
from recloop.sparse.data.parallel_map import ordered_map
from recloop.sparse.data.sources.base import Chunk, Source, create_chunks
from recloop.sparse.data.sources.discovery import Input
from recloop.sparse.data.sources.text_io import locate_line, open_text

_NUMBER_PATTERN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_LINE_PATTERN = rf"^[^\s:]+(\s+qid:\S+)?(\s+\d{{1,18}}:{_NUMBER_PATTERN})*$"
_NUMERIC_LABEL_PATTERN = r"[+-]?\d+(\.\d*)?\s"
_COLUMN_NAME = re.compile(r"x(?P<index>\d+)|ids_(?P<low>\d+)_(?P<high>\d+|up)|levels")
_BYTES_PER_CHUNK = 16 << 20
_MAX_NUMERIC_COLUMNS = 200
_MAX_FIELDS = 40
_EXPONENT_BIAS = 2000  # makes every float64 exponent positive


def _strip_comment(line: str) -> str:
    return line.partition("#")[0].strip()


def is_libsvm(sample: str) -> bool:
    """Return whether most of the first lines of `sample` are libSVM rows with a numeric label."""
    lines = list(filter(None, map(_strip_comment, sample.splitlines()[:20])))
    valid_lines = [
        line
        for line in lines
        if re.match(_NUMERIC_LABEL_PATTERN, line) and re.match(_LINE_PATTERN, line)
    ]
    return 2 * len(valid_lines) > len(lines)


class _LineBlock(NamedTuple):
    first_row_index: int
    lines: pa.StringArray


class _SparseRows(NamedTuple):
    """Parsed lines, with the non-zero entries in coordinate (COO) format."""

    labels: pa.StringArray
    query_ids: pa.StringArray
    row_indices: NDArray[np.int64]
    feature_indices: NDArray[np.int64]
    values: NDArray[np.float64]

    def build_column(self, name: str) -> pa.Array:
        match = _COLUMN_NAME.fullmatch(name)
        if match is None:
            return self.query_ids if name == "qid" else self.labels
        if match["index"]:
            mask = self.feature_indices == int(match["index"])
            sums = np.bincount(self.row_indices[mask], self.values[mask], len(self.labels))
            return pa.array(sums)
        if match["low"]:
            mask = self.feature_indices >= int(match["low"])
            if match["high"] != "up":
                mask &= self.feature_indices <= int(match["high"])
            return self._group_by_row(mask, pa.array(self.feature_indices[mask]))
        mask = self.values != 1
        levels = np.sign(self.values[mask]) * (np.frexp(self.values[mask])[1] + _EXPONENT_BIAS)
        index_text = pa.array(self.feature_indices[mask]).cast(pa.string())
        level_text = pa.array(levels).cast(pa.string())
        return self._group_by_row(mask, pc.binary_join_element_wise(index_text, level_text, ":"))

    def _group_by_row(self, mask: NDArray[np.bool_], items: pa.Array) -> pa.ListArray:
        """Group `items`, one for each entry that `mask` selects, into one list per row."""
        lengths = np.bincount(self.row_indices[mask], minlength=len(self.labels))
        offsets = np.append(0, lengths.cumsum())
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items)


def _parse_lines(lines: pa.StringArray) -> _SparseRows:
    tokens = pc.utf8_split_whitespace(lines)
    entries = pc.list_slice(tokens, 1)
    row_indices = pc.list_parent_indices(entries).to_numpy()
    pairs = pc.split_pattern(entries.flatten(), ":", max_splits=1).flatten()
    keys = pairs[::2]
    value_text = pairs[1::2]

    is_query = pc.equal(keys, "qid").to_numpy(zero_copy_only=False)
    query_positions = np.full(len(lines), -1)
    query_positions[row_indices[is_query]] = np.flatnonzero(is_query)

    feature_indices = keys.filter(~is_query).cast(pa.int64()).to_numpy()
    values = value_text.filter(~is_query).cast(pa.float64()).to_numpy()
    is_nonzero = values != 0
    return _SparseRows(
        labels=pc.list_element(tokens, 0),
        query_ids=value_text.take(pa.array(query_positions, mask=query_positions < 0)),
        row_indices=row_indices[~is_query][is_nonzero],
        feature_indices=feature_indices[is_nonzero],
        values=values[is_nonzero],
    )


def _find_field_starts(
    row_indices: NDArray[np.int64], feature_indices: NDArray[np.int64], row_count: int
) -> list[int]:
    """Return the first index of each one-hot field. A field is a contiguous range of indices.

    Greedily adds the boundary that separates the most pairs of adjacent entries, for as long as
    it separates a pair in at least half of the rows.
    """
    order = np.lexsort((feature_indices, row_indices))
    sorted_indices = feature_indices[order]
    is_same_row = np.diff(row_indices[order]) == 0
    lower = sorted_indices[:-1][is_same_row]
    upper = sorted_indices[1:][is_same_row]
    starts = [0]
    while len(lower) and len(starts) < _MAX_FIELDS:
        candidates = np.unique(upper)
        counts = np.sort(lower).searchsorted(candidates) - np.sort(upper).searchsorted(candidates)
        if 2 * counts.max() < row_count:
            break
        boundary = int(candidates[counts.argmax()])
        starts.append(boundary)
        is_unseparated = (lower >= boundary) | (upper < boundary)
        lower = lower[is_unseparated]
        upper = upper[is_unseparated]
    return sorted(starts)


class LibsvmSource(Source):
    """Exposes the libSVM columns in `training_columns`, or else derives columns from the file."""

    def __init__(
        self, source_input: Input, label: str, training_columns: Sequence[str] = ()
    ) -> None:
        self.input = source_input
        with contextlib.closing(self._read_blocks()) as blocks:
            first_block = next(blocks, None)
        if first_block is None:
            raise UserError(f"{source_input} has no rows")
        sample = self._parse_block(first_block)
        names = [label]
        if sample.query_ids.null_count < len(sample.query_ids):
            names.append("qid")
        feature_columns = [name for name in training_columns if _COLUMN_NAME.fullmatch(name)]
        names += feature_columns or self._derive_columns(sample)
        super().__init__(source_input, names)

    def _find_numeric_indices(self) -> list[int] | None:
        """Return the indices that ever have a value other than 1, or None if there are too many."""
        indices: set[int] = set()
        for rows in ordered_map(self._parse_block, self._read_blocks()):
            block_indices = np.unique(rows.feature_indices[rows.values != 1])
            indices.update(block_indices[: _MAX_NUMERIC_COLUMNS + 1].tolist())
            if len(indices) > _MAX_NUMERIC_COLUMNS:
                return None
        return sorted(indices)

    def _derive_columns(self, sample: _SparseRows) -> list[str]:
        numeric_indices = self._find_numeric_indices()
        names = ["levels"] if numeric_indices is None else [f"x{i}" for i in numeric_indices]
        is_one_hot = ~np.isin(sample.feature_indices, numeric_indices or [])
        starts = _find_field_starts(
            sample.row_indices[is_one_hot], sample.feature_indices[is_one_hot], len(sample.labels)
        )
        names += [f"ids_{start}_{stop - 1}" for start, stop in itertools.pairwise(starts)]
        names.append(f"ids_{starts[-1]}_up")
        return names

    def has_column(self, name: str) -> bool:
        return name in self.column_names or bool(_COLUMN_NAME.fullmatch(name))

    def _read_blocks(self) -> Generator[_LineBlock]:
        row_count = 0
        with open_text(self.input) as file:
            while raw_lines := file.readlines(_BYTES_PER_CHUNK):
                lines = pa.array(filter(None, map(_strip_comment, raw_lines)), pa.string())
                if len(lines):
                    yield _LineBlock(row_count, lines)
                row_count += len(lines)

    def _parse_block(self, block: _LineBlock) -> _SparseRows:
        is_valid = match_regex(block.lines, _LINE_PATTERN)
        if not is_valid.all():
            index = int(is_valid.argmin())
            location = self.locate_row(block.first_row_index + index)
            line = block.lines[index].as_py()[:80]
            raise UserError(f"{self}, {location}: expected `label index:value ...`, got {line!r}")
        return _parse_lines(block.lines)

    def _read_columns(self, names: list[str], chunk_rows: int) -> Iterator[Chunk]:
        def build_columns(block: _LineBlock) -> list[pa.Array]:
            rows = self._parse_block(block)
            return [rows.build_column(name) for name in names]

        return create_chunks(names, ordered_map(build_columns, self._read_blocks()))

    def locate_row(self, row_index: int) -> str:
        return locate_line(self.input, row_index, _strip_comment)
