"""Detection of non-finite losses and gradients before they reach the weights."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from recloop.core import compat, workers
from recloop.core.errors import NonFiniteError


def _sum_in_fp32(value: Tensor) -> Tensor:
    return value.sum(dtype=torch.float32)  # a half-precision sum overflows too easily


def _reduce_to_scalar(values: Sequence[Tensor]) -> Tensor:
    """Return a scalar that is non-finite if any element is. float32 tensors share kernels."""
    fp32_values = [value for value in values if value.dtype == torch.float32]
    other_sums = [_sum_in_fp32(value) for value in values if value.dtype != torch.float32]
    fp32_norms = compat.compute_l1_norms(fp32_values) if fp32_values else ()
    return torch.stack([*fp32_norms, *other_sums]).sum()


def are_all_finite(values: Sequence[Tensor], *, is_replicated: bool = False) -> bool:
    """Return whether `values` are finite on every rank. Synchronizes the device.

    Args:
        values: The tensors to check.
        is_replicated: Whether all ranks have identical values, which avoids the all-reduce.
    """
    if values and not values[0].is_cpu and len({value.device for value in values}) == 1:
        values = [_reduce_to_scalar([value.detach() for value in values])]
    total = sum((_sum_in_fp32(value) if value.dim() else value).item() for value in values)
    return math.isfinite(total if is_replicated else workers.all_reduce_floats([total])[0])


class DeviceGuard:
    """A device-side flag that makes optimizers skip every update from the first non-finite one.

    An overflow that a lower loss scale may fix skips only that update. The host does not
    synchronize until `raise_if_failed` reads the flag.
    """

    def __init__(self, optimizers: Sequence[Optimizer], device: torch.device) -> None:
        self._skip_flag = torch.zeros((), device=device)
        self._failed_step_count = torch.zeros((), dtype=torch.float64, device=device)
        self.overflow_count = torch.zeros((), dtype=torch.int64, device=device)
        for optimizer in optimizers:
            compat.set_found_inf(optimizer, self._skip_flag)

    @staticmethod
    def supports_optimizers(optimizers: Sequence[Optimizer], *, uses_loss_scaling: bool) -> bool:
        """Return whether each optimizer is a fused PyTorch one or sets `obeys_found_inf`."""
        # If fused SGD skips its first step, it continues with an uninitialized momentum buffer.
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if uses_loss_scaling and any(group.get("momentum") for group in groups):
            return False
        return all(
            compat.supports_found_inf(optimizer) or getattr(optimizer, "obeys_found_inf", False)
            for optimizer in optimizers
        )

    def update_skip_flag(
        self,
        values: Sequence[Tensor],
        *,
        is_replicated: bool = False,
        can_lower_scale: Tensor | None = None,
    ) -> None:
        """Update the skip flag for the current step.

        Args:
            values: The loss, followed by any other tensors that must be finite.
            is_replicated: Whether all ranks have identical values, which avoids the all-reduce.
            can_lower_scale: With loss scaling, a boolean scalar: whether the scale can decrease.
        """
        totals = _reduce_to_scalar(values)[None]
        if can_lower_scale is not None:
            totals = torch.cat([totals, _sum_in_fp32(values[0])[None]])
        if workers.get_world_size() > 1 and not is_replicated:
            dist.all_reduce(totals)
        is_finite = totals.abs() < math.inf
        should_skip = (self._failed_step_count > 0) | ~is_finite[0]
        has_failed = should_skip
        if can_lower_scale is not None:
            is_overflow = (
                (self._failed_step_count == 0) & ~is_finite[0] & is_finite[1] & can_lower_scale
            )
            self.overflow_count += is_overflow
            has_failed = should_skip & ~is_overflow
        self._failed_step_count += has_failed
        self._skip_flag.copy_(should_skip)

    def restore_if_skipped(self, buffers: Sequence[Tensor], snapshots: Sequence[Tensor]) -> None:
        """Overwrite each buffer with its snapshot if the current step is skipped."""
        for buffer, snapshot in zip(buffers, snapshots, strict=True):
            torch.where(self._skip_flag > 0, snapshot, buffer, out=buffer)

    def raise_if_failed(self, step_count: int) -> None:
        """Raise `NonFiniteError` for the first failed step of `step_count`. Synchronizes."""
        if failed_step_count := int(self._failed_step_count):
            raise NonFiniteError(step_count - failed_step_count + 1)
