"""The training stall of checkpointing large tables, against `torch.save` and fsync."""

import dataclasses
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from recloop.bench import Benchmark, Case, turns
from recloop.bench.harness.worker_api import get_peak_bytes
from recloop.bench.suites.sparse.recloop_step import RecloopStep
from recloop.bench.suites.sparse.workloads import WORKLOADS
from recloop.core.checkpoint import serialization
from recloop.core.checkpoint.async_writer import AsyncCheckpointWriter, CheckpointSettings
from recloop.core.checkpoint.format import CheckpointSummary
from recloop.core.filesystem.atomic_write import fsync_path
from recloop.sparse import ClickTask

_STEP_COUNT = 20


def _time_call(function: Callable[..., object], *args: object) -> float:
    start_time = time.perf_counter()
    function(*args)
    return time.perf_counter() - start_time


def _create_trained_task(gigabytes: float) -> tuple[ClickTask, Callable[[], object]]:
    """Return the kaggle task with equal tables of `gigabytes` in total, and its step function."""
    workload = WORKLOADS["kaggle"]
    table_count = len(workload.rows)
    num_embeddings = int(gigabytes * 1e9 / 4 / workload.width / table_count)
    workload = dataclasses.replace(workload, rows=(num_embeddings,) * table_count)
    batches = workload.generate_batches(_STEP_COUNT)
    model = RecloopStep(workload)
    for batch in batches:
        model.step(batch)
    batch_cycle = itertools.cycle(batches)
    return model.task, lambda: model.step(next(batch_cycle))


def _time_torch_save(gigabytes: float, save_count: int, directory: Path) -> dict[str, object]:
    task = _create_trained_task(gigabytes)[0]
    path = directory / "state.pt"
    stalls_s = []
    for _ in turns(save_count, warm_up=1):
        save_s = _time_call(torch.save, task.state_dict(), path)
        stalls_s.append(save_s + _time_call(fsync_path, path))
        path.unlink()
    return {"train_time_s": sum(stalls_s[1:]), "stalls_s": stalls_s}


def _time_async_save(gigabytes: float, save_count: int, directory: Path) -> dict[str, object]:
    """`time_lost_s` is the stall plus the slowdown of the steps that overlap the write."""
    task, run_step = _create_trained_task(gigabytes)
    tensors: dict[str, torch.Tensor] = {}
    serialization.encode_state(task.state_dict(), tensors)
    state_bytes = sum(tensor.nbytes for tensor in tensors.values())
    initial_peak_bytes = get_peak_bytes()["host"]
    stalls_s, lost_times_s = [], []
    with (
        tempfile.TemporaryDirectory(dir=directory) as checkpoint_directory,
        AsyncCheckpointWriter(Path(checkpoint_directory), CheckpointSettings().keep) as writer,
    ):
        for index in turns(save_count, warm_up=1):
            step_s = statistics.median(_time_call(run_step) for _ in range(_STEP_COUNT))
            start_time = time.perf_counter()
            stalls_s.append(
                _time_call(writer.save, CheckpointSummary(index + 1), task.state_dict())
            )
            overlapped_steps = 0
            while writer.poll():
                run_step()
                overlapped_steps += 1
            lost_times_s.append(time.perf_counter() - start_time - overlapped_steps * step_s)
    return {
        "train_time_s": sum(stalls_s[1:]),
        "stalls_s": stalls_s,
        "first_stall_s": stalls_s[0],
        "time_lost_s": statistics.median(lost_times_s[1:]),
        "state_gb": state_bytes / 1e9,
        "extra_copies": (get_peak_bytes()["host"] - initial_peak_bytes) / state_bytes,
    }


def create_benchmark(gigabytes: float, save_count: int, directory: Path) -> Benchmark:
    """The compared time is the time for which training is stalled."""
    jobs = {"recloop": _time_async_save, "torch": _time_torch_save}
    return Benchmark(
        "checkpoint",
        {
            name: functools.partial(job, gigabytes, save_count, directory)
            for name, job in jobs.items()
        },
        baseline="torch",
        settings={"gigabytes": gigabytes, "saves": save_count},
        runs=3,
        time_budget_s=0,
        warm_up_runs=0,
    )


def summarize_cases(cases: list[Case]) -> dict[str, float]:
    (case,) = cases
    stalls_s, baseline_stalls_s = (
        [stall for sample in case[name].samples for stall in sample.values["stalls_s"][1:]]
        for name in ("recloop", "torch")
    )
    keys = "state_gb", "first_stall_s", "time_lost_s", "extra_copies"
    return {key: case["recloop"].median(key) for key in keys} | {
        "torch_save_s": statistics.median(baseline_stalls_s),
        "stall_s": statistics.median(stalls_s),
        "longest_stall_s": max(stalls_s),
        "stall_ratio": statistics.median(stalls_s) / statistics.median(baseline_stalls_s),
    }
