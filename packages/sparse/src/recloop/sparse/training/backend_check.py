"""Checking a few training steps on a GPU against plain PyTorch in float64 on the CPU."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from recloop.core import workers
from recloop.core.distributed.sharded_tensor import get_local_shards
from recloop.core.errors import NonFiniteError, RunError, UserError
from recloop.core.launchers.dispatch import group_of_one
from recloop.core.observability.console import log_info, log_warning
from recloop.sparse.batch.bags import Bags
from recloop.sparse.batch.ranking_batch import Batch
from recloop.sparse.embeddings.sharding_settings import ShardingSettings
from recloop.sparse.embeddings.tables import Table
from recloop.sparse.models.ranking_model import ClickModel, Placement
from recloop.sparse.training.ranking_task import ClickTask, get_default_precision
from recloop.sparse.training.settings import TaskSettings

_STEP_COUNT = 3  # a captured step runs eagerly, is captured, and is replayed
_MAX_ROWS = 500
_MIN_BATCH_SIZE = 64
_MAX_BATCH_SIZE = 2048
_MAX_BAG_SIZE = 3
_TOLERANCES = {"fp32": 0.02, "tf32": 0.15, "bf16": 0.3, "fp16": 0.15}
"""For a weight's change, relative to the reference's. A faulty kernel gives an error near 1."""
_LIBRARIES = "torch", "triton", "torchrec", "fbgemm-gpu"


def _get_check_settings(settings: TaskSettings) -> TaskSettings:
    """Keep what selects kernels, with rates at which rounding is neither amplified nor dominant."""
    table_optimizer = settings.embeddings.optimizer
    dense_optimizer = settings.optimizer.name
    return TaskSettings.load(
        {
            "model": {} if settings.model.is_custom else settings.model,
            "embeddings": {
                "width": settings.embeddings.width,
                "optimizer": table_optimizer,
                "lr": 1.0 if table_optimizer == "sgd" else 0.005,
                "eps": 1e-4,
                "init_scale": 0.1,
            },
            "optimizer": {
                "name": dense_optimizer,
                "lr": 0.01 if dense_optimizer == "sgd" else 1e-4,
                "eps": 1e-3,
            },
            "update": {"precision": settings.update.precision},
        }
    )


def _generate_batch(
    dense_count: int, tables: Sequence[Table], label_count: int, batch_size: int, rows: slice
) -> Batch:
    """Return `rows` of a fixed random batch. Mean-pooled features have bags of varying size."""
    generator = torch.Generator().manual_seed(0)
    ids = [torch.zeros(0, dtype=torch.int64)]
    lengths = [torch.zeros(0, dtype=torch.int64)]
    for table in tables:
        # Squaring makes the first rows frequent, so that their gradients span several chunks.
        draws = torch.rand(batch_size, _MAX_BAG_SIZE, generator=generator).square()
        bag_sizes = torch.randint(_MAX_BAG_SIZE + 1, (batch_size,), generator=generator)
        if table.pooling != "mean":
            bag_sizes.fill_(1)
        is_present = torch.arange(_MAX_BAG_SIZE) < bag_sizes[rows, None]
        ids.append((draws[rows] * table.rows).long()[is_present])
        lengths.append(bag_sizes[rows])
    dense_features = torch.randn(batch_size, dense_count, generator=generator)
    labels = (torch.rand(batch_size, label_count, generator=generator) < 0.25).float().squeeze(1)
    penalties = torch.rand(batch_size, len(tables), generator=generator) * 0.1
    bags = Bags.from_lengths(torch.cat(ids), torch.cat(lengths))
    return Batch(
        dense_features[rows], bags, labels[rows], total=batch_size, penalties=penalties[rows]
    )


def _find_mismatch(
    initial: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    actual: Mapping[str, Any],
    tolerance: float,
) -> str | None:
    """Compare the changes of weights of one kind, of which this worker may hold only shards."""
    changes = [(expected[name] - initial[name]).flatten() for name in initial]
    typical_change = torch.cat(changes).square().mean().sqrt() if changes else 0.0
    for name in initial:
        for start, part in get_local_shards(actual[name]).items():
            region = tuple(slice(at, at + size) for at, size in zip(start, part.shape, strict=True))
            reference = expected[name][region]
            error = (part.cpu() - reference).norm()
            # The second term is for small tensors whose gradients cancel.
            scale = (reference - initial[name][region]).norm()
            scale += 0.25 * typical_change * part.numel() ** 0.5
            if not error <= tolerance * scale + 1e-6 * reference.norm():
                return f"the update of {name} has a relative error of {error / scale:.2g}"
    return None


def verify_backend(
    dense_count: int,
    tables: Sequence[Table],
    labels: Sequence[str],
    settings: TaskSettings,
    placement: Placement,
) -> None:
    """Train a copy of a model with small tables for a few steps, beside the reference.

    With sharded tables, all workers call this together.

    Raises:
        RunError: If the weights differ by more than the precision explains.
    """
    labels = labels[:1] if settings.model.is_custom else labels
    settings = _get_check_settings(settings)
    precision = settings.update.precision
    tables = [dataclasses.replace(table, rows=min(table.rows, _MAX_ROWS)) for table in tables]
    batch_size = min(max(placement.batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    sharding = ShardingSettings(kernels=placement.sharding.kernels)
    placement = dataclasses.replace(placement, sharding=sharding, batch_size=batch_size)
    model = ClickModel(dense_count, tables, settings, placement, labels)
    on_cpu = Placement(sharding=ShardingSettings(kernels="pytorch"))
    reference = ClickModel(dense_count, tables, settings, on_cpu, labels).double()
    initial = {name: weight.clone() for name, weight in reference.state_dict().items()}

    shape = dense_count, tables, len(labels), batch_size
    local_rows = workers.share(batch_size) if placement.sharded else slice(None)
    batch = _generate_batch(*shape, local_rows)
    reference_batch = _generate_batch(*shape, slice(None))
    if precision == "fp16":  # so that the initial loss scale does not overflow
        batch = dataclasses.replace(batch, weights=torch.full((len(batch.labels),), 1 / 16))
        reference_batch = dataclasses.replace(
            reference_batch, weights=torch.full((batch_size,), 1 / 16)
        )
    in_float64: dict[str, Any] = {n: t.double() for n, t in reference_batch.get_tensors().items()}
    reference_batch = dataclasses.replace(reference_batch, **in_float64)
    if model.backend == "triton" and placement.device.type == "cuda":
        from recloop.sparse.kernels.triton.launch import compile_without_running

        # The real model uses the same kernels, which one thread would take half a minute to build.
        discarded = ClickTask(
            ClickModel(dense_count, tables, settings, placement, labels), settings
        )
        with compile_without_running():
            discarded.train_step(batch)
    task = ClickTask(model, settings)
    reference_task = ClickTask(reference, settings.replace({"update": {"precision": "fp32"}}))
    for _ in range(_STEP_COUNT):
        task.train_step(batch)
        reference_task.train_step(reference_batch)

    mismatches = []
    try:
        task.check()
    except NonFiniteError as error:
        mismatches.append(f"step {error.step} is not finite")
    for prefix in ("dense.", "tables."):
        of_kind = {name: weight for name, weight in initial.items() if name.startswith(prefix)}
        states = reference.state_dict(), model.state_dict()
        mismatches.append(_find_mismatch(of_kind, *states, _TOLERANCES[precision]) or "")
    for mismatch in filter(None, workers.gather("; ".join(filter(None, mismatches)))):
        raise RunError(
            f"the {model.backend} backend on {placement.device} in {precision} does not match "
            f"PyTorch on the CPU: {mismatch}"
        )


def _get_record_path(backend: str, settings: TaskSettings, device: torch.device) -> Path:
    """Return the cache file of a passed check. Its name covers what decides which code runs."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    environment = {
        "gpu": torch.cuda.get_device_name(device),
        "cuda": torch.version.cuda,
        "source": xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sources)),
        "backend": backend,
        "workers": workers.get_world_size(),
        "model": settings.model.name,
        "optimizers": [settings.optimizer.name, settings.embeddings.optimizer],
        "precision": settings.update.precision,
    }
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            environment[library] = importlib.metadata.version(library)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    digest = xxhash.xxh3_64_hexdigest(json.dumps(environment).encode())
    return cache / "recloop" / "backend-checks" / digest


def select_verified_placement(
    dense_count: int,
    tables: Sequence[Table],
    labels: Sequence[str],
    settings: TaskSettings,
    placement: Placement,
) -> Placement:
    """Return a placement whose backend has passed `verify_backend` on this GPU, now or earlier.

    Triton is the default only where it passes. Elsewhere the default is plain PyTorch.

    Raises:
        RunError: If a requested backend, or that fallback, fails the check.
    """
    if placement.device.type != "cuda":
        return placement
    backend = placement.select_backend(tables)
    sharding = placement.sharding.replace({"kernels": "pytorch"})
    with_pytorch = dataclasses.replace(placement, sharding=sharding)
    if backend == "pytorch":
        placement = with_pytorch
    record_path = _get_record_path(backend, settings, placement.device)
    if all(workers.gather(record_path.exists())):
        return placement
    log_info(f"first use of the {backend} backend on this GPU: checking it against the CPU")
    try:
        verify_backend(dense_count, tables, labels, settings, placement)
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a mismatch, or a kernel that does not compile or launch here
        if backend != "triton" or placement.sharding.kernels == "triton":
            raise RunError(f"{error}. Use another sharding.kernels, or --device cpu") from error
        log_warning(f"using plain PyTorch, which is slower, since the Triton step failed: {error}")
        return select_verified_placement(dense_count, tables, labels, settings, with_pytorch)
    with contextlib.suppress(OSError):  # with a read-only cache, every run checks
        record_path.parent.mkdir(parents=True, exist_ok=True)
        record_path.touch()
    return placement


def verify_default_model(kernels: str, device_name: str = "cuda") -> str:
    """Run `verify_backend` on a typical model in the default precision, and return the backend."""
    device = torch.device(device_name)
    sharding = ShardingSettings.load({"kernels": kernels})
    placement = Placement(device, sharding.is_sharded(), sharding, _MIN_BATCH_SIZE)
    tables = [Table("user", 500, 16), Table("item", 3, 16), Table("tags", 40, 16, "mean")]
    settings = TaskSettings.load({"update": {"precision": get_default_precision(device)}})
    with group_of_one() if placement.sharded else contextlib.nullcontext():
        verify_backend(3, tables, ["label"], settings, placement)
    return placement.select_backend(tables)
