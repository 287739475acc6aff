"""Learning rate warm-up and decay."""

import math
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from recloop.core.errors import UserError
from recloop.core.settings import Settings


class ScheduleSettings(Settings):
    """The learning rate schedule."""

    warmup_steps: NonNegativeInt = 0
    """Number of steps over which learning rates increase linearly to their base values."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """Shape of the decay after the warm-up."""
    total_steps: PositiveInt | None = None
    """Step at which the decay reaches `final_ratio`."""
    final_ratio: float = Field(0.1, ge=0, le=1)
    """Final learning rate divided by the base learning rate."""


class WarmupDecay(LRScheduler):
    """A linear warm-up, followed by a decay and then a constant learning rate.

    The state dict includes the settings, so a resumed or extended run keeps its original schedule.

    Args:
        optimizer: The optimizer whose learning rates are scheduled.
        settings: The schedule.

    Raises:
        UserError: If `settings.decay` is set without `settings.total_steps`.
    """

    def __init__(self, optimizer: Optimizer, settings: ScheduleSettings) -> None:
        if settings.decay != "none" and settings.total_steps is None:
            raise UserError(
                f"schedule.decay={settings.decay!r} requires a final step. "
                "Set steps, epochs or schedule.total_steps."
            )
        self.plan = settings.model_dump()  # the attribute name is a state dict key
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        ratio = self._compute_lr_ratio(step=self.last_epoch + 1)
        return [base_lr * ratio for base_lr in self.base_lrs]

    def _compute_lr_ratio(self, step: int) -> float:
        warmup_steps = self.plan["warmup_steps"]
        if step <= warmup_steps:
            return step / warmup_steps
        if self.plan["decay"] == "none":
            return 1.0
        decay_steps = max(self.plan["total_steps"] - warmup_steps, 1)
        progress = min((step - warmup_steps) / decay_steps, 1.0)
        if self.plan["decay"] == "linear":
            decay_factor = 1 - progress
        else:
            decay_factor = (1 + math.cos(math.pi * progress)) / 2
        final_ratio = self.plan["final_ratio"]
        return final_ratio + (1 - final_ratio) * decay_factor
