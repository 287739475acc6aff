"""A pipeline with all stages in one process, run by fairscale's `Pipe`."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from fairscale.nn.pipe import is_recomputing
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils import _pytree as pytree
from torchmetrics import Metric

from recloop.core import workers
from recloop.core.errors import UserError
from recloop.core.observability.console import log_warning
from recloop.core.optim.updater import Updater, UpdateSettings
from recloop.pipe.runtime.fairscale_compat import create_pipe
from recloop.pipe.runtime.micro_batches import (
    LossFn,
    LossWeightFn,
    MicroBatchSplitter,
    MicroBatchTargets,
    UnpackFn,
    unpack_inputs_and_target,
)
from recloop.pipe.runtime.stage import Stage, preserve_buffers, resolve_device
from recloop.pipe.split import Split, get_named_layers
from recloop.pipe.tasks.base import PipelineTask

_FLOAT_PLACEHOLDER = object()


@dataclasses.dataclass
class _BatchContext:
    """The data of the current batch that bypasses `Pipe`."""

    targets: MicroBatchTargets | None = None
    flat_inputs: dict[tuple[int, int], tuple[list[object], pytree.TreeSpec]] = dataclasses.field(
        default_factory=dict
    )
    """Each flattened input by (stage index, micro-batch index). `_FLOAT_PLACEHOLDER` stands for a
    tensor that `Pipe` transfers."""


def _is_float_tensor(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


class _Partition(nn.Module):
    """A `Stage` as a partition of `Pipe`.

    `Pipe` splits batches unevenly, accepts only flat tuples, and fails to recompute tensors without
    gradients. It therefore transfers only the float tensors, after a marker tensor of length
    `micro_batch_index + 1`. Reading a length does not synchronize with the device.
    """

    def __init__(self, stage: Stage, stage_index: int, context: _BatchContext) -> None:
        super().__init__()
        self._stage = stage
        self._stage_index = stage_index
        self._context = context

    def forward(self, received: Tensor | tuple[Tensor, ...]) -> object:
        stage = self._stage
        context = self._context
        assert context.targets is not None
        # The first stage receives only the micro-batch index, as a CPU tensor.
        index = len(received[0]) - 1 if self._stage_index else int(cast(Tensor, received))
        float_tensors = iter(received[1:])
        leaves, tree_spec = context.flat_inputs[self._stage_index, index]
        value = tree_spec.unflatten(
            [next(float_tensors) if leaf is _FLOAT_PLACEHOLDER else leaf for leaf in leaves]
        )
        with preserve_buffers(stage.layers) if is_recomputing() else contextlib.nullcontext():
            value = stage(value, context.targets, index)
        if stage.is_last:
            return value

        output_leaves, tree_spec = pytree.tree_flatten(value)
        marker = torch.zeros(index + 1, device=stage.device)
        outputs = (marker, *filter(_is_float_tensor, output_leaves))
        if is_recomputing():
            return tuple(x if x.requires_grad else x.detach().requires_grad_() for x in outputs)
        leaves = [_FLOAT_PLACEHOLDER if _is_float_tensor(x) else x for x in output_leaves]
        context.flat_inputs[self._stage_index + 1, index] = leaves, tree_spec
        marker.requires_grad_()
        return outputs


class _MultiDeviceUpdater(Updater):
    def _compute_grad_norm(self, grads: Sequence[Tensor]) -> Tensor:
        # Only a CPU scalar can be multiplied with tensors on any device.
        return super()._compute_grad_norm(grads).cpu()


def _resolve_stage_devices(
    devices: Sequence[torch.device | str] | None, stage_count: int
) -> list[torch.device]:
    gpu_count = torch.cuda.device_count()
    if devices is None:
        devices = [
            f"cuda:{index * min(gpu_count, stage_count) // stage_count}" if gpu_count else "cpu"
            for index in range(stage_count)
        ]
    if isinstance(devices, str) or len(devices) != stage_count:
        raise UserError(f"devices must be a list of {stage_count}, one per stage; got {devices!r}")
    for device in map(torch.device, devices):
        if device.type == "cuda" and (device.index or 0) >= gpu_count:
            raise UserError(f"device {device} does not exist: PyTorch detects {gpu_count} GPU(s)")
    return list(map(resolve_device, devices))


def _validate_tied_weights(model: nn.Module, split: Split, devices: list[torch.device]) -> None:
    named_layers = get_named_layers(model)
    first_uses: dict[int, tuple[str, torch.device]] = {}
    for layer_range, device in zip(split.get_layer_ranges(), devices, strict=True):
        for prefix, layer in named_layers[layer_range.start : layer_range.stop]:
            for name, tensor in [*layer.named_parameters(prefix), *layer.named_buffers(prefix)]:
                first_name, first_device = first_uses.setdefault(id(tensor), (name, device))
                if first_device != device:
                    raise UserError(
                        f"{first_name} on {first_device} is tied to {name} on {device}, which "
                        "fairscale does not support; put both stages on one device, or use "
                        "StageTask"
                    )


class FairscaleTask(PipelineTask):
    """Trains a model like `ModuleTask`, as a GPipe pipeline in a single process.

    Args:
        model: The model. Each stage's layers are moved to that stage's device.
        optimizer: An optimizer over the parameters of `model`.
        loss: `loss(output, target)` returns the mean loss of a micro-batch.
        split: A `Split` or a `Plan`. `schedule="1f1b"` falls back to GPipe with a warning.
        devices: One device per stage. Defaults to the GPUs in order, or else the CPU, on which
            stages do not overlap.
        metrics: Evaluation metrics by name, updated with `(output, target)`.
        scheduler: A scheduler of `optimizer`.
        update: Precision and gradient clipping. `accumulate` must be 1.
        check_gradients: As for `ModuleTask`.
        unpack: Converts a batch to `(input, target)`. The default expects `(*inputs, target)`.
        weigh: `weigh(target)` returns the denominator of the mean loss, if not the row count.

    Raises:
        UserError: If `model`, `split` and `devices` are incompatible, weights are tied across
            devices, or the world size is not 1.
    """

    def __init__(
        self,
        model: nn.Sequential,
        optimizer: Optimizer,
        loss: LossFn,
        split: Split,
        *,
        devices: Sequence[torch.device | str] | None = None,
        metrics: Mapping[str, Metric] | None = None,
        scheduler: LRScheduler | None = None,
        update: UpdateSettings | None = None,
        check_gradients: bool = False,
        unpack: UnpackFn = unpack_inputs_and_target,
        weigh: LossWeightFn | None = None,
    ) -> None:
        split.check_compatibility(len(get_named_layers(model)))
        if workers.get_world_size() > 1:
            raise UserError(
                f"FairscaleTask requires workers=1, got workers={workers.get_world_size()}; "
                "use StageTask for one process per stage"
            )
        if split.schedule == "1f1b":
            log_warning(
                "fairscale does not support schedule='1f1b'; using 'gpipe', "
                "which needs more activation memory"
            )
        self.devices = _resolve_stage_devices(devices, len(split.balance))
        _validate_tied_weights(model, split, self.devices)
        update = update or UpdateSettings()
        stages = [
            Stage(model, layer_range, device, loss, update.precision)
            for layer_range, device in zip(split.get_layer_ranges(), self.devices, strict=True)
        ]
        optimizer.load_state_dict(optimizer.state_dict())  # moves state to the parameters' devices
        updater = _MultiDeviceUpdater(
            model,
            {"main": optimizer},
            update,
            schedulers=[scheduler] if scheduler else [],
            check_gradients=check_gradients,
            defer_check=False,
        )
        splitter = MicroBatchSplitter(loss, split.micro_batches, unpack, weigh)
        super().__init__(updater, metrics, splitter, stages[-1])
        self._context = _BatchContext()
        partitions = [_Partition(stage, index, self._context) for index, stage in enumerate(stages)]
        self._pipe = create_pipe(partitions, self.devices, split, owner=self)

    def _run_pipeline(self, inputs: list[object], targets: MicroBatchTargets) -> Tensor:
        self._context.targets = targets
        self._context.flat_inputs = {
            (0, index): pytree.tree_flatten(value) for index, value in enumerate(inputs)
        }
        self._pipe.train(torch.is_grad_enabled())
        # Autocast is thread-local, so each stage enables it on its fairscale worker thread.
        return self._pipe(torch.arange(len(inputs), dtype=torch.float32)).sum()
