import json
import re
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from recloop.bench.doctor.versions import find_version_mismatches

COMPATIBLE_VERSIONS = {"torch": "2.14.1+cpu", "torchrec": "1.9.2", "fbgemm-gpu-cpu": "1.9.0"}


@pytest.mark.parametrize(
    ("overrides", "has_gpu", "fix_pattern"),
    [
        ({}, False, None),
        ({"torch": "2.13.0", "torchrec": "1.8.0", "fbgemm-gpu-cpu": "1.8.0"}, False, None),
        ({"torch": "2.13.0"}, False, r"install .*'torch==2.14.\*'$"),
        ({"fbgemm-gpu-cpu": None}, False, r"^[^&]*--no-deps 'fbgemm-gpu-cpu==1.9.\*'$"),
        ({"fbgemm-gpu-cpu": "1.8.0"}, False, r"uninstall .*-cpu && .*-cpu==1.9"),
        ({"fbgemm-gpu": "1.9.0"}, False, r"uninstall .* fbgemm-gpu fbgemm-gpu-cpu && .*-cpu==1.9"),
        ({"fbgemm-gpu": "1.9.0", "fbgemm-gpu-cpu": None}, False, r"fbgemm-gpu && .*-cpu==1.9"),
        ({}, True, r"uninstall .*-cpu && .*'fbgemm-gpu==1.9"),
    ],
)
def test_find_version_mismatches_returns_fix_command(overrides, has_gpu, fix_pattern):
    versions = {
        name: version for name, version in (COMPATIBLE_VERSIONS | overrides).items() if version
    }
    commands = [problem.mend for problem in find_version_mismatches(versions, has_gpu)]
    assert len(commands) == bool(fix_pattern)
    assert all(re.search(fix_pattern, command) for command in commands)


def link_with_requirements(name, site_packages):
    installed = distribution(name)
    for top_level_name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
        if not (site_packages / top_level_name).exists():
            (site_packages / top_level_name).symlink_to(installed.locate_file(top_level_name))
    for requirement in map(Requirement, installed.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            link_with_requirements(requirement.name, site_packages)


def test_recbench_without_other_recloop_packages_runs(tmp_path):
    """In an environment that has only what recloop-bench requires."""
    venv.create(tmp_path / "env", symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    link_with_requirements("recloop-bench", site_packages)

    def run_recbench(arguments, exit_code=0):
        command = [tmp_path / "env/bin/python", "-m", "recloop.bench", *arguments.split()]
        process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert process.returncode == exit_code, process.stderr
        return process.stdout or process.stderr

    (tmp_path / "custom.py").write_text("def job(): return {'loss': 0.25}")
    assert "0.25" in run_recbench("run function custom.py:job --runs 2 --warm-up 0 --out r.json")
    assert "not distinguishable" in run_recbench("compare r.json r.json")
    assert "r.html" in run_recbench("report r.json --out r.html")
    assert re.search("install .*recloop-sparse", run_recbench("run sparse", exit_code=2))
    assert "PyTorch is not installed" in run_recbench("doctor")
    (site_packages / "deepspeed-0.20.4.dist-info").mkdir()
    (site_packages / "deepspeed-0.20.4.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: deepspeed\nVersion: 0.20.4\nRequires-Dist: rich<2"
    )
    (site_packages / "deepspeed.py").write_text("import os; os.abort()")
    diagnosis = json.loads(run_recbench("doctor --json", exit_code=1))
    assert [library["error"] for library in diagnosis["libraries"] if library["version"]] == [
        "crashed with signal 6"
    ]
    (problem,) = diagnosis["problems"]
    assert problem["mend"].endswith("'rich<2'") and sys.executable not in problem["mend"]
