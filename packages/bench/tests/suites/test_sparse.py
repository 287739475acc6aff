"""The GPU method of `recbench run sparse`, on the CPU and without `torch.compile`."""

import dataclasses
import itertools
import math

import pytest
import torch

from recloop.bench import measure
from recloop.bench.cli.run import sparse
from recloop.bench.suites.sparse import baselines, suite
from recloop.bench.suites.sparse.compiled_baseline import CompiledPyTorch
from recloop.bench.suites.sparse.workloads import LARGE_WORKLOADS, WORKLOADS, cycle_shuffled
from recloop.sparse.training.ranking_task import get_default_precision


def make_small_workload(name, **overrides):
    workload = (WORKLOADS | LARGE_WORKLOADS)[name].limit_rows(50)
    sizes = {"batch_size": 32, "width": 8, "bottom": (16,), "top": (16,)}
    return dataclasses.replace(workload, **sizes, rank=min(workload.rank, 4), **overrides)


@pytest.fixture
def gpu_method(monkeypatch):
    monkeypatch.setattr(suite, "_uses_gpu_method", lambda device: True)
    monkeypatch.setattr(suite, "fbgemm_runs_on_cuda", lambda: False)


@pytest.mark.parametrize("name", ["kaggle", "multi-hot", "mlperf"])
def test_compiled_baseline_matches_eager_pytorch(name):
    workload = make_small_workload(name, learning_rate=0.02)
    batches = workload.generate_batches(10)
    eager = baselines.EagerPyTorch(workload)
    compiled = CompiledPyTorch(workload, warm_up_batch=batches[0])
    assert not any(accumulator.any() for accumulator in compiled.get_accumulators())
    losses = []
    for model in (eager, compiled):
        suite.initialize_weights(workload, model.weights())
        for accumulator in model.get_accumulators():
            accumulator.fill_(0.1)  # from zero, Adagrad amplifies rounding in tiny gradients
        losses.append(torch.stack(list(model.train_on_batches(map(model.pack_batch, batches)))))
    torch.testing.assert_close(losses[1], losses[0], rtol=1e-5, atol=0)
    torch.testing.assert_close(compiled.weights(), eager.weights(), rtol=0, atol=1e-6)
    torch.testing.assert_close(
        compiled.get_accumulators(), eager.get_accumulators(), rtol=0, atol=1e-6
    )


@pytest.mark.parametrize(
    ("workload", "precision", "has_fbgemm", "expected"),
    [
        (make_small_workload("kaggle"), None, False, "compiled-tf32 compiled-bf16"),
        (make_small_workload("kaggle"), "fp32", True, "torchrec compiled-fp32"),
        (make_small_workload("kaggle", ragged=True), None, False, "pytorch"),
        (make_small_workload("nvidia-dlrm"), None, False, "compiled-bf16"),
        (make_small_workload("mlperf"), "tf32", False, "compiled-tf32"),
    ],
)
def test_create_benchmark_on_gpu_selects_baselines_and_precision(
    gpu_method, monkeypatch, workload, precision, has_fbgemm, expected
):
    monkeypatch.setattr(suite, "fbgemm_runs_on_cuda", lambda: has_fbgemm)
    benchmark = suite.create_benchmark(workload, None, precision=precision)
    assert [benchmark.baseline, *benchmark.other_baselines] == expected.split()
    is_large = workload.name in LARGE_WORKLOADS
    default_precision = "bf16" if is_large else get_default_precision(torch.device("cpu"))
    assert benchmark.settings["precision"] == (precision or default_precision)
    assert benchmark.settings["kernels"] == "recloop"


def test_gpu_method_passes_the_loss_gates(gpu_method, monkeypatch):
    monkeypatch.setattr(suite, "_get_interval_and_pool_size", lambda *_: (4, 2))
    benchmark = suite.create_benchmark(make_small_workload("kaggle"), steps=4)
    result = measure(
        benchmark, runs=1, max_ratio=math.inf, headline=suite.summarize_cases
    ).to_json_object()
    assert result["passed"], (result["failure"], result["gates"])
    step_ms = result["step_ms"]
    fastest_ms = min(step_ms["compiled-tf32"], step_ms["compiled-bf16"])
    assert result["speedup"] == pytest.approx(fastest_ms / step_ms["recloop"])
    assert f"{result['examples_per_s']:,.0f}" in sparse._format_result(result | {"device": "cuda"})


def test_batch_pool_has_conflicting_labels_and_a_new_order_in_each_pass():
    pool = make_small_workload("kaggle").make_batch_pool(4)
    for first, second in zip(pool[:4], pool[4:], strict=True):
        assert torch.equal(first.ids, second.ids) and not torch.equal(first.labels, second.labels)
    order = list(itertools.islice(cycle_shuffled(range(8)), 16))
    assert sorted(order[:8]) == sorted(order[8:]) == list(range(8)) and order[:8] != order[8:]
