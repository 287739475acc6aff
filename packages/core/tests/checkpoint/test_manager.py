import json
import pickle
import shutil
from fractions import Fraction
from pathlib import Path

import pytest

from jobs import (
    create_dataset,
    create_loop_settings,
    create_shuffled_loader,
    create_stochastic_task,
    flatten_weights,
    read_logged_values,
    run_with_file_size_limit,
)
from recloop.core import RunError, RunFolder, UserError, fit
from recloop.core.checkpoint import format as checkpoint_format
from recloop.core.checkpoint.dcp_io import write_tensors


def run_training(out, steps, hidden_size=8, **options):
    task = create_stochastic_task(hidden_size)
    checkpoint = {"every_steps": 5, **options}
    return task, fit(
        task,
        create_shuffled_loader(),
        create_loop_settings(steps=steps, checkpoint=checkpoint),
        out=out,
    )


def list_checkpoint_steps(run):
    return [checkpoint.step for checkpoint in RunFolder(run).list_checkpoints()]


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[next(i for i in range(len(data) // 2, len(data)) if chr(data[i]).isalnum())] ^= 1
    path.write_bytes(data)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


def test_pruning_retains_latest_and_best_checkpoints(tmp_path):
    inputs, targets = create_dataset(20, 1).tensors
    loop_settings = create_loop_settings(
        steps=33, eval_every_steps=4, checkpoint={"every_steps": 5, "keep": 3}
    )
    result = fit(
        create_stochastic_task(),
        create_shuffled_loader(),
        loop_settings,
        valid=[(inputs, -targets)],
        out=tmp_path,
    )
    assert list_checkpoint_steps(tmp_path) == [result.best_step, 25, 30, 33]
    for choice, step in ((None, 33), ("best", result.best_step), (25, 25)):
        with RunFolder(tmp_path).reading(choice) as checkpoint:
            assert checkpoint.step == step
    with pytest.raises(UserError, match="no checkpoint 26"), RunFolder(tmp_path).reading(26):
        pass


def test_time_trigger_saves_independently_of_log_interval(tmp_path):
    run_training(tmp_path, 4, every_steps=None, every_s=1e-9, keep=9)
    assert (list_checkpoint_steps(tmp_path), read_logged_values(tmp_path)) == ([1, 2, 3, 4], [4])


def test_pruning_open_checkpoint_is_retained(tmp_path):
    run_training(tmp_path, 5)
    with RunFolder(tmp_path).reading() as checkpoint:
        run_training(tmp_path, 30)
        assert list_checkpoint_steps(tmp_path) == [5, 25, 30]
        checkpoint.load_weights(create_stochastic_task().model)
    run_training(tmp_path, 35)
    assert list_checkpoint_steps(tmp_path) == [30, 35]


@pytest.mark.parametrize("corrupt_file", [flip_bit, truncate_file, Path.unlink])
@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "state.json", "manifest.json"])
def test_resume_corrupt_checkpoint_falls_back_to_previous(tmp_path, caplog, name, corrupt_file):
    reference_task, _ = run_training(tmp_path, 10)
    corrupt_file(RunFolder(tmp_path).list_checkpoints()[-1].path / name)
    with RunFolder(tmp_path).reading() as checkpoint:
        assert checkpoint.step == 5
    task, result = run_training(tmp_path, 10)
    assert result.resumed_from == 5
    assert flatten_weights(task.model).equal(flatten_weights(reference_task.model))
    assert "step-000000010" in caplog.text
    assert "falling back" in caplog.text
    assert read_logged_values(tmp_path) == [10]


def test_resume_all_checkpoints_corrupt_raises(tmp_path):
    run_training(tmp_path, 5)
    truncate_file(RunFolder(tmp_path).list_checkpoints()[0].path / "state.json")
    with pytest.raises(RunError, match="no valid checkpoint"):
        run_training(tmp_path, 10)
    assert list_checkpoint_steps(tmp_path) == [5]


def test_save_write_error_fails_run_and_retains_checkpoints(tmp_path, start):
    run = tmp_path / "run"
    run_training(run, 10, hidden_size=5000)
    start(run_with_file_size_limit, run, tmp_path / "error").join()
    assert "step-000000020: File too large" in (tmp_path / "error").read_text()
    assert len(list((run / "checkpoints").iterdir())) == 2
    assert run_training(run, 11, hidden_size=5000)[1].resumed_from == 10


def test_resume_accepts_moved_run_and_rejects_newer_format(tmp_path):
    run_training(tmp_path / "a", 5)
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert run_training(tmp_path / "b", 6)[1].resumed_from == 5
    metadata_path = tmp_path / "b" / "run.json"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match="newer recloop"):
        run_training(tmp_path / "b", 7)


def test_first_save_unreadable_metadata_fails_run_before_pruning(tmp_path, monkeypatch):
    def write_tensors_with_unknown_class(directory, tensors, group):
        """Simulate a PyTorch release that pickles a class outside the allowlist."""
        write_tensors(directory, tensors, group)
        metadata_path = directory / ".metadata"
        metadata = pickle.loads(metadata_path.read_bytes())
        metadata.planner_data = Fraction(1)
        metadata_path.write_bytes(pickle.dumps(metadata))

    run_training(tmp_path, 5)
    monkeypatch.setattr(checkpoint_format, "write_tensors", write_tensors_with_unknown_class)
    with pytest.raises(RunError, match=r"step-000000010 .* cannot read it back.*Fraction"):
        run_training(tmp_path, 100, keep=1)
    assert list_checkpoint_steps(tmp_path) == [5, 10]
    assert RunFolder(tmp_path).read_metadata()["status"] == "failed"
