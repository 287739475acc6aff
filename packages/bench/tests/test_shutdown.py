import functools
import gc
import pickle
import subprocess
import sys
import types

import pytest

from recloop.bench.shutdown import skip_final_collection


@pytest.mark.parametrize(
    ("triton_version", "expected_frozen"),
    [(None, True), ("3.8.0", True), ("3.9.0", False), ("3.10.0+git1a2b", False)],
)
def test_objects_are_frozen_unless_triton_uses_nanobind(
    monkeypatch, triton_version, expected_frozen
):
    triton = triton_version and types.SimpleNamespace(__version__=triton_version)
    monkeypatch.setitem(sys.modules, "triton", triton)
    try:
        if not expected_frozen:
            gc.freeze()
        frozen_count = gc.get_freeze_count()
        skip_final_collection()
        assert (gc.get_freeze_count() > frozen_count) == expected_frozen
        assert expected_frozen or gc.get_freeze_count() == 0
    finally:
        gc.unfreeze()


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import triton; from recloop.bench.cli.main import main; main()", "--help"],
        ["-m", "recloop.bench.harness.worker_api", "job.pickle"],
    ],
    ids=["command", "harness job"],
)
def test_exit_reports_no_leaks_after_importing_triton(tmp_path, arguments):
    pytest.importorskip("triton")
    job = functools.partial(exec, "import triton", {})
    (tmp_path / "job.pickle").write_bytes(pickle.dumps(sys.path) + pickle.dumps(job))
    command = [sys.executable, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600)
    assert process.returncode == 0, process.stderr
    assert "leaked" not in process.stderr
