"""Batches, random numbers and AUC computed on a device, against their host implementations."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from device_jobs import interpreted
from recloop.core import UserError
from recloop.sparse import Batches, ClickMetrics, EmbeddingTables, Table
from recloop.sparse.data.encoded_dataset import Store
from recloop.sparse.data.features.encoders import Lookup
from recloop.sparse.embeddings.l2_penalty import L2PenaltyTransform
from recloop.sparse.kernels.cpu import counter_rng as cpu_rng
from recloop.sparse.kernels.triton import counter_rng
from recloop.sparse.loaders import device_batches
from recloop.sparse.loaders.device_batches import DeviceBatches
from recloop.sparse.metrics.exact_auc import compute_auc

DEVICES = [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]


def create_store(row_count, single_count, list_count, max_length, device):
    """The first list shares the first one-hot feature's table."""
    rng = np.random.default_rng(0)
    names = [*"ab"[:single_count], *"ac"[:list_count]]
    lookups = [Lookup(name, name, 7 + ord(name) % 5) for name in names]
    single = [
        rng.integers(0, lookup.rows, row_count, np.int32) for lookup in lookups[:single_count]
    ]
    lists = []
    for lookup in lookups[single_count:]:
        lengths = rng.integers(0, max_length + 1, row_count)
        lists.append((lengths, rng.integers(0, lookup.rows, lengths.sum(), np.int32)))
    labels = np.arange(row_count, dtype=np.float32)
    store = Store.from_columns(
        labels, rng.random((row_count, list_count), np.float32), single, lists
    )
    if single_count == 1:
        store = dataclasses.replace(store, weights=labels / 2, groups=labels.astype(np.int64))
    tables = [Table(lookup.table, lookup.rows, 4) for lookup in lookups]
    module = EmbeddingTables(tables, use_kernels="triton", device=device) if tables else None
    return store, lookups, module


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_resident", [True, False])
@settings(max_examples=25, phases=[Phase.generate])
@given(
    st.sampled_from([1, 31, 200]),
    st.sampled_from([7, 50, 256]),
    st.tuples(st.integers(0, 2), st.integers(0, 2), st.sampled_from([3, 1, 0])),
    st.sampled_from([(None, None), (1, None), (2, 40)]),
)
def test_device_batches_equal_host_batches_across_a_resume(
    device, is_resident, row_count, batch_size, features, shuffle
):
    store, lookups, tables = create_store(row_count, *features, device)
    options = {"seed": shuffle[0], "window": shuffle[1]}
    finish = {"finish": L2PenaltyTransform(store, lookups, 3.0)} if lookups else {}
    host = Batches(store, batch_size, **options, **finish)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_batches, "_MAX_BATCHES_PER_BLOCK", 6)
        if not is_resident:
            patch.setattr(device_batches, "get_free_bytes", lambda device: 0)
        first, resumed = (
            DeviceBatches(store, batch_size, tables, torch.device(device), l2_penalty=3, **options)
            for _ in range(2)
        )
    first.set_epoch(1), host.set_epoch(1)
    batches = list(itertools.islice(first, 1))
    resumed.load_state_dict(first.state_dict())
    batches += resumed
    for packed, expected in zip(batches, host, strict=True):
        actual = packed.to(torch.device(device))
        torch.testing.assert_close(actual.get_tensors(), expected.get_tensors(), check_device=False)
        assert actual.bags.offsets.tolist() == expected.bags.offsets.tolist()
        assert actual.bags.ids[: len(expected.bags.ids)].tolist() == expected.bags.ids.tolist()
    assert resumed.state_dict() == host.state_dict()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_resident", [True, False])
@pytest.mark.parametrize(
    ("array", "value"), [("single", -1), ("single", 11), ("list_ids", 11), ("list_ends", 10**6)]
)
def test_device_batches_reject_a_corrupt_store(monkeypatch, device, is_resident, array, value):
    store, _, tables = create_store(20, 2, 2, 3, device)
    getattr(store, array).reshape(-1)[5] = value
    if not is_resident:
        monkeypatch.setattr(device_batches, "get_free_bytes", lambda device: 0)
    with pytest.raises(UserError, match="store is corrupt"):
        list(DeviceBatches(store, 8, tables, torch.device(device)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("key", [0, 12345, 2**63 + 5, 2**64 - 1])
def test_counter_rng_equals_the_cpu_kernels(device, key):
    key = np.uint64(key)
    for size in (0, 1, 4, 5, 1500, 2**33 + 1):
        indices = np.append(np.arange(min(size, 1500)), [size, size + 9])
        actual = counter_rng.permute_indices(torch.tensor(indices, device=device), size, key)
        assert actual.tolist() == cpu_rng.permute_indices(indices, size, key).tolist()
    expected = np.empty((70, 19), np.float32)
    cpu_rng.fill_uniform(expected, key, 0.01, 0, 19)
    counter_rng.fill_uniform(actual := torch.empty(70, 19, device=device), key, 0.01)
    assert actual.cpu().equal(torch.from_numpy(expected))


@settings(max_examples=60)
@given(st.integers(1, 80), st.integers(1, 30), st.sampled_from([None, 1, 9]), st.integers(0, 99))
def test_compute_auc_matches_scikit_learn(row_count, score_count, group_count, seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(0, score_count, row_count).astype(np.float32)
    labels = rng.integers(0, 2, row_count)
    weights = (rng.random(row_count) * rng.integers(0, 4, row_count)).astype(np.float32)
    groups = rng.integers(0, group_count or 1, row_count)
    in_groups = [(groups == group) & (weights > 0) for group in np.unique(groups)]
    in_groups = [rows for rows in in_groups if len(set(labels[rows])) == 2]
    aucs = [roc_auc_score(labels[i], scores[i], sample_weight=weights[i]) for i in in_groups]
    expected = np.average(aucs, weights=[weights[i].sum() for i in in_groups]) if aucs else None
    columns = map(torch.from_numpy, (scores, labels, weights))
    actual = compute_auc(*columns, torch.from_numpy(groups) if group_count else None)
    assert actual == pytest.approx(expected, abs=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("free_bytes", [1 << 40, 1 << 20])
def test_metrics_on_gpu_equal_those_on_cpu(monkeypatch, free_bytes):
    pytest.importorskip("duckdb")
    monkeypatch.setattr(
        "recloop.sparse.metrics.exact_auc.get_free_bytes", lambda device: free_bytes
    )
    torch.manual_seed(0)
    logits = torch.randn(50_000, 2).round(decimals=2)
    columns = (
        logits,
        logits.sigmoid().bernoulli(),
        torch.rand(50_000),
        torch.randint(900, (50_000,)),
    )
    results = []
    for device in ("cuda", "cpu"):
        metrics = ClickMetrics(["click", "buy"]).to(device)
        for batch in zip(*(column.to(device).split(3000) for column in columns), strict=True):
            metrics.update(*batch)
        results.append(metrics.compute())
    assert results[0] == pytest.approx(results[1], rel=1e-9)
