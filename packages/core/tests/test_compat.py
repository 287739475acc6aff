"""The behavior that `recloop.core` requires of private PyTorch and torchmetrics names."""

import importlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import CatMetric

from recloop.core import compat
from recloop.core.checkpoint.dcp_io import write_tensors


@pytest.mark.parametrize(("module", "name"), sorted(compat.PRIVATE_METADATA_GLOBALS))
def test_private_metadata_global_exists(module, name):
    assert hasattr(importlib.import_module(module), name)


def test_pytree_nested_containers_round_trip():
    leaves, tree_spec = compat.pytree.tree_flatten({"a": [1, (2, "b")]})
    assert leaves == [1, 2, "b"]
    assert tree_spec.unflatten(leaves) == {"a": [1, (2, "b")]}
    assert compat.pytree.tree_map_only(int, str, [1, 2.0]) == ["1", 2.0]


def test_compute_l1_norms_propagates_non_finite_values():
    norms = compat.compute_l1_norms([torch.tensor([1.0, -2.0]), torch.tensor([0.0, torch.nan])])
    assert norms[0] == 3
    assert norms[1].isnan()


def test_get_sparse_values_returns_mutable_view():
    tensor = torch.eye(2).to_sparse(1)
    compat.get_sparse_values(tensor).mul_(3)
    assert tensor.to_dense().equal(3 * torch.eye(2))


def test_get_compiled_source_module_returns_wrapped_module():
    module = nn.Linear(1, 1)
    assert compat.get_compiled_source_module(torch.compile(module, backend="eager")) is module
    assert compat.get_compiled_source_module(module) is None


@pytest.mark.parametrize(("flag", "expected_weight"), [(0.0, 0.5), (1.0, 1.0)])
def test_set_found_inf_controls_fused_update(flag, expected_weight):
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    assert not compat.supports_found_inf(torch.optim.SGD([weight]))
    optimizer = torch.optim.SGD([weight], 0.5, fused=True)
    assert compat.supports_found_inf(optimizer)
    compat.set_found_inf(optimizer, torch.tensor(flag))
    optimizer.step()
    assert weight.item() == expected_weight


def test_get_sampler_iterator_advances_loader():
    iterator = iter(DataLoader([10, 11, 12, 13], batch_size=2))
    assert next(compat.get_sampler_iterator(iterator)) == [0, 1]
    assert next(iterator).tolist() == [12, 13]


def test_get_storage_file_offset_locates_tensor_data(tmp_path):
    tensors = {"first": torch.zeros(3), "second": torch.arange(5.0)}
    write_tensors(tmp_path, tensors)
    reader = dcp.FileSystemReader(tmp_path)
    for index, storage_info in reader.read_metadata().storage_data.items():
        expected = tensors[index.fqn].numpy().tobytes()
        with (tmp_path / storage_info.relative_path).open("rb") as file:
            archive = compat.open_file_slice(reader, file, storage_info)
            meta_tensor = torch.load(archive, "meta", weights_only=True)
            file.seek(storage_info.offset + compat.get_storage_file_offset(meta_tensor))
            assert file.read(len(expected)) == expected


def test_get_metric_state_names_lists_registered_states():
    assert compat.get_metric_state_names(CatMetric()) == ["value"]
