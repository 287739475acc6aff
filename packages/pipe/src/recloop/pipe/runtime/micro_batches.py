"""Splitting a batch into micro-batches, each with a loss weight."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from recloop.core.data.batch_ops import get_batch_size, slice_batch
from recloop.core.errors import UserError

# The user defines the types of the batch, the model output and the target.
LossFn = Callable[[Any, Any], Tensor]
"""`(output, target)` to a scalar loss."""
UnpackFn = Callable[[Any], tuple[object, object]]
"""A batch to `(input, target)`."""
LossWeightFn = Callable[[Any], float | Tensor]
"""A micro-batch's target to the denominator of its mean loss."""


def unpack_inputs_and_target(batch: object) -> tuple[object, object]:
    """Unpack `(*inputs, target)`. Multiple inputs are passed to the first layer as one tuple."""
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise UserError(
            f"a batch must be a tuple or list (*inputs, target) of length >= 2, got a "
            f"{type(batch).__name__}; pass `unpack` for other formats"
        )
    *inputs, target = batch
    return inputs[0] if len(inputs) == 1 else tuple(inputs), target


def copy_tensors[T](value: T, device: torch.device | str) -> T:
    """Copy all tensors in a pytree to `device`, even those that are already there.

    A layer may modify its input in place, and pickling a view serializes its entire storage.
    """
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), value)


def split_micro_batches[T](batch: T, batch_size: int, micro_batch_count: int) -> list[T]:
    """Return at most `micro_batch_count` non-empty slices. The first ones take the remainder."""
    split_count = min(micro_batch_count, batch_size) or 1
    base_size, remainder = divmod(batch_size, split_count)
    offsets = [base_size * index + min(index, remainder) for index in range(split_count + 1)]
    return [
        slice_batch(batch, slice(start, stop), batch_size)
        for start, stop in itertools.pairwise(offsets)
    ]


class MicroBatchTargets(NamedTuple):
    """The per-batch data that all stages receive. Only the first stage receives the inputs."""

    batch_size: int
    seed: int
    targets: list[object]
    loss_weights: list[float]


@dataclasses.dataclass(frozen=True)
class MicroBatchSplitter:
    """Splits a batch so that the weighted micro-batch losses sum to the batch's loss."""

    loss_fn: LossFn
    micro_batch_count: int
    unpack_fn: UnpackFn
    loss_weight_fn: LossWeightFn | None

    def split_batch(self, batch: object, seed: int) -> tuple[list[object], MicroBatchTargets]:
        """Return the input of each micro-batch, and the targets."""
        input_and_target = self.unpack_fn(batch)
        batch_size = get_batch_size(input_and_target)
        micro_batches = split_micro_batches(input_and_target, batch_size, self.micro_batch_count)
        loss_weights = [1.0] * len(micro_batches)
        if getattr(self.loss_fn, "reduction", None) != "sum" and len(micro_batches) > 1:
            counts = [self._compute_loss_denominator(pair) for pair in micro_batches]
            # Drop micro-batches whose denominator is 0: their loss is NaN, and 0 * NaN is NaN.
            micro_batches = list(itertools.compress(micro_batches, counts)) or micro_batches[:1]
            loss_weights = [count / sum(counts) for count in counts if count] or [1.0]
        inputs, targets = map(list, zip(*micro_batches, strict=True))
        return inputs, MicroBatchTargets(batch_size, seed, targets, loss_weights)

    def _compute_loss_denominator(self, micro_batch: tuple[object, object]) -> float:
        if self.loss_weight_fn is not None:
            return float(self.loss_weight_fn(micro_batch[1]))
        loss_fn = self.loss_fn
        if isinstance(loss_fn, nn.CrossEntropyLoss | nn.NLLLoss):
            target = cast(Tensor, micro_batch[1])
            if not target.is_floating_point():
                class_indices = target[target != loss_fn.ignore_index]
                if loss_fn.weight is None:
                    return len(class_indices)
                return float(loss_fn.weight[class_indices.to(loss_fn.weight.device)].sum())
        return get_batch_size(micro_batch)
