"""Learning rate control: a PyTorch scheduler with a manual override."""

import copy
import math
import warnings
from typing import TypedDict

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from recloop.core.errors import UserError

# Parameter group keys that schedulers write. The other keys are configuration, which a checkpoint
# does not override.
_LR_KEYS = ("lr", "initial_lr", "max_lr", "min_lr")
_MOMENTUM_KEYS = ("betas", "momentum", "base_momentum", "max_momentum")


class ScheduleSignature(TypedDict):
    """What must match for a saved `LRState` to be loadable."""

    groups: int
    scheduler: str | None


class LRState(TypedDict):
    """The checkpoint format of `LRController`."""

    kind: ScheduleSignature
    groups: list[dict[str, object]]
    scheduler: dict[str, object] | None
    pinned: float | None
    """The learning rate override."""
    scheduled: list[float | Tensor]
    """Each group's learning rate without the override."""


class LRController:
    """Steps an optimizer's scheduler, and applies a manual override on top of it."""

    def __init__(self, optimizer: Optimizer | None, scheduler: LRScheduler | None) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise UserError(
                "scheduler=ReduceLROnPlateau is not supported, because its step() needs a metric; "
                "pass scheduler=None and step it manually"
            )
        if scheduler is not None and scheduler.optimizer is not optimizer:
            raise UserError("scheduler.optimizer must be the optimizer that is passed to Engine")
        self._param_groups = list(optimizer.param_groups) if optimizer else []
        self._scheduler = scheduler
        self._lr_override: float | None = None
        self._scheduled_lrs: list[float | Tensor] = []
        if scheduler is not None:
            # DeepSpeed may step a wrapper instead, and the scheduler would warn of a missed step.
            scheduler.optimizer._opt_called = True  # type: ignore[attr-defined]
        self._initial_state = copy.deepcopy(self.state_dict())

    def get_lr(self) -> float | None:
        """Return the first group's learning rate, or None without an optimizer."""
        return float(self._param_groups[0]["lr"]) if self._param_groups else None

    def set_override(self, learning_rate: float | None) -> None:
        """Fix all groups at `learning_rate`. None restores the scheduled learning rates."""
        if learning_rate is not None and not 0 <= learning_rate < math.inf:
            raise UserError(f"the learning rate must be finite and >= 0, got {learning_rate}")
        if self._lr_override is None:
            self._scheduled_lrs = [group["lr"] for group in self._param_groups]
        self._lr_override = learning_rate
        for group, scheduled_lr in zip(self._param_groups, self._scheduled_lrs, strict=True):
            group["lr"] = scheduled_lr if learning_rate is None else learning_rate

    def step(self) -> None:
        if self._scheduler is None:
            return
        lr_override = self._lr_override
        self.set_override(None)  # many schedulers compute the next value from the current one
        self._scheduler.step()
        self.set_override(lr_override)

    def replay_schedule(self, step_count: int) -> None:
        """Reset to the state at construction, then step the scheduler `step_count` times."""
        self.load_state_dict(self._initial_state)
        with warnings.catch_warnings(action="ignore"):
            for _ in range(step_count):
                self.step()

    def get_signature(self) -> ScheduleSignature:
        scheduler_name = type(self._scheduler).__name__ if self._scheduler else None
        return {"groups": len(self._param_groups), "scheduler": scheduler_name}

    def state_dict(self) -> LRState:
        cycles_momentum = any("max_momentum" in group for group in self._param_groups)
        keys = _LR_KEYS + _MOMENTUM_KEYS if cycles_momentum else _LR_KEYS
        groups = [{key: group[key] for key in keys if key in group} for group in self._param_groups]
        return {
            "kind": self.get_signature(),
            "groups": groups,
            "scheduler": self._scheduler.state_dict() if self._scheduler else None,
            "pinned": self._lr_override,
            "scheduled": list(self._scheduled_lrs),
        }

    def load_state_dict(self, state: LRState) -> None:
        state = copy.deepcopy(state)
        if self._scheduler is not None:
            assert state["scheduler"] is not None  # callers compare the signatures first
            self._scheduler.load_state_dict(state["scheduler"])
        for group, saved_group in zip(self._param_groups, state["groups"], strict=True):
            group.update(saved_group)
        self._lr_override = state["pinned"]
        self._scheduled_lrs = state["scheduled"]
