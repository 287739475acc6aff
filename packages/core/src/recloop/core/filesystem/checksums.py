"""File checksums."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import xxhash

from recloop.core.errors import UserError


def compute_checksum(path: Path) -> str:
    """Return the XXH3-128 hex digest of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def verify_checksum(path: Path, checksums: Mapping[str, str]) -> None:
    """Raise `UserError` unless the file matches `checksums[path.name]`."""
    if not path.is_file() or compute_checksum(path) != checksums[path.name]:
        raise UserError(f"{path} is missing or corrupt")
