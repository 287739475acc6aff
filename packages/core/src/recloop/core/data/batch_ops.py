"""Operations on batches, which are tensors nested in tuples, lists and dicts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recloop.core.compat import pytree
from recloop.core.device.transfer import copy_to_device
from recloop.core.errors import UserError


def get_batch_size(batch: object) -> int:
    """Return dimension 0 of the first non-scalar tensor. Raises `UserError` if there is none."""
    if type(batch) is tuple or type(batch) is list:  # avoids flattening the common case
        first_item = batch[0]
        if isinstance(first_item, Tensor) and first_item.dim():
            return first_item.shape[0]
    for leaf in pytree.tree_leaves(batch):
        if isinstance(leaf, Tensor) and leaf.dim():
            return leaf.shape[0]
    raise UserError(
        f"Cannot infer the size of a batch of type {type(batch).__name__}: "
        "it contains no tensor with at least one dimension."
    )


def _is_string_sequence(node: object) -> bool:
    return isinstance(node, list | tuple) and all(isinstance(item, str) for item in node)


def slice_batch[BatchT](batch: BatchT, rows: slice, batch_size: int) -> BatchT:
    """Select `rows` from each tensor and string sequence whose length is `batch_size`."""

    def slice_leaf(leaf: Tensor | Sequence[str]) -> Tensor | Sequence[str]:
        has_length = _is_string_sequence(leaf) or (isinstance(leaf, Tensor) and leaf.dim() > 0)
        return leaf[rows] if has_length and len(leaf) == batch_size else leaf

    return pytree.tree_map(slice_leaf, batch, is_leaf=_is_string_sequence)


def to_device(batch: object, device: torch.device) -> Any:
    """Copy a batch's tensors to `device` without blocking the host.

    Args:
        batch: Tensors and other values, nested in tuples, lists and dicts.
        device: The destination. For the CPU, `batch` is returned unchanged.
    """
    if device.type == "cpu":
        return batch
    leaves, tree_spec = pytree.tree_flatten(batch)
    copies = iter(copy_to_device([leaf for leaf in leaves if isinstance(leaf, Tensor)], device))
    return tree_spec.unflatten(
        [next(copies) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    )
