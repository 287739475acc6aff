"""A batch as one block of bytes, so that one copy puts it where a CUDA graph reads it."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recloop.core.device.transfer import copy_to_device
from recloop.sparse.batch.bags import Bags, ValidatedBags
from recloop.sparse.batch.ranking_batch import Batch

Field = tuple[str, tuple[int, ...], torch.dtype]
_ALIGNMENT_BYTES = 256
_MIN_ID_CAPACITY = 64


def get_id_capacity(id_count: int) -> int:
    """Round `id_count` up to one of four sizes for each doubling, which bounds the graph count."""
    step = max(1 << max(id_count.bit_length() - 3, 0), _MIN_ID_CAPACITY)
    return max(-(-id_count // step), 1) * step


class BatchLayout:
    """The byte offset of each tensor of a batch. Equal layouts are one object.

    The ids come last, so a batch is a prefix of the same batch with a larger id capacity.
    """

    def __init__(self, fields: tuple[Field, ...], id_capacity: int) -> None:
        self.fields = fields
        self.id_capacity = id_capacity
        self.byte_count = 0
        self._slices: dict[str, tuple[slice, tuple[int, ...], torch.dtype]] = {}
        for name, shape, dtype in (*fields, ("ids", (id_capacity,), torch.int32)):
            size = torch.Size(shape).numel() * dtype.itemsize
            self._slices[name] = slice(self.byte_count, self.byte_count + size), shape, dtype
            self.byte_count += size + -size % _ALIGNMENT_BYTES
        self.batch_size = self._slices["labels"][1][0]

    def create_views(self, data: Tensor) -> dict[str, Tensor]:
        """Return each tensor as a view of uint8 `data`, which may have a leading dimension."""
        return {
            name: data[..., byte_range].view(dtype).view(*data.shape[:-1], *shape)
            for name, (byte_range, shape, dtype) in self._slices.items()
        }


get_layout = functools.lru_cache(maxsize=1024)(BatchLayout)


class PackedBatch(NamedTuple):
    """A batch on the device, with validated int32 ids that are padded to the layout's capacity."""

    layout: BatchLayout
    data: Tensor

    def to(self, device: torch.device) -> Batch:
        """Return a `Batch` of views."""
        views: dict[str, Any] = self.layout.create_views(self.data.to(device))
        return Batch(bags=ValidatedBags(views.pop("ids"), views.pop("offsets")), **views)


def pack_batch(batch: Batch, validated_bags: Bags, device: torch.device) -> PackedBatch:
    """Copy `batch` to `device` in one transfer, without waiting for the device."""
    tensors = batch.get_tensors() | {"offsets": validated_bags.offsets.int()}
    fields = tuple((name, tuple(value.shape), value.dtype) for name, value in tensors.items())
    layout = get_layout(fields, get_id_capacity(len(validated_bags.ids)))
    data = torch.empty(layout.byte_count, dtype=torch.uint8, pin_memory=device.type == "cuda")
    views = layout.create_views(data)
    for name, value in tensors.items():
        views[name].copy_(value)
    views["ids"][: len(validated_bags.ids)] = validated_bags.ids
    return PackedBatch(layout, copy_to_device([data], device)[0])
