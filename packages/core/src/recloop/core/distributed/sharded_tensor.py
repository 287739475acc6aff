"""Tensors that are sharded across ranks."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from recloop.core import workers

LocalShards = dict[tuple[int, ...], Tensor]
"""Shards of a tensor, keyed by the offsets of their first element in the full tensor."""


@dataclasses.dataclass(frozen=True, eq=False)
class Shards:
    """A state dict entry for a tensor that is sharded across ranks.

    Every rank must have an instance under the same key. Loading fills the local shards in place,
    regardless of how the saved tensor was sharded. PyTorch's `ShardedTensor` is also accepted.

    Args:
        shape: The shape of the full tensor.
        dtype: Its element type.
        parts: This rank's shards, keyed by their offsets in the full tensor. May be empty.
    """

    shape: torch.Size
    dtype: torch.dtype
    parts: LocalShards

    def numel(self) -> int:
        return self.shape.numel()


TensorLike = Tensor | Shards


def split_flat_range(values: Tensor, flat_offset: int, shape: Sequence[int]) -> LocalShards:
    """Split a contiguous range of a flattened tensor into rectangular shards.

    Args:
        values: The elements of the range, of shape [N].
        flat_offset: The index of `values[0]` in the flattened tensor.
        shape: The shape of the full tensor.

    Returns:
        Views of `values` that cover it exactly.
    """
    if not shape:
        return {(): values[0]} if len(values) else {}
    row_size = math.prod(shape[1:])
    shards: LocalShards = {}
    while len(values):
        row, column = divmod(flat_offset, row_size)
        if column == 0 and len(values) >= row_size:
            consumed = len(values) // row_size * row_size
            shards[(row,) + (0,) * (len(shape) - 1)] = values[:consumed].view(-1, *shape[1:])
        else:
            consumed = min(row_size - column, len(values))
            row_shards = split_flat_range(values[:consumed], column, shape[1:])
            shards |= {(row, *offsets): shard[None] for offsets, shard in row_shards.items()}
        values = values[consumed:]
        flat_offset += consumed
    return shards


def is_sharded(value: object) -> bool:
    """Return whether `value` is a `Shards` or a PyTorch `ShardedTensor`."""
    return isinstance(value, Shards) or (
        isinstance(value, Tensor) and hasattr(type(value), "local_shards")
    )


def is_tensor(value: object) -> bool:
    """Return whether `value` is a tensor, sharded or not."""
    return isinstance(value, Tensor | Shards)


def get_local_shards(tensor: TensorLike) -> LocalShards:
    """Return this rank's non-empty shards, detached. An unsharded tensor is its only shard."""
    if isinstance(tensor, Shards):
        shards = tensor.parts
    elif is_sharded(tensor):
        shards = {
            tuple(shard.metadata.shard_offsets): shard.tensor
            for shard in tensor.local_shards()  # type: ignore[attr-defined]
        }
    else:
        return {(0,) * tensor.dim(): tensor.detach()}
    return {offsets: shard.detach() for offsets, shard in shards.items() if shard.numel()}


def clone_shards(tensor: TensorLike) -> Shards:
    """Return a copy of this rank's shards."""
    shards = {offsets: shard.clone() for offsets, shard in get_local_shards(tensor).items()}
    return Shards(tensor.shape, tensor.dtype, shards)


def get_shard_slices(offsets: tuple[int, ...], shard: Tensor) -> tuple[slice, ...]:
    """Return the index that selects `shard` from the full tensor."""
    return tuple(
        slice(offset, offset + size) for offset, size in zip(offsets, shard.shape, strict=True)
    )


def copy_into(target: TensorLike, source: TensorLike) -> None:
    """Copy `source`, which is unsharded or sharded like `target`, into `target`'s local shards."""
    source_shards = get_local_shards(source)
    for offsets, shard in get_local_shards(target).items():
        if isinstance(source, Shards) or is_sharded(source):
            shard.copy_(source_shards[offsets])
        else:
            shard.copy_(source.detach()[get_shard_slices(offsets, shard)])


def gather_full_tensor(tensor: TensorLike) -> Tensor:
    """Return a full copy in host memory. Collective if `tensor` is sharded."""
    full_tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
    for offsets, shard in get_local_shards(tensor).items():
        full_tensor[get_shard_slices(offsets, shard)] = shard
    return workers.all_reduce_sum(full_tensor) if is_sharded(tensor) else full_tensor
