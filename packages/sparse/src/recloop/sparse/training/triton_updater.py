"""The optimizer step of a built-in model on the Triton kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recloop.core.optim.finite_check import DeviceGuard
from recloop.core.optim.updater import AUTOCAST_DTYPES, Updater, UpdateSettings
from recloop.sparse.kernels.triton.finite_check import flag_non_finite
from recloop.sparse.kernels.triton.step_context import SideStream, StepContext, fork_active_step


class _TritonGuard(DeviceGuard):
    def update_skip_flag(
        self,
        values: Sequence[Tensor],
        *,
        is_replicated: bool = False,
        can_lower_scale: Tensor | None = None,
    ) -> None:
        if can_lower_scale is not None:
            super().update_skip_flag(
                values, is_replicated=is_replicated, can_lower_scale=can_lower_scale
            )
            return
        # Without loss scaling a failure is permanent, so the flag is never cleared.
        flag_non_finite(values, self._skip_flag)
        with fork_active_step(SideStream.DENSE_UPDATE):
            self._failed_step_count += self._skip_flag


class TritonUpdater(Updater):
    """Runs the `dense` optimizer concurrently with the `tables` one.

    The lookup and the step must run inside `context.activate()`.
    """

    guard_class = _TritonGuard

    def __init__(
        self,
        model: nn.Module,
        optimizers: Mapping[str, Optimizer],
        settings: UpdateSettings,
        **options: Any,
    ) -> None:
        super().__init__(model, optimizers, settings, **options)
        precision = settings.precision
        self.context = StepContext(
            self.device,
            compute_dtype=AUTOCAST_DTYPES.get(precision, torch.float32),
            # Unscaled gradients would underflow in fp16.
            pooled_dtype=torch.bfloat16 if precision == "bf16" else torch.float32,
            input_precision="tf32x3" if precision == "fp32" else "tf32",
            overlaps_loss=settings.accumulate == 1 and precision != "fp16",
        )

    def _forward_backward(
        self, examples: int, mean_loss: Callable[[slice], Tensor], share: float
    ) -> Tensor:
        loss = super()._forward_backward(examples, mean_loss, share)
        self.context.join_streams()
        return loss

    def _step_optimizers(self) -> None:
        with self.context.fork_stream(SideStream.DENSE_UPDATE):
            self.optimizers["dense"].step()
        if "tables" in self.optimizers:
            self.optimizers["tables"].step()
        self.context.join_streams()
