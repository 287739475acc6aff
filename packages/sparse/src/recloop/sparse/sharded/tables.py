"""Embedding tables in `DistributedModelParallel`, with the state dict keys of local tables."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import DistributedModelParallel

from recloop.core import workers
from recloop.core.device.precision import use_deterministic_algorithms
from recloop.core.distributed.sharded_tensor import Shards
from recloop.sparse.batch.bags import Bags
from recloop.sparse.embeddings.backends.base import EmbeddingBackend
from recloop.sparse.embeddings.fused_update import MOMENT_NAMES, Hyperparameters, TableOptimizerType
from recloop.sparse.embeddings.sharding_settings import ShardingSettings
from recloop.sparse.embeddings.tables import PooledTables, Table, initialize_table
from recloop.sparse.sharded import compatibility, constraints
from recloop.sparse.sharded.planner import create_sharding_plan
from recloop.sparse.sharded.sharder import ShardedBagCollection, Sharder, TBEModule
from recloop.sparse.sharded.tbe_adapter import OPTIMIZER_TYPES
from recloop.sparse.sharded.warning_filters import suppress_torchrec_logs

_TORCHREC_OPTIMIZER_CLASSES = {
    "sgd": torchrec.optim.SGD,
    "adagrad": torchrec.optim.Adagrad,
    "rowwise_adagrad": torchrec.optim.RowWiseAdagrad,
    "adam": torchrec.optim.Adam,
}
_FBGEMM_OPTIMIZERS = {name: EmbOptimType(value) for value, name in OPTIMIZER_TYPES.items()}


@dataclasses.dataclass
class KeyedBags:
    """A rank's local batch of ids, padded with empty bags to the same size on all ranks.

    The padding is needed because TorchRec's variable-batch collectives do not run on Gloo.
    """

    features: KeyedJaggedTensor
    example_count: int
    """The local batch size before padding."""
    is_in_pipeline: bool = False
    """Whether a train pipeline has already started the input distribution of `features`."""


class _LookupModule(nn.Module):
    """The root module, from which the train pipeline traces how a batch reaches the collection."""

    def __init__(self, collection: EmbeddingBagCollection) -> None:
        super().__init__()
        self.collection = collection

    def forward(self, batch: KeyedBags) -> KeyedTensor:
        return self.collection(batch.features)


class _PermuteContext(Protocol):
    output_dims: list[int]
    inverse_permutation: list[int]


class _PermuteFeatures(torch.autograd.Function):
    """Permutes the column blocks of a matrix. Autograd would zero-fill a gradient per block."""

    @staticmethod
    def forward(
        ctx: _PermuteContext, pooled: Tensor, embedding_dims: list[int], permutation: list[int]
    ) -> Tensor:
        ctx.output_dims = [embedding_dims[index] for index in permutation]
        ctx.inverse_permutation = sorted(range(len(permutation)), key=permutation.__getitem__)
        blocks = pooled.split(embedding_dims, dim=1)
        return torch.cat([blocks[index] for index in permutation], dim=1)

    @staticmethod
    def backward(ctx: _PermuteContext, gradient: Tensor) -> tuple[Tensor, None, None]:
        blocks = gradient.split(ctx.output_dims, dim=1)
        return torch.cat([blocks[index] for index in ctx.inverse_permutation], dim=1), None, None


class ShardedTables(PooledTables):
    """Tables that are sharded over the current process group, and their `EmbeddingBackend`.

    Construction, lookup and update are collective: every rank calls them, with its local batch.

    Args:
        tables: The table of each feature.
        optimizer_type: The optimizer that is fused into the backward pass.
        settings: The sharding types, the kernels and the memory budget.
        device: This rank's device.
        global_batch_size: The number of examples per step on all ranks, for the planner.
        pooling_factors: The mean number of ids per bag of each feature, for the planner.
        eps: The optimizer's epsilon.
        seed: The seed of the initial weights, which equal those of `EmbeddingTables`.
        init_scale: The weights are initialized from U(-init_scale, init_scale).

    Raises:
        UserError: If the kernels do not support the tables, or no plan satisfies `settings`.
    """

    applies_decay = False
    increments_step_count = False
    parallel_module: DistributedModelParallel
    _collection: ShardedBagCollection

    def __init__(
        self,
        tables: Sequence[Table],
        optimizer_type: TableOptimizerType,
        settings: ShardingSettings,
        device: torch.device,
        *,
        global_batch_size: int,
        pooling_factors: Sequence[float],
        eps: float,
        seed: int,
        init_scale: float,
    ) -> None:
        super().__init__(tables)
        self.device = device
        if device.type == "cuda":
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._optimizer_type = optimizer_type
        self._use_numba = settings.kernels == "recloop" and device.type == "cpu"
        constraints.validate_kernels(settings.kernels, optimizer_type, device)
        if not self._use_numba:
            constraints.validate_fbgemm_dims(tables)
        constraints.validate_shared_pooling(tables)
        # A skipped step applies a zero gradient, with which Adam would still move the weights.
        self.supports_skip = optimizer_type != "adam"

        # TorchRec uses table names as attribute names, but a column name may be any string.
        self._aliases = {name: f"t{index}" for index, name in enumerate(self.tables_by_name)}
        self._feature_keys = [f"f{index}" for index in range(len(tables))]
        fused_params = {"optimizer": _FBGEMM_OPTIMIZERS[optimizer_type], "eps": eps}
        sharder = Sharder(fused_params, use_numba=self._use_numba)
        module = _LookupModule(self._create_collection())
        plan = create_sharding_plan(
            module,
            sharder,
            tables,
            aliases=self._aliases,
            global_batch_size=global_batch_size,
            pooling_factors=pooling_factors,
            optimizer_type=optimizer_type,
            settings=settings,
            device=device,
        )
        with suppress_torchrec_logs():
            parallel_module = DistributedModelParallel(
                module, device=self.device, plan=plan, sharders=[sharder], init_data_parallel=False
            )
        # Not registered as submodules, which would add their keys to the state dict.
        vars(self)["parallel_module"] = parallel_module
        vars(self)["_collection"] = parallel_module.module.collection
        for name, weight in self.weights().items():
            initialize_table(self.tables_by_name[name], weight, seed, init_scale)

    def _create_collection(self) -> EmbeddingBagCollection:
        configs = []
        for name, table in self.tables_by_name.items():
            feature_names = [
                key
                for key, feature_table in zip(self._feature_keys, self.tables, strict=True)
                if feature_table.name == name
            ]
            config = torchrec.EmbeddingBagConfig(
                num_embeddings=table.rows,
                embedding_dim=table.width,
                name=self._aliases[name],
                feature_names=feature_names,
                pooling=torchrec.PoolingType[table.pooling.upper()],
                init_fn=lambda weight: weight,
            )
            configs.append(config)
        collection = EmbeddingBagCollection(configs, device=torch.device("meta"))
        optimizer_class = _TORCHREC_OPTIMIZER_CLASSES[self._optimizer_type]
        for weight in collection.parameters():
            compatibility.set_planned_optimizer(weight, optimizer_class)
        return collection

    def to_keyed_bags(self, bags: Bags, global_batch_size: int | None = None) -> KeyedBags:
        """Convert a local batch to a `KeyedJaggedTensor` of the same stride on all ranks.

        Args:
            bags: This rank's ids.
            global_batch_size: The size of the batch that `workers.share` split. Without it, the
                ranks all-gather their local batch sizes.
        """
        if not self._use_numba:
            bags = self.validate_bags(bags)  # FBGEMM would map an out-of-range id to row 0
        feature_count = len(self._feature_keys)
        example_count = (len(bags.offsets) - 1) // feature_count
        lengths = bags.offsets.diff().int().view(feature_count, example_count)
        if global_batch_size is None:
            padded_size = max(workers.gather(example_count))
        else:
            padded_size = math.ceil(global_batch_size / workers.get_world_size())
        if padded_size > example_count:
            lengths = nn.functional.pad(lengths, (0, padded_size - example_count))
        features = KeyedJaggedTensor(
            self._feature_keys,
            bags.ids,
            lengths=lengths.view(-1),
            stride=padded_size,
            length_per_key=lengths.sum(dim=1).tolist(),
        )
        return KeyedBags(features, example_count)

    def forward(self, bags: Bags | KeyedBags) -> Tensor:
        """Return the pooled embeddings of the local batch, of shape [B, sum(embedding_dim)]."""
        if not isinstance(bags, KeyedBags):
            bags = self.to_keyed_bags(bags)
        if bags.is_in_pipeline:
            bags.is_in_pipeline = False
            pooled = self.parallel_module(bags).wait()
        else:
            pooled = self._collection.lookup_unpipelined(bags.features.to(self.device)).wait()
        # TorchRec orders the output by table, not by feature.
        indices = {key: index for index, key in enumerate(pooled.keys())}
        permutation = [indices[key] for key in self._feature_keys]
        padded = _PermuteFeatures.apply(pooled.values(), pooled.length_per_key(), permutation)
        return padded[: bags.example_count]

    def create_backend(
        self, optimizer_type: TableOptimizerType
    ) -> EmbeddingBackend[Bags | KeyedBags, Tensor]:
        """Return `self`: TorchRec allocated the state of the constructor's `optimizer_type`."""
        return self

    def lookup_pooled(
        self,
        bags: Bags | KeyedBags,
        step_count: int | Tensor,
        hyperparameters: Hyperparameters,
        decay: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Implement `EmbeddingBackend`. The context is the output with its autograd graph."""
        for _, tbe in self._collection.iter_tbe_modules():
            tbe.set_learning_rate(float(hyperparameters.lr))
            if self._optimizer_type == "adam":
                self._set_adam_step(tbe, int(step_count), hyperparameters)
        pooled = self(bags)
        return pooled.detach(), pooled

    def _set_adam_step(
        self, tbe: TBEModule, step_count: int, hyperparameters: Hyperparameters
    ) -> None:
        tbe.set_optimizer_step(step_count)
        if self._use_numba:
            return
        compatibility.set_fbgemm_iteration(tbe, step_count)
        # FBGEMM adds eps after the bias correction, and SparseAdam before it.
        bias_correction = math.sqrt(1 - hyperparameters.betas[1] ** (step_count + 1))
        tbe.update_hyper_parameters({"eps": hyperparameters.eps / bias_correction})

    def apply_gradient(
        self,
        context: Tensor,
        pooled_gradient: Tensor,
        step_count: int | Tensor,
        hyperparameters: Hyperparameters,
        skip: Tensor | None = None,
    ) -> None:
        """Implement `EmbeddingBackend`, with the hyperparameters that `lookup_pooled` set."""
        if skip is not None:
            pooled_gradient = torch.where(skip == 0, pooled_gradient, 0.0)
        with contextlib.ExitStack() as stack:
            # The loss is already a mean over the global batch.
            stack.enter_context(compatibility.disable_gradient_division())
            if pooled_gradient.is_cuda:
                # FBGEMM otherwise uses atomic additions for rows with over 1,024 lookups.
                stack.enter_context(use_deterministic_algorithms())
            context.backward(pooled_gradient)

    def _collect_shards(
        self, get_views: Callable[[TBEModule], list[Tensor]], ndim: int
    ) -> dict[str, Shards]:
        """Group the local views by table. `ndim` is 1 for a tensor with one value per row."""
        shards_by_alias = {}
        for name, table in self.tables_by_name.items():
            shape = torch.Size((table.rows, table.width)[:ndim])
            shards_by_alias[self._aliases[name]] = Shards(shape, torch.float32, {})
        for shard_configs, tbe in self._collection.iter_tbe_modules():
            for config, view in zip(shard_configs, get_views(tbe), strict=True):
                if len(view):
                    offsets = tuple(config.local_metadata.shard_offsets[:ndim])
                    shards_by_alias[config.name].parts[offsets] = view
        return {name: shards_by_alias[alias] for name, alias in self._aliases.items()}

    def weights(self) -> dict[str, Shards]:
        return self._collect_shards(lambda tbe: tbe.split_embedding_weights(), ndim=2)

    def get_optimizer_state(self) -> dict[str, dict[str, Shards]]:
        """Implement `EmbeddingBackend`."""

        def get_moment_views(moment_index: int, tbe: TBEModule) -> list[Tensor]:
            return [list(state.values())[moment_index] for state in tbe.get_optimizer_state()]

        ndim = 1 if self._optimizer_type == "rowwise_adagrad" else 2
        return {
            name: self._collect_shards(functools.partial(get_moment_views, index), ndim)
            for index, name in enumerate(MOMENT_NAMES[self._optimizer_type])
        }
