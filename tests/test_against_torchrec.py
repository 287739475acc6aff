"""The training step of the sparse benchmark against TorchRec and eager PyTorch."""

import dataclasses
import math

import pytest
import torch

from recloop.bench import measure
from recloop.bench.suites.sparse import baselines, recloop_step, suite
from recloop.bench.suites.sparse.workloads import MLPERF, VARIANTS, WORKLOADS

pytest.importorskip("torchrec")


def create_small_workload(name):
    """Return the named workload with smaller tables and batches."""
    if name == "mlperf":
        return dataclasses.replace(MLPERF.limit_rows(500), batch_size=32, rank=8, top=(32, 16))
    workload = WORKLOADS[name].limit_rows(5000)
    return dataclasses.replace(workload, batch_size=min(workload.batch_size, 256))


def train_model(model, batches):
    """Return the loss of each step."""
    return torch.stack([model.step(batch) for batch in batches])


@pytest.mark.parametrize("name", [*WORKLOADS, "mlperf"])
def test_workload_after_twenty_steps_matches_torchrec(name):
    workload = dataclasses.replace(create_small_workload(name), learning_rate=0.02)
    with baselines.set_up_torchrec():
        torchrec_model = baselines.StockTorchRec(workload)
        candidates = [recloop_step.RecloopStep(workload), baselines.EagerPyTorch(workload)]
        initial_weights = [weight.detach().clone() for weight in torchrec_model.weights()]
        for model in (torchrec_model, *candidates):
            recloop_step.copy_weights(initial_weights, model.weights())
            # With a zero accumulator, Adagrad amplifies rounding errors to a full-size step.
            for accumulator in model.get_accumulators():
                accumulator.fill_(0.1)

        expected_losses = train_model(torchrec_model, workload.generate_batches(20))
        for model in candidates:
            losses = train_model(model, workload.generate_batches(20))
            torch.testing.assert_close(losses, expected_losses, rtol=1e-5, atol=0)
            weights = zip(initial_weights, model.weights(), torchrec_model.weights(), strict=True)
            for initial, actual, expected in weights:
                torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
                assert (actual - expected).norm() < 0.01 * (expected - initial).norm()


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_losses_match_baselines(name):
    workload = dataclasses.replace(VARIANTS[name].limit_rows(50), batch_size=32, top=(32,))
    model_classes = [recloop_step.RecloopStep, baselines.EagerPyTorch]
    if baselines.is_supported_by_torchrec(workload):
        model_classes.append(baselines.StockTorchRec)
    batches = workload.generate_batches(1) * 4
    losses_by_model = []
    with baselines.set_up_torchrec():
        for model_class in model_classes:
            model = model_class(workload)
            suite.initialize_weights(workload, model.weights())
            losses_by_model.append(train_model(model, batches))
    recloop_losses, *baseline_losses = losses_by_model
    tolerance = 1e-2 if workload.bf16 else 1e-4
    for losses in baseline_losses:
        torch.testing.assert_close(losses, recloop_losses, rtol=tolerance, atol=0)
    assert recloop_losses[-1] < recloop_losses[0]


def run_benchmark(name, world_size, **options):
    workload = create_small_workload(name)
    benchmark = suite.create_benchmark(workload, steps=3, count=world_size, **options)
    result = measure(benchmark, runs=1, max_ratio=math.inf, headline=suite.summarize_cases)
    assert result.passed, (result.failure, result.gates)  # the gates compare the losses
    return result


def test_benchmark_on_two_ranks_matches_torchrec():
    result = run_benchmark("multi-hot", world_size=2)
    assert set(result.headline["step_ms"]) == {"recloop", "torchrec"}
    assert list(result.cases[0]["recloop"].peak_bytes) == ["worker 0", "worker 1"]


def test_benchmark_on_one_rank_reports_all_implementations():
    result = run_benchmark("mlperf", world_size=1, kernels="pytorch").to_json_object()
    assert (result["baseline"], result["kernels"]) == ("torchrec", "pytorch")
    assert min(result["lookup_gb_per_s"], result["lookup_bandwidth_share"]) > 0
    assert result["speedup"] == pytest.approx(
        result["examples_per_s"] / result["baseline_examples_per_s"]
    )
    assert set(result["step_ms"]) == {"recloop", "torchrec", "pytorch"}
