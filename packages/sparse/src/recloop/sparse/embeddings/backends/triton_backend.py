"""The backend for float32 tables on one GPU.

Its operations are captured in a CUDA graph, so none may synchronize with the device. The kernel
modules are imported on first use, because Triton is optional.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recloop.sparse.batch.bags import Bags, ValidatedBags
from recloop.sparse.embeddings.backends.local import LocalBackend, LocalBags, LocalTables
from recloop.sparse.embeddings.fused_update import Hyperparameters, compute_update_coefficients
from recloop.sparse.kernels.triton import constraints
from recloop.sparse.kernels.triton.step_context import SideStream, fork_active_step, get_active_step

if TYPE_CHECKING:
    from recloop.sparse.kernels.triton.id_sort import SortedIds


class TritonLookupContext(NamedTuple):
    """What a lookup saves for its update."""

    pooled: Tensor
    sorted_ids: "SortedIds | None"
    """None if the batch has no ids."""


class TritonBackend(LocalBackend[TritonLookupContext]):
    """Sorts the ids on a side stream during the forward pass, and updates by segment reduction."""

    name = "triton"
    index_dtype = torch.int32
    applies_decay = True
    increments_step_count = True

    @classmethod
    def supports_weights(cls, weights: Tensor) -> bool:
        return weights.dtype == torch.float32

    @classmethod
    def get_unsupported_reason(
        cls, embedding_dims: Sequence[int], device: torch.device
    ) -> str | None:
        return constraints.get_unsupported_reason(embedding_dims, device)

    @classmethod
    def validate_batch_size(cls, bags: Bags) -> None:
        constraints.validate_id_count(max(bags.ids.numel(), bags.offsets.numel()))

    @classmethod
    def initialize_weight(cls, weight: Tensor, rng_key: np.uint64, scale: float) -> None:
        if not weight.is_cuda:
            super().initialize_weight(weight, rng_key, scale)
            return
        from recloop.sparse.kernels.triton.counter_rng import fill_uniform

        fill_uniform(weight, rng_key, scale)

    @classmethod
    def compute_pooled(cls, tables: LocalTables, bags: ValidatedBags, dtype: torch.dtype) -> Tensor:
        from recloop.sparse.kernels.triton.embedding_forward import lookup_pooled

        return lookup_pooled(
            tables.flat_weights, tables.device_layout, tables.widths, bags.ids, bags.offsets, dtype
        )

    def lookup_pooled(
        self,
        bags: LocalBags,
        step_count: int | Tensor,
        hyperparameters: Hyperparameters,
        decay: Tensor | None = None,
    ) -> tuple[Tensor, TritonLookupContext]:
        from recloop.sparse.kernels.triton.id_sort import sort_ids

        tables = self._tables
        bags = tables.move_bags_to_device(bags)
        sorted_ids = None
        if len(bags.ids):
            with fork_active_step(SideStream.ID_SORT, bags.ids, bags.offsets, decay):
                sorted_ids = sort_ids(
                    tables.device_layout, tables.rows, tables.width, bags.ids, bags.offsets, decay
                )
        step = get_active_step()
        pooled = tables(bags, dtype=torch.float32 if step is None else step.pooled_dtype)
        return pooled, TritonLookupContext(pooled.detach(), sorted_ids)

    def apply_gradient(
        self,
        context: TritonLookupContext,
        pooled_gradient: Tensor,
        step_count: int | Tensor,
        hyperparameters: Hyperparameters,
        skip: Tensor | None = None,
    ) -> None:
        from recloop.sparse.kernels.triton.embedding_update import update_tables

        tables = self._tables
        weights = tables.flat_weights
        pooled_gradient = pooled_gradient.detach().contiguous()
        coefficients = compute_update_coefficients(
            self._optimizer_type, hyperparameters, step_count
        )
        if skip is None:
            skip = weights.new_zeros(())
        device_step_count = step_count if isinstance(step_count, Tensor) else None
        if context.sorted_ids is None:
            # No kernel runs, but the step still counts.
            if device_step_count is not None:
                device_step_count += skip == 0
            return
        if isinstance(coefficients.step_size, Tensor):
            step_size = coefficients.step_size.to(weights)
        else:
            step_size = weights.new_full((), coefficients.step_size)
        update_tables(
            self._optimizer_type,
            step_size,
            [coefficients.eps, coefficients.one_minus_beta1, coefficients.one_minus_beta2],
            skip,
            device_step_count,
            [weights, *self._moments],
            tables.device_layout,
            tables.widths,
            tables.rows,
            context.sorted_ids,
            context.pooled,
            pooled_gradient,
        )
