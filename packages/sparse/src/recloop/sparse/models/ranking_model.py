"""A ranking model: embedding tables, and the dense model that reads their pooled output."""

import dataclasses
from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor, nn

from recloop.core.rng_state import isolate_rng
from recloop.core.settings import Settings
from recloop.sparse.batch.bags import Bags
from recloop.sparse.embeddings.backends.base import BackendName
from recloop.sparse.embeddings.backends.selection import select_backend
from recloop.sparse.embeddings.memory_budget import compute_table_bytes, validate_memory_budget
from recloop.sparse.embeddings.settings import EmbeddingSettings
from recloop.sparse.embeddings.sharding_settings import ShardingSettings
from recloop.sparse.embeddings.tables import EmbeddingTables, PooledTables, Table
from recloop.sparse.models.layers.elementwise import squeeze_logits
from recloop.sparse.models.registry import build_dense_model
from recloop.sparse.models.settings import ModelInputs, ModelSettings


class ClickModelSettings(Settings):
    """The settings that determine a ranking model's architecture and initial weights."""

    seed: int = Field(0, ge=0, lt=2**63)
    """The seed of the initial weights, the validation split and the order of the examples."""
    model: ModelSettings = ModelSettings()
    """The dense model."""
    embeddings: EmbeddingSettings = EmbeddingSettings()
    """The embedding tables and their optimizer."""


@dataclasses.dataclass(frozen=True)
class Placement:
    """The device of a model, and the distribution of its tables."""

    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    sharded: bool = False
    """Whether TorchRec shards the tables over the current process group."""
    sharding: ShardingSettings = dataclasses.field(default_factory=ShardingSettings)
    batch_size: int = 2048
    """The global batch size, for the planner's cost model."""
    pooling_factors: Sequence[float] = ()
    """The pooling factor (mean ids per bag) of each feature, for the planner. The default is 1."""

    def select_backend(self, tables: Sequence[Table]) -> BackendName:
        """Return the backend of `tables`. "triton" also selects a built-in model's Triton step."""
        embedding_dims = [table.width for table in tables]
        return select_backend(
            self.sharding.kernels, self.device, embedding_dims, sharded=self.sharded
        )


def _create_tables(
    tables: Sequence[Table],
    settings: ClickModelSettings,
    placement: Placement,
    backend: BackendName,
) -> PooledTables:
    embeddings = settings.embeddings
    if backend == "sharded":
        from recloop.sparse.sharded.tables import ShardedTables

        return ShardedTables(
            tables,
            embeddings.optimizer,
            placement.sharding,
            placement.device,
            global_batch_size=placement.batch_size,
            pooling_factors=placement.pooling_factors or [1.0] * len(tables),
            eps=embeddings.eps,
            seed=settings.seed,
            init_scale=embeddings.init_scale,
        )
    required_bytes = compute_table_bytes(tables, embeddings.optimizer)
    validate_memory_budget(required_bytes, placement.sharding.get_memory_bytes(placement.device))
    return EmbeddingTables(
        tables,
        seed=settings.seed,
        init_scale=embeddings.init_scale,
        use_kernels="triton" if backend == "triton" else backend == "numba",
        device=placement.device,
    )


class ClickModel(nn.Module):
    """Maps dense and sparse features to one logit per label.

    Args:
        dense_count: The number of dense features.
        tables: The table of each sparse feature. If it is empty, the attribute `tables` is None.
        settings: The architecture and the seed.
        placement: The device and the sharding. The default is unsharded tables on the CPU.
        labels: The label names.

    Raises:
        UserError: If the dense model cannot be built, the tables exceed the memory budget, or the
            requested kernels do not support them.
    """

    def __init__(
        self,
        dense_count: int,
        tables: Sequence[Table],
        settings: ClickModelSettings,
        placement: Placement | None = None,
        labels: Sequence[str] = ("label",),
    ) -> None:
        super().__init__()
        self.placement = placement or Placement()
        self.backend = self.placement.select_backend(tables)
        self.labels = tuple(labels)
        self.is_built_in = not settings.model.is_custom
        inputs = ModelInputs(
            numbers=dense_count,
            widths=[table.width for table in tables],
            width=settings.embeddings.width,
            labels=len(labels),
            tables=[table.name for table in tables],
        )
        with isolate_rng(settings.seed):
            self.dense = build_dense_model(inputs, settings.model)
        self.tables = (
            _create_tables(tables, settings, self.placement, self.backend) if tables else None
        )
        self.to(self.placement.device)

    def forward(self, dense_features: Tensor, bags: Bags) -> Tensor:
        """Look up the embeddings and run the dense model. The tables receive no gradient.

        Args:
            dense_features: Of shape [B, dense_count].
            bags: The ids of the sparse features.

        Returns:
            Logits of shape [B], or [B, label_count] with several labels.
        """
        pooled = dense_features[:, :0] if self.tables is None else self.tables(bags)
        return self.compute_logits(dense_features, pooled)

    def compute_logits(self, dense_features: Tensor, pooled: Tensor) -> Tensor:
        """Run the dense model.

        Args:
            dense_features: Of shape [B, dense_count].
            pooled: The pooled embeddings, of shape [B, sum(embedding_dim)].

        Returns:
            Logits of shape [B], or [B, label_count] with several labels.
        """
        is_empty = len(dense_features) == 0
        if is_empty:
            # A rank without examples must still run the backward pass, so it computes a dummy row.
            dense_features = nn.functional.pad(dense_features, (0, 0, 0, 1))
            pooled = nn.functional.pad(pooled, (0, 0, 0, 1))
        logits = squeeze_logits(self.dense(dense_features, pooled))
        return logits[:0] if is_empty else logits
