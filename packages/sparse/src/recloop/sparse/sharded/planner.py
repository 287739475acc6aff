"""The sharding plan: TorchRec's planner with the constraints and memory budget of a run."""

import collections
import contextlib
import math
from collections.abc import Mapping, Sequence

import torch
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ParameterSharding, ShardingPlan

from recloop.core import workers
from recloop.core.errors import UserError
from recloop.core.observability.console import log_info
from recloop.sparse.embeddings.fused_update import TableOptimizerType
from recloop.sparse.embeddings.memory_budget import (
    MEMORY_ADVICE,
    compute_shard_bytes,
    compute_table_bytes,
    validate_memory_budget,
)
from recloop.sparse.embeddings.sharding_settings import ShardingSettings
from recloop.sparse.embeddings.tables import Table, get_distinct_tables
from recloop.sparse.sharded.sharder import Sharder
from recloop.sparse.sharded.warning_filters import suppress_torchrec_logs

_RESERVED_MEMORY_FRACTION = 0.15  # for the dense model, the batches and the process itself
_GLOO_BYTES_PER_MS = 2e6  # the planner's default bandwidth is that of a GPU interconnect
_MAX_LOGGED_TABLES = 8


def _get_column_shard_dim(table: Table) -> int:
    """Return the smallest valid shard dimension that gives at most one shard per rank."""
    # TorchRec requires equal shards whose dimension is a multiple of 4.
    shard_dims = [dim for dim in range(4, table.width + 1, 4) if table.width % dim == 0]
    if not shard_dims:
        raise UserError(
            "column_wise sharding requires an embedding dimension that is a multiple of 4, "
            f"got {table.width} for table {table.name!r}"
        )
    return next(dim for dim in shard_dims if dim * workers.get_world_size() >= table.width)


def _create_table_constraints(
    table: Table,
    pooling_factors: Sequence[float],
    supported_types: list[str],
    prefer_table_wise: bool,
    settings: ShardingSettings,
) -> ParameterConstraints:
    sharding_type = settings.kinds.get(table.name, settings.kind)
    if sharding_type != "auto" and sharding_type not in supported_types:
        raise UserError(
            f"{sharding_type} sharding of table {table.name!r} would change the result of "
            f"embeddings.optimizer=rowwise_adagrad; use {' or '.join(supported_types)}"
        )
    if sharding_type == "auto" and prefer_table_wise:
        sharding_type = "table_wise"
    return ParameterConstraints(
        sharding_types=supported_types if sharding_type == "auto" else [sharding_type],
        compute_kernels=["fused"],
        pooling_factors=[max(factor, 0.01) for factor in pooling_factors],
        min_partition=_get_column_shard_dim(table) if sharding_type == "column_wise" else None,
    )


def _create_topology(device: torch.device, capacity_bytes: int) -> Topology:
    limits: dict[str, float]
    if device.type == "cuda":
        limits = {"hbm_cap": capacity_bytes}
    else:
        limits = {
            "ddr_cap": capacity_bytes,
            "intra_host_bw": _GLOO_BYTES_PER_MS,
            "inter_host_bw": _GLOO_BYTES_PER_MS,
        }
    return Topology(
        workers.get_world_size(),
        device.type,
        local_world_size=workers.get_local_world_size(),
        **limits,
    )


def create_sharding_plan(
    module: nn.Module,
    sharder: Sharder,
    tables: Sequence[Table],
    *,
    aliases: Mapping[str, str],
    global_batch_size: int,
    pooling_factors: Sequence[float],
    optimizer_type: TableOptimizerType,
    settings: ShardingSettings,
    device: torch.device,
) -> ShardingPlan:
    """Plan on rank 0, then broadcast and log the plan. All ranks must call this.

    Args:
        module: A module that contains one `EmbeddingBagCollection`.
        sharder: The sharder of that collection.
        tables: The table of each feature.
        aliases: The name in the collection for each table name.
        global_batch_size: The number of examples per step on all ranks.
        pooling_factors: The mean number of ids per bag of each feature.
        optimizer_type: Determines the size of the optimizer state.
        settings: The requested sharding types and the memory budget.
        device: The device of the tables.

    Raises:
        UserError: If no plan satisfies `settings`.
    """
    world_size = workers.get_world_size()
    # A checkpoint is staged in host memory, which on the CPU holds the tables a second time.
    copy_count = 2 if device.type == "cpu" else 1
    memory_bytes = min(workers.gather(settings.get_memory_bytes(device)))
    capacity_bytes = int(memory_bytes * (1 - _RESERVED_MEMORY_FRACTION)) // copy_count
    validate_memory_budget(
        required_bytes=copy_count * compute_table_bytes(tables, optimizer_type),
        available_bytes=copy_count * capacity_bytes * world_size,
    )
    supported_types = sharder.sharding_types(device.type)
    pooling_factors_by_table = collections.defaultdict(list)
    for table, pooling_factor in zip(tables, pooling_factors, strict=True):
        pooling_factors_by_table[table.name].append(pooling_factor)

    def create_constraints(max_table_wise_bytes: float) -> dict[str, ParameterConstraints]:
        constraints = {}
        for name, table in get_distinct_tables(tables).items():
            prefer_table_wise = compute_table_bytes([table], optimizer_type) <= max_table_wise_bytes
            constraints[aliases[name]] = _create_table_constraints(
                table, pooling_factors_by_table[name], supported_types, prefer_table_wise, settings
            )
        return constraints

    @suppress_torchrec_logs()
    def search_plan() -> ShardingPlan:
        # Each sharding type in a plan adds collectives to every step, which the cost model omits.
        # So tables are table-wise unless they do not fit, or there are fewer tables than ranks.
        thresholds = [capacity_bytes, capacity_bytes / 4, 0] if len(aliases) >= world_size else [0]
        for max_table_wise_bytes in thresholds:
            planner = EmbeddingShardingPlanner(
                _create_topology(device, capacity_bytes),
                batch_size=math.ceil(global_batch_size / world_size),
                storage_reservation=FixedPercentageStorageReservation(0),
                proposer=[GreedyProposer(), GreedyProposer(use_depth=False), UniformProposer()],
                constraints=create_constraints(max_table_wise_bytes),
                stats=[],
                debug=False,
            )
            with contextlib.suppress(PlannerError):
                return planner.plan(module, [sharder])
        raise UserError(
            f"no sharding plan satisfies sharding.kind and sharding.kinds with {world_size} "
            f"workers of {memory_bytes / 1e9:,.2f} GB each; {MEMORY_ADVICE}"
        )

    plan = workers.run_on_rank_zero(search_plan)
    (collection_plan,) = plan.plan.values()
    shardings = {name: collection_plan[alias] for name, alias in aliases.items()}
    log_info(_format_plan(shardings, optimizer_type, memory_bytes, copy_count))
    return plan


def _format_plan(
    shardings: Mapping[str, ParameterSharding],
    optimizer_type: TableOptimizerType,
    memory_bytes: int,
    copy_count: int,
) -> str:
    tables_by_rank: list[dict[str, list[str]]] = [{} for _ in range(workers.get_world_size())]
    bytes_by_rank = collections.Counter[int]()
    for name, sharding in shardings.items():
        sharding_type = sharding.sharding_type.replace("_", "-")
        for rank, shard in zip(sharding.ranks, sharding.sharding_spec.shards, strict=True):
            num_embeddings, embedding_dim = shard.shard_sizes
            shard_bytes = compute_shard_bytes(num_embeddings, embedding_dim, optimizer_type)
            bytes_by_rank[rank] += shard_bytes
            tables_by_rank[rank].setdefault(sharding_type, []).append(name)

    staging_note = ", doubled while saving a checkpoint" if copy_count == 2 else ""
    lines = [f"sharding plan, with {memory_bytes / 1e9:,.1f} GB per worker:"]
    for rank, tables_by_type in enumerate(tables_by_rank):
        size_mb = bytes_by_rank[rank] / 1e6
        lines.append(
            f"  worker {rank}: {size_mb:,.1f} MB of weights and optimizer state{staging_note}"
        )
        for sharding_type, names in tables_by_type.items():
            line = f"    {sharding_type}: {', '.join(map(repr, names[:_MAX_LOGGED_TABLES]))}"
            if len(names) > _MAX_LOGGED_TABLES:
                line += f" and {len(names) - _MAX_LOGGED_TABLES} more"
            lines.append(line)
    return "\n".join(lines)
