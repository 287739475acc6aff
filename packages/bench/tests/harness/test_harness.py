"""These tests use real processes. Jobs report their times where a test needs exact values."""

import functools
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from bench_jobs import get_json_result, get_usage_error, run_recbench
from jobs import wait_until
from recloop.bench import Benchmark, Result, measure, record, turns
from recloop.bench.errors import UsageError

THREE_RUNS = ("--runs", 3, "--warm-up", 0)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_echo_command(**values):
    return f"echo '{json.dumps(values)}'"


def measure_case(contenders, runs=1, **options):
    benchmark = Benchmark("test", contenders, warm_up_runs=0, **options)
    result = measure(benchmark, runs=runs, max_ratio=math.inf)
    assert result.failure is None
    return result.cases[0]


def test_run_command_alternates_jobs_and_discards_warm_up():
    jobs = "printf a >>order", "--baseline", "printf b >>order"
    result = get_json_result(
        "run", "command", *jobs, "--runs", 4, "--max-ratio", "inf", "--out", "r.json"
    )
    assert Path("order").read_text() == "ba" + "baabbaab"
    assert (
        result
        == json.loads(Path("r.json").read_text())
        == Result.read_json("r.json").to_json_object()
    )
    assert (result["format"], result["version"], result["passed"]) == ("recloop-benchmark", 1, True)
    assert len(result["cases"][0]["contenders"]["candidate"]["samples"]) == 4
    assert result["hardware"]["cores"] >= 1 and "recloop-bench" in result["versions"]


def test_turns_suspends_other_candidates():
    def job(letter):
        log = os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

        def write_continuously():
            while os.write(log, letter.encode()):
                time.sleep(0.001)

        threading.Thread(target=write_continuously, daemon=True).start()
        for index in turns(2, warm_up=1):
            time.sleep(0.05)  # lets the other job's SIGSTOP take effect
            os.write(log, f"[{letter}{index}:".encode())
            time.sleep(0.02)
            os.write(log, b"]")
        return {"pid": os.getpid()}

    case = measure_case({letter: functools.partial(job, letter) for letter in "ab"}, runs=2)
    intervals = [
        segment.partition("]")[0].split(":") for segment in Path("log").read_text().split("[")[1:]
    ]
    assert " ".join(interval for interval, _ in intervals) == "b0 a0 a1 b1 b2 a2 a0 b0 b1 a1 a2 b2"
    assert all(set(output) <= {interval[0]} for interval, output in intervals)
    samples = [sample for runs in case.contenders.values() for sample in runs.samples]
    assert len({sample.values["pid"] for sample in samples}) == 4
    for sample in samples:
        assert len(sample.turns_s) == 2
        assert sum(sample.turns_s) == sample.train_time_s < sample.total_time_s


def test_sample_multiple_workers_has_per_rank_peaks_and_slowest_time():
    Path("worker.py").write_text(
        "import os, time\n"
        "from recloop.bench import record, turns\n"
        "rank = int(os.environ['RANK'])\n"
        "buffer = b'x' * (100_000_000 * rank)\n"
        "for _ in turns(2): time.sleep(0.05 * rank)\n"
        "record(rank=rank, examples=10, peak_bytes={f'stage {rank}': 7})\n"
    )
    two_worker_command = (
        f"export WORLD_SIZE=2; for n in 1 0; do RANK=$n {sys.executable} worker.py & done; wait"
    )
    single_process_command = [sys.executable, "-c", "buffer = b'x' * 60_000_000"]
    (sample,) = measure_case({"two": two_worker_command})["two"].samples
    peaks = sample.peak_bytes
    assert peaks["worker 1"] - peaks["worker 0"] == pytest.approx(1e8, rel=0.05)
    assert peaks["stage 0"] == peaks["stage 1"] == 7
    assert min(sample.turns_s) >= 0.05 and sample.examples == 10
    assert [values["rank"] for values in sample.worker_values] == [0, 1]
    # Not the size of this process, which a child's ru_maxrss would start from.
    assert 6e7 < measure_case({"one": single_process_command})["one"].peak_bytes["worker 0"] < 1e8


def test_measure_multiple_baselines_gates_against_fastest():
    times_s = {"slow": 3, "fast": 1, "candidate": 2}
    jobs = {name: make_echo_command(train_time_s=time_s) for name, time_s in times_s.items()}
    benchmark = Benchmark("test", jobs, baseline="slow", other_baselines=["fast"], warm_up_runs=0)
    result = measure(benchmark, runs=1)
    assert (result.cases[0].baseline, result.cases[0].gated) == ("fast", ["candidate"])
    assert [gate.passed for gate in result.gates] == [False]


def test_concurrent_setup_completes_before_first_interval():
    def job(name, other_name, delay_s):
        Path(f"{name}-started").touch()
        while not Path(f"{other_name}-started").exists():
            time.sleep(0.01)
        time.sleep(delay_s)
        Path(f"{name}-ready").touch()
        for _ in turns():
            assert Path(f"{other_name}-ready").exists()

    jobs = {"a": functools.partial(job, "a", "b", 0), "b": functools.partial(job, "b", "a", 0.2)}
    benchmark = Benchmark("test", jobs, warm_up_runs=0, concurrent_setup=True)
    assert measure(benchmark, runs=1, timeout_s=60).passed
    with pytest.raises(UsageError, match="a does not call turns"):
        measure_case({"a": "true"}, concurrent_setup=True)


def test_measure_noisy_job_adds_runs_until_precision_is_reached():
    noisy_command = """echo >>count; echo "{\\"train_time_s\\": 1.$(( $(wc -l <count) % 2 ))}" """
    jobs = {"constant": make_echo_command(train_time_s=1), "noisy": noisy_command}
    benchmark = Benchmark("test", jobs, baseline="constant", runs=3, warm_up_runs=0, precision=0.05)
    (case,) = measure(benchmark).cases
    assert 8 < len(case["constant"].samples) < 15
    assert case.ratios["noisy"].is_within(0.05)


@pytest.mark.parametrize(
    ("job", "failed_gate"),
    [
        (make_echo_command(train_time_s=1.14, loss=1.005), None),
        (make_echo_command(train_time_s=1.16, loss=1), "ratio"),
        (make_echo_command(train_time_s=0.1, loss=1.02), "loss"),
        (make_echo_command(train_time_s=0.1), "loss"),
        (
            f"mkdir once && {make_echo_command(train_time_s=1, loss=9)} "
            f"|| {make_echo_command(train_time_s=1, loss=1)}",
            "loss",
        ),
    ],
)
def test_gates_fail_outside_time_and_loss_limits(job, failed_gate):
    baseline = "--baseline", make_echo_command(train_time_s=1, loss=1)
    result = get_json_result(
        "run", "command", job, *baseline, *THREE_RUNS, exit_code=int(bool(failed_gate))
    )
    failed_gates = [gate["kind"] for gate in result["gates"] if not gate["passed"]]
    assert failed_gates == ([failed_gate] if failed_gate else [])


@pytest.mark.parametrize(
    ("job", "expected_message"),
    [
        ("echo job error >&2; exit 3", "exited with 3\n  job error"),
        ("kill -9 $$", "signal 9"),
        ("sleep 100 & echo $! >pid; wait", "timed out"),
        (make_echo_command(loss=math.nan), "loss = nan"),
        (make_echo_command(train_time_s=0), "train_time_s = 0"),
        (make_echo_command(examples="many"), "examples = many"),
        (make_echo_command(peak_bytes=3), "peak_bytes"),
    ],
)
def test_run_command_invalid_run_replaces_old_result_with_failure(job, expected_message):
    get_json_result("run", "command", "true", "--runs", 1, "--out", "r.json")
    invocation = run_recbench("run", "command", job, "--timeout", 1, "--out", "r.json")
    assert invocation.exit_code == 1 and expected_message in invocation.stderr
    stored = Result.read_json("r.json")
    assert not stored.passed and not stored.cases[0].contenders
    assert "failed benchmark" in get_usage_error("compare", "r.json", "r.json")
    if Path("pid").exists():
        wait_until(lambda: not is_alive(int(Path("pid").read_text())))


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_harness_sigkill_leaves_no_suspended_job():
    Path("custom.py").write_text(
        "import os, time\n"
        "from recloop.bench import turns\n"
        "def job():\n"
        "    os.setsid()\n"
        "    with open('pids', 'a') as file: print(os.getpid(), file=file)\n"
        "    for _ in turns(1000): time.sleep(0.1)\n"
    )
    command = "run function custom:job --baseline custom.py:job --out r.json"
    harness = subprocess.Popen(
        [sys.executable, "-m", "recloop.bench", *command.split()], env=os.environ | {"TMPDIR": "."}
    )
    wait_until(lambda: Path("pids").exists() and len(Path("pids").read_text().split()) == 2)
    harness.send_signal(signal.SIGKILL)
    harness.wait()
    wait_until(lambda: not any(is_alive(int(pid)) for pid in Path("pids").read_text().split()))
    assert Result.read_json("r.json").failure == "it did not finish"


def test_measure_function_exits_without_returning_fails():
    result = measure(Benchmark("test", {"quits": lambda: sys.exit(0)}, warm_up_runs=0), runs=1)
    assert "without returning" in result.failure


def test_worker_api_outside_harness_has_no_effect():
    record(loss=1)
    assert list(turns(2, warm_up=1)) == [0, 1, 2]


def get_failed_gates(out, times, *flags, exit_code=0, megabytes=100, loss=1):
    """Measure one job whose runs report `times`, and return the kinds of the failed gates."""
    lines = (
        json.dumps(
            {"train_time_s": time_s, "loss": loss, "peak_bytes": {"worker 0": megabytes * 10**6}}
        )
        for time_s in times
    )
    Path("lines").write_text("\n".join(lines) + "\n")
    job = "head -1 lines; sed -i 1d lines", "--warm-up", 0, "--runs", len(times), "--out", out
    result = get_json_result("run", "command", *job, *flags, exit_code=exit_code)
    return [gate["kind"] for gate in result["gates"] if not gate["passed"]]


def test_golden_gates_fail_outside_throughput_memory_and_loss_limits():
    get_failed_gates("gold.json", [1 / 9, 1 / 10, 1 / 11])  # the minimum throughput is 10 - 3 x 1

    def check_golden(times, **options):
        return get_failed_gates("new.json", times, "--golden", "gold.json", **options)

    assert check_golden([1 / 7.1], megabytes=109) == []
    assert check_golden([1 / 6.9], exit_code=1) == ["throughput"]
    assert check_golden([0.1], megabytes=111, exit_code=1) == ["memory"]
    assert check_golden([0.1], loss=2, exit_code=1) == ["loss"]


def copy_with_overrides(source, target, **overrides):
    Path(target).write_text(json.dumps(json.loads(Path(source).read_text()) | overrides))


def test_golden_invalid_result_is_rejected_before_any_run():
    job = "run", "command", "echo >>count"
    get_json_result(*job, *THREE_RUNS, "--out", "gold.json")
    get_json_result(*job, "--runs", 2, "--out", "short.json")
    copy_with_overrides("gold.json", "elsewhere.json", hardware={"cpu": "another"})
    copy_with_overrides("gold.json", "later.json", version=2)
    copy_with_overrides(
        "gold.json", "corrupt.json", cases=[{"name": "jobs", "contenders": {"a": {}}}]
    )
    count = Path("count").read_text()
    for name, expected_message in [
        ("short.json", "at least 3 runs"),
        ("elsewhere.json", "cpu was 'another'"),
        ("later.json", "upgrade"),
        ("corrupt.json", "is corrupt"),
        ("count", "not a result"),
        ("nope.json", "cannot read"),
    ]:
        assert expected_message in get_usage_error(*job, "--golden", name)
    assert "settings" in get_usage_error("run", "command", "true", "--golden", "gold.json")
    assert "replace the golden" in get_usage_error(
        *job, "--golden", "gold.json", "--out", "./gold.json"
    )
    assert Path("count").read_text() == count and Result.read_json("gold.json").passed


def test_compare_scaled_times_reports_direction_and_exit_code():
    times = [0.99, 1.0, 1.01, 1.0]
    for name, factor in {"old": 1, "near": 1.02, "slow": 1.3, "fast": 0.7}.items():
        get_failed_gates(name, [factor * time_s for time_s in times])
    get_failed_gates("wrong", [0.1, 0.1], loss=5)
    for name, verdict, exit_code in [
        ("near", "not distinguishable", 0),
        ("slow", "slower", 1),
        ("fast", "faster", 0),
        ("wrong", "faster", 1),
    ]:
        invocation = run_recbench("compare", "old", name)
        assert invocation.exit_code == exit_code and f"], {verdict};" in invocation.stdout
    copy_with_overrides("fast", "elsewhere", hardware={"cpu": "another"})
    assert "--force" in get_usage_error("compare", "old", "elsewhere")
    forced = get_json_result("compare", "old", "elsewhere", "--force")
    assert forced["changes"][0]["ratio"]["value"] == pytest.approx(0.7)


def test_compare_slower_machine_is_not_a_regression():
    for name, times in {"old": (1, 1), "busy": (2, 2), "worse": (1.1, 0.9)}.items():
        Path("candidate").write_text(json.dumps({"train_time_s": times[0]}))
        Path("baseline").write_text(json.dumps({"train_time_s": times[1]}))
        run_recbench(
            "run",
            "command",
            "cat candidate",
            "--baseline",
            "cat baseline",
            *THREE_RUNS,
            "--out",
            name,
        )
    get_failed_gates("idle", [1] * 20)
    get_failed_gates("disturbed", [1.4] * 19 + [1])
    for arguments, verdict in [
        ("old busy", "not distinguishable"),
        ("old busy --absolute", "slower"),
        ("old worse", "slower"),
        ("idle disturbed", "not distinguishable"),
    ]:
        result = get_json_result("compare", *arguments.split(), exit_code=int(verdict == "slower"))
        assert result["changes"][-1]["ratio"]["verdict"] == verdict


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("function nope.py:job", "does not exist"),
        ("function json:nope", "no function nope"),
        ("function nope:job", "cannot import nope"),
        ("function json", "MODULE:NAME"),
        ("command true true --name a", "2 different --name"),
        ("command true --out .", "cannot write"),
        ("command true --max-ratio nan", "positive"),
        ("command true --timeout 0", "positive"),
    ],
)
def test_run_invalid_arguments_exit_2(arguments, expected_message):
    assert expected_message in get_usage_error("run", *arguments.split())
