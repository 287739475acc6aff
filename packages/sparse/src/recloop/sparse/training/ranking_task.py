"""The training and evaluation steps of a ranking model."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recloop.core import workers
from recloop.core.observability.console import log_warning
from recloop.core.observability.timers import time_section
from recloop.core.optim.cuda_graph import CapturedSteps
from recloop.core.optim.lr_scheduler import WarmupDecay
from recloop.core.optim.updater import ALL_ROWS, Updater
from recloop.core.tasks.base import Evaluable, StepResult, UpdaterTask
from recloop.sparse.batch.bags import Bags
from recloop.sparse.batch.packed_batch import PackedBatch, pack_batch
from recloop.sparse.batch.ranking_batch import Batch
from recloop.sparse.embeddings.optimizer import TableOptimizer
from recloop.sparse.kernels.cpu.simd import HAS_BF16
from recloop.sparse.kernels.triton.constraints import MIN_COMPUTE_CAPABILITY
from recloop.sparse.kernels.triton.step_context import SideStream, fork_active_step
from recloop.sparse.models.ranking_model import ClickModel
from recloop.sparse.objectives.base import Objective
from recloop.sparse.objectives.binary import BINARY_OBJECTIVE
from recloop.sparse.training.graph_inputs import GraphInputs
from recloop.sparse.training.settings import DEFAULT_LEARNING_RATE, OptimizerSettings, TaskSettings

if TYPE_CHECKING:
    from recloop.sparse.sharded.tables import ShardedTables
    from recloop.sparse.training.triton_updater import TritonUpdater

# Takes the local batch size, the loss of a micro-batch, and this rank's fraction of the batch.
type _OptimizerStep = Callable[[int, Callable[[slice], Tensor], float], Tensor]

_DENSE_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.AdamW,
}


def create_fused_optimizer(name: str, parameters: Iterable[Tensor], **options: object) -> Optimizer:
    """Create PyTorch's fused `sgd`, `adagrad` or `adam` (AdamW) optimizer with `options`."""
    optimizer = _DENSE_OPTIMIZERS[name](parameters, fused=True, **options)
    if name == "adagrad":
        # PyTorch 2.11 has the fused CUDA kernel, but its device check rejects CUDA.
        vars(optimizer).update(_need_device_dtype_check_for_fused=False, obeys_found_inf=True)
    return optimizer


def get_default_precision(device: torch.device) -> Literal["fp32", "bf16"]:
    """Return the precision in which `train` runs a built-in model on `device`."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= MIN_COMPUTE_CAPABILITY:
        return "bf16"
    return "fp32"


def _create_dense_optimizer(
    model: nn.Module, settings: OptimizerSettings, uses_triton_step: bool
) -> Optimizer:
    options = settings.model_dump(exclude={"name", "eps"} if settings.name == "sgd" else {"name"})
    if settings.lr is None:
        options["lr"] = DEFAULT_LEARNING_RATE
    if uses_triton_step:
        from recloop.sparse.training.triton_optimizers import DENSE_OPTIMIZERS

        return DENSE_OPTIMIZERS[settings.name](model.parameters(), fused=True, **options)
    return create_fused_optimizer(settings.name, model.parameters(), **options)


def _create_updater(
    model: ClickModel,
    optimizers: Mapping[str, Optimizer],
    settings: TaskSettings,
    uses_triton_step: bool,
) -> Updater:
    updater_class: Callable[..., Updater] = Updater
    if uses_triton_step:
        from recloop.sparse.training import triton_updater

        updater_class = triton_updater.TritonUpdater
    schedule = settings.schedule
    schedulers = []
    if schedule.warmup_steps or schedule.decay != "none":
        schedulers = [WarmupDecay(optimizer, schedule) for optimizer in optimizers.values()]
    return updater_class(
        model,
        optimizers,
        settings.update,
        schedulers=schedulers,
        check_gradients=True,
        defer_check=True if model.backend in ("triton", "pytorch") else None,
        sum_over_workers=model.placement.sharded,
    )


def _warn_about_slow_precision(precision: str, device: torch.device) -> None:
    if device.type != "cpu":
        return
    if precision == "fp16":
        log_warning("update.precision=fp16 has no CPU kernels and is slower than fp32; try bf16")
    elif precision == "bf16" and not HAS_BF16:
        log_warning("update.precision=bf16 is slower than fp32: this CPU has no bf16 instructions")


class RankingEvaluation(Evaluable):
    """Evaluates a ranking model without allocating optimizer state.

    Args:
        model: The model, already on its device.
        objective: Defines the loss and the metrics.
    """

    model: ClickModel

    def __init__(self, model: ClickModel, objective: Objective = BINARY_OBJECTIVE) -> None:
        device = next(model.parameters()).device
        metrics = objective.create_metrics(model.labels)
        self.model = model
        self.objective = objective
        self.loss_name = objective.loss_name
        self.metrics = {name: metric.to(device) for name, metric in metrics.items()}

    def higher_is_better(self, metric: str) -> bool:
        return self.objective.is_higher_better(metric)

    def eval_step(self, batch: Batch | PackedBatch) -> StepResult:
        batch = batch.to(next(self.model.parameters()).device)
        logits = self.model(batch.numbers, batch.bags)
        loss = self.objective.compute_loss(logits.double(), batch.labels.double(), batch.weights)
        return StepResult(loss, len(logits), (logits, batch.labels, batch.weights, batch.groups))


class ClickTask(UpdaterTask, RankingEvaluation):
    """Trains a ranking model.

    Each step has one embedding lookup and one table update, with or without gradient accumulation.

    Args:
        model: The model, already on its device.
        settings: The optimizers, the schedule and the update settings.
        initial_accumulator_value: The initial value of the embedding Adagrad's accumulators.
    """

    model: ClickModel

    def __init__(
        self, model: ClickModel, settings: TaskSettings, *, initial_accumulator_value: float = 0.0
    ) -> None:
        # A CUDA graph would freeze the Python control flow of a custom model.
        uses_triton_step = model.backend == "triton" and model.is_built_in
        optimizers = {"dense": _create_dense_optimizer(model, settings.optimizer, uses_triton_step)}
        self.table_optimizer = None
        if model.tables is not None:
            self.table_optimizer = TableOptimizer(
                model.tables,
                settings.embeddings.optimizer,
                lr=settings.embeddings.lr,
                eps=settings.embeddings.eps,
                prefix="tables.",
                initial_accumulator_value=initial_accumulator_value,
            )
            optimizers["tables"] = self.table_optimizer
        updater = _create_updater(model, optimizers, settings, uses_triton_step)
        _warn_about_slow_precision(settings.update.precision, updater.device)
        RankingEvaluation.__init__(self, model, settings.objective)
        UpdaterTask.__init__(self, updater, self.metrics)

        self._activate_step: Callable[[], contextlib.AbstractContextManager[None]]
        self._activate_step = contextlib.nullcontext
        self._graph_inputs = GraphInputs()
        self._captured_steps: CapturedSteps | None = None
        if uses_triton_step:
            self._activate_step = cast("TritonUpdater", updater).context.activate
            self._captured_steps = CapturedSteps(updater)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self._captured_steps is not None:
            # The existing graphs hold the addresses of the previous optimizer state.
            self._captured_steps = CapturedSteps(self.updater)

    def pack_batch(self, batch: Batch | PackedBatch) -> Batch | PackedBatch:
        """Validate `batch` and move it to the device, in the layout that a CUDA graph reads.

        If steps are not captured, `batch` is returned unchanged.
        """
        if self._captured_steps is None or isinstance(batch, PackedBatch):
            return batch
        tables = self.model.tables
        bags = Bags(*batch.bags) if tables is None else tables.validate_bags(batch.bags)
        return pack_batch(batch, bags, self.updater.device)

    def train_step(self, batch: Batch | PackedBatch) -> StepResult:
        batch = self.pack_batch(batch)
        if self._captured_steps is not None and isinstance(batch, PackedBatch):
            graph_input = self._graph_inputs.load_batch(batch)
            if graph_input is not None:
                loss = self._captured_steps.step(
                    graph_input,
                    lambda: self._run_step(graph_input.batch, self.updater.enqueue_step),
                )
                return StepResult(loss, batch.layout.batch_size)
        batch = batch.to(self.updater.device)
        return StepResult(self._run_step(batch, self.updater.step), len(batch.labels))

    def _run_step(self, batch: Batch, optimizer_step: _OptimizerStep) -> Tensor:
        with self._activate_step():
            return self._look_up_and_optimize(batch, optimizer_step)

    def _look_up_and_optimize(self, batch: Batch, optimizer_step: _OptimizerStep) -> Tensor:
        dense_features, bags, labels = batch
        weights = batch.weights
        local_batch_size = global_batch_size = len(labels)
        if self.model.placement.sharded:
            global_batch_size = batch.total or int(workers.all_reduce_floats([local_batch_size])[0])
        decay = None
        if batch.penalties is not None:
            with fork_active_step(SideStream.ID_SORT, batch.penalties):
                decay = batch.penalties / global_batch_size
        with time_section("lookup_s", self.updater.device):
            optimizer = self.table_optimizer
            pooled = optimizer.lookup(bags, decay) if optimizer else dense_features[:, :0]

        def compute_micro_batch_loss(rows: slice) -> Tensor:
            if rows is ALL_ROWS:
                logits = self.model.compute_logits(dense_features, pooled)
                return self.objective.compute_loss(logits, labels, weights)
            logits = self.model.compute_logits(dense_features[rows], pooled[rows])
            row_weights = None if weights is None else weights[rows]
            return self.objective.compute_loss(logits, labels[rows], row_weights)

        loss_weight = local_batch_size / global_batch_size
        return optimizer_step(local_batch_size, compute_micro_batch_loss, loss_weight)

    def parameter_count(self) -> int:
        """Return the number of weights, including the tables, which are not `nn.Parameter`s."""
        return sum(weight.numel() for weight in self.model.state_dict().values())


def staged(
    batches: Iterable[Batch | PackedBatch], model: ClickModel
) -> contextlib.AbstractContextManager[Iterable[Batch | PackedBatch]]:
    """Return a context that yields `batches`, via TorchRec's pipeline if the tables are sharded."""
    if not (model.placement.sharded and model.tables):
        return contextlib.nullcontext(batches)
    from recloop.sparse.sharded.train_pipeline import StagedBatches

    return StagedBatches(cast("Iterable[Batch]", batches), cast("ShardedTables", model.tables))
