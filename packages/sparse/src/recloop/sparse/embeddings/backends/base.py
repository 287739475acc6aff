"""The interface between `TableOptimizer` and the kernels that look up and update tables."""

from collections.abc import Mapping
from typing import Literal, Protocol

from torch import Tensor

from recloop.core.distributed.sharded_tensor import Shards
from recloop.sparse.embeddings.fused_update import Hyperparameters

LocalBackendName = Literal["numba", "triton", "pytorch"]
BackendName = Literal[LocalBackendName, "sharded"]

type OptimizerState = Mapping[str, Mapping[str, Tensor | Shards]]
"""Views of the optimizer state, by moment name and then by table name."""


class EmbeddingBackend[BagsT, ContextT](Protocol):
    """Pooled lookup and fused update of one set of tables, with their optimizer state.

    `BagsT` is the accepted input type. `ContextT` is what a lookup saves for its update.
    """

    @property
    def supports_skip(self) -> bool:
        """Whether `apply_gradient` accepts `skip`, and a step count and `lr` on the device."""

    @property
    def applies_decay(self) -> bool:
        """Whether the update adds the L2 term. Otherwise the caller adds it to the gradient."""

    @property
    def increments_step_count(self) -> bool:
        """Whether the update increments a `step_count` tensor. Otherwise the caller does."""

    def lookup_pooled(
        self,
        bags: BagsT,
        step_count: int | Tensor,
        hyperparameters: Hyperparameters,
        decay: Tensor | None = None,
    ) -> tuple[Tensor, ContextT]:
        """Run the pooled lookup of a training step.

        Args:
            bags: The ids of F features for B examples.
            step_count: The number of completed updates.
            hyperparameters: Those of the next update. FBGEMM reads them in the forward pass.
            decay: L2 coefficients of shape [B, F]. Ignored unless `applies_decay`.

        Returns:
            The pooled embeddings, of shape [B, sum(embedding_dim)] and outside any autograd
            graph, and the context for `apply_gradient`.
        """

    def apply_gradient(
        self,
        context: ContextT,
        pooled_gradient: Tensor,
        step_count: int | Tensor,
        hyperparameters: Hyperparameters,
        skip: Tensor | None = None,
    ) -> None:
        """Update each row of a lookup once, with the sum of its gradients.

        Args:
            context: From `lookup_pooled`.
            pooled_gradient: Of shape [B, sum(embedding_dim)].
            step_count: The number of completed updates.
            hyperparameters: Those of this update.
            skip: A scalar on the device. If it is nonzero, no weight or state changes.
        """

    def get_optimizer_state(self) -> OptimizerState:
        """Return writable views of the optimizer state."""
