"""An engine group as a task for `recloop.core.fit`."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from recloop.core.checkpoint.format import Checkpoint
from recloop.core.errors import UserError
from recloop.core.tasks.base import StepResult, Task
from recloop.engines.backend.deepspeed_compat import count_parameters
from recloop.engines.checkpoint.load import LoadOptions
from recloop.engines.checkpoint.state_dict import get_model_state
from recloop.engines.step.loss_output import parse_loss_output
from recloop.engines.training.engine_group import Engines, LossFn

EvaluateFn = Callable[[Engines, Any], Tensor | tuple[Tensor, *tuple[object, ...]]]


class _CombinedModel(nn.Module):
    """The models of all engines as one module, whose state dict holds the master weights."""

    def __init__(self, engines: Engines) -> None:
        super().__init__()
        self._engines = engines
        self.members = nn.ModuleList(engine.module for engine in engines.values())

    def train(self, mode: bool = True) -> Self:
        self._engines.train(mode)
        return self

    def state_dict(self) -> dict[str, object]:  # type: ignore[override]
        return get_model_state(self._engines)

    def load_state_dict(self, weights: Mapping[str, object]) -> None:  # type: ignore[override]
        self._engines.load_state_dict({"model": weights}, LoadOptions(weights_only=True))


class EnginesTask(Task):
    """Trains `Engines` with `core.fit`. The reported loss is the sum of the engines' losses.

    Args:
        engines: The engines to train.
        feeder: The loss function, as for `Engines.step`.
        evaluate: `evaluate(engines, batch)` returns the evaluation loss, or a tuple of the loss
            and the arguments of each metric's `update`. Defaults to the sum of `feeder`'s losses.
        metrics: Evaluation metrics by name.

    Raises:
        UserError: If `metrics` is set without `evaluate`.
    """

    saves_after_errors = True

    def __init__(
        self,
        engines: Engines,
        feeder: LossFn,
        *,
        evaluate: EvaluateFn | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        if metrics and evaluate is None:
            raise UserError("metrics requires an evaluate function that returns the metric inputs")
        self.engines = engines
        self.model = _CombinedModel(engines)
        self._loss_fn = feeder
        self._evaluate_fn = evaluate or self._sum_losses
        self._device = next(iter(engines.values())).device
        self.metrics = {name: metric.to(self._device) for name, metric in (metrics or {}).items()}
        self.evaluates_together = any(
            engine.settings.zero_stage == 3 for engine in engines.values()
        )
        self._unlogged_statistics: dict[str, float] = {}

    def train_step(self, batch: object) -> StepResult:
        splitter = self.engines.create_splitter(batch)
        statistics = self.engines.run_step(self._loss_fn, splitter)
        # Merged, so that an engine that is skipped in the logging step is still logged.
        self._unlogged_statistics |= statistics
        loss = sum(statistics.get(f"{name}/loss", 0.0) for name in self.engines)
        return StepResult(torch.scalar_tensor(loss), splitter.batch_size)

    def statistics(self) -> dict[str, float]:
        statistics = self._unlogged_statistics
        self._unlogged_statistics = {}
        return statistics

    def _sum_losses(self, engines: Engines, batch: object) -> Tensor:
        total_loss = torch.zeros((), device=self._device)
        for name in engines:
            loss, _ = parse_loss_output(self._loss_fn(engines, batch, name))
            if loss is not None:
                total_loss = total_loss + loss.reshape(())
        return total_loss

    def eval_step(self, batch: object) -> StepResult:
        splitter = self.engines.create_splitter(batch)
        result = self._evaluate_fn(self.engines, splitter.move_to_device(batch))
        if isinstance(result, tuple):
            return StepResult(result[0].detach(), splitter.batch_size, result[1:])
        return StepResult(result.detach(), splitter.batch_size)

    def is_as_before_step(self) -> bool:
        return self.engines.is_between_steps()

    def parameter_count(self) -> int:
        return count_parameters(self.model)

    def describe(self) -> dict[str, object]:
        optimizers = {name: engine.optimizer_description for name, engine in self.engines.items()}
        return super().describe() | {"optimizers": optimizers}

    def state_dict(self) -> dict[str, object]:
        return self.engines.state_dict()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        self.engines.load_state_dict(state)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Load lazily, so that each rank reads only its shard of the optimizer state."""
        self.load_state_dict(checkpoint.load_lazy("task"))
