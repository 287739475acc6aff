"""Steps on one and two ranks against the PyTorch reference, and failure handling."""

import functools

import pytest
import torch

from engine_jobs import ZERO_STAGES, assert_same, build_models, compute_gan_loss, train_reference
from engine_step_jobs import compute_loss_with_gradient_penalty, run_scenarios
from recloop import core


class ScenarioResults:
    def __init__(self, world_size, directory):
        self.world_size = world_size
        settings = core.LaunchSettings(workers=world_size, threads_per_worker=1)
        self._results = core.launch(functools.partial(run_scenarios, directory), settings)

    def get_by_rank(self, name, stage=None):
        """Return each rank's result. Re-raise an exception that escaped from the scenario."""
        results = self._results[name if stage is None else (name, stage)]
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results


@pytest.fixture(scope="module", params=[1, 2], ids=["one_rank", "two_ranks"])
def results(request, tmp_path_factory):
    return ScenarioResults(request.param, tmp_path_factory.mktemp("runs"))


def assert_matches_reference(results_by_rank, **options):
    expected = train_reference(**options)
    for result in results_by_rank:
        assert_same(result, expected)


@pytest.mark.parametrize("stage", ZERO_STAGES)
@pytest.mark.parametrize("scenario", ["full_batch", "accumulation"])
def test_step_with_uneven_and_empty_local_batches_matches_reference(results, scenario, stage):
    results_by_rank = results.get_by_rank(scenario, stage)
    assert_matches_reference(results_by_rank)
    _, history = results_by_rank[-1]
    last_step = history[-1]
    assert last_step["batch_size"] == 12
    assert last_step["global_step"] == last_step["gen-2.critic/step"] == 6
    assert last_step["gen-1/time_s"] > 0
    assert {type(value) for value in last_step.values()} == {int, float}


@pytest.mark.parametrize(
    "scenario", ["mixed_stages", "custom_config", "offload", "offload_with_oom", "gloo_transport"]
)
def test_step_with_other_configurations_matches_reference(results, scenario):
    assert_matches_reference(results.get_by_rank(scenario))


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_step_with_clipping_matches_reference(results, stage):
    results_by_rank = results.get_by_rank("clipping", stage)
    assert_matches_reference(results_by_rank, clip_norm=0.05, optimizer_class=torch.optim.SGD)


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_step_with_adagrad_matches_reference(results, stage):
    results_by_rank = results.get_by_rank("adagrad", stage)
    assert_matches_reference(results_by_rank, optimizer_class=torch.optim.Adagrad)


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_step_in_bf16_approximates_reference_with_fp32_master_weights(results, stage):
    weights, history = results.get_by_rank("bf16", stage)[0]
    expected_weights, expected_history = train_reference()
    weight = weights["gen-1.0.weight"]
    expected_weight = expected_weights["gen-1.0.weight"]
    initial_weight = build_models()["gen-1"][0].weight
    assert (weight - expected_weight).norm() < 0.1 * (expected_weight - initial_weight).norm()
    assert not weight.equal(weight.bfloat16().float())
    for actual, expected in zip(history, expected_history, strict=True):
        assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_skipped_engine_keeps_step_count_and_learning_rate(results, stage):
    calls = []

    def compute_reference_loss(models, batch, name):
        calls.append(name)
        if name != "gen-1" and len(calls) <= 4:
            return None
        return compute_gan_loss(models, batch, name)

    results_by_rank = results.get_by_rank("delayed_critic", stage)
    assert_matches_reference(results_by_rank, loss_fn=compute_reference_loss)
    _, history = results_by_rank[0]
    assert [step.get("gen-2.critic/step") for step in history] == [None, None, 1, 2, 3, 4]


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_unused_parameter_gets_zero_gradient(results, stage):
    calls = []

    def compute_reference_loss(models, batch, name):
        calls.append(name)
        if len(calls) % 4 != 3:
            return compute_gan_loss(models, batch, name)
        zero = 0 * sum(parameter.sum() for parameter in models[name].parameters())
        return models[name][3](batch[0].repeat(1, 3)[:, :7]).square().mean() + zero

    results_by_rank = results.get_by_rank("unused_layers", stage)
    assert_matches_reference(results_by_rank, loss_fn=compute_reference_loss)


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_step_with_gradient_penalty_matches_reference(results, stage):
    results_by_rank = results.get_by_rank("penalty", stage)
    assert_matches_reference(results_by_rank, loss_fn=compute_loss_with_gradient_penalty)


def test_step_with_many_statistics_returns_them_on_all_ranks(results):
    for _, history in results.get_by_rank("many_statistics"):
        assert history[0]["gen-1/statistic number 199"] == 199


@pytest.mark.parametrize(
    ("scenario", "stage"),
    [(name, stage) for name in ("oom_on_all_ranks", "oom_on_one_rank") for stage in (0, 1, 2)]
    + [("oom_in_backward", 0), ("oom_in_backward", 1)],
)
def test_oom_retry_matches_full_batch_step(results, scenario, stage):
    results_by_rank = results.get_by_rank(scenario, stage)
    assert_matches_reference(results_by_rank)
    counts = [[step["gen-1/pieces"] for step in history] for _, history in results_by_rank]
    assert counts[0] == counts[-1]
    assert counts[0][0] >= 4
    assert counts[0][4] == 1


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_oom_at_micro_batch_size_one_raises(results, stage):
    error, is_unchanged, saved_steps = results.get_by_rank("persistent_oom", stage)[0]
    assert isinstance(error, torch.OutOfMemoryError)
    assert is_unchanged
    assert saved_steps == [2]


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_error_before_first_update_saves_checkpoint_and_keeps_traceback(results, stage):
    *peers, (error, is_unchanged, saved_steps) = results.get_by_rank("first_engine_error", stage)
    assert type(error) is KeyError
    assert error.frames[-1] == "raise_key_error"
    assert is_unchanged
    assert saved_steps == [2]
    for error, is_unchanged, _ in peers:
        assert "worker 1 failed in the step of engine gen-1: KeyError: 'injected'" in str(error)
        assert is_unchanged


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_error_after_first_update_saves_no_checkpoint(results, stage):
    error, is_unchanged, saved_steps = results.get_by_rank("second_engine_error", stage)[-1]
    assert type(error) is KeyError
    assert not is_unchanged
    assert saved_steps == []


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_failed_step_discards_accumulated_gradients(results, stage):
    assert_matches_reference(results.get_by_rank("recovery", stage))


@pytest.mark.parametrize("stage", ZERO_STAGES)
@pytest.mark.parametrize("scenario", ["nan_loss", "nan_gradient", "bf16_nan_gradient"])
def test_non_finite_value_raises_and_leaves_weights_unchanged(results, scenario, stage):
    for error, is_unchanged, saved_steps in results.get_by_rank(scenario, stage):
        assert isinstance(error, core.NonFiniteError)
        assert is_unchanged
        assert saved_steps == [2]
        assert (error.step, error.saved_step) == (3, 2)
        assert error.what == f"the {'loss' if scenario == 'nan_loss' else 'gradient'} of gen-1"


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_skip_on_one_rank_raises_on_all_ranks(results, stage):
    if results.world_size == 1:
        pytest.skip("needs two ranks")
    for error, is_unchanged, _ in results.get_by_rank("skip_on_one_rank", stage):
        assert isinstance(error, core.RunError)
        assert is_unchanged
        assert "status mismatch for engine gen-1" in str(error)
        assert "worker 1 skipped" in str(error)
