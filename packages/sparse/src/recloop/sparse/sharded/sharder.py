"""A TorchRec sharder that runs the Numba kernels on the CPU."""

import collections
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torchrec import DataType, EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor, PoolingType
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.embeddingbag import (
    EmbeddingBagCollectionSharder,
    ShardedEmbeddingBagCollection,
)
from torchrec.distributed.types import (
    Awaitable,
    LazyAwaitable,
    ParameterSharding,
    ShardingEnv,
    ShardingType,
)
from torchrec.optim.fused import FusedOptimizerModule

from recloop.core.errors import UserError
from recloop.core.observability.console import log_warning
from recloop.sparse.embeddings.tables import Pooling, Table
from recloop.sparse.sharded import compatibility
from recloop.sparse.sharded.compatibility import (
    BaseBatchedEmbeddingBag,
    CwPooledEmbeddingSharding,
    EmbeddingBagCollectionContext,
    EmbeddingFusedOptimizer,
    EmbeddingSharding,
    GroupedEmbeddingConfig,
    GroupedPooledEmbeddingsLookup,
    KJTList,
    RwPooledEmbeddingSharding,
    ShardedEmbeddingTable,
    SplitTableBatchedEmbeddingBagsCodegen,
    TwPooledEmbeddingSharding,
)
from recloop.sparse.sharded.tbe_adapter import NumbaTBE, find_unsupported_param

type TBEModule = NumbaTBE | SplitTableBatchedEmbeddingBagsCodegen

_SUPPORTED_SHARDINGS = (
    TwPooledEmbeddingSharding,
    RwPooledEmbeddingSharding,
    CwPooledEmbeddingSharding,
)
_ELEMENTWISE_OPTIMIZERS = ("exact_sgd", "exact_adagrad", "adam")


class _NumbaEmbeddingKernel(BaseBatchedEmbeddingBag, FusedOptimizerModule):
    """The counterpart of TorchRec's `BatchedFusedEmbeddingBag`, for one group of local shards."""

    def __init__(
        self,
        config: GroupedEmbeddingConfig,
        pg: ProcessGroup | None,
        device: torch.device | None,
        sharding_type: ShardingType | None,
    ) -> None:
        super().__init__(config, pg, device, sharding_type)
        # A row-wise shard sees only part of a bag, so the division follows the reduce-scatter.
        is_mean = config.pooling == PoolingType.MEAN and sharding_type != ShardingType.ROW_WISE
        pooling: Pooling = "mean" if is_mean else "sum"
        shards = config.embedding_tables
        shard_counts = collections.Counter[str]()
        feature_tables = []
        for shard in shards:
            # Column-wise shards have the name of their table, but must not share rows.
            unique_name = shard.name + "'" * shard_counts[shard.name]
            table = Table(unique_name, max(shard.local_rows, 1), shard.local_cols, pooling)
            feature_tables += [table] * shard.num_features()
            shard_counts[shard.name] += 1
        row_counts = [shard.local_rows for shard in shards]
        # TorchRec treats a table's column-wise shards as one parameter, so they must be adjacent.
        packed = len(shard_counts) < len(shards)
        self._tbe = NumbaTBE(feature_tables, row_counts, config.fused_params or {}, packed)
        self._fused_optimizer = EmbeddingFusedOptimizer(config, self._tbe, pg)

        parameters = compatibility.get_table_parameters(self)
        for shard, weight in zip(shards, self.split_embedding_weights(), strict=True):
            if shard.name in parameters:
                continue
            shape = (shard_counts[shard.name] * len(weight), shard.local_cols)
            stacked_shards = weight.as_strided(shape, (shard.local_cols, 1))
            parameter = nn.Parameter(stacked_shards, requires_grad=False)
            optimizer = EmbeddingFusedOptimizer(config, self._tbe, pg, shard.name, parameter)
            compatibility.set_in_backward_optimizer(parameter, optimizer)
            parameters[shard.name] = parameter

    @property
    def emb_module(self) -> NumbaTBE:
        return self._tbe

    @property
    def fused_optimizer(self) -> EmbeddingFusedOptimizer:
        return self._fused_optimizer

    def forward(self, features: KeyedJaggedTensor, **kwargs: object) -> Tensor:
        return self._tbe(features)

    def named_buffers(self, *args: object, **kwargs: object) -> Iterator[tuple[str, Tensor]]:
        return iter(())

    def named_parameters(
        self, prefix: str = "", *args: object, **kwargs: object
    ) -> Iterator[tuple[str, nn.Parameter]]:
        for name, parameter in compatibility.get_table_parameters(self).items():
            yield f"{prefix}.{name}.weight".removeprefix("."), parameter


def _find_unsupported_option(config: GroupedEmbeddingConfig) -> str | None:
    if config.is_weighted:
        return "is_weighted=True"
    if config.data_type != DataType.FP32:
        return f"data_type={config.data_type}"
    return find_unsupported_param(config.fused_params or {})


class _NumbaLookup(GroupedPooledEmbeddingsLookup):
    """Replaces FBGEMM's fused kernel in each table group that the Numba kernels support."""

    def _create_embedding_kernel(
        self,
        config: GroupedEmbeddingConfig,
        device: torch.device | None,
        pg: ProcessGroup | None,
        sharding_type: ShardingType | None,
        env: ShardingEnv | None,
    ) -> BaseBatchedEmbeddingBag:
        if config.compute_kernel == EmbeddingComputeKernel.FUSED:
            unsupported_option = _find_unsupported_option(config)
            if unsupported_option is None:
                return _NumbaEmbeddingKernel(config, pg, device, sharding_type)
            log_warning(
                f"the Numba kernels do not support {unsupported_option}; "
                f"falling back to FBGEMM for tables {config.table_names()}"
            )
        return super()._create_embedding_kernel(config, device, pg, sharding_type, env)


class ShardedBagCollection(ShardedEmbeddingBagCollection):
    """A sharded `EmbeddingBagCollection` with the Numba kernels and bounds checks.

    It also replaces TorchRec's mean pooling of row-wise tables, which divides other tables too.
    """

    def __init__(
        self, module: EmbeddingBagCollection, *args: object, use_numba: bool, **kwargs: object
    ) -> None:
        # The base constructor calls `_create_lookups`, which reads this.
        self.__dict__["_use_numba"] = use_numba
        super().__init__(module, *args, **kwargs)
        self._row_wise_features = []
        self._mean_feature_by_embedding: dict[str, str] = {}
        for sharding_info in self.sharding_type_to_sharding_infos.get("row_wise", ()):
            config = sharding_info.embedding_config
            names = zip(config.feature_names, config.embedding_names, strict=True)
            for feature_name, embedding_name in names:
                self._row_wise_features.append((feature_name, config))
                if config.pooling == PoolingType.MEAN:
                    self._mean_feature_by_embedding[embedding_name] = feature_name
        if self._mean_feature_by_embedding and module.is_weighted():
            raise UserError("is_weighted=True requires PoolingType.SUM, got PoolingType.MEAN")
        compatibility.disable_mean_pooling_callback(self)

    def _create_lookups(self) -> None:
        for sharding in compatibility.get_shardings(self):
            compatibility.get_lookups(self).append(self._create_sharding_lookup(sharding))

    def _create_sharding_lookup(self, sharding: EmbeddingSharding) -> GroupedPooledEmbeddingsLookup:
        device = compatibility.get_collection_device(self)
        is_cpu = device is None or device.type == "cpu"
        if not (self._use_numba and is_cpu and isinstance(sharding, _SUPPORTED_SHARDINGS)):
            return sharding.create_lookup()
        is_row_wise = isinstance(sharding, RwPooledEmbeddingSharding)
        sharding_type = ShardingType.ROW_WISE if is_row_wise else None
        return compatibility.create_grouped_lookup(_NumbaLookup, self, sharding, sharding_type)

    def input_dist(
        self, ctx: EmbeddingBagCollectionContext, features: KeyedJaggedTensor
    ) -> Awaitable[Awaitable[KJTList]]:
        features_by_name = features.to_dict() if self._row_wise_features else {}
        if features.device().type == "cpu":
            # The receiving rank cannot check these ids: bucketizing wraps them into range.
            for name, config in self._row_wise_features:
                _validate_ids(name, features_by_name[name].values(), config.num_embeddings)
        if self._mean_feature_by_embedding:
            mean_features = self._mean_feature_by_embedding.values()
            lengths = [features_by_name[name].lengths() for name in mean_features]
            # The last column is the divisor of all other embeddings.
            lengths.append(torch.ones_like(lengths[0]))
            ctx.divisor = torch.stack(lengths, dim=1).clamp(min=1).float()
        return super().input_dist(ctx, features)

    def _add_mean_pooling(
        self, ctx: EmbeddingBagCollectionContext, awaitable: LazyAwaitable[KeyedTensor]
    ) -> LazyAwaitable[KeyedTensor]:
        def divide_by_lengths(pooled: KeyedTensor) -> KeyedTensor:
            indices = {name: index for index, name in enumerate(self._mean_feature_by_embedding)}
            names = pooled.keys()
            embedding_dims = pooled.length_per_key()
            columns = ctx.divisor.split(1, dim=1)
            divisors = [
                columns[indices.get(name, -1)].expand(-1, embedding_dim)
                for name, embedding_dim in zip(names, embedding_dims, strict=True)
            ]
            return KeyedTensor(names, embedding_dims, pooled.values() / torch.cat(divisors, dim=1))

        if self._mean_feature_by_embedding:
            awaitable.callbacks.append(divide_by_lengths)
        return awaitable

    def output_dist(
        self, ctx: EmbeddingBagCollectionContext, output: list[Tensor]
    ) -> LazyAwaitable[KeyedTensor]:
        return self._add_mean_pooling(ctx, super().output_dist(ctx, output))

    def compute_and_output_dist(
        self, ctx: EmbeddingBagCollectionContext, ids: KJTList
    ) -> LazyAwaitable[KeyedTensor]:
        return self._add_mean_pooling(ctx, super().compute_and_output_dist(ctx, ids))

    def lookup_unpipelined(self, features: KeyedJaggedTensor) -> LazyAwaitable[KeyedTensor]:
        """Look up `features` without consuming a batch that is in flight in a train pipeline."""
        ctx = self.create_context()
        return self.compute_and_output_dist(ctx, compatibility.run_input_dist(self, ctx, features))

    def iter_tbe_modules(self) -> Iterator[tuple[list[ShardedEmbeddingTable], TBEModule]]:
        """Yield the shard configs and the TBE module of each table group on this rank."""
        for lookup in compatibility.get_lookups(self):
            for kernel in compatibility.get_embedding_kernels(lookup):
                yield kernel.config.embedding_tables, kernel.emb_module


def _validate_ids(feature_name: str, ids: Tensor, num_embeddings: int) -> None:
    if len(ids) and not 0 <= ids.min() <= ids.max() < num_embeddings:
        invalid_ids = ids[(ids < 0) | (ids >= num_embeddings)]
        raise UserError(
            f"feature {feature_name!r} has id {int(invalid_ids[0])}, "
            f"but its table has rows 0 to {num_embeddings - 1}"
        )


class Sharder(EmbeddingBagCollectionSharder):
    """A replacement for `EmbeddingBagCollectionSharder` that runs the Numba kernels on the CPU.

    It offers only the sharding types that do not change the result: table-wise, row-wise, and
    column-wise if the optimizer in `fused_params` is elementwise. A table group that the Numba
    kernels do not support falls back to FBGEMM, with a warning.

    Args:
        *args: Passed to `EmbeddingBagCollectionSharder`. The first is `fused_params`.
        use_numba: If False, FBGEMM runs all tables.
        **kwargs: Passed to `EmbeddingBagCollectionSharder`.
    """

    def __init__(self, *args: object, use_numba: bool = True, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._use_numba = use_numba

    def sharding_types(self, compute_device_type: str) -> list[str]:
        optimizer = getattr((self.fused_params or {}).get("optimizer"), "value", None)
        if optimizer in _ELEMENTWISE_OPTIMIZERS:
            return ["table_wise", "row_wise", "column_wise"]
        return ["table_wise", "row_wise"]

    def shard(
        self,
        module: EmbeddingBagCollection,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedBagCollection:
        return ShardedBagCollection(
            module,
            params,
            env,
            self.fused_params,
            device,
            self.qcomm_codecs_registry,
            module_fqn,
            compatibility.get_module_order(self),
            use_numba=self._use_numba,
        )

    @property
    def sharded_module_type(self) -> type[ShardedBagCollection]:
        return ShardedBagCollection
