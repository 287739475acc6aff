import json
import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader

import jobs
from jobs import (
    create_dataset,
    create_loop_settings,
    create_model,
    flatten_weights,
    load_last_state,
    mse_loss,
    read_logged_values,
    run_long_job,
    wait_until,
)
from recloop.core import ModuleTask, RunFolder, UserError, fit


def run_two_ranks(start, directory, *args):
    for process in [start(jobs.run_ddp_rank, rank, directory, *args) for rank in range(2)]:
        process.join(120)
        assert process.exitcode == 0
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]


def run_single_rank(out, steps):
    model = create_model()
    task = ModuleTask(model, torch.optim.Adam(model.parameters(), 0.01), mse_loss)
    loop_settings = create_loop_settings(steps=steps, log={"every_steps": 2})
    valid = DataLoader(create_dataset(23, 1), 4)
    result = fit(task, DataLoader(create_dataset(), 10), loop_settings, valid=valid, out=out)
    return flatten_weights(model).tolist(), result.evaluation["valid"]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_fit_rejects_second_trainer_and_saves_on_signal(tmp_path, start, signal_number):
    run = tmp_path / "run"
    trainer = start(run_long_job, run, 10**7, every_steps=None)
    wait_until(lambda: read_logged_values(run))
    with pytest.raises(UserError, match="Another process is training"):
        fit(
            jobs.create_stochastic_task(),
            jobs.create_shuffled_loader(),
            create_loop_settings(steps=1),
            out=run,
        )
    os.kill(trainer.pid, signal_number)
    trainer.join()
    assert trainer.exitcode == 128 + signal_number
    assert RunFolder(run).read_metadata()["status"] == "stopped"
    steps = load_last_state(run)["step"] + 20
    assert steps >= read_logged_values(run)[-1] + 20
    for out in (run, tmp_path / "reference"):
        start(run_long_job, out, steps).join()
    torch.testing.assert_close(
        load_last_state(run), load_last_state(tmp_path / "reference"), rtol=0, atol=0
    )
    assert read_logged_values(run, "loss") == read_logged_values(tmp_path / "reference", "loss")


def test_fit_two_ranks_logs_evaluates_and_resumes_like_one(tmp_path, start):
    expected_weights, expected = run_single_rank(tmp_path / "reference", 12)
    run_two_ranks(start, tmp_path, 4)
    for outcome in run_two_ranks(start, tmp_path, 12):
        assert (outcome["resumed_from"], outcome["rows"]) == (4, 23)
        assert outcome["loss"] == pytest.approx(expected["loss"], rel=1e-4)
        assert outcome["weights"] == pytest.approx(expected_weights, abs=1e-5)
    run = tmp_path / "run"
    assert read_logged_values(run, "loss") == pytest.approx(
        read_logged_values(tmp_path / "reference", "loss"), rel=1e-4
    )
    expected_throughput = [
        2 * throughput for throughput in read_logged_values(run, "examples_per_s_per_worker")
    ]
    assert read_logged_values(run, "examples_per_s") == pytest.approx(expected_throughput)


def test_fit_non_finite_loss_on_one_rank_stops_both(tmp_path, start):
    expected_weights, _ = run_single_rank(None, 2)
    for outcome in run_two_ranks(start, tmp_path, 5, 3):
        assert outcome["failed_at"] == 3
        assert outcome["weights"] == pytest.approx(expected_weights, abs=1e-5)
