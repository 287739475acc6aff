"""Encoding the activations between two ranks as flat tensors of fixed lengths.

`torch.distributed.pipelining` accepts only contiguous tensors with one shape for all micro-batches,
and aborts the process otherwise. The padding is removed on receipt, so no layer sees it.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from recloop.core.errors import UserError


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    dim_order: tuple[int, ...] = dataclasses.field(compare=False, repr=False)
    """The dimensions by decreasing stride. A `view` in a later layer may depend on this order."""

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        dim_order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        return cls(tensor.shape, tensor.dtype, tensor.requires_grad, tuple(dim_order))


class ActivationSpec(NamedTuple):
    """A flattened pytree, with each tensor replaced by its `TensorSpec`."""

    leaves: tuple[object, ...]
    tree_spec: pytree.TreeSpec

    @classmethod
    def from_value(cls, value: object) -> "ActivationSpec":
        leaves, tree_spec = pytree.tree_flatten(value)
        specs = (TensorSpec.from_tensor(x) if isinstance(x, Tensor) else x for x in leaves)
        return cls(tuple(specs), tree_spec)

    def get_tensor_specs(self) -> list[TensorSpec]:
        return [leaf for leaf in self.leaves if isinstance(leaf, TensorSpec)]


class ActivationCodec:
    """Encodes and decodes the activations at one stage boundary.

    Args:
        specs: The spec of each micro-batch at this boundary.
    """

    def __init__(self, specs: Sequence[ActivationSpec]) -> None:
        tensor_specs = [spec.get_tensor_specs() for spec in specs]
        signatures = {tuple((t.dtype, t.requires_grad) for t in row) for row in tensor_specs}
        if len(signatures) > 1 or () in signatures:
            raise UserError(
                "a stage must output at least one tensor, with the same dtype and requires_grad "
                f"for all micro-batches; got {signatures}"
            )
        self._specs = specs
        self._padded_lengths = [
            max(1, *(spec.shape.numel() for spec in column))
            for column in zip(*tensor_specs, strict=True)
        ]

    def create_meta_tensors(self) -> tuple[Tensor, ...]:
        """Return meta tensors with the shapes and dtypes that `encode` produces."""
        specs = self._specs[0].get_tensor_specs()
        return tuple(
            torch.empty(length, dtype=spec.dtype, requires_grad=spec.requires_grad, device="meta")
            for spec, length in zip(specs, self._padded_lengths, strict=True)
        )

    def encode(self, value: object, micro_batch_index: int) -> tuple[Tensor, ...]:
        expected = self._specs[micro_batch_index]
        actual = ActivationSpec.from_value(value)
        if actual != expected:
            raise UserError(
                "with StageTask, the shapes and non-tensor values of a stage's output must depend "
                f"only on the batch shape: expected {expected.leaves}, got {actual.leaves}. "
                "Pad the output, change the balance, or use FairscaleTask"
            )
        tensors = (leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor))
        specs = expected.get_tensor_specs()
        encoded = []
        for tensor, spec, length in zip(tensors, specs, self._padded_lengths, strict=True):
            flat = tensor.permute(spec.dim_order).contiguous().view(-1)
            encoded.append(functional.pad(flat, (0, length - len(flat))))
        return tuple(encoded)

    def decode(self, encoded: Sequence[Tensor], micro_batch_index: int) -> object:
        leaves, tree_spec = self._specs[micro_batch_index]
        flat_tensors = iter(encoded)
        return tree_spec.unflatten(
            [
                _restore_tensor(next(flat_tensors), leaf) if isinstance(leaf, TensorSpec) else leaf
                for leaf in leaves
            ]
        )


def _restore_tensor(flat: Tensor, spec: TensorSpec) -> Tensor:
    tensor = flat[: spec.shape.numel()].view([spec.shape[dim] for dim in spec.dim_order])
    return tensor.permute([spec.dim_order.index(dim) for dim in range(len(spec.dim_order))])
