"""The location of a parameter's fp32 master weights on this rank."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from recloop.core.distributed.sharded_tensor import Shards, split_flat_range


class FlatRange(NamedTuple):
    """The contiguous range of a flattened parameter that this rank stores."""

    buffer_offset: int
    parameter_offset: int
    length: int


@dataclasses.dataclass(frozen=True, eq=False)
class MasterWeight:
    """This rank's shard of one parameter, inside the tensor that the optimizer updates."""

    buffer: Tensor
    """The optimizer's parameter. Under ZeRO, a flat buffer that many model parameters share."""
    shape: torch.Size
    """The unsharded shape of the model parameter."""
    flat_range: FlatRange | None = None
    """None if `buffer` is the complete parameter."""

    def get_view(self, tensor: Tensor) -> Tensor | Shards:
        """Return the parameter's view of `buffer`, or of optimizer state with the same shape."""
        values = tensor.detach()
        if self.flat_range is None:
            return values
        buffer_offset, parameter_offset, length = self.flat_range
        local_values = values[buffer_offset : buffer_offset + length]
        local_shards = split_flat_range(local_values, parameter_offset, self.shape)
        return Shards(self.shape, values.dtype, local_shards)
