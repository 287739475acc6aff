"""The forward pass of one stage, shared by `StageTask` and `FairscaleTask`."""

import contextlib
import copy
import struct
import zlib
from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from recloop.core.device.selection import choose_device
from recloop.core.errors import UserError
from recloop.pipe.runtime.micro_batches import LossFn, MicroBatchTargets, copy_tensors
from recloop.pipe.split import get_named_layers


def derive_seed(*values: int) -> int:
    """Hash unsigned 64-bit integers into a 32-bit seed."""
    return zlib.crc32(struct.pack(f"<{len(values)}Q", *values))


def resolve_device(device: torch.device | str | None) -> torch.device:
    """Return `device` with an explicit CUDA index. None means this rank's GPU, or else the CPU."""
    return torch.empty(0, device=device or choose_device("auto")).device


def _get_default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def create_autocast(device: torch.device, precision: str) -> torch.autocast:
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def copy_loss_to_device(loss_fn: LossFn, device: torch.device) -> LossFn:
    """Copy a parameter-free loss module, with its class weights. Return other losses unchanged."""
    if isinstance(loss_fn, nn.Module) and not list(loss_fn.parameters()):
        return copy.deepcopy(loss_fn).to(device)
    return loss_fn


@contextlib.contextmanager
def preserve_buffers(model: nn.Module) -> Iterator[None]:
    """Run with clones of the buffers, so that running statistics are not updated.

    Restoring the values in place instead would invalidate tensors saved for the backward pass.
    """
    original_buffers = [(module, dict(module._buffers)) for module in model.modules()]
    for module, buffers in original_buffers:
        module._buffers.update({name: b.clone() for name, b in buffers.items() if b is not None})
    try:
        yield
    finally:
        for module, buffers in original_buffers:
            module._buffers.update(buffers)


def _validate_stage_output(output: object) -> None:
    """Reject complex tensors and opaque objects, whose gradients would be silently lost."""
    for leaf in pytree.tree_leaves(output):
        is_real_tensor = isinstance(leaf, Tensor) and not leaf.is_complex()
        if not (is_real_tensor or isinstance(leaf, int | float | str | torch.Size | None)):
            raise UserError(
                f"a stage cannot output a {getattr(leaf, 'dtype', type(leaf).__name__)}; expected "
                "real tensors, numbers and strings, nested in tuples, lists and dicts"
            )


class Stage:
    """A contiguous range of a model's layers on one device. The last stage computes the loss.

    Attributes:
        collected_outputs: If not None, the last stage appends each micro-batch's output to it.
    """

    def __init__(
        self,
        model: nn.Module,
        layer_range: range,
        device: torch.device,
        loss_fn: LossFn,
        precision: str,
    ) -> None:
        named_layers = get_named_layers(model)
        local_layers = OrderedDict(named_layers[layer_range.start : layer_range.stop])
        self.layers = nn.Sequential(local_layers).to(device)
        self.device = device
        self.is_last = layer_range.stop == len(named_layers)
        self.collected_outputs: list[object] | None = None
        self._layer_range = layer_range
        self._loss_fn = copy_loss_to_device(loss_fn, device)
        self._precision = precision

    def __call__(self, value: object, targets: MicroBatchTargets, micro_batch_index: int) -> object:
        """Return the last layer's output or, on the last stage, the weighted loss of shape [1]."""
        value = copy_tensors(value, self.device)
        generator = _get_default_generator(self.device)
        with contextlib.ExitStack() as stack:
            stack.callback(generator.set_state, generator.get_state())
            stack.enter_context(create_autocast(self.device, self._precision))
            for layer_index, layer in zip(self._layer_range, self.layers, strict=True):
                # Per-layer seeds make dropout independent of the balance and of the task class.
                generator.manual_seed(derive_seed(targets.seed, micro_batch_index, layer_index))
                value = layer(value)
            if not self.is_last:
                _validate_stage_output(value)
                return value
            target = copy_tensors(targets.targets[micro_batch_index], self.device)
            loss = self._loss_fn(value, target)
        if self.collected_outputs is not None:
            self.collected_outputs.append(value)
        loss = loss.reshape(1).to(torch.promote_types(loss.dtype, torch.float32))
        return loss * targets.loss_weights[micro_batch_index]
