"""The backend for float32 tables on the CPU."""

import numpy as np
import torch
from torch import Tensor

from recloop.sparse.batch.bags import Bags, ValidatedBags
from recloop.sparse.embeddings.backends.local import LocalBackend, LocalBags, LocalTables
from recloop.sparse.embeddings.fused_update import Hyperparameters, compute_update_coefficients
from recloop.sparse.kernels.buffer_pool import allocate_scratch
from recloop.sparse.kernels.cpu import embedding_forward, embedding_update
from recloop.sparse.kernels.cpu.compilation import sync_thread_count

_UNUSED_MOMENT = np.zeros(0, np.float32)  # the kernel always takes two moments


class NumbaBackend(LocalBackend[LocalBags]):
    """Runs the multithreaded Numba kernels. The result does not depend on the thread count."""

    name = "numba"
    supports_packed_tables = True
    supports_skip = False

    @classmethod
    def supports_weights(cls, weights: Tensor) -> bool:
        return weights.dtype == torch.float32 and weights.is_cpu

    @classmethod
    def move_bags_to_device(cls, tables: LocalTables, bags: Bags) -> ValidatedBags:
        return ValidatedBags(bags.ids, bags.offsets)

    @classmethod
    def compute_pooled(cls, tables: LocalTables, bags: ValidatedBags, dtype: torch.dtype) -> Tensor:
        batch_size = (len(bags.offsets) - 1) // len(tables.widths)
        pooled = allocate_scratch(batch_size, tables.width)
        embedding_forward.lookup_pooled(
            tables.flat_weights.numpy(),
            tables.layout,
            bags.ids.numpy(),
            bags.offsets.numpy(),
            pooled,
            sync_thread_count(),
        )
        return torch.from_numpy(pooled)

    def lookup_pooled(
        self,
        bags: LocalBags,
        step_count: int | Tensor,
        hyperparameters: Hyperparameters,
        decay: Tensor | None = None,
    ) -> tuple[Tensor, LocalBags]:
        # The update validates `bags` again, because the caller may overwrite them in between.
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
        coefficients = compute_update_coefficients(
            self._optimizer_type, hyperparameters, step_count
        )
        bags = self._tables.move_bags_to_device(context)
        moments = [moment.numpy() for moment in self._moments] + [_UNUSED_MOMENT] * 2
        sort_keys = allocate_scratch(2 * len(bags.ids), dtype=np.int64)
        embedding_update.update_tables(
            embedding_update.OPTIMIZER_TYPES.index(self._optimizer_type),
            tuple(map(float, coefficients)),
            self._tables.flat_weights.numpy(),
            moments[0],
            moments[1],
            self._tables.layout,
            bags.ids.numpy(),
            bags.offsets.numpy(),
            pooled_gradient.numpy(),
            sort_keys,
            sync_thread_count(),
        )
