"""Durable, atomic writes."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from recloop.core.errors import RunError, UserError
from recloop.core.state_types import JsonObject

PARTIAL_SUFFIX = ".partial"


def fsync_path(path: Path) -> None:
    """Flush a file's contents, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def fsync_tree(root: Path) -> None:
    """Flush `root` and everything under it to disk."""
    for path in (*root.rglob("*"), root):
        fsync_path(path)


def commit_path(staging_path: Path, path: Path) -> None:
    """Flush a file or directory and rename it to `path`, atomically even on power loss."""
    fsync_tree(staging_path)
    staging_path.replace(path)
    fsync_path(path.parent)


def delete_directory_atomically(directory: Path) -> None:
    """Rename `directory` and then delete it, so that a crash leaves no partial directory."""
    pending_delete_path = directory.with_name(f".{directory.name}.removed{PARTIAL_SUFFIX}")
    shutil.rmtree(pending_delete_path, ignore_errors=True)
    shutil.rmtree(directory.rename(pending_delete_path))


@contextlib.contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging path that is renamed to `path` if the block succeeds."""
    staging_path = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield staging_path
        commit_path(staging_path, path)
    finally:
        staging_path.unlink(missing_ok=True)


@contextlib.contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` into a `RunError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory that is renamed to `directory` if the block succeeds."""
    staging_directory = directory.with_name(f".{directory.name}{PARTIAL_SUFFIX}")
    shutil.rmtree(staging_directory, ignore_errors=True)
    try:
        with report_write_errors(directory):
            staging_directory.mkdir(parents=True)
            yield staging_directory
            commit_path(staging_directory, directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def write_json(path: Path, value: Mapping[str, object]) -> None:
    """Write `value` to `path` atomically. Raises `RunError` if the write fails."""
    with report_write_errors(path), write_file_atomically(path) as staging_path:
        staging_path.write_text(json.dumps(value, indent=1), "utf-8")


def read_versioned_json(path: Path, format_name: str, version: int) -> JsonObject:
    """Read a JSON object that has `format` and `version` keys.

    Args:
        path: The file to read.
        format_name: The expected value of `format`.
        version: The highest supported value of `version`.

    Raises:
        UserError: If the file is unreadable, or has another format or a higher version.
    """
    try:
        contents = json.loads(path.read_bytes())
        actual_format = contents["format"]
        is_newer = contents["version"] > version
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is not a readable {format_name} file: {error}") from None
    if actual_format != format_name:
        raise UserError(f"{path} is not a {format_name} file: its format is {actual_format!r}.")
    if is_newer:
        raise UserError(
            f"{path} has version {contents['version']}, which needs a newer recloop. "
            f"This release reads versions up to {version}."
        )
    return contents
