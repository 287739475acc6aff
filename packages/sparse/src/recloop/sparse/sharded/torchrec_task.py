"""A `Task` for a user-defined TorchRec model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer, OptimizerWrapper

from recloop.core import workers
from recloop.core.data.batch_ops import get_batch_size, to_device
from recloop.core.distributed.sharded_tensor import Shards, copy_into, is_sharded
from recloop.core.errors import NonFiniteError, UserError
from recloop.core.optim.finite_check import are_all_finite
from recloop.core.optim.updater import UpdateSettings
from recloop.core.tasks.base import StepResult, Task
from recloop.sparse.sharded import compatibility
from recloop.sparse.sharded.compatibility import ShardedTensor

# Scheduler entries with one value per parameter group. The groups depend on the sharding plan.
_PER_GROUP_SCHEDULER_KEYS = ("base_lrs", "_last_lr")


def _walk_optimizers(optimizer: KeyedOptimizer) -> Iterator[KeyedOptimizer]:
    """Yield `optimizer`, then recursively the optimizers that it combines or wraps."""
    yield optimizer
    if isinstance(optimizer, CombinedOptimizer):
        for _, child in optimizer.optimizers:
            yield from _walk_optimizers(child)
    elif isinstance(optimizer, OptimizerWrapper):
        yield from _walk_optimizers(compatibility.get_wrapped_optimizer(optimizer))


def _validate_update_settings(update: UpdateSettings) -> None:
    if update.accumulate > 1:
        setting = f"accumulate={update.accumulate}"
    elif update.precision == "fp16":
        setting = "precision=fp16"
    elif update.clip_norm:
        setting = f"clip_norm={update.clip_norm}"
    elif update.clip_value:
        setting = f"clip_value={update.clip_value}"
    else:
        return
    raise UserError(
        f"TorchRecTask does not support update.{setting}: fused tables are updated in every "
        "backward pass, before the complete gradient is known"
    )


def _validate_resumable(model: DistributedModelParallel, optimizer: KeyedOptimizer) -> None:
    fused_parameter_ids = set(map(id, model.fused_optimizer.params.values()))
    if not fused_parameter_ids <= set(map(id, optimizer.params.values())):
        raise UserError(
            "optimizer must include model.fused_optimizer, so that checkpoints contain its state; "
            "combine them in a CombinedOptimizer"
        )
    for module_plan in model.plan.plan.values():
        for name, sharding in module_plan.items():
            if sharding.compute_kernel == "dense" and sharding.sharding_type != "data_parallel":
                raise UserError(
                    f"table {name!r} with sharding_type={sharding.sharding_type!r} requires "
                    "compute_kernel='fused', got 'dense'"
                )


class TorchRecTask(Task):
    """Trains a `DistributedModelParallel` model, with checkpoints that resume under any plan.

    Training batches must have the same size on all ranks, because DDP averages the gradients.

    Args:
        model: The sharded model.
        optimizer: A keyed optimizer that includes `model.fused_optimizer`, such as a
            `CombinedOptimizer`.
        forward: `forward(model, batch)` returns the mean loss over the local batch, and the
            arguments of each metric's `update`.
        metrics: The evaluation metrics, by name.
        scheduler: Stepped after each optimizer step.
        update: Selects the precision.

    Raises:
        UserError: If `update` requests gradient accumulation, clipping or fp16; if `optimizer` is
            not keyed or omits `model.fused_optimizer`; or if a model-parallel table has a dense
            compute kernel.
    """

    evaluates_together = True

    def __init__(
        self,
        model: DistributedModelParallel,
        optimizer: KeyedOptimizer,
        forward: Callable[[nn.Module, Any], tuple[Tensor, tuple[object, ...]]],
        *,
        metrics: Mapping[str, Metric] | None = None,
        scheduler: LRScheduler | None = None,
        update: UpdateSettings | None = None,
    ) -> None:
        self._update_settings = update or UpdateSettings()
        _validate_update_settings(self._update_settings)
        if not isinstance(optimizer, KeyedOptimizer):
            raise UserError(
                f"optimizer must be a KeyedOptimizer, got {type(optimizer).__name__}; combine "
                "model.fused_optimizer and a KeyedOptimizerWrapper in a CombinedOptimizer"
            )
        self.model: DistributedModelParallel = model
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._forward = forward
        self._device = model.device
        self._step_count = 0
        self.metrics = {name: metric.to(self._device) for name, metric in (metrics or {}).items()}
        self._sharded_state_metadata = self._gather_sharded_state_metadata()
        _validate_resumable(model, optimizer)

    def _gather_sharded_state_metadata(
        self,
    ) -> dict[tuple[str, str], tuple[torch.Size, torch.dtype]]:
        """Return the shape and dtype of all sharded optimizer state, by parameter name and key.

        A rank has no state for a table of which it has no shard, but a checkpoint needs the same
        keys on all ranks.
        """
        local_metadata = {
            (name, key): (value.shape, value.dtype)
            for name, parameter_state in self._optimizer.state_dict()["state"].items()
            for key, value in parameter_state.items()
            if is_sharded(value)
        }
        return _gather_union(local_metadata)

    def _run_forward(self, model: nn.Module, batch: object) -> StepResult:
        if hasattr(batch, "to"):
            batch = batch.to(self._device)
            batch_fields = batch if isinstance(batch, Tensor) else vars(batch)
        else:
            batch = to_device(batch, self._device)
            batch_fields = batch
        use_bf16 = self._update_settings.precision == "bf16"
        with torch.autocast(self._device.type, torch.bfloat16, enabled=use_bf16):
            loss, metric_inputs = self._forward(model, batch)
        return StepResult(loss, get_batch_size(batch_fields), metric_inputs)

    def train_step(self, batch: object) -> StepResult:
        self._optimizer.zero_grad()
        loss, example_count, _ = self._run_forward(self.model, batch)
        # The check precedes the backward pass, which updates the tables.
        if not are_all_finite([loss]):
            raise NonFiniteError(self._step_count + 1)
        loss.backward()
        self._optimizer.step()
        if self._scheduler:
            self._scheduler.step()
        self._step_count += 1
        return StepResult(loss.detach(), example_count)

    def eval_step(self, batch: object) -> StepResult:
        return self._run_forward(self.model.module, batch)

    def start(self, step: int) -> None:
        self._step_count = step
        if not step:
            return
        for optimizer in _walk_optimizers(self.model.fused_optimizer):
            if not isinstance(optimizer, CombinedOptimizer):
                optimizer.set_optimizer_step(step)

    def check(self) -> None:
        dense_parameters = [
            parameter
            for parameter in self.model.parameters()
            if not compatibility.has_in_backward_optimizer(parameter)
        ]
        if not are_all_finite(dense_parameters):
            raise NonFiniteError(self._step_count, "a weight")

    def statistics(self) -> dict[str, float]:
        return {"lr": float(list(self._optimizer.param_groups)[-1]["lr"])}

    def parameter_count(self) -> int:
        return sum(weight.shape.numel() for weight in self.model.state_dict().values())

    def _get_groups_by_parameter_name(self) -> dict[str, dict[str, Any]]:
        names = {id(parameter): name for name, parameter in self._optimizer.params.items()}
        return {
            names[id(parameter)]: group
            for group in self._optimizer.param_groups
            for parameter in group["params"]
        }

    def state_dict(self) -> dict[str, Any]:
        optimizer_state = {
            name: dict(parameter_state)
            for name, parameter_state in self._optimizer.state_dict()["state"].items()
            if parameter_state
        }
        for (name, key), (shape, dtype) in self._sharded_state_metadata.items():
            optimizer_state.setdefault(name, {}).setdefault(key, Shards(shape, dtype, {}))
        local_learning_rates = {
            name: {key: float(group[key]) for key in ("lr", "initial_lr") if key in group}
            for name, group in self._get_groups_by_parameter_name().items()
        }
        return {
            "model": self.model.state_dict(),
            "optimizer": optimizer_state,
            "rates": _gather_union(local_learning_rates),
            "scheduler": self._scheduler.state_dict() if self._scheduler else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"].copy())
        # `KeyedOptimizer.load_state_dict` rejects an optimizer whose state is not yet initialized.
        for name, parameter in self._optimizer.params.items():
            self._load_parameter_state(parameter, state["optimizer"].get(name, {}))
        for name, group in self._get_groups_by_parameter_name().items():
            group.update(state["rates"][name])
        if self._scheduler:
            per_group_state = {
                key: value
                for key, value in self._scheduler.state_dict().items()
                if key in _PER_GROUP_SCHEDULER_KEYS
            }
            self._scheduler.load_state_dict({**state["scheduler"], **per_group_state})
        self._optimizer.post_load_state_dict()

    def _load_parameter_state(self, parameter: Tensor, saved_state: Mapping[str, Tensor]) -> None:
        if isinstance(parameter, ShardedTensor):
            for key, target in self._optimizer.state[parameter].items():
                copy_into(target, saved_state[key])
            return
        if not saved_state:
            return
        device_state = {
            key: value if key == "step" else to_device(value, self._device)
            for key, value in saved_state.items()
        }
        for optimizer in _walk_optimizers(self._optimizer):
            if any(parameter is candidate for candidate in optimizer.params.values()):
                optimizer.state[parameter] = device_state


def _gather_union[K, V](local_entries: dict[K, V]) -> dict[K, V]:
    """Return the union of all ranks' entries. The highest rank's value takes precedence."""
    return {
        key: value for entries in workers.gather(local_entries) for key, value in entries.items()
    }
