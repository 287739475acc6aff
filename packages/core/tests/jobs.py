"""Small training jobs, for tests and for the processes that they start."""

import functools
import itertools
import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from recloop.core import (
    LaunchSettings,
    LoopSettings,
    ModuleTask,
    NonFiniteError,
    RunError,
    RunFolder,
    ScheduleSettings,
    StoppedBySignal,
    UpdateSettings,
    UserError,
    WarmupDecay,
    fit,
    launch,
    watch,
    workers,
)
from recloop.core.observability.loggers import read_json_lines

mse_loss = nn.functional.mse_loss


def create_dataset(row_count=50, seed=0):
    inputs = torch.randn(row_count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


def create_model(dropout=0.0, hidden_size=8, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(4, hidden_size), nn.SiLU(), nn.Dropout(dropout), nn.Linear(hidden_size, 1)
    )


def create_stochastic_task(hidden_size=8, lr=0.01, **options):
    """Return a task with dropout, Adam and a scheduler, whose state a resume must all restore."""
    model = create_model(0.3, hidden_size)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    schedule = ScheduleSettings(warmup_steps=4, decay="cosine", total_steps=30)
    return ModuleTask(
        model, optimizer, mse_loss, scheduler=WarmupDecay(optimizer, schedule), **options
    )


def create_loop_settings(**settings):
    return LoopSettings.load({"log": {"progress": False}}, settings)


def create_shuffled_loader():
    return DataLoader(create_dataset(), 8, shuffle=True)


def flatten_weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def read_logged_values(run, key="step"):
    return [line.get(key) for line in read_json_lines(run / "metrics.jsonl")]


def load_last_state(run):
    with RunFolder(run).reading("last") as checkpoint:
        state = checkpoint.load("task")
    tensors = [state["model"], *(optimizer["state"] for optimizer in state["optimizers"].values())]
    return {"step": checkpoint.step, "tensors": tensors}


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.001)


def run_long_job(out, steps, every_steps=7, **settings):
    torch.set_num_threads(1)
    settings = create_loop_settings(
        steps=steps, checkpoint={"every_steps": every_steps}, **settings
    )
    try:
        fit(
            create_stochastic_task(),
            create_shuffled_loader(),
            settings.replace({"log": {"every_steps": 5}}),
            out=out,
        )
    except StoppedBySignal as stop:
        sys.exit(128 + stop.signal_number)


def run_with_file_size_limit(out, error_path):
    """Train with a 100 kB file size limit, which simulates a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    try:
        fit(
            create_stochastic_task(5000),
            create_shuffled_loader(),
            create_loop_settings(steps=10**6, checkpoint={"every_steps": 10}),
            out=out,
        )
    except RunError as error:
        error_path.write_text(str(error))


def create_partitions():
    return {"a": DataLoader(create_dataset(20, 1), 8), "b": DataLoader(create_dataset(30, 2), 8)}


def run_watcher(run, **options):
    watch(run, lambda: (create_stochastic_task(), create_partitions()), **options)


def run_ddp_rank(rank, directory, steps, nan_step=None):
    """Run one of two DDP ranks, each with half of every global batch of ten rows."""
    torch.set_num_threads(1)
    store = dist.FileStore(str(directory / f"store-{steps}"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(create_model())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    task = ModuleTask(model, optimizer, mse_loss, update=UpdateSettings(accumulate=2))
    batches = list(DataLoader(Subset(create_dataset(), range(rank, 50, 2)), 5))
    if nan_step and rank == 1:
        batches[nan_step - 1][1].fill_(torch.nan)
    valid = DataLoader(Subset(create_dataset(23, 1), range(20) if rank else range(20, 23)), 4)
    settings = create_loop_settings(steps=steps, log={"every_steps": 2})
    try:
        result = fit(task, batches, settings, valid=valid, out=directory / "run")
        outcome = {"resumed_from": result.resumed_from, **result.evaluation["valid"]}
    except NonFiniteError as error:
        outcome = {"failed_at": error.step}
    (directory / f"{rank}.json").write_text(
        json.dumps(outcome | {"weights": flatten_weights(model).tolist()})
    )
    dist.destroy_process_group()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError:
        return False


def run_ddp_job(steps, fault=None, fault_step=25):
    """Train with DDP in the working directory. The last rank injects `fault` once."""

    def iter_batches():
        for step, batch in enumerate(itertools.cycle(local_batches)):
            if step == fault_step and fault and is_last_rank and not Path("fault-time").exists():
                Path("fault-time").write_text(str(time.time()))
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise UserError("invalid row") if fault == "invalid_input" else KeyError("injected")
            yield batch

    class FaultInjectingData:
        def __iter__(self):
            return iter_batches()

    rank = workers.get_rank()
    world_size = workers.get_world_size()
    Path(f"pid-{rank}").write_text(str(os.getpid()))
    is_last_rank = rank == world_size - 1
    model = create_model()
    model = nn.parallel.DistributedDataParallel(model) if world_size > 1 else model
    local_batches = list(
        DataLoader(Subset(create_dataset(), range(rank, 50, world_size)), 10 // world_size)
    )
    task = ModuleTask(model, torch.optim.Adam(model.parameters(), 0.01), mse_loss)
    settings = create_loop_settings(
        steps=steps, checkpoint={"every_steps": 10}, log={"every_steps": 5}
    )
    result = fit(task, FaultInjectingData(), settings, out="run")
    return result.resumed_from, flatten_weights(model).tolist(), torch.get_num_threads()


def launch_ddp_job(directory, *args, **settings):
    os.chdir(directory)
    try:
        launch(functools.partial(run_ddp_job, *args), LaunchSettings(workers=2, **settings))
    except StoppedBySignal as stop:
        sys.exit(128 + stop.signal_number)
