"""One optimizer step: gradient accumulation, mixed precision, clipping and scheduling."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from recloop.core import compat, workers
from recloop.core.device.precision import use_tf32
from recloop.core.distributed.gradient_all_reduce import GradientAllReduce
from recloop.core.errors import NonFiniteError, UserError
from recloop.core.observability.timers import time_section
from recloop.core.optim import optimizer_state
from recloop.core.optim.finite_check import DeviceGuard, are_all_finite
from recloop.core.settings import Settings
from recloop.core.state_types import JsonObject, StateDict

ALL_ROWS = slice(None)
AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MIN_LOSS_SCALE = 2.0**-14

MeanLossFunction = Callable[[slice], Tensor]
"""Maps a slice of the batch's rows to their scalar mean loss."""


class UpdateSettings(Settings):
    """Gradient accumulation, precision and clipping."""

    accumulate: PositiveInt = 1
    """Number of micro-batches per batch (gradient accumulation). The update does not change."""
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    """`bf16` and `fp16` use autocast, and `fp16` also uses loss scaling. `tf32` applies to CUDA
    matmuls in training, and otherwise equals `fp32`."""
    clip_norm: PositiveFloat | None = None
    """Maximum global L2 norm of the gradients."""
    clip_value: PositiveFloat | None = None
    """Maximum absolute value of each gradient element, applied after `clip_norm`."""


class Updater:
    """Runs the forward and backward passes of a batch, then one step of each optimizer.

    A step with a non-finite loss raises `NonFiniteError` and changes no weight, running statistic,
    optimizer or scheduler. Schedulers do not count a step that is skipped for an fp16 overflow, so
    combining them with fp16 synchronizes the device at every step.

    Args:
        model: The model to train. Its first parameter determines `device`.
        optimizers: The optimizers by name. Checkpoints and logs use the names.
        settings: Gradient accumulation, precision and clipping.
        schedulers: Learning rate schedulers, stepped once per update.
        check_gradients: Also reject a non-finite gradient of a finite loss, at the cost of reading
            all gradients. `clip_norm` and fp16 imply it.
        defer_check: Let fused optimizers skip on a device flag, and raise from `check` instead of
            `step`. Defaults to True on devices other than the CPU.
        sum_over_workers: All-reduce the gradients of a model that every rank replicates. The update
            is that of the global batch, even with unequal local batches. Do not combine with DDP.

    Raises:
        UserError: If a scheduler is a `ReduceLROnPlateau`.
    """

    guard_class = DeviceGuard

    def __init__(
        self,
        model: nn.Module,
        optimizers: Mapping[str, Optimizer],
        settings: UpdateSettings | None = None,
        *,
        schedulers: Sequence[LRScheduler] = (),
        check_gradients: bool = False,
        defer_check: bool | None = None,
        sum_over_workers: bool = False,
    ) -> None:
        if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers):
            raise UserError(
                "ReduceLROnPlateau is not supported: schedulers step once per update, "
                "without a metric."
            )
        self.model = model
        self.optimizers = dict(optimizers)
        self.schedulers = list(schedulers)
        self.settings = settings or UpdateSettings()
        self.device = next(model.parameters()).device
        self.steps = 0
        self._host_overflow_count = 0
        self._previous_overflow_count = 0
        self._grad_norm: Tensor | None = None
        self._running_stats_modules = [
            module for module in model.modules() if getattr(module, "track_running_stats", False)
        ]

        is_fp16 = self.settings.precision == "fp16"
        self._scaler = torch.amp.GradScaler(self.device.type) if is_fp16 else None
        self._check_gradients = check_gradients or is_fp16

        if defer_check is None:
            defer_check = self.device.type != "cpu"
        optimizer_list = list(optimizers.values())
        self._guard: DeviceGuard | None = None
        if defer_check and DeviceGuard.supports_optimizers(
            optimizer_list, uses_loss_scaling=is_fp16
        ):
            self._guard = self.guard_class(optimizer_list, self.device)

        self._all_reduce: GradientAllReduce | None = None
        if sum_over_workers and workers.get_world_size() > 1:
            self._all_reduce = GradientAllReduce(list(model.parameters()))

    @property
    def overflows(self) -> int:
        """The number of steps skipped for an fp16 overflow. May synchronize the device."""
        return self._host_overflow_count + (int(self._guard.overflow_count) if self._guard else 0)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """Return the autocast context for `settings.precision`."""
        dtype = AUTOCAST_DTYPES.get(self.settings.precision)
        return torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()

    def step(self, examples: int, mean_loss: MeanLossFunction, share: float = 1) -> Tensor:
        """Run one optimizer step.

        Args:
            examples: The local batch size.
            mean_loss: Returns the scalar mean loss of a slice of the batch's rows. It is called
                once per micro-batch.
            share: With `sum_over_workers`, the local batch size divided by the global one.

        Returns:
            The batch's mean loss, as a detached scalar on the device.

        Raises:
            NonFiniteError: If a checked value is non-finite and the check is not deferred.
        """
        loss = self.enqueue_step(examples, mean_loss, share)
        self.finish_step()
        return loss

    def enqueue_step(
        self, examples: int, mean_loss: MeanLossFunction, loss_weight: float
    ) -> Tensor:
        """Enqueue the device work of `step`. With `defer_check`, a CUDA graph can capture it."""
        parameters = [
            parameter
            for optimizer in self.optimizers.values()
            for group in optimizer.param_groups
            for parameter in group["params"]
        ]
        for parameter in parameters:
            parameter.grad = None
        buffers = [
            buffer
            for module in self._running_stats_modules
            for buffer in module.buffers(recurse=False)
        ]
        buffer_snapshots = [buffer.clone() for buffer in buffers]

        with use_tf32() if self.settings.precision == "tf32" else contextlib.nullcontext():
            loss = self._forward_backward(examples, mean_loss, loss_weight)

        global_gradients = None
        if self._all_reduce:
            with time_section("exchange_s", self.device):
                loss, unreduced_norm = self._all_reduce(loss, parameters)
            if self._scaler:
                unreduced_norm = unreduced_norm / self._get_loss_scale()
            # These have the norm of the global gradient, and are identical on all ranks.
            global_gradients = [self._all_reduce.flat_gradients, unreduced_norm]
        if self._scaler:
            for optimizer in self.optimizers.values():
                self._scaler.unscale_(optimizer)
            self._scaler.update()

        gradients = []
        if self._check_gradients or self.settings.clip_norm or self.settings.clip_value:
            gradients = [grad for grad in map(_get_gradient_values, parameters) if grad is not None]
        if global_gradients is None:
            global_gradients = gradients
        checked_values = [loss, *global_gradients] if self._check_gradients else [loss]
        if self.settings.clip_norm is not None:
            checked_values = [loss, self._update_grad_norm(global_gradients)]

        is_replicated = self._all_reduce is not None
        if self._guard:
            can_lower_scale = self._get_loss_scale() >= _MIN_LOSS_SCALE if self._scaler else None
            self._guard.update_skip_flag(
                checked_values, is_replicated=is_replicated, can_lower_scale=can_lower_scale
            )
            self._guard.restore_if_skipped(buffers, buffer_snapshots)
        elif not are_all_finite(checked_values, is_replicated=is_replicated):
            for buffer, snapshot in zip(buffers, buffer_snapshots, strict=True):
                buffer.copy_(snapshot)
            for optimizer in self.optimizers.values():
                optimizer.zero_grad()
            self._count_overflow_or_raise(loss)
            return loss

        self._clip_gradients(gradients)
        self._step_optimizers()
        return loss

    def finish_step(self) -> None:
        """Run the host work that follows `enqueue_step`: count the step and step the schedulers."""
        self.steps += 1
        if self._scaler and self.schedulers:
            overflow_count = self.overflows
            was_skipped = overflow_count > self._previous_overflow_count
            self._previous_overflow_count = overflow_count
            if was_skipped:
                return
        for scheduler in self.schedulers:
            scheduler.step()

    def _forward_backward(
        self, batch_size: int, mean_loss: MeanLossFunction, loss_weight: float, /
    ) -> Tensor:
        """Accumulate gradients over the micro-batches, and return the weighted loss."""
        micro_batch_count = min(self.settings.accumulate, batch_size)
        if micro_batch_count <= 1:
            return self._forward_backward_micro_batch(mean_loss, ALL_ROWS, loss_weight)
        boundaries = [
            batch_size * index // micro_batch_count for index in range(micro_batch_count + 1)
        ]
        no_sync = getattr(self.model, "no_sync", contextlib.nullcontext)
        losses = []
        for start, stop in itertools.pairwise(boundaries):
            weight = loss_weight * (stop - start) / batch_size
            # DDP all-reduces once, in the backward pass of the last micro-batch.
            with no_sync() if stop < batch_size else contextlib.nullcontext():
                loss = self._forward_backward_micro_batch(mean_loss, slice(start, stop), weight)
            losses.append(loss)
        return torch.stack(losses).sum()

    def _forward_backward_micro_batch(
        self, mean_loss: MeanLossFunction, rows: slice, loss_weight: float
    ) -> Tensor:
        with self.autocast(), time_section("forward_s", self.device):
            loss = mean_loss(rows)
        if loss_weight != 1:
            loss = loss.float() * loss_weight
        with time_section("backward_s", self.device):
            scaled_loss = self._scaler.scale(loss) if self._scaler else loss
            scaled_loss.backward()
        return loss.detach()

    def _compute_grad_norm(self, gradients: Sequence[Tensor], /) -> Tensor:
        """Return the global L2 norm. Pipelines override this to reduce over their stages."""
        return nn.utils.get_total_norm(gradients)

    def _update_grad_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        norm = self._compute_grad_norm(gradients)
        if self._grad_norm is None:
            self._grad_norm = norm
        else:
            self._grad_norm.copy_(norm)  # in place, so that all CUDA graphs write one buffer
        return self._grad_norm

    def _get_loss_scale(self) -> Tensor:
        """Return the scale as a device tensor. `GradScaler.get_scale` would synchronize."""
        assert self._scaler is not None
        return self._scaler.scale(torch.ones((), device=self.device))

    def _count_overflow_or_raise(self, loss: Tensor) -> None:
        can_lower_scale = self._scaler is not None and self._scaler.get_scale() >= _MIN_LOSS_SCALE
        if not (can_lower_scale and are_all_finite([loss])):
            raise NonFiniteError(self.steps + 1)
        self._host_overflow_count += 1

    def _clip_gradients(self, gradients: list[Tensor]) -> None:
        if self.settings.clip_norm is not None and self._grad_norm is not None:
            factor = (self.settings.clip_norm / (self._grad_norm + 1e-6)).clamp(max=1.0)
            for gradient in gradients:
                gradient.mul_(factor)
        if (limit := self.settings.clip_value) is not None:
            for gradient in gradients:
                gradient.clamp_(-limit, limit)

    def _step_optimizers(self) -> None:
        for name, optimizer in self.optimizers.items():
            with time_section(f"update_{name}_s", self.device):
                optimizer.step()

    def check(self) -> None:
        """Raise `NonFiniteError` for a deferred failure or a non-finite weight. Synchronizes."""
        if self._guard:
            self._guard.raise_if_failed(self.steps)
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        if not are_all_finite(weights):
            raise NonFiniteError(self.steps, "a weight")

    def statistics(self) -> dict[str, float]:
        """Return the next step's learning rates, and the last gradient norm and loss scale."""
        values = {}
        for name, optimizer in self.optimizers.items():
            for index, group in enumerate(optimizer.param_groups):
                key = f"lr/{name}/{index}" if index else f"lr/{name}"
                values[key] = float(group["lr"])
        if len(values) == 1:
            values = {"lr": values.popitem()[1]}
        if self._grad_norm is not None:
            values["grad_norm"] = float(self._grad_norm)
        if self._scaler:
            values |= {"loss_scale": self._scaler.get_scale(), "overflows": self.overflows}
        return values

    def describe(self) -> JsonObject:
        """Return the resume fingerprint, without `accumulate`, which does not affect updates."""
        return {
            "update": self.settings.model_dump(exclude={"accumulate"}),
            "optimizers": {
                name: optimizer_state.describe_optimizer(optimizer)
                for name, optimizer in self.optimizers.items()
            },
            "schedulers": [type(scheduler).__name__ for scheduler in self.schedulers],
        }

    def state_dict(self) -> StateDict:
        """Return the counters and the optimizer, scheduler and scaler state, without weights."""
        return {
            "steps": self.steps,
            "overflows": self.overflows,
            "optimizers": {
                name: optimizer_state.get_named_state_dict(optimizer, self.model)
                for name, optimizer in self.optimizers.items()
            },
            "schedulers": [scheduler.state_dict() for scheduler in self.schedulers],
            "scaler": self._scaler.state_dict() if self._scaler else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps = state["steps"]
        self._host_overflow_count += state["overflows"] - self.overflows
        self._previous_overflow_count = state["overflows"]
        for name, optimizer in self.optimizers.items():
            optimizer_state.load_named_state_dict(optimizer, self.model, state["optimizers"][name])
        for scheduler, scheduler_state in zip(self.schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(scheduler_state)
        if self._scaler:
            self._scaler.load_state_dict(state["scaler"])


def _get_gradient_values(parameter: Tensor) -> Tensor | None:
    """Return a dense gradient, or the values of a sparse gradient after coalescing it."""
    gradient = parameter.grad
    if gradient is None or not gradient.is_sparse:
        return gradient
    gradient = gradient.coalesce()
    parameter.grad = gradient
    return compat.get_sparse_values(gradient)
