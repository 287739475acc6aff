"""Embedding tables with pooled lookup."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from recloop.core.distributed.sharded_tensor import Shards, copy_into
from recloop.core.errors import UserError
from recloop.sparse.batch.bags import Bags, ValidatedBags
from recloop.sparse.embeddings.backends.base import EmbeddingBackend, LocalBackendName
from recloop.sparse.embeddings.backends.local import allocate_zeros, fill_uniform_on_host
from recloop.sparse.embeddings.backends.numba_backend import NumbaBackend
from recloop.sparse.embeddings.backends.reference_backend import ReferenceBackend
from recloop.sparse.embeddings.backends.triton_backend import TritonBackend
from recloop.sparse.embeddings.fused_update import TableOptimizerType
from recloop.sparse.kernels.cpu import embedding_forward
from recloop.sparse.kernels.cpu.embedding_update import MAX_BAGS, MAX_ROWS
from recloop.sparse.kernels.seeds import derive_rng_key

Pooling = Literal["sum", "mean"]
type _BackendClass = type[NumbaBackend | TritonBackend | ReferenceBackend]

_FLOATS_PER_CACHE_LINE = 16


@dataclass(frozen=True)
class Table:
    """The embedding table of one feature, like TorchRec's `EmbeddingBagConfig`.

    Args:
        name: The table's name in the state dict. Features with the same name share one table.
        rows: The number of embeddings.
        width: The embedding dimension.
        pooling: How the embeddings of a bag are reduced. An empty bag pools to zeros.

    Raises:
        UserError: If `rows`, `width` or `pooling` is invalid.
    """

    name: str
    rows: int
    width: int
    pooling: Pooling = "sum"

    def __post_init__(self) -> None:
        if not 1 <= self.rows <= MAX_ROWS:
            raise UserError(f"table {self.name!r}: rows must be 1 to {MAX_ROWS:,}, got {self.rows}")
        if self.width < 1:
            raise UserError(f"table {self.name!r}: width must be at least 1, got {self.width}")
        if self.pooling not in ("sum", "mean"):
            raise UserError(
                f"table {self.name!r}: pooling must be 'sum' or 'mean', got {self.pooling!r}"
            )


def get_distinct_tables(tables: Sequence[Table]) -> dict[str, Table]:
    """Return the first table of each name.

    Raises:
        UserError: If tables with the same name differ in shape.
    """
    tables_by_name: dict[str, Table] = {}
    for table in tables:
        first = tables_by_name.setdefault(table.name, table)
        if (first.rows, first.width) != (table.rows, table.width):
            raise UserError(
                f"features that share table {table.name!r} must have the same (rows, width), "
                f"got {(first.rows, first.width)} and {(table.rows, table.width)}"
            )
    return tables_by_name


def _derive_init_key(table_name: str, seed: int) -> np.uint64:
    return derive_rng_key(seed, f"table/{table_name}")


def initialize_table(table: Table, weight: Tensor | Shards, seed: int, scale: float) -> None:
    """Fill this rank's shards of `weight` from U(-scale, scale), independently of the sharding."""
    fill_uniform_on_host(weight, table.width, _derive_init_key(table.name, seed), scale)


class _TableOffsets(NamedTuple):
    first_element: int
    first_row: int
    first_feature: int


class PooledTables(nn.Module):
    """The base class of local and sharded tables, which have the same state dict keys.

    Attributes:
        tables: The table of each feature.
        distinct: The tables by name, without the repetitions of shared tables.
        widths: The embedding dimension of each feature.
        width: The number of columns of the pooled output, `sum(widths)`.
        rows: The number of embeddings in all distinct tables.
        layout: One row per feature, with the columns that `embedding_forward` defines.
    """

    def __init__(self, tables: Sequence[Table], packed: bool = False) -> None:
        super().__init__()
        if not tables:
            raise UserError("tables must contain at least one Table, got none")
        self.tables = tuple(tables)
        self.tables_by_name = get_distinct_tables(tables)
        self.widths = [table.width for table in tables]
        self.width = 0
        self.rows = 0
        self.layout = np.zeros((len(tables), embedding_forward.FIRST_FEATURE + 1), np.int64)
        self._table_offsets: dict[str, _TableOffsets] = {}
        self._element_count = 0
        for feature, table in enumerate(tables):
            if table.name not in self._table_offsets:
                self._append_table(table, feature, packed)
            offsets = self._table_offsets[table.name]
            self.layout[feature] = (
                offsets.first_element,
                table.rows,
                table.width,
                self.width,
                table.pooling == "mean",
                offsets.first_row,
                offsets.first_feature,
            )
            self.width += table.width

    def _append_table(self, table: Table, feature: int, packed: bool) -> None:
        if not packed:
            # Align to a cache line, and to a row of the flat tensor viewed as [-1, table.width].
            alignment = math.lcm(_FLOATS_PER_CACHE_LINE, table.width)
            self._element_count += -self._element_count % alignment
        self._table_offsets[table.name] = _TableOffsets(self._element_count, self.rows, feature)
        self._element_count += table.rows * table.width
        self.rows += table.rows

    def validate_bags(self, bags: Bags) -> Bags:
        """Validate `bags` and return them as contiguous int64 tensors on the host.

        Raises:
            UserError: If the offsets are malformed, or an id is out of range for its table.
        """
        if any(tensor.is_floating_point() or tensor.dim() != 1 for tensor in bags):
            raise UserError(
                "ids and offsets must be one-dimensional integer tensors, got "
                + " and ".join(f"{tensor.dtype} of shape {list(tensor.shape)}" for tensor in bags)
            )
        bags = Bags(bags.ids.cpu().long().contiguous(), bags.offsets.cpu().long().contiguous())
        ids = bags.ids.numpy()
        offsets = bags.offsets.numpy()
        batch_size, remainder = divmod(len(offsets) - 1, len(self.tables))
        if len(offsets) == 0 or remainder:
            raise UserError(
                f"offsets must have length {len(self.tables)} * batch_size + 1 for "
                f"{len(self.tables)} features, got {len(offsets)}"
            )
        if len(offsets) > MAX_BAGS:
            raise UserError(
                f"offsets must have length at most {MAX_BAGS:,}, got {len(offsets):,}; "
                "lower batch_size"
            )
        feature = embedding_forward.find_invalid_feature(self.layout, ids, offsets)
        if feature == embedding_forward.INVALID_OFFSETS:
            raise UserError(f"offsets must be non-decreasing from 0 to len(ids) = {len(ids)}")
        if feature != embedding_forward.ALL_VALID:
            table = self.tables[feature]
            feature_ids = ids[offsets[feature * batch_size] : offsets[(feature + 1) * batch_size]]
            invalid_ids = feature_ids[(feature_ids < 0) | (feature_ids >= table.rows)]
            raise UserError(
                f"feature {table.name!r} has id {invalid_ids[0]}, "
                f"but its table has rows 0 to {table.rows - 1}"
            )
        return bags

    def weights(self) -> Mapping[str, Tensor | Shards]:
        """Return a writable view of shape [rows, width] for each table name."""
        raise NotImplementedError

    def create_backend(self, optimizer_type: TableOptimizerType) -> EmbeddingBackend[Any, Any]:
        """Return the backend that trains these tables, with its optimizer state."""
        raise NotImplementedError

    def _save_to_state_dict(
        self, destination: dict[str, Tensor | Shards], prefix: str, keep_vars: bool
    ) -> None:
        for name, weight in self.weights().items():
            destination[f"{prefix}{name}.weight"] = weight

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Tensor | Shards],
        prefix: str,
        local_metadata: Mapping[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        weights = self.state_dict(prefix=prefix)
        unexpected_keys.extend(
            key for key in state_dict if key.startswith(prefix) and key not in weights
        )
        for key, weight in weights.items():
            if key not in state_dict:
                missing_keys.append(key)
            elif state_dict[key].shape != weight.shape:
                error_msgs.append(
                    f"{key} has shape {state_dict[key].shape}, expected {weight.shape}"
                )
            else:
                copy_into(weight, state_dict[key])


class EmbeddingTables(PooledTables):
    """Pooled embedding lookup in one process, like TorchRec's `EmbeddingBagCollection`.

    The weights are not parameters: a `TableOptimizer` trains them. The state dict has the key
    `NAME.weight` for each table.

    Args:
        tables: The table of each feature, in the order of the features in `Bags`.
        seed: A row's initial value depends only on `seed`, the table name and the row index.
        init_scale: The weights are initialized from U(-init_scale, init_scale).
        use_kernels: True selects the Numba kernels on the CPU, "triton" the Triton kernels, and
            False the PyTorch reference. Other devices and dtypes also use the reference.
        packed: Store the tables without alignment padding. Requires the Numba kernels.
        device: The device of the weights.

    Attributes:
        flat_weights: The weights of all tables, as one vector.
        device_layout: A copy of `layout` on the device of `flat_weights`.

    Raises:
        UserError: If `tables` is empty, a shared table has conflicting shapes, or `use_kernels`
            is "triton" and the Triton kernels do not support the tables or the device.
    """

    flat_weights: Tensor
    device_layout: Tensor

    def __init__(
        self,
        tables: Sequence[Table],
        *,
        seed: int = 0,
        init_scale: float = 0.01,
        use_kernels: bool | Literal["triton"] = True,
        packed: bool = False,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(tables, packed)
        device = torch.device(device)
        self._packed = packed
        self._requested_backend: _BackendClass = ReferenceBackend
        if use_kernels:
            self._requested_backend = TritonBackend if use_kernels == "triton" else NumbaBackend
        if reason := self._requested_backend.get_unsupported_reason(self.widths, device):
            raise UserError(reason)
        self.register_buffer(
            "flat_weights", allocate_zeros(self._element_count, device), persistent=False
        )
        device_layout = torch.tensor(self.layout, device=device)
        self.register_buffer("device_layout", device_layout, persistent=False)
        if init_scale:
            for name, weight in self.weights().items():
                rng_key = _derive_init_key(name, seed)
                self._requested_backend.initialize_weight(weight, rng_key, init_scale)

    def _get_backend_class(self) -> _BackendClass:
        # Not cached, because `Module.to` may change the device or dtype of the weights.
        if self._requested_backend.supports_weights(self.flat_weights):
            return self._requested_backend
        return ReferenceBackend

    @property
    def kernels(self) -> LocalBackendName:
        """The name of the backend for the current device and dtype of the weights."""
        return self._get_backend_class().name

    def create_backend(
        self, optimizer_type: TableOptimizerType
    ) -> NumbaBackend | TritonBackend | ReferenceBackend:
        return self._get_backend_class()(self, optimizer_type)

    def split_elementwise(self, values: Tensor) -> dict[str, Tensor]:
        """Return each table's [rows, width] view of `values`, laid out like `flat_weights`."""
        views = {}
        for name, table in self.tables_by_name.items():
            start = self._table_offsets[name].first_element
            views[name] = values[start : start + table.rows * table.width].view(table.rows, -1)
        return views

    def split_rowwise(self, values: Tensor) -> dict[str, Tensor]:
        """Return each table's [rows] view of `values`, which has one element per table row."""
        row_counts = [table.rows for table in self.tables_by_name.values()]
        return dict(zip(self.tables_by_name, values.split(row_counts), strict=True))

    def weights(self) -> dict[str, Tensor]:
        return self.split_elementwise(self.flat_weights)

    def forward(self, bags: Bags | ValidatedBags, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """Run the pooled lookup without gradients. To train, use `TableOptimizer.lookup`.

        Args:
            bags: The ids of F features for B examples. Pass them on the host: they are validated
                there, so bags on a device cause a synchronization.
            dtype: The output type of the Triton kernels. Other backends return that of the weights.

        Returns:
            The concatenated pooled embeddings, of shape [B, sum(embedding_dim)].

        Raises:
            UserError: If the offsets are malformed, or an id is out of range for its table.
        """
        return self._get_backend_class().compute_pooled(self, self.move_bags_to_device(bags), dtype)

    def validate_bags(self, bags: Bags) -> Bags:
        self._requested_backend.validate_batch_size(bags)
        return super().validate_bags(bags)

    def move_bags_to_device(self, bags: Bags | ValidatedBags) -> ValidatedBags:
        """Validate `bags`, and move them to the device and index type that the kernels read."""
        if isinstance(bags, ValidatedBags):
            return bags
        bags = self.validate_bags(bags)
        backend_class = self._get_backend_class()
        if self._packed and not backend_class.supports_packed_tables:
            raise UserError(
                "packed=True requires the numba backend (float32 on the CPU), "
                f"got the {backend_class.name} backend"
            )
        return backend_class.move_bags_to_device(self, bags)
