"""DuckDB connections with a bounded thread count and memory limit."""

import glob
import os
from pathlib import Path

import duckdb

from recloop.sparse.data.parallel_map import get_worker_count


def escape_path(path: str) -> str:
    """Return a path that matches only this file. DuckDB would expand globs, `~` and URLs."""
    return glob.escape(os.path.realpath(path))


def connect_duckdb(
    spill_directory: Path | None = None, thread_count: int | None = None
) -> duckdb.DuckDBPyConnection:
    """Open an in-memory database that never installs or loads extensions.

    Args:
        spill_directory: Where queries spill to disk. None disables spilling.
        thread_count: Defaults to `get_worker_count()`, but at least 2.
    """
    # On one thread DuckDB splits results at other boundaries, which numeric statistics depend on.
    thread_count = thread_count or max(get_worker_count(), 2)
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "threads": thread_count,
            "memory_limit": f"{max(thread_count, 4) * 250}MB",
            "temp_directory": str(spill_directory or ""),
        }
    )
    connection.execute("SET enable_progress_bar = false")
    # A thread stalls when the ordered result buffer is full, so size it for one batch per thread.
    connection.execute(f"SET streaming_buffer_size = '{thread_count * 16}MB'")
    return connection
