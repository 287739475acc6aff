"""End-to-end timing with default settings: `train`, the encoded dataset, and `predict`."""

import dataclasses
import functools
import itertools
import os
import resource
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

from recloop import sparse
from recloop.bench import Benchmark, Case, turns
from recloop.bench.datasets.synthetic_criteo import write_criteo_log
from recloop.bench.harness.process import Job
from recloop.bench.suites.sparse import suite as sparse_suite
from recloop.bench.suites.sparse.workloads import WORKLOADS
from recloop.core import LogSettings, LoopSettings, fit
from recloop.sparse.data.dataset.preparation import Prepared
from recloop.sparse.training.entry_point import create_task, create_training_batches
from recloop.sparse.training.settings import PREPARED_DIRECTORY

_DATA_SETTINGS = {"format": "criteo"}
_TORCHREC_STEPS = 50
_CPU_INTERVALS = 20
_CPU_STEPS_PER_INTERVAL = 50
_GPU_INTERVALS = 4
_GPU_STEPS_PER_INTERVAL = 2000
_AUC_TOLERANCE = 0.002


@dataclasses.dataclass(frozen=True)
class CriteoFiles:
    """Train and test files in Criteo's format, a scratch directory, and the training device."""

    train: Path
    test: Path
    directory: Path
    device: str = "cpu"

    @classmethod
    def generate_synthetic(
        cls, row_count: int, directory: Path, device: str = "cpu"
    ) -> "CriteoFiles":
        logs = cls(directory / "train.tsv", directory / "test.tsv", directory, device)
        write_criteo_log(logs.train, row_count)
        write_criteo_log(logs.test, max(row_count // 10, 1000), seed=1)
        return logs

    @functools.cached_property
    def run_directory(self) -> Path:
        """A run of one step. Creating it also fills the kernel cache."""
        sparse.train(
            self.train, self.directory / "run", data=_DATA_SETTINGS, steps=1, device=self.device
        )
        return self.directory / "run"


def _time_train_command(logs: CriteoFiles, row_count: int, device: str) -> dict[str, object]:
    with tempfile.TemporaryDirectory(dir=logs.directory) as run_directory:
        flags = ["--format", "criteo", "--epochs", "1", "--device", device, "--out", run_directory]
        os.sync()
        for _ in turns():
            subprocess.run(
                [sys.executable, "-m", "recloop.bench", "train", logs.train, *flags], check=True
            )
        peak_rss = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        return {
            "examples": row_count,
            "auc": sparse.evaluate(run_directory, logs.test, device=device)["auc"],
            "peak_bytes": {"command": peak_rss * (1024 if sys.platform == "linux" else 1)},
        }


def _open_training(
    run_directory: Path, device: str, in_memory: bool, step_count: int
) -> tuple[sparse.ClickTask, Iterator[sparse.Batch], int]:
    """Return the task of `recbench train`, its first epoch repeated, and the batch size."""
    prepared = Prepared.open(run_directory / PREPARED_DIRECTORY)
    settings = sparse.SavedRun.open(run_directory).settings.replace({"device": device})
    task = create_task(prepared, settings)
    epoch = create_training_batches(prepared, settings, task)
    batches: Iterator[sparse.Batch] = itertools.chain.from_iterable(itertools.repeat(epoch))
    if in_memory:
        batches = itertools.cycle(list(itertools.islice(epoch, step_count)))
    return task, batches, settings.batch_size or 1


def _time_cpu_steps(run_directory: Path, in_memory: bool) -> dict[str, object]:
    """Time `fit` as `recbench train` runs it, with batches from disk or preloaded in memory."""
    step_count = (1 + _CPU_INTERVALS) * _CPU_STEPS_PER_INTERVAL
    task, batches, batch_size = _open_training(run_directory, "cpu", in_memory, step_count)
    loop = LoopSettings(steps=_CPU_STEPS_PER_INTERVAL, log=LogSettings(progress=False))
    for _ in turns(_CPU_INTERVALS, warm_up=1):
        loss = fit(task, batches, loop).loss
    return {"loss": loss, "examples": _CPU_INTERVALS * _CPU_STEPS_PER_INTERVAL * batch_size}


def _time_gpu_steps(
    run_directory: Path, device: str, row_count: int, use_fit: bool
) -> dict[str, object]:
    """Time `fit` over the encoded dataset, or `train_step` alone over preloaded batches."""
    settings_path = run_directory / "settings.toml"  # run.json has no `log`
    settings = tomllib.loads(settings_path.read_text("utf-8"))
    steps_per_epoch = -(-row_count // settings["batch_size"])
    # The graph of an epoch's short last batch is captured in the second epoch.
    warm_up_intervals = -(-2 * steps_per_epoch // _GPU_STEPS_PER_INTERVAL)
    task, batches, batch_size = _open_training(run_directory, device, not use_fit, steps_per_epoch)
    loop = LoopSettings.load({"steps": _GPU_STEPS_PER_INTERVAL, "log": settings["log"]})
    for _ in turns(_GPU_INTERVALS, warm_up=warm_up_intervals):
        if use_fit:
            fit(task, batches, loop)
        else:
            for batch in itertools.islice(batches, _GPU_STEPS_PER_INTERVAL):
                task.train_step(batch)
    # One more step's loss depends on every earlier update, and not on the log interval.
    loss = task.train_step(next(batches)).loss.item()
    task.check()
    return {"loss": loss, "examples": _GPU_INTERVALS * _GPU_STEPS_PER_INTERVAL * batch_size}


def _time_train(logs: CriteoFiles, row_count: int) -> dict[str, object]:
    """The warm-up trains one step on the smaller test file."""
    with tempfile.TemporaryDirectory(dir=logs.directory) as directory:
        for index in turns(warm_up=1):
            path = logs.train if index else logs.test
            steps = None if index else 1
            result = sparse.train(
                path,
                f"{directory}/{index}",
                device=logs.device,
                data=_DATA_SETTINGS,
                epochs=1,
                steps=steps,
            )
    return {"examples": row_count, "steps_rows_per_s": row_count / result.train_time_s}


def _time_predict(logs: CriteoFiles, run_directory: Path) -> dict[str, object]:
    for index in turns(warm_up=1):
        log = logs.train if index else logs.test
        row_count = sparse.write_predictions(
            run_directory, log, logs.directory / "scores.csv", device=logs.device
        )
    return {"examples": row_count}


def _check_auc(case: Case) -> str | None:
    expected = case["cpu"].median("auc")
    for auc in (sample.values["auc"] for sample in case["recloop"].samples):
        if not abs(auc - expected) <= _AUC_TOLERANCE:
            return (
                f"the test AUC is {auc:.4f} on the GPU and {expected:.4f} on the CPU; "
                f"the tolerance is {_AUC_TOLERANCE}"
            )
    return None


def _create_jobs(case_name: str, logs: CriteoFiles, row_count: int) -> dict[str, Job]:
    """Return the baseline, then the gated candidate."""
    on_gpu = logs.device == "cuda"
    if case_name == "file":
        time_command = functools.partial(_time_train_command, logs, row_count)
        candidate = functools.partial(time_command, logs.device)
        if on_gpu:
            return {"cpu": functools.partial(time_command, "cpu"), "recloop": candidate}
        step_benchmark = sparse_suite.create_benchmark(WORKLOADS["kaggle"], _TORCHREC_STEPS)
        return {"torchrec": step_benchmark.contenders["torchrec"], "recloop": candidate}
    if case_name == "store" and on_gpu:
        time_steps = functools.partial(_time_gpu_steps, logs.run_directory, logs.device, row_count)
        return {
            "step": functools.partial(time_steps, use_fit=False),
            "store": functools.partial(time_steps, use_fit=True),
        }
    if case_name == "store":
        return {
            "memory": functools.partial(_time_cpu_steps, logs.run_directory, in_memory=True),
            "store": functools.partial(_time_cpu_steps, logs.run_directory, in_memory=False),
        }
    return {
        "train": functools.partial(_time_train, logs, row_count),
        "predict": functools.partial(_time_predict, logs, logs.run_directory),
    }


def create_benchmark(case_name: str, logs: CriteoFiles) -> Benchmark:
    """Return the benchmark `file`, `store` or `predict`."""
    row_count = len(Prepared.open(logs.run_directory / PREPARED_DIRECTORY).train)
    on_gpu = logs.device == "cuda"
    jobs = _create_jobs(case_name, logs, row_count)
    return Benchmark(
        case_name,
        jobs,
        baseline=next(iter(jobs)),
        settings={"rows": row_count} | ({"device": logs.device} if on_gpu else {}),
        runs=3,
        time_budget_s=0,
        warm_up_runs=0,
        concurrent_setup=on_gpu,
        check=_check_auc if on_gpu and case_name == "file" else None,
        loss_tolerance=1e-6 if case_name == "store" else None,
    )


def _summarize_case(case: Case) -> dict[str, float]:
    throughputs = {name: runs.throughput.median for name, runs in case.contenders.items()}
    if case.name == "file":
        summary = {
            "seconds": case["recloop"].train_time_s.median,
            "auc": case["recloop"].median("auc"),
        }
        if "cpu" in throughputs:
            summary["cpu_seconds"] = case["cpu"].train_time_s.median
            summary["cpu_auc"] = case["cpu"].median("auc")
        else:
            summary["torchrec_steps_s"] = case.settings["rows"] / throughputs["torchrec"]
        return summary
    if case.name == "store":
        ratio_key = "store_over_step" if "step" in throughputs else "store_share"
        ratio = throughputs["store"] / throughputs[str(case.baseline)]
        return {"store_rows_per_s": throughputs["store"], ratio_key: ratio}
    return {
        "predict_rows_per_s": throughputs["predict"],
        "predict_over_train": throughputs["predict"] / throughputs["train"],
        "predict_over_steps": throughputs["predict"] / case["train"].median("steps_rows_per_s"),
    }


def summarize_cases(cases: list[Case]) -> dict[str, float]:
    return {key: value for case in cases for key, value in _summarize_case(case).items()}
