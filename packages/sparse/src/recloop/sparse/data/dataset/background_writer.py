"""A file that is written, and flushed to disk, while its producer continues."""

import collections
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from recloop.core.filesystem.atomic_write import fsync_path

_MAX_PENDING_WRITES = 4
_SYNC_INTERVAL_BYTES = 64 << 20


class BackgroundWriter:
    """Appends buffers to a new file. A later `write` or `__exit__` raises any I/O error.

    Periodic syncs shorten the final sync, which precedes the atomic rename of the directory.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("wb")
        # One writer, since file systems serialize buffered writes to a file.
        self._write_thread = ThreadPoolExecutor(1)
        self._sync_thread = ThreadPoolExecutor(1)
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._sync: Future[None] | None = None
        self._unsynced_bytes = 0

    def __enter__(self) -> Self:
        return self

    def write(self, buffer: memoryview) -> None:
        self._pending.append(self._write_thread.submit(self._write_buffer, buffer))
        if len(self._pending) > _MAX_PENDING_WRITES:
            self._pending.popleft().result()

    def _write_buffer(self, buffer: memoryview) -> None:
        self._unsynced_bytes += self._file.write(buffer)
        if self._unsynced_bytes >= _SYNC_INTERVAL_BYTES and (not self._sync or self._sync.done()):
            self._wait_for_sync()
            self._sync = self._sync_thread.submit(fsync_path, self._path)
            self._unsynced_bytes = 0

    def _wait_for_sync(self) -> None:
        """The OS reports a writeback error only once, so no sync's result may be dropped."""
        if self._sync is not None:
            self._sync.result()

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._file, self._sync_thread, self._write_thread:
            if error_type is None:
                for write in self._pending:
                    write.result()
                self._wait_for_sync()
