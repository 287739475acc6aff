"""Helpers for the tests of the recbench command."""

import gzip
import json
import struct

from typer.testing import CliRunner

from recloop.bench.cli.main import app


def run_recbench(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def get_json_result(*arguments, exit_code=0):
    invocation = run_recbench(*arguments, "--json")
    assert invocation.exit_code == exit_code, invocation.stderr
    return json.loads(invocation.stdout)


def get_usage_error(*arguments):
    invocation = run_recbench(*arguments)
    assert (invocation.exit_code, invocation.stdout) == (2, "")
    return invocation.stderr


def write_idx_files(directory, train_size=700, test_size=101):
    """Write random images in which the position of one bright row encodes the label."""
    import numpy as np

    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for split, count in (("train", train_size), ("t10k", test_size)):
        labels = rng.integers(10, size=count, dtype=np.uint8)
        pixels = rng.integers(100, size=(count, 28, 28), dtype=np.uint8)
        pixels[np.arange(count), labels * 2] = 255
        for name, values in (("images-idx3", pixels), ("labels-idx1", labels)):
            header = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape)
            contents = gzip.compress(header + values.tobytes(), 1)
            (directory / f"{split}-{name}-ubyte.gz").write_bytes(contents)
    return directory
