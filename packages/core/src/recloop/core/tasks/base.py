"""The interfaces between the training loop and a model."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torchmetrics import Metric

from recloop.core.checkpoint.format import Checkpoint
from recloop.core.distributed.sharded_tensor import is_tensor
from recloop.core.optim.optimizer_state import unwrap_model
from recloop.core.optim.updater import Updater
from recloop.core.state_types import JsonObject, StateDict


class StepResult(NamedTuple):
    """The result of one training or evaluation step on one rank."""

    loss: Tensor
    """The scalar mean loss of the local batch, on its device."""
    examples: int
    """The local batch size."""
    metric_inputs: tuple[Any, ...] = ()
    """In evaluation, the arguments for each metric's `update`."""


class Evaluable(abc.ABC):
    """A model with an evaluation step. The loop sets its training or evaluation mode."""

    model: nn.Module
    metrics: Mapping[str, Metric] = {}
    """The metrics by name. One that computes a mapping contributes each of its entries."""
    loss_name = "loss"
    """The key of the mean loss in evaluation results."""
    evaluates_together = False
    """Whether `eval_step` runs collectives, so that all ranks must call it equally often."""

    @abc.abstractmethod
    def eval_step(self, batch: Any) -> StepResult:
        """Compute the loss and metric inputs of one batch. Gradients are disabled."""

    def higher_is_better(self, metric: str) -> bool:
        """Return whether early stopping should maximize the metric with this name."""
        return bool(getattr(self.metrics.get(metric), "higher_is_better", False))


class Task(Evaluable):
    """A model with a training step and checkpointable state, which `fit` trains."""

    shares_batches = False
    """Whether all ranks train on rank 0's batches, so that a resume may change the world size."""
    saves_after_errors = False
    """Whether the loop saves a checkpoint after a failed step if `is_as_before_step` is true."""

    @abc.abstractmethod
    def train_step(self, batch: Any) -> StepResult:
        """Run one complete optimizer step on one batch."""

    @abc.abstractmethod
    def state_dict(self) -> StateDict:
        """Return tensors and plain values. The key `model` holds the unwrapped model's state."""

    @abc.abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a state that `state_dict` returned."""

    def resume(self, checkpoint: Checkpoint) -> None:
        """Load the task's state from `checkpoint`, filling existing tensors in place."""
        self.load_state_dict(checkpoint.load("task", into=self.state_dict()))

    def is_as_before_step(self) -> bool:
        """Return whether every rank detected the failed step and rolled it back."""
        return False

    def start(self, step: int) -> None:
        """Receive the number of completed steps, before training starts or resumes."""

    def check(self) -> None:
        """Raise any error that was deferred to avoid a device synchronization."""

    def statistics(self) -> dict[str, float]:
        """Return additional values to log. Called only at logging steps."""
        return {}

    def parameter_count(self) -> int:
        """Return the number of scalar parameters, for the log."""
        return sum(parameter.numel() for parameter in self.model.parameters())

    def describe(self) -> JsonObject:
        """Return the resume fingerprint: JSON values that must not change when a run resumes."""
        weights = unwrap_model(self.model).state_dict()
        shapes = {name: weight.shape for name, weight in weights.items() if is_tensor(weight)}
        return {"shapes": shapes}


class UpdaterTask(Task):
    """A task that delegates its state and checks to an `Updater`.

    Args:
        updater: Holds the model, optimizers and schedulers.
        metrics: Evaluation metrics by name. They are moved to the model's device.
    """

    def __init__(self, updater: Updater, metrics: Mapping[str, Metric] | None = None) -> None:
        self.updater = updater
        self.model = updater.model
        self.metrics = {name: metric.to(updater.device) for name, metric in (metrics or {}).items()}

    def start(self, step: int) -> None:
        self.updater.steps = step

    def check(self) -> None:
        self.updater.check()

    def statistics(self) -> dict[str, float]:
        return self.updater.statistics()

    def describe(self) -> JsonObject:
        return super().describe() | self.updater.describe()

    def state_dict(self) -> StateDict:
        return {"model": unwrap_model(self.model).state_dict(), **self.updater.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        unwrap_model(self.model).load_state_dict(state["model"])
        self.updater.load_state_dict(state)
