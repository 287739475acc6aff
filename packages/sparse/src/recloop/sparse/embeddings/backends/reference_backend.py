"""The backend that defines the expected results, and runs on any device and dtype."""

import torch
from torch import Tensor

from recloop.sparse.batch.bags import ValidatedBags
from recloop.sparse.embeddings.backends.local import LocalBackend, LocalBags, LocalTables
from recloop.sparse.embeddings.fused_update import Hyperparameters, compute_update_coefficients
from recloop.sparse.kernels import torch_reference


class ReferenceBackend(LocalBackend[LocalBags]):
    """Uses only PyTorch operators."""

    name = "pytorch"

    @classmethod
    def compute_pooled(cls, tables: LocalTables, bags: ValidatedBags, dtype: torch.dtype) -> Tensor:
        return torch_reference.lookup_pooled(
            tables.flat_weights, tables.device_layout, tables.widths, bags
        )

    def lookup_pooled(
        self,
        bags: LocalBags,
        step_count: int | Tensor,
        hyperparameters: Hyperparameters,
        decay: Tensor | None = None,
    ) -> tuple[Tensor, LocalBags]:
        # On the CPU the update validates `bags` again, because the caller may overwrite them in
        # between. On another device it reuses this copy.
        if not self._tables.flat_weights.is_cpu:
            bags = self._tables.move_bags_to_device(bags)
        return self._tables(bags), bags

    def apply_gradient(
        self,
        context: LocalBags,
        pooled_gradient: Tensor,
        step_count: int | Tensor,
        hyperparameters: Hyperparameters,
        skip: Tensor | None = None,
    ) -> None:
        pooled_gradient = pooled_gradient.detach().contiguous()
        torch_reference.update_tables(
            self._optimizer_type,
            compute_update_coefficients(self._optimizer_type, hyperparameters, step_count),
            skip,
            [self._tables.flat_weights, *self._moments],
            self._tables.device_layout,
            self._tables.widths,
            self._tables.move_bags_to_device(context),
            pooled_gradient,
        )
