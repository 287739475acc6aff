"""The Numba kernels behind the interface of FBGEMM's table-batched embedding (TBE) module."""

from collections.abc import Mapping, Sequence
from typing import Protocol, SupportsFloat, cast

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from recloop.core.errors import UserError
from recloop.sparse.batch.bags import Bags
from recloop.sparse.embeddings.backends.numba_backend import NumbaBackend
from recloop.sparse.embeddings.fused_update import Hyperparameters, TableOptimizerType
from recloop.sparse.embeddings.tables import EmbeddingTables, Table

type FusedParams = Mapping[str, object]
"""TorchRec's `fused_params`: the keyword arguments of FBGEMM's TBE module."""

OPTIMIZER_TYPES: dict[str, TableOptimizerType] = {
    "exact_sgd": "sgd",
    "exact_adagrad": "adagrad",
    "exact_row_wise_adagrad": "rowwise_adagrad",
    "adam": "adam",
}
"""The supported optimizers, by the value of FBGEMM's `EmbOptimType`."""

_FBGEMM_DEFAULTS = {"learning_rate": 0.01, "eps": 1e-8, "beta1": 0.9, "beta2": 0.999}
_FBGEMM_MOMENT_NAMES = {"sum": "sum", "mean": "exp_avg", "square": "exp_avg_sq"}
_IGNORED_PARAMS = ("stochastic_rounding", "bounds_check_mode", "cache_precision")


def _get_optimizer_type(fused_params: FusedParams) -> TableOptimizerType | None:
    return OPTIMIZER_TYPES.get(getattr(fused_params.get("optimizer"), "value", "exact_sgd"))


def find_unsupported_param(fused_params: FusedParams) -> str | None:
    """Return `name=value` for the first entry that the Numba kernels do not support, if any."""
    if _get_optimizer_type(fused_params) is None:
        return f"optimizer={fused_params['optimizer']}"
    for name in sorted(fused_params.keys() - {"optimizer", *_FBGEMM_DEFAULTS, *_IGNORED_PARAMS}):
        if fused_params[name]:
            return f"{name}={fused_params[name]}"
    return None


class _LookupContext(Protocol):
    tbe: "NumbaTBE"
    bags: Bags


class _FusedLookup(torch.autograd.Function):
    """A pooled lookup whose backward pass updates the tables."""

    @staticmethod
    def forward(ctx: _LookupContext, tbe: "NumbaTBE", bags: Bags, grad_anchor: Tensor) -> Tensor:
        ctx.tbe = tbe
        ctx.bags = bags
        return tbe.tables(bags)

    @staticmethod
    def backward(ctx: _LookupContext, pooled_gradient: Tensor) -> tuple[None, None, None]:
        ctx.tbe.apply_gradient(ctx.bags, pooled_gradient)
        return None, None, None


class NumbaTBE(nn.Module):
    """The methods of `SplitTableBatchedEmbeddingBagsCodegen` that TorchRec calls.

    Args:
        feature_tables: The local shard that each feature reads. An empty shard has one dummy row.
        row_counts: The actual number of rows in each distinct shard, which may be 0.
        fused_params: The optimizer and its hyperparameters. All entries must be supported.
        packed: Store the shards without alignment padding.
    """

    def __init__(
        self,
        feature_tables: Sequence[Table],
        row_counts: Sequence[int],
        fused_params: FusedParams,
        packed: bool,
    ) -> None:
        super().__init__()
        optimizer_type = _get_optimizer_type(fused_params)
        assert optimizer_type is not None
        self.tables = EmbeddingTables(feature_tables, init_scale=0, packed=packed)
        self._backend = NumbaBackend(self.tables, optimizer_type)
        self._row_counts = list(row_counts)
        self._hyperparameters = {
            name: cast(SupportsFloat, fused_params.get(name, default))
            for name, default in _FBGEMM_DEFAULTS.items()
        }
        self._step_count = 0
        # Autograd calls `backward` only if an input requires gradients.
        self._grad_anchor = torch.zeros(0, requires_grad=True)

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        if features.variable_stride_per_key():
            raise UserError(
                "the Numba kernels require the same batch size for all features, "
                f"got stride_per_key={features.stride_per_key()}"
            )
        bags = Bags.from_lengths(features.values(), features.lengths())
        return _FusedLookup.apply(self, bags, self._grad_anchor)

    def apply_gradient(self, bags: Bags, pooled_gradient: Tensor) -> None:
        lr, eps, beta1, beta2 = (float(self._hyperparameters[name]) for name in _FBGEMM_DEFAULTS)
        hyperparameters = Hyperparameters(lr, eps, (beta1, beta2))
        self._backend.apply_gradient(bags, pooled_gradient, self._step_count, hyperparameters)
        self._step_count += 1

    def _drop_dummy_rows(self, views: Mapping[str, Tensor]) -> list[Tensor]:
        return [
            view[:row_count]
            for view, row_count in zip(views.values(), self._row_counts, strict=True)
        ]

    def split_embedding_weights(self) -> list[Tensor]:
        return self._drop_dummy_rows(self.tables.weights())

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        moments = {
            _FBGEMM_MOMENT_NAMES[name]: self._drop_dummy_rows(views)
            for name, views in self._backend.get_optimizer_state().items()
        }
        return [
            {name: views[shard_index] for name, views in moments.items()}
            for shard_index in range(len(self._row_counts))
        ]

    def get_learning_rate(self) -> SupportsFloat:
        return self._hyperparameters["learning_rate"]

    def set_learning_rate(self, lr: float) -> None:
        self._hyperparameters["learning_rate"] = lr

    def update_hyper_parameters(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._hyperparameters["learning_rate" if name == "lr" else name] = value

    def set_optimizer_step(self, step: int) -> None:
        self._step_count = step
