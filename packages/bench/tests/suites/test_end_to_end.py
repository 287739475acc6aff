import pytest

from bench_jobs import get_json_result, get_usage_error
from recloop.bench.cli.run import end_to_end as end_to_end_command
from recloop.bench.datasets import synthetic_criteo
from recloop.bench.harness import system_info
from recloop.bench.harness.results import Case, Runs, Sample
from recloop.bench.suites import end_to_end, lifecycle
from recloop.bench.suites.sparse.workloads import WORKLOADS


def test_store_case_loss_matches_preloaded_batches(monkeypatch, tmp_path):
    monkeypatch.setattr(end_to_end, "_CPU_INTERVALS", 1)
    logs = end_to_end.CriteoFiles.generate_synthetic(3000, tmp_path)
    memory, store = (
        job() for job in end_to_end.create_benchmark("store", logs).contenders.values()
    )
    assert memory == store
    monkeypatch.setattr(end_to_end, "_GPU_INTERVALS", 1)
    monkeypatch.setattr(end_to_end, "_GPU_STEPS_PER_INTERVAL", 20)
    step, store = (
        end_to_end._time_gpu_steps(logs.run_directory, "cpu", 3000, use_fit)
        for use_fit in (False, True)
    )
    assert step == store


@pytest.mark.parametrize(("auc", "passes"), [(0.7519, True), (0.7479, False), (0.7521, False)])
def test_check_auc_fails_outside_tolerance(auc, passes):
    def make_runs(auc):
        return Runs(samples=[Sample(train_time_s=1, total_time_s=1, values={"auc": auc})])

    contenders = {"cpu": make_runs(0.75), "recloop": make_runs(auc)}
    case = Case(name="file", baseline="cpu", contenders=contenders)
    assert (end_to_end._check_auc(case) is None) == passes
    assert "on the CPU: 1.0 s, AUC 0.7500" in end_to_end_command._format_train_result(
        end_to_end.summarize_cases([case])
    )


def test_write_criteo_log_is_independent_of_core_count(monkeypatch, tmp_path):
    monkeypatch.setattr(synthetic_criteo, "_CHUNK_ROWS", 100)
    for core_count in (1, 5):
        monkeypatch.setattr(system_info, "get_cpu_count", lambda count=core_count: count)
        synthetic_criteo.write_criteo_log(tmp_path / str(core_count), 1050)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "5").read_bytes()
    assert (tmp_path / "1").read_bytes().count(b"\n") == 1050


def test_predict_case_reports_ratios_to_training():
    flags = "--case predict --rows 3000 --runs 1 --max-ratio inf"
    result = get_json_result("run", "train", *flags.split())
    assert result["predict_over_train"] > result["predict_over_steps"] > 0
    assert result["cases"][0]["contenders"]["predict"]["samples"][0]["examples"] == 3000


@pytest.mark.parametrize("name", ["evaluation", "resume", "warm-start"])
def test_lifecycle_case_matches_baseline(monkeypatch, tmp_path, name):
    pytest.importorskip("torchrec")
    monkeypatch.setattr(lifecycle, "_EVALUATION_BATCH_COUNT", 1)
    jobs = lifecycle.create_benchmark(
        name, WORKLOADS["small-batch"].limit_rows(100), tmp_path
    ).contenders
    expected, actual = (
        {key: float(value) for key, value in job().items()} for job in jobs.values()
    )
    assert actual == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("flags", ["train --case all", "lifecycle --case resume,load"])
def test_run_unknown_case_exits_2(flags):
    assert "unknown case" in get_usage_error("run", *flags.split())
