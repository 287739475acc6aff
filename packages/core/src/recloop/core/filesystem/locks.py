"""Advisory file locks, which are released when their process exits."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_lock_descriptors: set[int] = set()


@contextlib.contextmanager
def lock_file(path: Path, *, shared: bool = False, wait: bool = False) -> Iterator[None]:
    """Hold a `flock` on an existing file. Raises `BlockingIOError` if contended, unless `wait`."""
    descriptor = os.open(path, os.O_RDONLY if shared else os.O_RDWR)
    _lock_descriptors.add(descriptor)
    try:
        operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, operation if wait else operation | fcntl.LOCK_NB)
        yield
    finally:
        _lock_descriptors.discard(descriptor)
        os.close(descriptor)


def _drop_inherited_locks() -> None:
    """Prevent a forked DataLoader worker from retaining the lock of a killed trainer."""
    for descriptor in _lock_descriptors:
        null_descriptor = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null_descriptor, descriptor)
        os.close(null_descriptor)


os.register_at_fork(after_in_child=_drop_inherited_locks)
