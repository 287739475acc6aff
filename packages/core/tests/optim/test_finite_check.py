import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from jobs import create_dataset, create_loop_settings, create_model, flatten_weights, mse_loss
from recloop.core import (
    ModuleTask,
    NonFiniteError,
    RunFolder,
    Updater,
    fit,
)


@pytest.mark.parametrize("defer_check", [False, True])
def test_non_finite_loss_saves_last_finite_state(tmp_path, defer_check):
    def create_task():
        model = nn.Sequential(create_model(), nn.BatchNorm1d(1))
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
        task = ModuleTask(model, optimizer, mse_loss)
        task.updater = Updater(model, {"main": optimizer}, defer_check=defer_check)
        return task

    batches = list(DataLoader(create_dataset(), 5))
    reference_task = create_task()
    fit(reference_task, batches, create_loop_settings(steps=5))
    batches[5][0][0, 0] = torch.nan
    loop_settings = create_loop_settings(steps=9, checkpoint={"every_steps": 4, "keep": 1})
    for _ in range(2):  # a rerun fails at the same step and keeps the same checkpoints
        failing_task = create_task()
        with pytest.raises(NonFiniteError, match=r"at step 6; the weights of step 5 are kept"):
            fit(failing_task, batches, loop_settings, out=tmp_path)
        assert [checkpoint.step for checkpoint in RunFolder(tmp_path).list_checkpoints()] == [4, 5]
    expected = reference_task.state_dict()
    with RunFolder(tmp_path).reading() as checkpoint:
        for state in (failing_task.state_dict(), checkpoint.load("task")):
            torch.testing.assert_close(state["model"], expected["model"], rtol=0, atol=0)
            moments = [entry["optimizers"]["main"]["state"] for entry in (state, expected)]
            torch.testing.assert_close(*moments, rtol=0, atol=0)
    assert RunFolder(tmp_path).read_metadata()["status"] == "failed"


@pytest.mark.parametrize("check_gradients", [False, True])
def test_non_finite_gradient_never_reaches_checkpoint(tmp_path, check_gradients):
    def compute_loss(output, target):
        return mse_loss(output, target) + (output * target[0]).abs().sqrt().mean()

    model = create_model()
    batches = list(DataLoader(create_dataset(), 5))
    batches[2][1][0] = 0
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    task = ModuleTask(model, optimizer, compute_loss, check_gradients=check_gradients)
    with pytest.raises(NonFiniteError, match="at step 3; the weights of step 2 are kept"):
        fit(
            task,
            batches,
            create_loop_settings(steps=3, checkpoint={"every_steps": 1}),
            out=tmp_path,
        )
    assert flatten_weights(model).isfinite().all() == check_gradients
    with RunFolder(tmp_path).reading() as checkpoint:
        checkpoint.load_weights(model)
    assert flatten_weights(model).isfinite().all()


def test_diverged_weights_are_not_saved(tmp_path):
    model = create_model()
    task = ModuleTask(model, torch.optim.Adam(model.parameters(), 1e30), mse_loss)
    for step in (2, 1):  # each run counts its own steps
        with pytest.raises(NonFiniteError, match=f"at step {step}"):
            fit(task, DataLoader(create_dataset(), 5), create_loop_settings(steps=5), out=tmp_path)
    assert RunFolder(tmp_path).list_checkpoints() == []
