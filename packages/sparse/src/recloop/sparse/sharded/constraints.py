"""The kernels, devices and table shapes that sharded tables support."""

from collections.abc import Sequence

import torch

from recloop.core.errors import UserError
from recloop.sparse.embeddings.backends.selection import KernelSetting
from recloop.sparse.embeddings.fused_update import TableOptimizerType
from recloop.sparse.embeddings.tables import Table, get_distinct_tables
from recloop.sparse.sharded.compatibility import IS_FBGEMM_CUDA_BUILD

_FBGEMM_MAX_EMBEDDING_DIM = 2048


def validate_kernels(
    kernels: KernelSetting, optimizer_type: TableOptimizerType, device: torch.device
) -> None:
    """Raise a `UserError` unless `kernels` can train sharded tables on `device`."""
    if kernels in ("triton", "pytorch"):
        raise UserError(
            f"sharding.kernels={kernels} requires workers=1; sharded tables support "
            "sharding.kernels=recloop and sharding.kernels=fbgemm"
        )
    if device.type == "cuda" and not IS_FBGEMM_CUDA_BUILD:
        raise UserError("sharded tables on device=cuda require fbgemm-gpu, not fbgemm-gpu-cpu")
    if kernels == "fbgemm" and optimizer_type == "adam" and device.type == "cpu":
        raise UserError(
            "sharding.kernels=fbgemm does not support embeddings.optimizer=adam on the CPU; "
            "set sharding.kernels=recloop"
        )


def validate_fbgemm_dims(tables: Sequence[Table]) -> None:
    """Raise a `UserError` if FBGEMM does not support the embedding dimension of a table."""
    for table in tables:
        if table.width % 4 or table.width > _FBGEMM_MAX_EMBEDDING_DIM:
            raise UserError(
                "FBGEMM requires an embedding dimension that is a multiple of 4 and at most "
                f"{_FBGEMM_MAX_EMBEDDING_DIM}, got {table.width} for table {table.name!r}"
            )


def validate_shared_pooling(tables: Sequence[Table]) -> None:
    """Raise a `UserError` if a table has two pooling modes, which TorchRec cannot express."""
    distinct_tables = get_distinct_tables(tables)
    for table in tables:
        first = distinct_tables[table.name]
        if table.pooling != first.pooling:
            raise UserError(
                f"features that share sharded table {table.name!r} must have the same pooling, "
                f"got {first.pooling!r} and {table.pooling!r}"
            )
