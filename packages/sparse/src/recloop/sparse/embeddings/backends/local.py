"""The base class of the backends whose tables are one flat tensor in this process."""

import abc
from collections.abc import Sequence
from typing import ClassVar, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recloop.core.device.transfer import copy_to_device
from recloop.core.distributed.sharded_tensor import Shards, get_local_shards
from recloop.sparse.batch.bags import Bags, ValidatedBags
from recloop.sparse.embeddings.backends.base import EmbeddingBackend, LocalBackendName
from recloop.sparse.embeddings.fused_update import MOMENT_NAMES, TableOptimizerType
from recloop.sparse.kernels.buffer_pool import allocate_aligned_zeros
from recloop.sparse.kernels.cpu.counter_rng import fill_uniform

type LocalBags = Bags | ValidatedBags

_ROWS_PER_FILL = 1 << 18  # bounds the host buffer that initializes a table on a device


class LocalTables(Protocol):
    """What a backend uses of `EmbeddingTables`, where the members are documented."""

    flat_weights: Tensor
    layout: NDArray[np.int64]
    device_layout: Tensor
    widths: list[int]
    width: int
    rows: int

    def __call__(self, bags: LocalBags, *, dtype: torch.dtype = ...) -> Tensor: ...

    def move_bags_to_device(self, bags: LocalBags) -> ValidatedBags: ...

    def split_elementwise(self, values: Tensor) -> dict[str, Tensor]: ...

    def split_rowwise(self, values: Tensor) -> dict[str, Tensor]: ...


def allocate_zeros(element_count: int, device: torch.device) -> Tensor:
    """Return a vector of zeros. On the CPU it has the alignment that the Numba kernels expect."""
    if device.type == "cpu":
        return torch.from_numpy(allocate_aligned_zeros(element_count))
    return torch.zeros(element_count, device=device)


def fill_uniform_on_host(
    weight: Tensor | Shards, embedding_dim: int, rng_key: np.uint64, scale: float
) -> None:
    """Fill the local shards of `weight` with values that depend only on their global index."""
    for (first_row, first_column), shard in get_local_shards(weight).items():
        for block_index, block in enumerate(shard.split(_ROWS_PER_FILL)):
            host_block = block if block.is_cpu else torch.empty(block.shape)
            row = first_row + block_index * _ROWS_PER_FILL
            first_element = row * embedding_dim + first_column
            fill_uniform(host_block.numpy(), rng_key, scale, first_element, embedding_dim)
            block.copy_(host_block)


class LocalBackend[ContextT](EmbeddingBackend[LocalBags, ContextT]):
    """An instance owns the optimizer state. Inference needs only the class methods."""

    name: ClassVar[LocalBackendName]
    index_dtype: ClassVar[torch.dtype] = torch.int64
    """The type of the ids and offsets that the kernels read."""
    supports_packed_tables: ClassVar[bool] = False
    supports_skip = True
    applies_decay = False
    increments_step_count = False

    def __init__(self, tables: LocalTables, optimizer_type: TableOptimizerType) -> None:
        self._tables = tables
        self._optimizer_type = optimizer_type
        weights = tables.flat_weights
        element_count = tables.rows if optimizer_type == "rowwise_adagrad" else len(weights)
        self._moments = [
            allocate_zeros(element_count, weights.device).to(weights.dtype)
            for _ in MOMENT_NAMES[optimizer_type]
        ]

    def get_optimizer_state(self) -> dict[str, dict[str, Tensor]]:
        is_rowwise = self._optimizer_type == "rowwise_adagrad"
        split = self._tables.split_rowwise if is_rowwise else self._tables.split_elementwise
        moment_names = MOMENT_NAMES[self._optimizer_type]
        return dict(zip(moment_names, map(split, self._moments), strict=True))

    @classmethod
    @abc.abstractmethod
    def compute_pooled(cls, tables: LocalTables, bags: ValidatedBags, dtype: torch.dtype) -> Tensor:
        """Return the pooled embeddings, of shape [B, sum(embedding_dim)]."""

    @classmethod
    def supports_weights(cls, weights: Tensor) -> bool:
        """Return whether the kernels apply to the current type and device of `weights`."""
        return True

    @classmethod
    def get_unsupported_reason(
        cls, embedding_dims: Sequence[int], device: torch.device
    ) -> str | None:
        """Return why such tables cannot be created for this backend, or None if they can."""
        return None

    @classmethod
    def validate_batch_size(cls, bags: Bags) -> None:
        """Raise a `UserError` if `bags` exceeds a limit that is specific to this backend."""

    @classmethod
    def initialize_weight(cls, weight: Tensor, rng_key: np.uint64, scale: float) -> None:
        """Fill one table from U(-scale, scale). All backends generate the same values."""
        fill_uniform_on_host(weight, weight.shape[1], rng_key, scale)

    @classmethod
    def move_bags_to_device(cls, tables: LocalTables, bags: Bags) -> ValidatedBags:
        """Convert bags that were validated on the host to the form that the kernels read."""
        feature_count = len(tables.widths)
        batch_size = (len(bags.offsets) - 1) // feature_count
        feature_offsets = bags.offsets.numpy()[np.arange(feature_count + 1) * batch_size].tolist()
        host_tensors = [bags.ids.to(cls.index_dtype), bags.offsets.to(cls.index_dtype)]
        ids, offsets = copy_to_device(host_tensors, tables.flat_weights.device)
        return ValidatedBags(ids, offsets, tuple(feature_offsets))
