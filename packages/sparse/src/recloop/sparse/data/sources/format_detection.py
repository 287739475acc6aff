"""Detection of an input's format from its contents."""

import re
from collections.abc import Sequence

from recloop.core.errors import UserError
from recloop.sparse.data.settings import DataSettings
from recloop.sparse.data.sources.arrow import ParquetSource, TableSource
from recloop.sparse.data.sources.base import Source
from recloop.sparse.data.sources.delimited import DelimitedSource
from recloop.sparse.data.sources.dialect import detect_dialect
from recloop.sparse.data.sources.discovery import Input
from recloop.sparse.data.sources.json_lines import JsonLinesSource
from recloop.sparse.data.sources.libsvm import LibsvmSource, is_libsvm
from recloop.sparse.data.sources.text_io import open_text

_SAMPLE_CHARACTERS = 1 << 20


def open_source(
    source_input: Input,
    settings: DataSettings,
    expected_columns: Sequence[str],
    *,
    training_columns: Sequence[str] = (),
    allow_other_separators: bool = False,
) -> Source:
    """Detect the format of `source_input`, and open it.

    Args:
        source_input: A file or an in-memory table.
        settings: Format overrides, and the label column.
        expected_columns: Column names that identify the header row of delimited text.
        training_columns: The columns that training derived, for libSVM text, which has no schema.
        allow_other_separators: Also try the standard separators if `settings.separator` is set.

    Raises:
        UserError: If the input is empty, unreadable or in an unsupported format.
    """
    if source_input.path is None:
        return TableSource(source_input)
    with source_input.path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return ParquetSource(source_input)
    with open_text(source_input) as text_file:
        sample = text_file.read(_SAMPLE_CHARACTERS)
    if re.match(r'\s*\{\s*["}]', sample):
        return JsonLinesSource(source_input)
    if re.match(r"\s*\[\s*\{", sample):
        raise UserError(f"{source_input} is a JSON array; expected JSON Lines, one object per line")
    label = settings.labels[0] if settings.labels else None
    if not settings.columns and (settings.format == "libsvm" or is_libsvm(sample)):
        return LibsvmSource(source_input, label or "label", training_columns)
    dialect = detect_dialect(
        source_input,
        sample,
        settings,
        expected_columns,
        allow_other_separators=allow_other_separators,
    )
    return DelimitedSource(source_input, dialect, label)
