import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from torchmetrics import R2Score

from jobs import (
    create_dataset,
    create_loop_settings,
    create_model,
    create_shuffled_loader,
    flatten_weights,
    mse_loss,
    read_logged_values,
)
from recloop.core import ModuleTask, Updater, UserError, evaluate, fit


def create_sgd_task(model, lr=0.1, **options):
    return ModuleTask(model, torch.optim.SGD(model.parameters(), lr), mse_loss, **options)


@settings(max_examples=25)
@given(st.none() | st.integers(1, 25), st.integers(1, 3))
def test_fit_matches_reference_loop(steps, epochs):
    expected = create_model(0.2)
    losses = []
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for inputs, targets in (batch for _ in range(epochs) for batch in create_shuffled_loader()):
        optimizer.zero_grad()
        losses.append(mse_loss(expected(inputs), targets))
        losses[-1].backward()
        optimizer.step()
        if len(losses) == steps:
            break
    model = create_model(0.2)
    valid = DataLoader(create_dataset(9), 4, shuffle=True)
    result = fit(
        create_sgd_task(model),
        create_shuffled_loader(),
        create_loop_settings(steps=steps, epochs=epochs),
        valid=valid,
    )
    assert result.steps == len(losses)
    assert flatten_weights(model).equal(flatten_weights(expected))


def test_fit_reads_no_batch_after_last_step():
    batches = iter(list(create_shuffled_loader()))
    fit(create_sgd_task(create_model()), batches, create_loop_settings(steps=3))
    assert len(list(batches)) == 4


@pytest.mark.parametrize(
    ("data", "loop_settings", "message"),
    [
        (lambda: iter(create_shuffled_loader()), {"steps": 8}, "only once"),
        (list, {"epochs": 1}, "no batches"),
        (create_shuffled_loader, {}, "No stopping criterion"),
        (create_shuffled_loader, {"stopping": {"patience": 1}}, "validation"),
        (create_shuffled_loader, {"steps": 1, "log": {"weights": ["missing*"]}}, "missing"),
    ],
)
def test_fit_invalid_input_raises_user_error(data, loop_settings, message):
    with pytest.raises(UserError, match=message):
        fit(create_sgd_task(create_model()), data(), create_loop_settings(**loop_settings))


def test_fit_logs_intervals_evaluations_and_last_step_once(tmp_path):
    model = create_model()
    batches = list(DataLoader(create_dataset(), 8))
    log = {"every_steps": 7, "weights": ["0.weight"], "tensorboard": True}
    fit(
        create_sgd_task(model, 0),
        batches,
        create_loop_settings(steps=16, log=log),
        valid=batches,
        out=tmp_path,
    )
    expected_loss = mse_loss(model(create_dataset().tensors[0]), create_dataset().tensors[1]).item()
    assert read_logged_values(tmp_path) == [7, 14, 16]
    assert read_logged_values(tmp_path, "loss")[:2] == pytest.approx([expected_loss] * 2)
    assert read_logged_values(tmp_path, "valid/loss") == pytest.approx([expected_loss] * 3)
    assert read_logged_values(tmp_path, "parameters")[0] == len(flatten_weights(model))
    norms = model[0].weight.norm(dim=1)
    assert read_logged_values(tmp_path, "weights/0.weight/row_norm_max")[0] == pytest.approx(
        norms.max().item()
    )
    for key in ("examples_per_s", "steps_per_s", "data_wait_s", "valid/examples_per_s"):
        assert min(read_logged_values(tmp_path, key)) > 0
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(read_logged_values(tmp_path, "loss"))


def test_fit_updates_custom_logger_and_progress_bar(capsys):
    class RecordingLogger(list):
        def start(self, step):
            self.append(("start", step))

        def log(self, step, values):
            self.append(step)

        def close(self):
            self.append("close")

    calls = RecordingLogger()
    log = {"every_steps": 5, "progress": True}
    fit(
        create_sgd_task(create_model()),
        create_shuffled_loader(),
        create_loop_settings(epochs=1, log=log),
        loggers=[calls],
    )
    assert calls == [("start", 0), 5, 7, "close"]
    out, err = capsys.readouterr()
    assert (out, "7/7" in err, "examples/s" in err) == ("", True, True)


@pytest.mark.parametrize("use_run_directory", [False, True])
@pytest.mark.parametrize("metric", [None, "r2"])
def test_early_stopping_restores_best_weights(tmp_path, use_run_directory, metric):
    inputs, targets = create_dataset(40, 1).tensors
    valid = [(inputs, targets * 0.3)]  # the model overshoots these targets
    task = create_sgd_task(create_model(), 0.05, metrics={"r2": R2Score()})
    loop_settings = create_loop_settings(
        eval_every_steps=3, stopping={"patience": 4, "metric": metric}
    )
    result = fit(
        task,
        create_shuffled_loader(),
        loop_settings,
        valid=valid,
        out=tmp_path if use_run_directory else None,
    )
    assert result.stopped_early
    assert result.steps == result.best_step + 12 > 15
    reference_task = create_sgd_task(create_model(), 0.05)
    fit(reference_task, create_shuffled_loader(), create_loop_settings(steps=result.best_step))
    assert flatten_weights(task.model).equal(flatten_weights(reference_task.model))
    assert result.evaluation["valid"]["loss"] == evaluate(reference_task, valid)["loss"]


def test_fit_deferred_check_reads_scalars_only_at_logging_steps():
    class ScalarReadRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._local_scalar_dense.default:
                read_steps.add(task.updater.steps)
            return function(*args, **(kwargs or {}))

    model = create_model()
    read_steps = set()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
    task = ModuleTask(model, optimizer, mse_loss)
    task.updater = Updater(model, {"main": optimizer}, defer_check=True)  # the default on a GPU
    batches = list(create_shuffled_loader())
    with ScalarReadRecorder():
        fit(task, batches, create_loop_settings(steps=12, log={"every_steps": 5}))
    assert read_steps == {5, 10, 12}
