"""A pipeline with one process per stage, run by `torch.distributed.pipelining`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from recloop.core import workers
from recloop.core.errors import UserError
from recloop.core.optim.updater import Updater, UpdateSettings
from recloop.pipe.runtime.activation_codec import ActivationSpec
from recloop.pipe.runtime.micro_batches import (
    LossFn,
    LossWeightFn,
    MicroBatchSplitter,
    MicroBatchTargets,
    UnpackFn,
    copy_tensors,
    unpack_inputs_and_target,
)
from recloop.pipe.runtime.schedules import ScheduleRunner
from recloop.pipe.runtime.stage import Stage, resolve_device
from recloop.pipe.runtime.stage_state_dict import (
    StageShardedModel,
    create_remote_placeholder,
    from_sharded_state,
    to_sharded_state,
)
from recloop.pipe.runtime.tied_weights import TiedWeights
from recloop.pipe.split import Split, get_named_layers
from recloop.pipe.tasks.base import PipelineTask

# Parameter-shaped state that PyTorch's optimizers allocate in their first step.
_LAZY_STATE_KEYS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")


class _StageUpdater(Updater):
    tied_weights: TiedWeights

    def _forward_backward(
        self, examples: int, mean_loss: Callable[[slice], Tensor], share: float
    ) -> Tensor:
        loss = mean_loss(slice(None))  # the schedule also runs the backward passes
        self.tied_weights.all_reduce_gradients()
        return loss

    def _compute_grad_norm(self, grads: Sequence[Tensor]) -> Tensor:
        """Return the norm over all stages, counting each tied parameter once."""
        replica_ids = {id(parameter.grad) for parameter in self.tied_weights.replicas}
        unique_grads = [grad for grad in grads if id(grad) not in replica_ids]
        local_norm = float(super()._compute_grad_norm(unique_grads))
        return torch.tensor(workers.all_reduce_floats([local_norm * local_norm])[0] ** 0.5)


class StageTask(PipelineTask):
    """Trains a model like `ModuleTask`, as a pipeline in which rank `i` runs stage `i`.

    Every rank builds the complete model and optimizer, and the task frees the tensors of the other
    stages. Only rank 0's batches are used; the other ranks' loaders need only the same length.

    Args:
        model: The complete model. Read its weights afterwards with `gather_weights`.
        optimizer: An optimizer over the parameters of `model`.
        loss: `loss(output, target)` returns the mean loss of a micro-batch.
        split: A `Split` or a `Plan`, identical on all ranks, with one stage per rank.
        device: This stage's device. Defaults to this rank's GPU, or else the CPU.
        metrics: Evaluation metrics by name, updated with `(output, target)`.
        scheduler: A scheduler of `optimizer`.
        update: Precision and gradient clipping. `accumulate` must be 1, and fp16 is unsupported.
        check_gradients: As for `ModuleTask`.
        unpack: Converts a batch to `(input, target)`. The default expects `(*inputs, target)`.
        weigh: `weigh(target)` returns the denominator of the mean loss, if not the row count.

    Raises:
        UserError: If `split` does not match `model`, the world size or the other ranks' splits,
            `update` is unsupported, or two stages share a layer with running statistics.
    """

    def __init__(
        self,
        model: nn.Sequential,
        optimizer: Optimizer,
        loss: LossFn,
        split: Split,
        *,
        device: torch.device | str | None = None,
        metrics: Mapping[str, Metric] | None = None,
        scheduler: LRScheduler | None = None,
        update: UpdateSettings | None = None,
        check_gradients: bool = False,
        unpack: UnpackFn = unpack_inputs_and_target,
        weigh: LossWeightFn | None = None,
    ) -> None:
        update = update or UpdateSettings()
        _validate_arguments(model, split, update)
        self.device = resolve_device(device)
        self._parameter_count = sum(parameter.numel() for parameter in model.parameters())
        tied_weights = TiedWeights(model, split)
        layer_range = split.get_layer_ranges()[workers.get_rank()]
        stage = Stage(model, layer_range, self.device, loss, update.precision)
        tied_weights.broadcast_weights()

        local_parameters = set(stage.layers.parameters())
        self._remote_parameters = {
            name: create_remote_placeholder(parameter)
            for name, parameter in model.named_parameters()
            if parameter not in local_parameters
        }
        self._sharded_model = StageShardedModel(model, stage.layers, self.device)
        for parameter in set(model.parameters()) - local_parameters:
            optimizer.state.pop(parameter, None)
        optimizer.load_state_dict(optimizer.state_dict())  # moves state to the parameters' device

        updater = _StageUpdater(
            self._sharded_model,
            {"main": optimizer},
            update,
            schedulers=[scheduler] if scheduler else [],
            check_gradients=check_gradients,
            defer_check=False,
        )
        updater.tied_weights = tied_weights
        splitter = MicroBatchSplitter(loss, split.micro_batches, unpack, weigh)
        super().__init__(updater, metrics, splitter, stage)
        self._schedule_runner = ScheduleRunner(stage, split)
        self._shape_keys: tuple[Hashable, ...] = ()

    def _split_batch(self, batch: object, seed: int) -> tuple[list[object], MicroBatchTargets]:
        """Broadcast rank 0's targets, because the ranks' loaders may shuffle differently."""
        inputs: list[object] = []

        def split_on_rank_zero() -> tuple[MicroBatchTargets, tuple[Hashable, ...]]:
            inputs[:], targets = self._splitter.split_batch(batch, seed)
            # Besides the input shapes, these flags determine the activation specs.
            requires_grad = bytes(parameter.requires_grad for parameter in self.model.parameters())
            mode = torch.is_grad_enabled(), self.model.training, requires_grad
            shape_keys = tuple(
                (mode, *ActivationSpec.from_value(value).get_tensor_specs()) for value in inputs
            )
            return targets._replace(targets=copy_tensors(targets.targets, "cpu")), shape_keys

        targets, self._shape_keys = workers.run_on_rank_zero(split_on_rank_zero)
        return inputs, targets

    def _run_pipeline(self, inputs: list[object], targets: MicroBatchTargets) -> Tensor:
        loss = self._schedule_runner.run_batch(inputs, targets, self._shape_keys)
        if not torch.is_grad_enabled():
            return loss  # an all-reduce would stall the first stage before the next batch
        return torch.tensor(workers.all_reduce_floats([float(loss)])[0], dtype=torch.float64)

    def gather_weights(self) -> dict[str, Tensor]:
        """Return a CPU copy of the unsplit model's state dict. All ranks must call this."""
        return self._sharded_model.gather_weights()

    def parameter_count(self) -> int:
        return self._parameter_count

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        optimizer_state = state["optimizers"]["main"]
        optimizer_state["state"] = to_sharded_state(optimizer_state["state"])
        optimizer_module = type(self.updater.optimizers["main"]).__module__
        if self.updater.steps == 0 and optimizer_module.startswith("torch.optim"):
            # A resume loads into this state dict. Without placeholders, every rank would read the
            # optimizer state of all stages.
            for name, placeholder in self._remote_parameters.items():
                placeholders = dict.fromkeys(_LAZY_STATE_KEYS, placeholder)
                optimizer_state["state"].setdefault(name, placeholders)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        optimizer_state = state["optimizers"]["main"]
        local_state = {
            name: value
            for name, value in optimizer_state["state"].items()
            if name not in self._remote_parameters
        }
        optimizer_state = {**optimizer_state, "state": from_sharded_state(local_state)}
        super().load_state_dict({**state, "optimizers": {"main": optimizer_state}})


def _validate_arguments(model: nn.Module, split: Split, update: UpdateSettings) -> None:
    split.check_compatibility(len(get_named_layers(model)))
    model.state_dict()  # raises if another StageTask has already sharded the model
    stage_count = len(split.balance)
    world_size = workers.get_world_size()
    if stage_count != world_size:
        raise UserError(
            f"balance={split.balance} has {stage_count} stages, but workers={world_size}; "
            f"start the job with core.launch and workers={stage_count}"
        )
    splits = workers.gather(split.model_dump(include=set(Split.model_fields)))
    if any(peer_split != splits[0] for peer_split in splits):
        raise UserError(f"split must be identical on all workers, got {splits}")
    if update.precision == "fp16":
        raise UserError(
            "StageTask does not support precision='fp16', because its stages do not share a loss "
            "scale; use bf16, tf32 or fp32"
        )
