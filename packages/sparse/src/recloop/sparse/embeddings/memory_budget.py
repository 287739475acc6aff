"""The memory that tables need, checked before they are allocated."""

from collections.abc import Sequence

from recloop.core.errors import UserError
from recloop.sparse.embeddings.fused_update import TableOptimizerType, count_floats_per_row
from recloop.sparse.embeddings.tables import Table, get_distinct_tables

MEMORY_ADVICE = "add workers, lower embeddings.width or data.hash_rows, or raise data.min_count"
_BYTES_PER_FLOAT = 4


def compute_shard_bytes(
    num_embeddings: int, embedding_dim: int, optimizer_type: TableOptimizerType
) -> int:
    """Return the size of the weights and optimizer state of one table or shard."""
    return _BYTES_PER_FLOAT * num_embeddings * count_floats_per_row(embedding_dim, optimizer_type)


def compute_table_bytes(tables: Sequence[Table], optimizer_type: TableOptimizerType) -> int:
    """Return the size of all weights and optimizer state. A shared table counts once."""
    return sum(
        compute_shard_bytes(table.rows, table.width, optimizer_type)
        for table in get_distinct_tables(tables).values()
    )


def validate_memory_budget(required_bytes: int, available_bytes: int) -> None:
    """Raise a `UserError` if `required_bytes` exceeds `available_bytes`."""
    if required_bytes > available_bytes:
        raise UserError(
            f"the tables need {required_bytes / 1e9:,.2f} GB, which exceeds the memory budget of "
            f"{available_bytes / 1e9:,.2f} GB; {MEMORY_ADVICE}"
        )
