import pytest
import torch
from torch import nn

from jobs import (
    create_loop_settings,
    create_model,
    create_shuffled_loader,
    create_stochastic_task,
    flatten_weights,
    mse_loss,
    read_logged_values,
)
from recloop.core import ModuleTask, RunFolder, UserError, WarmStart, fit


@pytest.fixture
def source(tmp_path):
    task = create_stochastic_task()
    fit(
        task,
        create_shuffled_loader(),
        create_loop_settings(steps=9, checkpoint={"every_steps": 5}),
        out=tmp_path / "source",
    )
    return task, tmp_path / "source"


def create_adam_task(model):
    return ModuleTask(model, torch.optim.Adam(model.parameters(), 0.5), mse_loss)


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_warm_start_loads_weights_and_moments_but_not_learning_rates(source, with_optimizer):
    source_task, run = source
    target_task = create_adam_task(create_model(seed=1))
    report = WarmStart(run, optimizer=with_optimizer).apply(target_task)
    assert (report.step, len(report.loaded), report.not_loaded) == (9, 4, {})
    assert flatten_weights(target_task.model).equal(flatten_weights(source_task.model))
    moments = [
        task.state_dict()["optimizers"]["main"]["state"] for task in (source_task, target_task)
    ]
    torch.testing.assert_close(moments[1], moments[0] if with_optimizer else {})
    assert (target_task.statistics(), target_task.updater.steps) == ({"lr": 0.5}, 0)


def test_warm_start_mismatched_weights_are_reported(source, caplog):
    model = nn.Sequential(
        *create_model()[:3], nn.Linear(8, 2, bias=False), nn.Linear(2, 1, bias=False)
    )
    report = WarmStart(RunFolder(source[1]).list_checkpoints()[0].path).apply(
        create_adam_task(model)
    )
    assert (report.step, report.loaded) == (5, ["0.weight", "0.bias"])
    assert report.not_loaded == {
        "3.weight": "was [1, 8], is [2, 8]",
        "3.bias": "no longer in the model",
        "4.weight": "new",
    }
    assert "3.bias" in caplog.text
    with pytest.raises(UserError, match="no weight"):
        WarmStart(source[1]).apply(create_adam_task(nn.Linear(4, 1)))


def test_warm_start_row_map_moves_weights_and_moments(source):
    source_task, run = source
    target_task = create_adam_task(create_model(hidden_size=10, seed=1))
    row_map = (torch.tensor([0, 7]), torch.tensor([9, 2]))
    initial_rows = target_task.model[0].weight[3].clone()
    WarmStart(run, optimizer=True, row_maps=lambda: {"0.weight": row_map}).apply(target_task)
    assert (
        target_task.model[0]
        .weight[[9, 2, 3]]
        .equal(torch.stack([*source_task.model[0].weight[[0, 7]], initial_rows]))
    )
    source_moments, target_moments = (
        task.state_dict()["optimizers"]["main"]["state"]["0.weight"]["exp_avg"]
        for task in (source_task, target_task)
    )
    assert target_moments[[9, 2]].equal(source_moments[[0, 7]])
    assert not target_moments[3].any()
    assert fit(target_task, create_shuffled_loader(), create_loop_settings(steps=2)).steps == 2


def test_warm_start_grown_weight_retains_leading_rows(source):
    source_task, run = source
    target_task = create_adam_task(create_model(hidden_size=10, seed=1))
    row_map = (torch.arange(8), torch.arange(8))
    initial_rows = target_task.model[0].weight[8:].clone()
    WarmStart(run, row_maps=lambda: {"0.weight": row_map}).apply(target_task)
    assert target_task.model[0].weight.equal(torch.cat([source_task.model[0].weight, initial_rows]))


def test_warm_start_applies_at_step_zero_and_not_on_resume(source, tmp_path):
    def run_training(out, steps):
        task = create_stochastic_task()
        fit(
            task,
            create_shuffled_loader(),
            create_loop_settings(steps=steps),
            out=out,
            warm_start=WarmStart(source[1]),
        )
        return flatten_weights(task.model)

    run_training(tmp_path / "new", 3)
    assert run_training(tmp_path / "new", 6).equal(run_training(None, 6))
    assert read_logged_values(tmp_path / "new") == [3, 6]


def test_warm_start_missing_source_raises_user_error(tmp_path):
    warm_start = WarmStart(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"nowhere .* does not exist"):
        fit(
            create_stochastic_task(),
            create_shuffled_loader(),
            create_loop_settings(steps=1),
            out=tmp_path / "run",
            warm_start=warm_start,
        )
    assert not (tmp_path / "run").exists()
