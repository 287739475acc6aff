"""The orchestration of tools/check-gpu, with shell commands in place of the GPU's work."""

import json
import runpy
import time
import types
from pathlib import Path

import pytest
import typer

from recloop.bench.cli.main import app
from recloop.bench.errors import UsageError
from recloop.bench.suites.sparse.workloads import LARGE_WORKLOADS, WORKLOADS

SCRIPT = Path(__file__).parent.parent / "tools" / "check-gpu"
check_gpu = types.SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def make_phase(directory, name, script, queue=None, result_name=None):
    command = ["sh", "-c", f"cd {directory}; {script}"]
    return check_gpu.Phase(name, command, queue, result_name and directory / result_name)


def run_phases(directory, phases, timeout_s=60):
    passed = check_gpu.run_phases(phases, directory / "out.json", timeout_s)
    report = json.loads((directory / "out.json").read_text())
    assert report["passed"] == passed
    return report


def test_queues_run_concurrently_and_then_timed_phases_run_serially(tmp_path, capsys):
    write_result = """echo '{"passed": true, "speedup": 2.5}' >result.json"""
    phases = [
        make_phase(
            tmp_path, "c", f"sleep 0.1; printf c >>log; {write_result}", None, "result.json"
        ),
        make_phase(tmp_path, "a", "until [ -e flag ]; do sleep 0.01; done; printf a >>log", "one"),
        make_phase(tmp_path, "b", "printf b >>log", "one"),
        make_phase(tmp_path, "flag", "touch flag", "two"),
        make_phase(tmp_path, "d", "printf d >>log; cp out.json partial.json"),
    ]
    assert run_phases(tmp_path, phases)["passed"]
    assert (tmp_path / "log").read_text() == "abcd"
    partial = json.loads((tmp_path / "partial.json").read_text())
    assert not partial["passed"] and partial["phases"]["c"]["result"]["speedup"] == 2.5
    assert "c: passed speedup=2.5" in capsys.readouterr().out


def test_failures_and_timeouts_are_recorded(tmp_path, monkeypatch):
    # The clock advances by 30 s for each hung phase, so the result does not depend on the load.
    clock = types.SimpleNamespace(
        monotonic=lambda: 30 * len(list(tmp_path.glob("hung*"))), sleep=time.sleep
    )
    monkeypatch.setitem(check_gpu.run_phases.__globals__, "time", clock)
    phases = [
        make_phase(tmp_path, "hung test", "touch hung1; exec sleep 100", "tests"),
        make_phase(tmp_path, "crash", "echo cause; exit 3"),
        make_phase(tmp_path, "no result", "true", None, "missing.json"),
        make_phase(tmp_path, "hung benchmark", "touch hung2; exec sleep 100"),
        make_phase(tmp_path, "last", "true"),
    ]
    report = run_phases(tmp_path, phases, timeout_s=60)
    statuses = [record["status"] for record in report["phases"].values()]
    assert statuses == ["interrupted", "failed", "failed", "interrupted", "not run"]
    assert not report["passed"] and report["phases"]["crash"]["output"] == "cause\n"


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        (["", "<skipped/>"], (True, 1, 0, 1)),
        (["", "<failure>cause</failure>", "<error/>"], (False, 1, 2, 0)),
        (["<skipped/>"], (False, 0, 0, 1)),
    ],
)
def test_junit_results_are_counted(tmp_path, outcomes, expected):
    cases = (f'<testcase name="t{i}">{outcome}</testcase>' for i, outcome in enumerate(outcomes))
    (tmp_path / "tests.xml").write_text(f"<testsuite>{''.join(cases)}</testsuite>")
    result = check_gpu.read_result(tmp_path / "tests.xml")
    keys = "passed", "passed_count", "failed_count", "skipped_count"
    assert tuple(result[key] for key in keys) == expected


def test_only_selects_phases_with_their_warm_ups(tmp_path):
    phases = check_gpu.plan_phases(tmp_path)
    selected = check_gpu.select_phases(phases, ["pipe", "sparse/kaggle"])
    assert [phase.name for phase in selected] == ["sparse/kaggle", "sparse/kaggle/warm-up", "pipe"]
    timed = {phase.name for phase in check_gpu.select_phases(phases, ["sparse"]) if not phase.queue}
    assert timed == {f"sparse/{name}" for name in WORKLOADS | LARGE_WORKLOADS}
    with pytest.raises(UsageError, match="unknown phase 'spars'"):
        check_gpu.select_phases(phases, ["spars"])


def test_recbench_parses_the_planned_commands(tmp_path):
    (tmp_path / "cuda").mkdir()
    for name in ("train.tsv", "test.tsv"):
        (tmp_path / "cuda" / name).touch()
    for phase in check_gpu.plan_phases(tmp_path):
        if phase.command[2] == "recloop.bench":
            command, arguments = typer.main.get_command(app), list(map(str, phase.command[3:]))
            while hasattr(command, "commands"):
                command = command.commands[arguments.pop(0)]
            command.make_context(phase.name, arguments)
