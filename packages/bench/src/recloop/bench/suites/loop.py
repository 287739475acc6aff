"""The overhead of `fit` over a manual PyTorch loop."""

import functools
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from recloop.bench import Benchmark, Case, turns
from recloop.core import LogSettings, LoopSettings, ModuleTask, fit

_BATCH_SIZE = 64
_STEPS_PER_EPOCH = 200
_Loader = DataLoader[tuple[torch.Tensor, ...]]


def build_mlp() -> nn.Module:
    torch.manual_seed(0)
    hidden = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(512, 10))


def _train_manually(model: nn.Module, optimizer: torch.optim.Optimizer, loader: _Loader) -> None:
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()


def _train_with_fit(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loader: _Loader,
    check_gradients: bool = False,
) -> None:
    task = ModuleTask(
        model, optimizer, nn.functional.cross_entropy, check_gradients=check_gradients
    )
    fit(task, loader, LoopSettings(epochs=1, log=LogSettings(progress=False)))


def _time_loop(train_epoch: Callable[..., None], epoch_count: int) -> dict[str, object]:
    """Each interval is one SGD epoch of a 784-512-512-10 MLP over a shuffling DataLoader."""
    model = build_mlp()
    row_count = _BATCH_SIZE * _STEPS_PER_EPOCH
    inputs = torch.rand(row_count, 784)
    targets = torch.randint(10, (row_count,))
    loader = DataLoader(TensorDataset(inputs, targets), _BATCH_SIZE, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for epoch in turns(epoch_count, warm_up=1):
        torch.manual_seed(epoch)
        train_epoch(model, optimizer, loader)
    with torch.no_grad():
        loss = nn.functional.cross_entropy(model(inputs[:1000]), targets[:1000])
        weights = nn.utils.parameters_to_vector(model.parameters())
    return {
        "loss": loss,
        "examples": row_count * epoch_count,
        "checksum": weights.view(torch.int32).sum(),
    }


def _check_weights_match(case: Case) -> str | None:
    checksums = {
        sample.values["checksum"] for runs in case.contenders.values() for sample in runs.samples
    }
    return "the final weights differ between the loops" if len(checksums) > 1 else None


def create_benchmark(epoch_count: int) -> Benchmark:
    loops: dict[str, Callable[..., None]] = {
        "by hand": _train_manually,
        "recloop": _train_with_fit,
        "recloop, checking gradients": functools.partial(_train_with_fit, check_gradients=True),
    }
    return Benchmark(
        "loop",
        {
            name: functools.partial(_time_loop, train_epoch, epoch_count)
            for name, train_epoch in loops.items()
        },
        baseline="by hand",
        gated=["recloop"],
        settings={"rounds": epoch_count, "steps": _STEPS_PER_EPOCH, "batch_size": _BATCH_SIZE},
        runs=3,
        warm_up_runs=0,
        check=_check_weights_match,
    )


def summarize_cases(cases: list[Case]) -> dict[str, object]:
    (case,) = cases
    throughputs = {name: runs.throughput.median for name, runs in case.contenders.items()}
    overheads = {name: case.ratio(name, "by hand").value - 1 for name in throughputs}
    return {
        "overhead": overheads["recloop"],
        "overhead_by_contender": overheads,
        "examples_per_s": throughputs["recloop"],
        "baseline_examples_per_s": throughputs["by hand"],
        "step_ms": {
            name: 1e3 * _BATCH_SIZE / throughput for name, throughput in throughputs.items()
        },
    }
