"""Tracking of the best evaluation, for early stopping."""

import dataclasses
from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveInt

from recloop.core.errors import UserError
from recloop.core.settings import Settings
from recloop.core.state_types import MetricValues, StateDict
from recloop.core.tasks.base import Task


class StoppingSettings(Settings):
    """Early stopping and selection of the best checkpoint."""

    metric: str | None = None
    """Metric to monitor on the first validation partition. Defaults to the loss."""
    goal: Literal["min", "max"] | None = None
    """Whether to minimize or maximize the metric. Defaults to its `higher_is_better`."""
    patience: PositiveInt | None = None
    """Number of evaluations without improvement after which training stops and restores the best
    weights."""
    min_delta: NonNegativeFloat = 0.0
    """Amount by which the metric must surpass its best value to count as an improvement."""


@dataclasses.dataclass
class EarlyStoppingState:
    best_step: int | None = None
    best_value: float | None = None
    wait_count: int = 0
    """The number of evaluations since the last improvement."""

    def record_evaluation(
        self, step: int, metrics: MetricValues, settings: StoppingSettings, task: Task
    ) -> bool:
        """Record an evaluation, and return whether it is the new best."""
        metric_name = settings.metric or task.loss_name
        if metric_name not in metrics:
            raise UserError(
                f"Invalid stopping.metric={metric_name!r}: expected one of {list(metrics)}."
            )
        if settings.goal is None:
            should_maximize = task.higher_is_better(metric_name)
        else:
            should_maximize = settings.goal == "max"
        sign = 1 if should_maximize else -1
        value = metrics[metric_name]
        has_improved = value is not None and (
            self.best_value is None or sign * (value - self.best_value) > settings.min_delta
        )
        if has_improved:
            self.best_step = step
            self.best_value = value
            self.wait_count = 0
        else:
            self.wait_count += 1
        return has_improved

    def state_dict(self) -> StateDict:
        return {"step": self.best_step, "value": self.best_value, "misses": self.wait_count}

    @classmethod
    def from_state_dict(cls, state: StateDict) -> Self:
        return cls(best_step=state["step"], best_value=state["value"], wait_count=state["misses"])
