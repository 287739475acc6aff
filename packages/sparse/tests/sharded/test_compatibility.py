"""The contract with the private names of TorchRec and FBGEMM. Run it first after an upgrade."""

import inspect

import pytest
import torch

pytest.importorskip("torchrec")

import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel, comm_ops
from torchrec.distributed.embeddingbag import (
    EmbeddingBagCollectionSharder,
    ShardedEmbeddingBagCollection,
)
from torchrec.distributed.train_pipeline import SparseDataDistUtil, StagedTrainPipeline
from torchrec.optim.keyed import KeyedOptimizerWrapper, OptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recloop.core.launchers.dispatch import group_of_one
from recloop.sparse.sharded import compatibility


@pytest.fixture(scope="module")
def model():
    """A fused table under TorchRec's own sharder, so that recloop has set no attribute."""
    config = torchrec.EmbeddingBagConfig(8, 4, "table", feature_names=["feature"])
    collection = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    sharder = EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.EXACT_SGD})
    sharder.sharding_types = lambda compute_device_type: ["table_wise"]
    with group_of_one():
        yield DistributedModelParallel(torch.nn.Sequential(collection), sharders=[sharder])


@pytest.mark.parametrize(
    ("owner", "method_name", "expected_parameters"),
    [
        (ShardedEmbeddingBagCollection, "_create_lookups", ["self"]),
        (
            compatibility.GroupedPooledEmbeddingsLookup,
            "_create_embedding_kernel",
            ["self", "config", "device", "pg", "sharding_type", "env"],
        ),
    ],
)
def test_overridden_private_method_has_expected_signature(owner, method_name, expected_parameters):
    assert list(inspect.signature(getattr(owner, method_name)).parameters) == expected_parameters


def test_collection_accessors_reach_kernel_and_parameters(model):
    collection = model.module[0]
    assert compatibility.get_collection_device(collection).type == "cpu"
    (sharding,) = compatibility.get_shardings(collection)
    (lookup,) = compatibility.get_lookups(collection)
    recreated_lookup = compatibility.create_grouped_lookup(type(lookup), collection, sharding, None)
    for module in (lookup, recreated_lookup):
        (kernel,) = compatibility.get_embedding_kernels(module)
        assert list(compatibility.get_table_parameters(kernel)) == ["table"]
    compatibility.set_fbgemm_iteration(kernel.emb_module, 3)
    assert kernel.emb_module.iter_cpu.item() == 3
    assert all(map(compatibility.has_in_backward_optimizer, model.parameters()))


def test_run_input_dist_on_one_rank_returns_all_ids(model):
    collection = model.module[0]
    features = torchrec.KeyedJaggedTensor(
        ["feature"], torch.tensor([1, 2]), lengths=torch.tensor([1, 1])
    )
    (local_features,) = compatibility.run_input_dist(
        collection, collection.create_context(), features
    )
    assert local_features.values().tolist() == [1, 2]


def test_assigned_private_attributes_are_defined_by_torchrec(model):
    """An assignment to a renamed attribute would not raise."""
    stream = torch.Stream(device="cpu")
    input_dist = SparseDataDistUtil(model, stream)
    assert "_has_mean_pooling_callback" in vars(model.module[0])
    assert {"data_dist_stream", "_stream_context", "_contexts"} <= vars(input_dist).keys()
    assert "_stream_context" in vars(StagedTrainPipeline([], compute_stream=stream))
    assert "_optimizer_classes" in inspect.getsource(torchrec.distributed.planner.shard_estimators)


def test_optimizer_accessors_match_torchrec():
    parameter = torch.nn.Parameter(torch.zeros(1))
    optimizer = KeyedOptimizerWrapper({"weight": parameter}, torch.optim.SGD)
    assert compatibility.get_wrapped_optimizer(OptimizerWrapper(optimizer)) is optimizer
    compatibility.set_in_backward_optimizer(parameter, optimizer)
    assert not list(in_backward_optimizer_filter([("weight", parameter)]))


def test_get_module_order_returns_constructor_argument():
    sharder = EmbeddingBagCollectionSharder(sharded_module_order_overwrite=["table_wise"])
    assert compatibility.get_module_order(sharder) == ["table_wise"]


def test_disable_gradient_division_restores_setting():
    assert comm_ops.get_gradient_division()
    with compatibility.disable_gradient_division():
        assert not comm_ops.get_gradient_division()
    assert comm_ops.get_gradient_division()
