"""One Fashion-MNIST job under Ray Train and under DistributedDataParallel alone."""

import functools
import hashlib
import math
from collections.abc import Callable, Collection

import torch

from recloop.bench import Benchmark, Case
from recloop.bench.harness.process import Job
from recloop.bench.harness.system_info import get_cpu_count
from recloop.bench.suites.launch import jobs, ray_cluster
from recloop.bench.suites.launch.jobs import LaunchWorkload
from recloop.core import LaunchSettings, UserError, launch
from recloop.core.launchers.job import require_gpus

_MAX_DEFAULT_WORKERS = 4
_DEFAULT_CLUSTER_WORKERS = 2


def _choose_world_size(
    workload: LaunchWorkload, cpus_per_worker: int | None, address: str | None
) -> int:
    """Return the largest world size that fits the hardware and divides the batch size."""
    if address:
        capacity = _DEFAULT_CLUSTER_WORKERS
    elif workload.on_gpu:
        capacity = torch.cuda.device_count()
    else:
        capacity = get_cpu_count() // (cpus_per_worker or 1)
    sizes = range(1, min(capacity, _MAX_DEFAULT_WORKERS) + 1)
    return max((size for size in sizes if workload.batch_size % size == 0), default=1)


def resolve_launch_settings(
    workload: LaunchWorkload,
    world_size: int | None,
    cpus_per_worker: int | None,
    address: str | None,
) -> LaunchSettings:
    """Apply the defaults, validate them against `workload`, and choose the cluster's nodes."""
    if world_size is None:
        world_size = _choose_world_size(workload, cpus_per_worker, address)
    if workload.batch_size % world_size:
        raise UserError(
            f"--batch-size {workload.batch_size} must be divisible by --workers {world_size}"
        )
    test_size = len(workload.test.labels)
    if test_size < world_size:
        raise UserError(f"--workers {world_size} exceeds the number of test images, {test_size}")
    step_count = workload.epochs * math.ceil(len(workload.train.labels) / workload.batch_size)
    if step_count < 2:
        raise UserError(
            f"--epochs {workload.epochs} with --batch-size {workload.batch_size} gives "
            f"{step_count} step; at least two steps are required, because the first is a warm-up"
        )
    cpus_per_worker = cpus_per_worker or (1 if address else max(get_cpu_count() // world_size, 1))
    nodes = []
    if address:
        nodes = ray_cluster.choose_nodes(address, world_size, cpus_per_worker, workload.on_gpu)
    elif workload.on_gpu:
        require_gpus(world_size)
    device = "cuda" if workload.on_gpu else "cpu"
    return LaunchSettings.load(
        {"workers": world_size, "threads_per_worker": cpus_per_worker, "device": device},
        {"ray": {"address": address, "nodes": nodes, "restarts": 0}},
    )


def _check_same_nodes(case: Case) -> str | None:
    placements = {
        tuple(sorted(sample.values["nodes"]))
        for runs in case.contenders.values()
        for sample in runs.samples
    }
    return f"the runs used different nodes: {placements}" if len(placements) > 1 else None


def create_benchmark(
    workload: LaunchWorkload, launch_settings: LaunchSettings, skip: Collection[str], runs: int
) -> Benchmark:
    recloop_job = functools.partial(jobs.run_job, jobs.train_with_recloop, workload)
    tutorial_job = functools.partial(jobs.run_job, jobs.train_with_tutorial_loop, workload)
    launch_ddp: Callable[..., object] = (
        ray_cluster.launch_on_nodes if workload.on_cluster else launch
    )
    candidates: dict[str, Job] = {
        "ddp": functools.partial(launch_ddp, recloop_job, launch_settings),
        "ray": functools.partial(launch, recloop_job, launch_settings.replace({"launcher": "ray"})),
        "tutorial": functools.partial(launch_ddp, tutorial_job, launch_settings),
    }
    digest = hashlib.sha256(
        b"".join(array.tobytes() for array in (*workload.train, *workload.test))
    )
    return Benchmark(
        "launch",
        {name: job for name, job in candidates.items() if name not in skip},
        baseline="ddp",
        gated=[name for name in ("ddp", "ray") if name not in skip],
        settings={
            "workers": launch_settings.workers,
            "cpus_per_worker": launch_settings.threads_per_worker,
            "device": launch_settings.device,
            "cluster": launch_settings.ray.address,
            "layers": "recloop" if workload.fused_layers else "torch",
            "epochs": workload.epochs,
            "batch_size": workload.batch_size,
            "images": len(workload.train.labels),
            "data": digest.hexdigest()[:16],
        },
        runs=runs,
        time_budget_s=0,
        warm_up_runs=0,
        in_turns=not workload.on_cluster,
        loss_tolerance=1e-3,
        check=_check_same_nodes if workload.on_cluster else None,
    )


def summarize_cases(cases: list[Case]) -> dict[str, object]:
    (case,) = cases
    candidates = case.contenders.items()
    candidates_by_key = {"ray_ratio": "ray", "speedup_over_tutorial": "tutorial"}
    return {
        "workers": case.settings["workers"],
        **{
            key: case.ratios[name].value
            for key, name in candidates_by_key.items()
            if name in case.ratios
        },
        "train_time_s": {name: runs.train_time_s.mean for name, runs in candidates},
        "total_time_s": {name: runs.total_time_s.mean for name, runs in candidates},
        "loss": {name: runs.loss for name, runs in candidates},
        "accuracy": {name: runs.median("accuracy") for name, runs in candidates},
    }
