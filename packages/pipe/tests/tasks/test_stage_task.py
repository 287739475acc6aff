"""`StageTask` against the unsplit model."""

import pytest
import torch

import pipe_jobs as jobs
from recloop import core


def test_single_stage_without_process_group_matches_unsplit_model():
    assert jobs.check_stage_task_cases([[5]])


@pytest.fixture(scope="module")
def two_stage_results():
    return core.launch(jobs.run_two_stage_job, core.LaunchSettings(workers=2, threads_per_worker=1))


def test_two_stages_match_unsplit_model(two_stage_results):
    assert two_stage_results["checked_count"] == len(jobs.CASE_BUILDERS) * 2 * 5


def test_two_stages_in_bf16_match_unsplit_loss(two_stage_results):
    expected = two_stage_results["bf16_reference_loss"]
    assert two_stage_results["bf16_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("1f1b", "as many micro-batches as stages, got micro_batches=1 for 2 stages"),
        ("stage_count", "has 3 stages, but workers=2"),
        ("split_mismatch", "split must be identical"),
        ("shared_batch_norm", "used by two stages"),
        ("fp16", "use bf16"),
        ("model_reuse", "holds only one stage"),
        ("state_dict", "gather_weights"),
    ],
)
def test_stage_task_with_invalid_input_raises(two_stage_results, case, message):
    assert message in two_stage_results["errors"][case]


def test_tied_weights_with_different_seeds_stay_equal(two_stage_results):
    weights = two_stage_results["tied_weights"]
    assert torch.equal(weights["0.weight"], weights["4.weight"])
    assert torch.equal(weights["1.bias"], weights["3.bias"])
    assert two_stage_results["local_numels"] == [42, 36, 6, 0]


def test_non_finite_loss_leaves_all_stages_unchanged(two_stage_results):
    assert "not finite at step 1" in two_stage_results["errors"]["nan"]
    expected = two_stage_results["weights_before_nan"]
    torch.testing.assert_close(two_stage_results["weights_after_nan"], expected, rtol=0, atol=0)


def test_layer_unfrozen_during_training_gets_gradient(two_stage_results):
    assert two_stage_results["unfrozen_gradient"].abs().sum() > 0


def test_profile_on_two_ranks_gives_identical_plans(two_stage_results):
    first, second = two_stage_results["plans"]
    assert first == second


def test_three_stages_match_unsplit_model_and_propagate_errors(tmp_path):
    count_path = tmp_path / "checked-count"
    settings = core.LaunchSettings(workers=3, threads_per_worker=1)
    with pytest.raises(core.UserError, match="must depend only on the batch shape"):
        core.launch(lambda: jobs.run_three_stage_job(count_path), settings)
    assert count_path.read_text() == str(len(jobs.CASE_BUILDERS) * 5)


@pytest.mark.gpu
def test_two_stages_on_two_gpus_match_unsplit_model():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    settings = core.LaunchSettings(workers=2, device="cuda")
    assert core.launch(lambda: jobs.check_stage_task_cases([[2, 3]]), settings)
