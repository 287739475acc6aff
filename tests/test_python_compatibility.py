"""The ruff configuration rejects code that Python 3.12, which runs the GPU tests, cannot import."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TYPE_CHECKING_IMPORT = "import typing\nif typing.TYPE_CHECKING:\n    from decimal import Decimal\n"


@pytest.mark.parametrize("path", ["packages/core/src/recloop/core/new.py", "tests/test_new.py"])
@pytest.mark.parametrize(
    ("source", "expected_code"),
    [
        ("try:\n    print()\nexcept KeyError, OSError:\n    raise\n", "invalid-syntax"),
        ('template = t"{1}"\n', "invalid-syntax"),
        ("class Box[T = int]: ...\n", "invalid-syntax"),
        ("class Node:\n    def copy(self) -> Node: ...\n", "F821"),
        ("class Tree:\n    root: Node\nclass Node: ...\n", "F821"),
        (TYPE_CHECKING_IMPORT + "def parse_price() -> Decimal: ...\n", "TC004"),
        ('def find_index() -> "int" | None: ...\n', "TC010"),
    ],
)
def test_ruff_code_requiring_newer_python_is_rejected(path, source, expected_code):
    pytest.importorskip("ruff")
    command = [sys.executable, "-m", "ruff", "check", "--output-format", "json"]
    process = subprocess.run(
        [*command, "--stdin-filename", path], input=source, capture_output=True, text=True, cwd=ROOT
    )
    assert f'"code": "{expected_code}"' in process.stdout, process.stdout + process.stderr
