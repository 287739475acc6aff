"""Encoded rows in device memory, from which many batches are gathered at once."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recloop.core.device.transfer import copy_to_device
from recloop.core.errors import UserError
from recloop.sparse.batch.packed_batch import Field, PackedBatch, get_id_capacity, get_layout
from recloop.sparse.data.encoded_dataset import Store
from recloop.sparse.data.parallel_map import ordered_map
from recloop.sparse.embeddings.tables import EmbeddingTables
from recloop.sparse.kernels.cpu.embedding_forward import FIRST_ROW, NUM_EMBEDDINGS
from recloop.sparse.kernels.triton.constraints import validate_id_count

_TRANSFER_BYTES = 16 << 20
_TRANSFER_THREADS = 4
_SCAN_CELLS = 1 << 24
_ROW_ALIGNED_ARRAYS = "numbers", "labels", "weights", "groups"
HostTensors = dict[str, Tensor]


def _to_staging_tensor(array: Any, device: torch.device) -> Tensor:
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    tensor = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
    tensor.numpy()[...] = array
    return tensor


def _upload_array(array: Any, device: torch.device) -> Tensor:
    """Copy through small pinned blocks, which several threads fill."""
    flat = array.reshape(-1)
    block_size = _TRANSFER_BYTES // array.itemsize
    blocks = [flat[start : start + block_size] for start in range(0, max(len(flat), 1), block_size)]
    result = _to_staging_tensor(flat[:0], device).new_empty(len(flat), device=device)
    staged = ordered_map(lambda block: _to_staging_tensor(block, device), blocks, _TRANSFER_THREADS)
    for target, block in zip(result.split(block_size), staged, strict=True):
        target.copy_(copy_to_device([block], device)[0])
    return result.view(array.shape)


def stage_store(store: Store, device: torch.device) -> HostTensors:
    """Copy the arrays to pinned memory. This releases the GIL, so it can run on a thread."""
    return {name: _to_staging_tensor(array, device) for name, array in store.get_arrays().items()}


@dataclasses.dataclass(frozen=True)
class DeviceStore:
    """The arrays of a `Store` on the device of `tables`, with every id known to be a row."""

    arrays: dict[str, Tensor]
    tables: EmbeddingTables | None

    @classmethod
    def from_store(
        cls, store: Store, tables: EmbeddingTables | None, device: torch.device
    ) -> "DeviceStore":
        arrays = {name: _upload_array(array, device) for name, array in store.get_arrays().items()}
        return cls(arrays, tables)

    @classmethod
    def from_staged(
        cls, staged: HostTensors, tables: EmbeddingTables | None, device: torch.device
    ) -> "DeviceStore":
        return cls(
            dict(zip(staged, copy_to_device(list(staged.values()), device), strict=True)), tables
        )

    def __post_init__(self) -> None:
        ends = self.arrays["list_ends"]
        feature_count = 0 if self.tables is None else len(self.tables.tables)
        is_valid = (
            self.single_count + self.list_count == feature_count
            and len(ends) == len(self) * self.list_count + 1
            and bool((ends[0] == 0) & (ends[-1] == len(self.arrays["list_ids"])))
            and bool((ends[1:] >= ends[:-1]).all())
        )
        if is_valid and self.tables is not None:
            row_counts = self.tables.device_layout[:, NUM_EMBEDDINGS].int()
            checks = [((ids >= 0) & (ids < row_counts[f])).all() for ids, f in self._iterate_ids()]
            is_valid = bool(torch.stack(checks).all())
        if not is_valid:
            raise UserError("the prepared store is corrupt or does not match the model; delete it")

    def __len__(self) -> int:
        return len(self.arrays["labels"])

    @property
    def single_count(self) -> int:
        return self.arrays["single"].shape[1]

    @property
    def list_count(self) -> int:
        return (len(self.arrays["list_ends"]) - 1) // len(self)

    def _iterate_ids(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield blocks of ids, each with feature indices that broadcast to it."""
        single, ends, list_ids = (self.arrays[key] for key in ("single", "list_ends", "list_ids"))
        if self.single_count:
            features = torch.arange(self.single_count, device=single.device)
            for block in single.split(max(_SCAN_CELLS // self.single_count, 1)):
                yield block, features
        for start in range(0, max(len(list_ids), 1) if self.list_count else 0, _SCAN_CELLS):
            block = list_ids[start : start + _SCAN_CELLS]
            positions = torch.arange(start, start + len(block), device=block.device)
            cells = torch.searchsorted(ends, positions, right=True) - 1
            yield block, self.single_count + cells % self.list_count

    def gather_batches(self, rows: Tensor, row_penalties: Tensor | None) -> list[PackedBatch]:
        """Return one batch for each row of the index matrix `rows`, of shape [K, B].

        Args:
            row_penalties: The L2 coefficient of each row of all tables.
        """
        batch_count, batch_size = rows.shape
        feature_count = self.single_count + self.list_count
        single_id_count = self.single_count * batch_size
        # Ordered by feature and then by example, as bags are: [K, L * B].
        list_features = torch.arange(self.list_count, device=rows.device)[:, None]
        cells = (rows[:, None, :] * self.list_count + list_features).flatten(1)
        list_starts = self.arrays["list_ends"][cells]
        list_lengths = self.arrays["list_ends"][cells + 1] - list_starts
        list_offsets = torch.nn.functional.pad(list_lengths.cumsum(1), (1, 0))
        max_list_ids = int(list_offsets[:, -1].max()) if self.list_count else 0

        names = [name for name in _ROW_ALIGNED_ARRAYS if name in self.arrays]
        fields: list[Field] = [
            (name, (batch_size, *self.arrays[name].shape[1:]), self.arrays[name].dtype)
            for name in names
        ]
        if row_penalties is not None:
            fields.append(("penalties", (batch_size, feature_count), torch.float32))
        fields.append(("offsets", (feature_count * batch_size + 1,), torch.int32))
        id_count = single_id_count + max_list_ids
        validate_id_count(max(id_count, feature_count * batch_size))
        layout = get_layout(tuple(fields), get_id_capacity(id_count) if max_list_ids else id_count)
        data = rows.new_empty(batch_count, layout.byte_count, dtype=torch.uint8)
        views = layout.create_views(data)

        for name in names:
            views[name].copy_(self.arrays[name][rows])
        single_ids = self.arrays["single"][rows]
        single_view = views["ids"][:, :single_id_count]
        single_view.view(batch_count, self.single_count, batch_size).copy_(single_ids.mT)
        views["offsets"][:, :single_id_count] = torch.arange(single_id_count, device=rows.device)
        views["offsets"][:, single_id_count:] = list_offsets + single_id_count
        list_ids, list_bags = self._gather_lists(list_starts, list_offsets, max_list_ids)
        views["ids"][:, single_id_count:id_count] = list_ids

        if row_penalties is not None and self.tables is not None:
            first_rows = self.tables.device_layout[:, FIRST_ROW]
            single_penalties, list_penalties = views["penalties"].split(
                [self.single_count, self.list_count], dim=2
            )
            single_penalties.copy_(row_penalties[single_ids + first_rows[: self.single_count]])
            if max_list_ids:
                list_rows = list_ids + first_rows[self.single_count + list_bags // batch_size]
                values = row_penalties[list_rows.clamp_(max=len(row_penalties) - 1)]
                sums = torch.segment_reduce(
                    values, "sum", offsets=list_offsets, axis=1, unsafe=True
                )
                means = sums / list_lengths.clamp(min=1)
                list_penalties.copy_(means.view(batch_count, self.list_count, batch_size).mT)
            else:
                list_penalties.zero_()
        return [PackedBatch(layout, row) for row in data.unbind()]

    def _gather_lists(
        self, starts: Tensor, offsets: Tensor, id_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return each batch's list ids and their bags, both [K, id_count]. Padding is arbitrary."""
        positions = torch.arange(id_count, device=starts.device).repeat(len(starts), 1)
        if id_count == 0:
            return positions, positions
        bags = (torch.searchsorted(offsets, positions, right=True) - 1).clamp_(
            max=starts.shape[1] - 1
        )
        sources = positions + (starts - offsets[:, :-1]).gather(1, bags)
        list_ids = self.arrays["list_ids"]
        return list_ids[sources.clamp_(max=len(list_ids) - 1)], bags


def count_row_uses(stores: Iterable[DeviceStore], tables: EmbeddingTables) -> Tensor:
    """Return how often `stores` use each row of all tables."""
    counts = torch.zeros(tables.rows, dtype=torch.int64, device=tables.flat_weights.device)
    first_rows = tables.device_layout[:, FIRST_ROW]
    for store in stores:
        for ids, features in store._iterate_ids():
            rows = (ids + first_rows[features]).flatten()
            counts.index_add_(0, rows, rows.new_ones(()).expand_as(rows))
    return counts
