"""Evaluation, loading, export and startup of the kaggle model, against stock equivalents."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor
from torchmetrics.classification import BinaryAUROC

from recloop.bench import Benchmark, Case, turns
from recloop.bench.harness.process import Job
from recloop.bench.suites.sparse.baselines import EagerPyTorch, StockTorchRec, set_up_torchrec
from recloop.bench.suites.sparse.recloop_step import RecloopStep, copy_weights
from recloop.bench.suites.sparse.suite import initialize_weights
from recloop.bench.suites.sparse.workloads import NUMBER_INPUTS, WORKLOADS, RawBatch, Workload
from recloop.core import LogSettings, LoopSettings, RunFolder, WarmStart, evaluate, fit

_EVALUATION_BATCH_COUNT = 50
_INTERVAL_COUNT = 3
_STARTUP_MAX_ROWS = 1000  # keeps table initialization negligible


@contextlib.contextmanager
def _open_model(
    model_class: type[RecloopStep | StockTorchRec], workload: Workload
) -> Iterator[RecloopStep | StockTorchRec]:
    with set_up_torchrec() if model_class is StockTorchRec else contextlib.nullcontext():
        yield model_class(workload)


@torch.no_grad()
def _evaluate_torchrec(model: StockTorchRec, batches: list[RawBatch]) -> dict[str, object]:
    auc = BinaryAUROC()
    loss_sum = 0.0
    for batch in batches:
        _, (loss, logits, labels) = model.forward(batch)
        auc.update(logits.sigmoid(), labels)
        loss_sum += loss.item()
    return {"logloss": loss_sum / len(batches), "auc": auc.compute()}


def _time_evaluation(
    model_class: type[RecloopStep | StockTorchRec], workload: Workload, directory: Path
) -> dict[str, object]:
    batches = workload.generate_batches(_EVALUATION_BATCH_COUNT)
    with _open_model(model_class, workload) as model:
        initialize_weights(workload, model.weights())
        for _ in turns(_INTERVAL_COUNT, warm_up=1):
            if isinstance(model, RecloopStep):
                metrics = evaluate(model.task, map(model.convert_batch, batches))
            else:
                metrics = _evaluate_torchrec(model, batches)
    return {"loss": metrics["logloss"], "auc": metrics["auc"]}


def _train_and_save(
    model: RecloopStep | EagerPyTorch, batch: RawBatch, directory: Path, resume: bool
) -> Callable[[], object]:
    """Train one step, save a checkpoint, and return a function that loads it."""
    if isinstance(model, EagerPyTorch):
        model.step(batch)
        state = [*model.weights(), *(model.get_accumulators() if resume else ())]
        torch.save(state, directory / "state.pt")
        return lambda: copy_weights(torch.load(directory / "state.pt"), state)
    loop = LoopSettings(steps=1, log=LogSettings(progress=False))
    fit(model.task, [model.convert_batch(batch)], loop, out=directory)

    def resume_task() -> None:
        with RunFolder(directory).reading() as checkpoint:
            model.task.resume(checkpoint)

    def build_row_maps() -> dict[str, tuple[Tensor, Tensor]]:
        """Return identity maps, which `train` also uses for an unchanged vocabulary."""
        assert model.task.model.tables is not None
        row_maps = {}
        for table in model.task.model.tables.tables:
            indices = torch.arange(table.rows)
            row_maps[f"tables.{table.name}.weight"] = indices, indices
        return row_maps

    if resume:
        return resume_task
    return lambda: WarmStart(directory, row_maps=build_row_maps).apply(model.task)


def _time_loading(
    model_class: type[RecloopStep | EagerPyTorch], workload: Workload, directory: Path, resume: bool
) -> dict[str, object]:
    """The reported loss is that of one step from the loaded weights."""
    model = model_class(workload)
    first_batch, second_batch = workload.generate_batches(2)
    initialize_weights(workload, model.weights())
    with tempfile.TemporaryDirectory(dir=directory) as checkpoint_directory:
        load_checkpoint = _train_and_save(model, first_batch, Path(checkpoint_directory), resume)
        # Any weight that is not loaded makes the loss NaN.
        copy_weights([torch.tensor(torch.nan)] * len(model.weights()), model.weights())
        os.sync()
        for _ in turns(_INTERVAL_COUNT, warm_up=1):
            load_checkpoint()
    return {"loss": model.step(second_batch)}


def _time_export(
    model_class: type[RecloopStep | EagerPyTorch], workload: Workload, directory: Path
) -> None:
    """There is no warm-up, because a process typically exports once."""
    from recloop.sparse.serving.export_writer import write_model

    model = model_class(workload)
    (batch,) = workload.generate_batches(1)
    initialize_weights(workload, model.weights())
    with tempfile.TemporaryDirectory(dir=directory) as output_directory:
        for _ in turns():
            if isinstance(model, RecloopStep):
                write_model(model.task.model, NUMBER_INPUTS, Path(output_directory))
            else:
                dynamic_shapes = [{0: torch.export.Dim.AUTO}] * 3
                path = Path(output_directory, "model.onnx")
                torch.onnx.export(
                    model.model.eval(),
                    model.build_inputs(batch),
                    path,
                    dynamic_shapes=dynamic_shapes,
                )


def run_first_step(candidate: str) -> None:
    """The entry point of the subprocess that `_time_startup` times."""
    workload = WORKLOADS["kaggle"].limit_rows(_STARTUP_MAX_ROWS)
    with _open_model(StockTorchRec if candidate == "torchrec" else RecloopStep, workload) as model:
        model.step(workload.generate_batches(1)[0])


def _time_startup(candidate: str, directory: Path, cold_cache: bool = False) -> None:
    """Time a Python process that trains one step and exits."""
    script = f"import {__name__} as suite; suite.run_first_step({candidate!r})"
    with tempfile.TemporaryDirectory(dir=directory) as cache_directory:
        overrides = {"NUMBA_CACHE_DIR": cache_directory} if cold_cache else {}
        for _ in turns(warm_up=0 if cold_cache else 1):
            subprocess.run([sys.executable, "-c", script], env=os.environ | overrides, check=True)


_JOBS_BY_CASE: dict[str, Callable[..., object]] = {
    "evaluation": _time_evaluation,
    "resume": functools.partial(_time_loading, resume=True),
    "warm-start": functools.partial(_time_loading, resume=False),
    "export": _time_export,
}


def _create_jobs(case_name: str, workload: Workload, directory: Path) -> Mapping[str, Job]:
    """Return the baseline, then recloop's jobs."""
    if case_name == "start":
        return {
            "torchrec": functools.partial(_time_startup, "torchrec", directory),
            "recloop": functools.partial(_time_startup, "recloop", directory),
            "recloop, cold cache": functools.partial(
                _time_startup, "recloop", directory, cold_cache=True
            ),
        }
    if case_name == "evaluation":
        model_classes = {"torchrec": StockTorchRec, "recloop": RecloopStep}
    else:
        model_classes = {"pytorch": EagerPyTorch, "recloop": RecloopStep}
    job = _JOBS_BY_CASE[case_name]
    return {
        name: functools.partial(job, model_class, workload, directory)
        for name, model_class in model_classes.items()
    }


def create_benchmark(case_name: str, workload: Workload, directory: Path) -> Benchmark:
    jobs = _create_jobs(case_name, workload, directory)
    return Benchmark(
        case_name,
        jobs,
        baseline=next(iter(jobs)),
        gated=["recloop"],
        settings={"rows": sum(workload.rows)},
        runs=3,
        time_budget_s=0,
        warm_up_runs=0,
    )


def summarize_cases(cases: list[Case]) -> dict[str, object]:
    speedups = {case.name: case.ratio(str(case.baseline), "recloop").value for case in cases}
    return {"speedup": speedups}
