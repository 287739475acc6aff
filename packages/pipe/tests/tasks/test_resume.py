"""Resuming a run with a different balance, stage count or task class."""

import json
import shutil

import pytest
import torch

import pipe_jobs as jobs
from recloop import core, pipe


def launch_job(world_size, job):
    return core.launch(job, core.LaunchSettings(workers=world_size, threads_per_worker=1))


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    with pytest.raises(core.RunError, match="killed by SIGKILL"):
        launch_job(2, lambda: jobs.save_runs_until_killed(directory))
    return directory


@pytest.fixture(scope="module")
def results(runs_directory):
    return torch.load(runs_directory / "results-0", weights_only=False)


def copy_run(runs_directory, name, destination):
    return shutil.copytree(runs_directory / name, destination / name)


def read_logged_values(run_directory):
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [(record["step"], record["loss"], record["weights/5.weight/norm"]) for record in records]


def test_resume_after_kill_on_three_stages_is_bit_identical(runs_directory, results, tmp_path):
    killed_run = copy_run(runs_directory, "killed", tmp_path)
    fairscale_run = tmp_path / "fairscale"
    jobs.fit_stateful_model(pipe.FairscaleTask, [3, 3], fairscale_run, 7, recompute="always")

    def resume_runs():
        return [
            jobs.fit_stateful_model(pipe.StageTask, [1, 2, 3], run, jobs.TOTAL_STEPS)
            for run in (killed_run, fairscale_run)
        ]

    (result, weights), (_, fairscale_weights) = launch_job(3, resume_runs)
    _, expected_weights = results["complete"]
    assert result.resumed_from in (3, 4, 6)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert read_logged_values(killed_run) == read_logged_values(runs_directory / "complete")
    torch.testing.assert_close(fairscale_weights, expected_weights)


@pytest.mark.parametrize(
    ("task_name", "balance"), [("FairscaleTask", [1, 4, 1]), ("StageTask", [6])]
)
def test_resume_in_one_process_matches_two_stage_run(
    runs_directory, results, tmp_path, task_name, balance
):
    run = copy_run(runs_directory, "partial", tmp_path)
    task_class = getattr(pipe, task_name)
    result, weights = jobs.fit_stateful_model(task_class, balance, run, jobs.TOTAL_STEPS)
    assert result.resumed_from == 7
    torch.testing.assert_close(weights, results["complete"][1])


def test_unsplit_model_loads_and_resumes_pipeline_checkpoint(runs_directory, results, tmp_path):
    pipeline_result, pipeline_weights = results["complete"]
    model = jobs.build_stateful_model()
    with core.RunFolder(runs_directory / "complete").reading() as checkpoint:
        checkpoint.load_weights(model)
    torch.testing.assert_close(model.state_dict(), pipeline_weights, rtol=0, atol=0)

    torch.manual_seed(1)
    x, y = jobs.generate_regression_batch(57)
    expected_mse = (model.eval()(x) - y).square().mean().item()
    metrics = pipeline_result.evaluation["valid"]
    assert metrics["rows"] == 57
    assert (metrics["loss"], metrics["mse"]) == pytest.approx((expected_mse, expected_mse))

    run = copy_run(runs_directory, "partial", tmp_path)
    result, _ = jobs.fit_stateful_model(core.ModuleTask, None, run, jobs.TOTAL_STEPS)
    assert (result.resumed_from, result.steps) == (7, jobs.TOTAL_STEPS)


def test_early_stopping_restores_best_weights(runs_directory, results):
    result, weights = results["early_stopped"]
    assert result.stopped_early
    model = jobs.build_stateful_model()
    with core.RunFolder(runs_directory / "early_stopped").reading(result.best_step) as checkpoint:
        checkpoint.load_weights(model)
    torch.testing.assert_close(weights, model.state_dict())
    torch.testing.assert_close(results["early_stopped_in_memory"][1], model.state_dict())


def test_warm_start_with_other_balance_loads_local_optimizer_state(runs_directory, results):
    weights, optimizer_state = results["warm_started"]
    torch.testing.assert_close(weights, results["complete"][1], rtol=0, atol=0)
    with core.RunFolder(runs_directory / "complete").reading() as checkpoint:
        saved_state = checkpoint.load("task", "optimizers", "main", "state")
    first_stage_state = {name: state for name, state in saved_state.items() if name < "4"}
    torch.testing.assert_close(optimizer_state, first_stage_state)
