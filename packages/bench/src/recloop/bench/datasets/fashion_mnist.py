"""Fashion-MNIST (Zalando Research, MIT license), read from its IDX files."""

import gzip
import hashlib
import http.client
import math
import os
import struct
import sys
import urllib.request
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recloop.bench.errors import UsageError
from recloop.bench.harness.results import write_file_atomically

DEFAULT_MIRROR = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
)
SYSTEM_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
# Checksums of the decompressed contents, which do not change if a mirror recompresses them.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_MAX_FILE_BYTES = 1 << 30
_GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)


class Images(NamedTuple):
    pixels: NDArray[np.uint8]
    """Shape [N, 28, 28]."""
    labels: NDArray[np.uint8]
    """Shape [N]."""

    def take_first(self, count: int | None) -> "Images":
        return Images(self.pixels[:count], self.labels[:count])


def _find_file(directory: Path, name: str) -> Path | None:
    """Find the gzipped or decompressed file, in `directory` or torchvision's subdirectories."""
    locations = (directory / subdirectory for subdirectory in (".", "raw", "FashionMNIST/raw"))
    paths = (location / f"{name}{suffix}" for location in locations for suffix in ("", ".gz"))
    return next((path for path in paths if path.is_file()), None)


def _download_file(url: str, path: Path) -> None:
    print(f"downloading {url}", file=sys.stderr)
    try:
        with (
            urllib.request.urlopen(url, timeout=60) as response,
            gzip.open(response) as decompressed,
        ):
            contents = decompressed.read(_MAX_FILE_BYTES)
    except (OSError, ValueError, http.client.HTTPException, *_GZIP_ERRORS) as error:
        raise UsageError(f"cannot download {url}: {error}. Use --data for local files") from None
    if hashlib.sha256(contents).hexdigest() != SHA256[path.name]:
        raise UsageError(f"{url} does not match Fashion-MNIST's checksum and was discarded")
    write_file_atomically(path, contents)


def fetch_dataset(directory: Path | None, mirror: str | None) -> Path:
    """Return the dataset's directory, downloading any missing files.

    An explicit `directory` is modified only if `mirror` is also set.
    """
    if directory is not None and mirror is None:
        return directory
    if mirror is None and all(_find_file(SYSTEM_DIRECTORY, name) for name in SHA256):
        return SYSTEM_DIRECTORY
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    directory = directory or cache_directory / "recloop" / "fashion-mnist"
    for name in SHA256:
        if _find_file(directory, name) is None:
            _download_file(f"{(mirror or DEFAULT_MIRROR).rstrip('/')}/{name}.gz", directory / name)
    return directory


def _read_idx(directory: Path, name: str, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    path = _find_file(directory, name)
    if path is None:
        raise UsageError(f"{directory} has no {name} or {name}.gz; pass --download to fetch it")
    contents = path.read_bytes()
    header_size = 8 + 4 * len(item_shape)
    try:
        if contents.startswith(b"\x1f\x8b"):
            contents = gzip.decompress(contents)
        header = struct.unpack(f">{2 + len(item_shape)}I", contents[:header_size])
    except (struct.error, *_GZIP_ERRORS):
        raise UsageError(f"{path} is truncated or corrupt") from None
    magic_number, item_count, *dimensions = header
    if (magic_number, *dimensions) != (0x801 + len(item_shape), *item_shape):
        expected = "28x28 images" if item_shape else "labels"
        raise UsageError(f"{path} is not an idx file of {expected}")
    if len(contents) != header_size + item_count * math.prod(item_shape):
        raise UsageError(f"{path} is truncated or corrupt")
    values = np.frombuffer(contents, np.uint8, offset=header_size)
    return values.reshape(item_count, *item_shape).copy()


def read_split(directory: Path, split: str) -> Images:
    """Read the `train` or `t10k` split."""
    pixels = _read_idx(directory, f"{split}-images-idx3-ubyte", (28, 28))
    labels = _read_idx(directory, f"{split}-labels-idx1-ubyte", ())
    if not 0 < len(pixels) == len(labels):
        raise UsageError(f"{directory} has {len(pixels)} {split} images and {len(labels)} labels")
    if labels.max() > 9:
        raise UsageError(
            f"{directory} has the {split} label {labels.max()}; the classes are 0 to 9"
        )
    return Images(pixels, labels)
