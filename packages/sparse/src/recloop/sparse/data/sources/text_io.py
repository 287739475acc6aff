"""Access to the lines of plain or compressed UTF-8 files."""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterator

import pyarrow as pa

from recloop.core.errors import UserError
from recloop.sparse.data.sources.discovery import Input


@contextlib.contextmanager
def open_text(source_input: Input) -> Iterator[io.TextIOWrapper]:
    """Open a file without newline translation. Decoding and I/O errors raise `UserError`."""
    try:
        with io.TextIOWrapper(pa.input_stream(source_input.path), "utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(
            f"{source_input} is neither Parquet nor UTF-8 text; convert it to UTF-8"
        ) from None
    except OSError as error:
        raise UserError(f"cannot read {source_input}: {error}") from None


def locate_line(source_input: Input, row_index: int, is_row: Callable[[str], object]) -> str:
    """Return `line N` for a file in which every line that satisfies `is_row` is one row."""
    with open_text(source_input) as file:
        line_numbers = (line_number for line_number, line in enumerate(file, 1) if is_row(line))
        return f"line {next(itertools.islice(line_numbers, row_index, None))}"
