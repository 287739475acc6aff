"""The sparse training step, against stock TorchRec, and eager or compiled PyTorch."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from recloop.bench import Benchmark, Case, turns
from recloop.bench.suites.sparse import baselines, compiled_baseline, recloop_step
from recloop.bench.suites.sparse.lookup_bandwidth import measure_lookup_bandwidth
from recloop.bench.suites.sparse.workloads import (
    LARGE_WORKLOADS,
    VARIANTS,
    RawBatch,
    Workload,
    cycle_shuffled,
)
from recloop.core import LaunchSettings, Settings, UserError, choose_device, launch, workers
from recloop.core.device.precision import use_tf32
from recloop.core.distributed.sharded_tensor import copy_into
from recloop.sparse import Bags, EmbeddingTables
from recloop.sparse.embeddings.sharding_settings import ShardingSettings
from recloop.sparse.embeddings.tables import Table, initialize_table
from recloop.sparse.training.ranking_task import get_default_precision
from recloop.sparse.training.settings import fbgemm_runs_on_cuda

_WARM_UP_INTERVALS = 2
_DEFAULT_INTERVALS = 4
_PREFETCH_BATCHES = 4  # batches beyond the last timed step, which keep the pipelines full
_TABLE_MEMORY_FRACTION = 0.15  # per candidate, because all candidates are resident at once
_LOOKUP_BATCH_COUNT = 8
_POOL_LEARNING_RATE = 0.002
_LARGE_POOL_LEARNING_RATE = 0.0004
_COMPILED_PREFIX = "compiled-"  # followed by the precision


class JobSettings(Settings):
    """The settings of one candidate's job."""

    sharding: ShardingSettings
    """Selects recloop's embedding backend."""
    precision: Literal["fp32", "tf32", "bf16"]
    """The precision of the dense layers."""
    steps_per_interval: int
    """The number of steps in each timed interval."""
    distinct_batches: int | None
    """The size of the batch pool that is cycled. With None, each step has a new batch."""


class Candidate(Protocol):
    """One implementation of a workload's training step."""

    def weights(self) -> list[Tensor]:
        """Return the tables, then the dense parameters."""

    def step(self, batch: RawBatch) -> Tensor:
        """Train on `batch` and return the loss."""

    def pack_batch(self, batch: RawBatch) -> object:
        """Convert `batch` to the implementation's input format for `losses`."""

    def train_on_batches(self, batches: Iterable[Any], /) -> Iterator[Tensor]:
        """Train on each batch, pipelined where possible, and yield the losses."""


def _uses_gpu_method(device: torch.device) -> bool:
    """Whether to time long intervals over a batch pool, against the GPU baselines."""
    return device.type == "cuda"


def _get_interval_and_pool_size(workload: Workload, device: torch.device) -> tuple[int, int | None]:
    """Return the steps per interval, for 50 ms or more, and the distinct batches in the pool."""
    is_large = workload.name in LARGE_WORKLOADS
    if _uses_gpu_method(device):
        if is_large:
            return 16, 8
        return (256, 32) if max(workload.bag_sizes) > 1 else (512, 64)
    if is_large or len(workload.rows) > 100:
        return 1, None
    return (5 if workload.batch_size >= 256 else 25), None


@torch.no_grad()
def initialize_weights(
    workload: Workload, weights: Sequence[Tensor], device: torch.device = recloop_step.CPU
) -> None:
    """Set `weights` to values that are independent of the candidate and its sharding."""
    scale = recloop_step.INIT_SCALE
    for index, num_embeddings in enumerate(workload.rows):
        if device.type == "cuda":  # the host would take seconds for each gigabyte
            generator = torch.Generator(device).manual_seed(index)
            values = torch.empty(num_embeddings, workload.width, device=device)
            copy_into(weights[index], values.uniform_(-scale, scale, generator=generator))
        else:
            initialize_table(
                Table(f"c{index}", num_embeddings, workload.width), weights[index], 0, scale
            )
    generator = torch.Generator().manual_seed(0)
    bound = 0.0
    for parameter in weights[len(workload.rows) :]:
        if parameter.dim() == 2:  # as in `nn.Linear`, a bias reuses its weight's bound
            bound = parameter.shape[1] ** -0.5
        parameter.copy_(torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator))


def _create_candidate(
    name: str,
    workload: Workload,
    device: torch.device,
    settings: JobSettings,
    first_batch: RawBatch,
) -> Candidate:
    if settings.precision == "bf16":
        workload = dataclasses.replace(workload, bf16=True)
    if name == "recloop":
        # `initialize_weights` overwrites the tables. CPU results include both initializations.
        init_scale = 0.0 if device.type == "cuda" else recloop_step.INIT_SCALE
        kernels = settings.sharding.kernels
        return recloop_step.RecloopStep(workload, device, kernels, settings.precision, init_scale)
    if name.startswith(_COMPILED_PREFIX):
        return compiled_baseline.CompiledPyTorch(workload, device, warm_up_batch=first_batch)
    baseline_class = baselines.StockTorchRec if name == "torchrec" else baselines.EagerPyTorch
    return baseline_class(workload, device)


def _time_candidate(
    name: str, workload: Workload, interval_count: int, device: torch.device, settings: JobSettings
) -> dict[str, object]:
    """Time intervals of several steps, because a pipeline or a GPU overlaps consecutive steps."""
    world_size = workers.get_world_size()
    rank = workers.get_rank()
    steps_per_interval = settings.steps_per_interval
    is_recloop = name == "recloop"
    is_pipelined = settings.distinct_batches is not None or world_size > 1
    step_count = (_WARM_UP_INTERVALS + interval_count) * steps_per_interval
    if is_pipelined:
        step_count += _PREFETCH_BATCHES
    local_workload = dataclasses.replace(workload, batch_size=workload.batch_size // world_size)
    if settings.distinct_batches:
        batches = local_workload.make_batch_pool(settings.distinct_batches, worker_rank=rank)
    else:
        batches = local_workload.generate_batches(step_count, worker_rank=rank)
    with contextlib.ExitStack() as stack:
        if name == "torchrec" or (is_recloop and settings.sharding.is_sharded()):
            stack.enter_context(baselines.set_up_torchrec())
        if settings.precision != "fp32" and not is_recloop:  # recloop uses `update.precision`
            stack.enter_context(use_tf32())
        candidate = _create_candidate(name, workload, device, settings, batches[0])
        initialize_weights(workload, candidate.weights(), device)
        inputs: Sequence[object] = batches
        if settings.distinct_batches:
            pool = list(map(candidate.pack_batch, batches))
            inputs = list(itertools.islice(cycle_shuffled(pool), step_count))
        loss_iterator = (
            candidate.train_on_batches(inputs) if is_pipelined else map(candidate.step, batches)
        )
        losses: list[Tensor] = []
        for _ in turns(interval_count, warm_up=_WARM_UP_INTERVALS):
            losses.extend(itertools.islice(loss_iterator, steps_per_interval))
        list(loss_iterator)  # drains the pipeline
        mean_losses = workers.all_reduce_sum(torch.stack(losses).float().cpu() / world_size)
    values = {
        "examples": interval_count * steps_per_interval * workload.batch_size,
        "loss": mean_losses[-steps_per_interval:].mean(),
        "first_losses": mean_losses[:2],
        "threads": torch.get_num_threads(),
    }
    if isinstance(candidate, recloop_step.RecloopStep):
        tables = candidate.task.model.tables
        if isinstance(tables, EmbeddingTables) and tables.kernels != "numba":
            lookup_batches = batches[:_LOOKUP_BATCH_COUNT]
            bags = [Bags.from_lengths(batch.ids, batch.lengths) for batch in lookup_batches]
            values["lookup"] = measure_lookup_bandwidth(tables, bags)
    return values


def _check_first_losses(case: Case) -> str | None:
    """Compare only the first steps tightly, because ReLU with Adagrad amplifies rounding errors."""
    expected = case[str(case.baseline)].samples[0].values["first_losses"]
    for name, runs in case.contenders.items():
        for sample in runs.samples:
            losses = sample.values["first_losses"]
            if not all(map(functools.partial(math.isclose, rel_tol=1e-2), losses, expected)):
                return f"the first losses are {losses} for {name}, {expected} for {case.baseline}"
    return None


def _choose_precisions(
    workload: Workload, world_size: int, device: torch.device, requested: str | None
) -> dict[str, str]:
    """Return each candidate's precision by name: recloop's, and then the baselines'."""
    on_gpu = _uses_gpu_method(device)
    common_precision = requested or (
        "bf16" if on_gpu and workload.name in LARGE_WORKLOADS else None
    )
    precision = common_precision or get_default_precision(device)
    precisions = {"recloop": precision}
    is_single_gpu = on_gpu and world_size == 1
    if baselines.is_supported_by_torchrec(workload) and (
        not is_single_gpu or fbgemm_runs_on_cuda()
    ):
        precisions["torchrec"] = precision
    if is_single_gpu and compiled_baseline.supports_workload(workload):
        precisions |= {
            _COMPILED_PREFIX + name: name
            for name in ([common_precision] if common_precision else ["tf32", "bf16"])
        }
    elif world_size == 1 or "torchrec" not in precisions:
        precisions["pytorch"] = precision
    return precisions


def create_benchmark(
    workload: Workload,
    steps: int | None,
    count: int = 1,
    device: str = "cpu",
    kernels: str | None = None,
    precision: str | None = None,
) -> Benchmark:
    """Return a benchmark whose candidates train from the same weights on the same batches.

    Args:
        workload: The model and input shapes.
        steps: The timed steps per run, rounded up to complete intervals.
        count: The world size.
        device: `auto`, `cpu` or `cuda`.
        kernels: The value of `sharding.kernels` for recloop.
        precision: The precision of all candidates. By default, it depends on the device.
    """
    world_size = count
    if workload.batch_size % world_size:
        raise UserError(
            f"the batch size of {workload.name}, {workload.batch_size}, "
            f"must be divisible by --workers {world_size}"
        )
    target_device = choose_device(device, world_size)
    on_gpu = _uses_gpu_method(target_device)
    if workload.name in VARIANTS and (on_gpu or world_size > 1):
        raise UserError(f"the workload {workload.name} requires --workers 1 and --device cpu")
    steps_per_interval, distinct_batches = _get_interval_and_pool_size(workload, target_device)
    interval_count = -(-steps // steps_per_interval) if steps else _DEFAULT_INTERVALS
    kernels = kernels or "recloop"
    precisions = _choose_precisions(workload, world_size, target_device, precision)
    baseline_names = list(precisions)[1:]
    job_settings = JobSettings.load(
        {"sharding": {"kernels": kernels}, "precision": precisions["recloop"]},
        {"steps_per_interval": steps_per_interval, "distinct_batches": distinct_batches},
    )
    is_large = workload.name in LARGE_WORKLOADS
    if distinct_batches:  # higher rates cause loss spikes, whose timing depends on rounding
        learning_rate = _LARGE_POOL_LEARNING_RATE if is_large else _POOL_LEARNING_RATE
        workload = dataclasses.replace(workload, learning_rate=learning_rate)
    if workload.cross_layers or is_large:
        memory_bytes = job_settings.sharding.get_memory_bytes(target_device)
        workload = workload.fit_to_memory(_TABLE_MEMORY_FRACTION * memory_bytes)

    launch_settings = LaunchSettings.load({"workers": world_size, "device": target_device.type})
    jobs = {}
    for name, candidate_precision in precisions.items():
        candidate_settings = job_settings.replace({"precision": candidate_precision})
        job = functools.partial(
            _time_candidate, name, workload, interval_count, target_device, candidate_settings
        )
        jobs[name] = functools.partial(launch, job, launch_settings)
    settings = {
        "steps": interval_count * steps_per_interval,
        "workers": world_size,
        "device": target_device.type,
        "kernels": kernels,
        "precision": "bf16" if workload.bf16 else precisions["recloop"],
    }
    if distinct_batches:
        settings["distinct_batches"] = distinct_batches
    return Benchmark(
        workload.name,
        jobs,
        baseline=baseline_names[0],
        other_baselines=baseline_names[1:] if on_gpu else (),
        gated=["recloop"],
        settings=settings | dataclasses.asdict(workload),
        runs=2 if on_gpu else 3,
        time_budget_s=0,
        warm_up_runs=0,
        concurrent_setup=on_gpu and world_size == 1,
        loss_tolerance=0.05,
        check=_check_first_losses,
    )


def _summarize_case(case: Case) -> dict[str, object]:
    throughputs = {name: runs.throughput.median for name, runs in case.contenders.items()}
    baseline = throughputs[str(case.baseline)]
    values = case["recloop"].samples[0].values
    summary = {
        "workload": case.name,
        **{
            key: case.settings[key]
            for key in ("workers", "steps", "device", "kernels", "precision")
        },
        "baseline": case.baseline,
        "threads": values["threads"],
        **values.get("lookup", {}),
        "examples_per_s": throughputs["recloop"],
        "baseline_examples_per_s": baseline,
        "speedup": throughputs["recloop"] / baseline,
        "step_ms": {
            name: 1e3 * case.settings["batch_size"] / throughput
            for name, throughput in throughputs.items()
        },
        "final_loss": {name: runs.loss for name, runs in case.contenders.items()},
    }
    if pytorch_throughputs := [
        throughputs[name] for name in throughputs if name not in ("recloop", "torchrec")
    ]:
        summary["pytorch_examples_per_s"] = max(pytorch_throughputs)
        summary["speedup_over_pytorch"] = throughputs["recloop"] / max(pytorch_throughputs)
    return summary


def summarize_cases(cases: list[Case]) -> dict[str, object]:
    return (
        _summarize_case(cases[0])
        if len(cases) == 1
        else {"workloads": list(map(_summarize_case, cases))}
    )
