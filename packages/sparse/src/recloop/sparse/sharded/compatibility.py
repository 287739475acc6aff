"""The private and undocumented names of TorchRec and FBGEMM that this subpackage uses.

The extra `torchrec` bounds the version, and `tests/sharded/test_compatibility.py` checks the names.
Two private methods are overridden, and so appear in `sharder.py` instead:
`ShardedEmbeddingBagCollection._create_lookups` and
`GroupedPooledEmbeddingsLookup._create_embedding_kernel`.
"""

import contextlib
from collections.abc import Iterator

import fbgemm_gpu
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed import comm_ops
from torchrec.distributed.batched_embedding_kernel import (
    BaseBatchedEmbeddingBag,
    EmbeddingFusedOptimizer,
)
from torchrec.distributed.embedding_lookup import GroupedPooledEmbeddingsLookup
from torchrec.distributed.embedding_sharding import EmbeddingSharding, FusedKJTListSplitsAwaitable
from torchrec.distributed.embedding_types import (
    GroupedEmbeddingConfig,
    KJTList,
    ShardedEmbeddingTable,
)
from torchrec.distributed.embeddingbag import (
    EmbeddingBagCollectionContext,
    EmbeddingBagCollectionSharder,
    ShardedEmbeddingBagCollection,
)
from torchrec.distributed.sharding.cw_sharding import CwPooledEmbeddingSharding
from torchrec.distributed.sharding.rw_sharding import RwPooledEmbeddingSharding
from torchrec.distributed.sharding.tw_sharding import TwPooledEmbeddingSharding
from torchrec.distributed.train_pipeline import SparseDataDistUtil, StagedTrainPipeline
from torchrec.distributed.train_pipeline.pipeline_stage import PipelineStage
from torchrec.distributed.types import ShardingType
from torchrec.optim.keyed import KeyedOptimizer, OptimizerWrapper

__all__ = [
    "BaseBatchedEmbeddingBag",
    "CwPooledEmbeddingSharding",
    "EmbeddingBagCollectionContext",
    "EmbeddingFusedOptimizer",
    "EmbeddingSharding",
    "GroupedEmbeddingConfig",
    "GroupedPooledEmbeddingsLookup",
    "KJTList",
    "PipelineStage",
    "RwPooledEmbeddingSharding",
    "ShardedEmbeddingTable",
    "ShardedTensor",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "TwPooledEmbeddingSharding",
]  # re-exported classes

IS_FBGEMM_CUDA_BUILD: bool = fbgemm_gpu.__variant__ == "cuda"


def set_fbgemm_iteration(tbe: SplitTableBatchedEmbeddingBagsCodegen, step_count: int) -> None:
    """Set the counter of Adam's bias correction, which FBGEMM also increments in evaluation."""
    tbe.iter_cpu.fill_(step_count)


def set_planned_optimizer(weight: Tensor, optimizer_class: type[torch.optim.Optimizer]) -> None:
    """Set the optimizer from which the planner estimates the state size of a table."""
    vars(weight)["_optimizer_classes"] = [optimizer_class]


def set_in_backward_optimizer(parameter: Tensor, optimizer: EmbeddingFusedOptimizer) -> None:
    """Mark `parameter` as fused, so that `in_backward_optimizer_filter` excludes it."""
    vars(parameter)["_in_backward_optimizers"] = [optimizer]


def has_in_backward_optimizer(parameter: Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def get_wrapped_optimizer(wrapper: OptimizerWrapper) -> KeyedOptimizer:
    return wrapper._optimizer


def get_table_parameters(kernel: BaseBatchedEmbeddingBag) -> dict[str, nn.Parameter]:
    """Return the mutable mapping from table name to parameter."""
    return kernel._param_per_table


def get_module_order(sharder: EmbeddingBagCollectionSharder) -> list[str] | None:
    """Return the `sharded_module_order_overwrite` argument of `sharder`."""
    return sharder._sharded_module_order_overwrite


def get_collection_device(collection: ShardedEmbeddingBagCollection) -> torch.device | None:
    return collection._device


def get_shardings(collection: ShardedEmbeddingBagCollection) -> list[EmbeddingSharding]:
    """Return one sharding for each sharding type in the plan of `collection`."""
    return collection._embedding_shardings


def get_lookups(collection: ShardedEmbeddingBagCollection) -> list[GroupedPooledEmbeddingsLookup]:
    """Return the mutable list that holds the lookup module of each sharding."""
    return collection._lookups


def get_embedding_kernels(lookup: GroupedPooledEmbeddingsLookup) -> list[BaseBatchedEmbeddingBag]:
    return list(lookup._emb_modules)


def create_grouped_lookup(
    lookup_class: type[GroupedPooledEmbeddingsLookup],
    collection: ShardedEmbeddingBagCollection,
    sharding: EmbeddingSharding,
    sharding_type: ShardingType | None,
) -> GroupedPooledEmbeddingsLookup:
    """Return the equivalent of `sharding.create_lookup()`, as an instance of `lookup_class`."""
    return lookup_class(
        sharding._grouped_embedding_configs,
        collection._device,
        sharding._pg,
        sharding_type=sharding_type,
        env=collection._env,
    )


def disable_mean_pooling_callback(collection: ShardedEmbeddingBagCollection) -> None:
    """Stop TorchRec from dividing the pooled output by the bag lengths."""
    collection._has_mean_pooling_callback = False


def run_input_dist(
    collection: ShardedEmbeddingBagCollection,
    ctx: EmbeddingBagCollectionContext,
    features: KeyedJaggedTensor,
) -> KJTList:
    """Run both all-to-all phases of the input distribution, and return this rank's ids."""
    splits_request = collection.input_dist(ctx, features)
    process_group = collection._env.process_group
    (ids_request,) = FusedKJTListSplitsAwaitable([splits_request], [ctx], process_group).wait()
    return ids_request.wait()


@contextlib.contextmanager
def disable_gradient_division() -> Iterator[None]:
    """Stop the backward collectives from dividing gradients by the world size."""
    was_enabled = comm_ops.get_gradient_division()
    comm_ops.set_gradient_division(False)
    try:
        yield
    finally:
        comm_ops.set_gradient_division(was_enabled)


def disable_streams(pipeline: StagedTrainPipeline, input_dist: SparseDataDistUtil) -> None:
    """Run the stages sequentially. TorchRec would treat CPU streams as CUDA streams."""
    input_dist.data_dist_stream = None
    input_dist._stream_context = contextlib.nullcontext
    pipeline._stream_context = contextlib.nullcontext


def drain_input_dist(input_dist: SparseDataDistUtil) -> None:
    """Wait for the collectives of all batches in flight."""
    input_dist.wait_sparse_data_dist()
    for context in input_dist._contexts:
        for request in context.input_dist_tensors_requests.values():
            request.wait()
