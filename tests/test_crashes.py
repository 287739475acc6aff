"""A run that SIGKILL interrupts at random times resumes exactly. `--kills 50` is thorough."""

import random
import time

import pytest
import torch

from jobs import load_last_state, read_logged_values, run_long_job, wait_until
from recloop import sparse
from recloop.bench.datasets.synthetic_clicks import write_click_log
from recloop.core import RunFolder


def assert_kills_preserve_result(start_training, directory, kill_count, steps):
    def get_latest_step():
        return max(
            (checkpoint.step for checkpoint in RunFolder(run).list_checkpoints()), default=-1
        )

    def find_staging_directories():
        return set((run / "checkpoints").glob(".step-*[0-9].partial"))

    run = directory / "killed"
    reference_run = directory / "reference"
    rng = random.Random(0)
    interrupted_save_count = 0
    for kill_index in range(kill_count):
        previous_step = get_latest_step()
        process = start_training(run)
        if kill_index % 3 == 0:  # while it prepares or resumes
            time.sleep(rng.uniform(0, 0.5))
        else:
            wait_until(lambda previous_step=previous_step: get_latest_step() > previous_step)
            time.sleep(rng.uniform(0, 0.02))
        if kill_index % 3 == 2:
            wait_until(find_staging_directories)
        process.kill()
        process.join()
        interrupted_save_count += bool(find_staging_directories())
        assert process.exitcode == -9, "the run is too short for this many kills"
    print(f"{interrupted_save_count} of {kill_count} kills left a partial checkpoint")
    for process in (start_training(run), start_training(reference_run)):
        process.join()
        assert process.exitcode == 0
    assert load_last_state(run)["step"] == steps
    torch.testing.assert_close(load_last_state(run), load_last_state(reference_run), rtol=0, atol=0)
    assert read_logged_values(run) == list(range(5, steps + 1, 5))
    assert read_logged_values(run, "loss") == read_logged_values(reference_run, "loss")


@pytest.fixture
def kill_count(request):
    return request.config.getoption("--kills")


@pytest.mark.parametrize("optimizer_type", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_ranking_model_sigkill_resume_matches_uninterrupted_run(
    tmp_path, start, kill_count, optimizer_type
):
    steps = 50 * kill_count + 200
    write_click_log(tmp_path / "log.csv", 3000, seed=0)
    settings = {
        "steps": steps,
        "data": {"label": "clicked", "lists": {"topics": "|"}},
        "embeddings": {"optimizer": optimizer_type},
        "schedule": {"warmup_steps": 20, "decay": "cosine"},
        "checkpoint": {"every_steps": 7},
        "log": {"every_steps": 5, "progress": False},
    }

    def start_training(out):
        return start(sparse.train, tmp_path / "log.csv", out, **settings)

    assert_kills_preserve_result(start_training, tmp_path, kill_count, steps)


def test_module_task_sigkill_resume_matches_uninterrupted_run(tmp_path, start, kill_count):
    steps = 150 * kill_count + 500
    assert_kills_preserve_result(
        lambda out: start(run_long_job, out, steps), tmp_path, kill_count, steps
    )
