"""The task for an `nn.Module` with one optimizer and one loss function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from recloop.core.data.batch_ops import get_batch_size, slice_batch, to_device
from recloop.core.optim.optimizer_state import unwrap_model
from recloop.core.optim.updater import ALL_ROWS, Updater, UpdateSettings
from recloop.core.tasks.base import StepResult, UpdaterTask


def _default_forward(model: nn.Module, batch: Sequence[object]) -> tuple[object, object]:
    *inputs, target = batch
    return model(*inputs), target


class ModuleTask(UpdaterTask):
    """Trains an `nn.Module` on `loss(output, target)`. Batches are moved to the model's device.

    Args:
        model: The model, optionally wrapped by DDP or `torch.compile`.
        optimizer: Its optimizer.
        loss: Maps `(output, target)` to the scalar mean loss over the examples.
        metrics: Evaluation metrics by name, each updated with `(output, target)`.
        scheduler: A learning rate scheduler, stepped once per update.
        update: Gradient accumulation, precision and clipping.
        check_gradients: Whether to check the gradients for non-finite values before each update.
        forward: Maps `(model, batch)` to `(output, target)`. By default a batch is
            `(*inputs, target)`, whose tensors have shape [batch_size, ...].

    Raises:
        UserError: If `scheduler` is a `ReduceLROnPlateau`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss: Callable[..., Tensor],
        *,
        metrics: Mapping[str, Metric] | None = None,
        scheduler: LRScheduler | None = None,
        update: UpdateSettings | None = None,
        check_gradients: bool = False,
        forward: Callable[[nn.Module, Any], tuple[object, object]] = _default_forward,
    ) -> None:
        updater = Updater(
            model,
            {"main": optimizer},
            update,
            schedulers=[scheduler] if scheduler else [],
            check_gradients=check_gradients,
        )
        super().__init__(updater, metrics)
        self._loss_fn = loss
        self._forward_fn = forward

    def train_step(self, batch: object) -> StepResult:
        batch_size = get_batch_size(batch)
        batch = to_device(batch, self.updater.device)

        def compute_mean_loss(rows: slice) -> Tensor:
            micro_batch = batch if rows is ALL_ROWS else slice_batch(batch, rows, batch_size)
            return self._loss_fn(*self._forward_fn(self.model, micro_batch))

        return StepResult(self.updater.step(batch_size, compute_mean_loss), batch_size)

    def eval_step(self, batch: object) -> StepResult:
        # DDP's forward pass would block on ranks that have fewer batches.
        model = unwrap_model(self.model)
        with self.updater.autocast():
            loss_inputs = self._forward_fn(model, to_device(batch, self.updater.device))
            return StepResult(self._loss_fn(*loss_inputs), get_batch_size(batch), loss_inputs)
