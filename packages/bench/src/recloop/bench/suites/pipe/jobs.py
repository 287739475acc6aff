"""The job that runs one candidate of the pipeline suite."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from recloop import core, pipe
from recloop.bench import record, turns
from recloop.bench.harness.worker_api import get_peak_bytes
from recloop.bench.suites.pipe.settings import PipeSettings
from recloop.core import workers
from recloop.core.device.selection import choose_device
from recloop.pipe.runtime.malloc_tuning import retain_freed_memory
from recloop.pipe.runtime.micro_batches import split_micro_batches

Runner = Literal["stages", "fairscale", "unsplit"]


def create_loaders(settings: PipeSettings, corpus: pipe.Corpus) -> list[pipe.TokenBatches]:
    """Return the training loader and the evaluation loader."""
    shape = settings.batch_size, settings.model.length
    return [
        pipe.TokenBatches(corpus.train, *shape, settings.seed),
        pipe.TokenBatches(corpus.test, *shape),
    ]


def build_model_and_optimizer(
    settings: PipeSettings, corpus: pipe.Corpus
) -> tuple[nn.Sequential, torch.optim.Adam]:
    torch.manual_seed(settings.seed)
    model = pipe.language_model(len(corpus.words), settings.model)
    return model, torch.optim.Adam(model.parameters(), settings.lr, fused=True)


def plan_from_profile(profile: pipe.Profile, settings: PipeSettings) -> pipe.Plan:
    assert settings.stages and settings.schedule
    balance = settings.balance
    return profile.plan(
        balance if isinstance(balance, list) else settings.stages,
        "time" if isinstance(balance, list) else balance,
        memory_cap_bytes=settings.memory_cap_gb and settings.memory_cap_gb * 1e9,
        schedule=settings.schedule,
        recompute=settings.recompute,
    )


def profile_and_plan(
    settings: PipeSettings,
    corpus: pipe.Corpus,
    model: nn.Sequential,
    optimizer: torch.optim.Optimizer,
) -> pipe.Plan:
    profile = pipe.profile(
        model,
        next(iter(create_loaders(settings, corpus)[0])),
        micro_batches=settings.micro_batches,
        loss=pipe.next_word_loss,
        optimizer=optimizer,
        device=choose_device(settings.device),
    )
    return plan_from_profile(profile, settings)


def _create_task(runner: Runner, settings: PipeSettings, corpus: pipe.Corpus) -> core.UpdaterTask:
    model, optimizer = build_model_and_optimizer(settings, corpus)
    device = choose_device(settings.device)
    update = core.UpdateSettings(clip_value=settings.clip_value)
    if runner == "unsplit":
        retain_freed_memory(device)  # as the pipelines do, so that only the partitioning differs
        update = update.replace({"accumulate": settings.unsplit_pieces})
        record(stages=1, devices=[str(device)], micro_batches=update.accumulate)
        return core.ModuleTask(model.to(device), optimizer, pipe.next_word_loss, update=update)
    plan = profile_and_plan(settings, corpus, model, optimizer)
    task_arguments = model, optimizer, pipe.next_word_loss, plan
    stages = len(plan.balance)
    task: pipe.FairscaleTask | pipe.StageTask
    if runner == "fairscale":
        cpu_devices = ["cpu"] * stages if device.type == "cpu" else None
        task = pipe.FairscaleTask(*task_arguments, devices=cpu_devices, update=update)
        devices = task.devices
    else:
        task = pipe.StageTask(*task_arguments, device=device, update=update)
        devices = workers.gather(task.device)
    record(plan=plan.model_dump(), stages=stages, micro_batches=plan.micro_batches)
    record(devices=list(map(str, devices)))
    return task


class _TimedStep:
    """Wraps `train_step` so that each step, with the loop's work before it, is a timed interval."""

    def __init__(self, task: core.UpdaterTask, last_step: int, warm_up: int) -> None:
        self._updater = task.updater
        self._train_step = task.train_step
        self._last_step = last_step
        self._warm_up = warm_up
        self._intervals: Iterator[int] | None = None
        self._interval_index = 0
        self.token_count = 0

    def __call__(self, batch: tuple[torch.Tensor, torch.Tensor]) -> core.StepResult:
        if self._intervals is None:  # the remaining steps are known only after `fit` has resumed
            _reset_peak_memory()
            remaining_steps = self._last_step - self._updater.steps
            self._warm_up = min(self._warm_up, remaining_steps - 1)
            self._intervals = turns(remaining_steps - self._warm_up, warm_up=self._warm_up)
            next(self._intervals)
        result = self._train_step(batch)
        if self._interval_index >= self._warm_up:
            self.token_count += batch[1].numel()
        next(self._intervals, None)
        self._interval_index += 1
        return result


def _reset_peak_memory() -> None:
    """Exclude building and profiling the full model from a stage's peak memory."""
    with contextlib.suppress(OSError):  # macOS and gVisor have no clear_refs
        Path("/proc/self/clear_refs").write_text("5")
    for device in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        torch.cuda.reset_peak_memory_stats(device)


def run_job(runner: Runner, settings: PipeSettings, corpus: pipe.Corpus) -> None:
    task = _create_task(runner, settings, corpus)
    train_loader, test_loader = create_loaders(settings, corpus)
    loop = core.LoopSettings(
        steps=settings.batches,
        epochs=settings.epochs,
        checkpoint=settings.checkpoint,
        log=core.LogSettings(every_steps=10, progress=False),
    )
    timed_step = _TimedStep(task, loop.get_step_limit(len(train_loader)) or 0, settings.warm_up)
    task.train_step = timed_step  # type: ignore[method-assign]
    resume_fingerprint = settings.model_dump(
        include={"model", "batch_size", "micro_batches", "seed"}
    )
    result = core.fit(
        task,
        train_loader,
        loop,
        out=settings.keep_in,
        fixed={**resume_fingerprint, "text": corpus.compute_fingerprint()},
    )
    record(steps=result.steps, resumed_from=result.resumed_from, train_loss=result.loss)
    record(threads=torch.get_num_threads(), examples=timed_step.token_count or None)
    peaks = get_peak_bytes()
    record(peaks=[peak for device, peak in peaks.items() if device != "host"] or [peaks["host"]])
    # Evaluate in micro-batches, or evaluation would determine the unpartitioned peak memory.
    micro_batch_count = task.updater.settings.accumulate
    micro_batches = (
        micro_batch
        for batch in itertools.islice(test_loader, settings.eval_batches)
        for micro_batch in split_micro_batches(batch, len(batch[0]), micro_batch_count)
    )
    loss = core.evaluate(task, micro_batches)["loss"]
    record(loss=loss, perplexity=math.exp(min(loss, 700)))
