"""Incremental writing of a store to disk."""

import contextlib
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np

from recloop.core.filesystem.atomic_write import write_json
from recloop.sparse.data.dataset.background_writer import BackgroundWriter
from recloop.sparse.data.encoded_dataset import ARRAY_DTYPES, FORMAT, MANIFEST_FILE, VERSION, Store


class StoreWriter:
    """Appends chunks to a new directory. Leaving the context without an error writes the manifest.

    Writes are asynchronous, so an appended chunk must not be modified.
    """

    def __init__(self, directory: Path) -> None:
        directory.mkdir()
        self._directory = directory
        self._exit_stack = contextlib.ExitStack()
        self._shapes: dict[str, list[int]] = {}
        self._writers: dict[str, BackgroundWriter] = {}

    def __enter__(self) -> Self:
        return self

    def append(self, chunk: Store) -> None:
        arrays = chunk.get_arrays()
        if self._shapes:  # only the first chunk contributes the leading zero offset
            arrays["list_ends"] = chunk.list_ends[1:] + self._shapes["list_ids"][0]
        for name, array in arrays.items():
            if name not in self._writers:
                writer = BackgroundWriter(self._directory / f"{name}.bin")
                self._writers[name] = self._exit_stack.enter_context(writer)
            contiguous = np.ascontiguousarray(array, ARRAY_DTYPES[name])
            self._writers[name].write(contiguous.reshape(-1).data)
            shape = self._shapes.setdefault(name, [0, *array.shape[1:]])
            shape[0] += len(array)

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._exit_stack.__exit__(error_type, error, traceback)
        if error_type is None:
            manifest = {"format": FORMAT, "version": VERSION, "shapes": self._shapes}
            write_json(self._directory / MANIFEST_FILE, manifest)
