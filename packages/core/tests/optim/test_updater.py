import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from jobs import create_dataset, create_loop_settings, create_model, flatten_weights, mse_loss
from recloop.core import (
    ModuleTask,
    Updater,
    UpdateSettings,
    fit,
)

CLIP_LIMITS = st.none() | st.floats(0.01, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("optimizer_type", ["adam", "momentum"])
def test_fp16_overflow_deferred_check_matches_immediate_check(tmp_path, device, optimizer_type):
    def run_training(defer_check, steps, out=None):
        model = nn.Sequential(create_model(), nn.BatchNorm1d(1)).to(device)
        if optimizer_type == "adam":
            optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
        else:
            optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True)
        task = ModuleTask(model, optimizer, mse_loss)
        update = UpdateSettings(precision="fp16")
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]
        options = {"defer_check": defer_check, "schedulers": schedulers}
        task.updater = Updater(model, {"main": optimizer}, update, **options)
        inputs, targets = create_dataset(8).tensors
        fit(task, [(inputs, targets + 30)], create_loop_settings(steps=steps), out=out)
        return model.state_dict(), task.statistics()

    run_training(True, 3, tmp_path)
    result = run_training(True, 14, tmp_path)
    torch.testing.assert_close(result, run_training(False, 14))
    assert 0 < result[1]["overflows"] < 14
    applied_steps = 14 - result[1]["overflows"]
    assert result[1]["lr"] == pytest.approx(
        (0.01 if optimizer_type == "adam" else 1e-3) * 0.9**applied_steps
    )


@settings(max_examples=40)
@given(st.integers(1, 12), st.integers(1, 15), CLIP_LIMITS, CLIP_LIMITS)
def test_step_accumulation_clipping_and_scheduling_match_reference(
    batch_size, micro_batch_count, clip_norm, clip_value
):
    def create_components():
        model = create_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    model, optimizer, scheduler = create_components()
    reference, reference_optimizer, reference_scheduler = create_components()
    update = UpdateSettings(
        accumulate=micro_batch_count, clip_norm=clip_norm, clip_value=clip_value
    )
    task = ModuleTask(model, optimizer, mse_loss, scheduler=scheduler, update=update)
    for inputs, targets in DataLoader(create_dataset(20), batch_size):
        reference_optimizer.zero_grad()
        loss = mse_loss(reference(inputs), targets)
        loss.backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(reference.parameters(), clip_norm)
        if clip_value:
            nn.utils.clip_grad_value_(reference.parameters(), clip_value)
        reference_optimizer.step()
        reference_scheduler.step()
        torch.testing.assert_close(task.train_step((inputs, targets)).loss, loss.detach())
    torch.testing.assert_close(flatten_weights(model), flatten_weights(reference))


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_mixed_precision_loss_is_close_to_fp32(precision, dtype):
    def run_training(precision):
        model = create_model()
        model[0].register_forward_hook(lambda _, __, out: output_dtypes.append(out.dtype))
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        update = UpdateSettings(precision=precision, clip_norm=5)
        return fit(
            ModuleTask(model, optimizer, mse_loss, update=update),
            [create_dataset()[:]],
            create_loop_settings(steps=100),
        )

    output_dtypes = []
    assert run_training("fp32").loss == pytest.approx(run_training(precision).loss, rel=0.05)
    assert output_dtypes[-1] == dtype


def test_fp16_overflow_skips_step_without_error():
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    update = UpdateSettings(precision="fp16")
    task = ModuleTask(model, optimizer, mse_loss, scheduler=scheduler, update=update)
    initial_weights = flatten_weights(model)
    inputs, targets = create_dataset(8).tensors
    task.train_step((inputs, targets + 100))
    assert flatten_weights(model).equal(initial_weights)
    assert task.statistics() == {"lr": 1e-4, "loss_scale": 32768, "overflows": 1}
    for _ in range(12):
        task.train_step((inputs, targets + 100))
    assert not flatten_weights(model).equal(initial_weights)
    assert flatten_weights(model).isfinite().all()


def test_clipping_sparse_gradients_matches_dense():
    model = nn.Embedding(5, 2, sparse=True)
    dense = copy.deepcopy(model)
    dense.sparse = False
    for embedding in (model, dense):
        update = UpdateSettings(clip_norm=0.1, accumulate=2)
        task = ModuleTask(
            embedding, torch.optim.SGD(embedding.parameters(), 1), mse_loss, update=update
        )
        task.train_step((torch.tensor([1, 1, 3, 1]), torch.ones(4, 2)))
    torch.testing.assert_close(model.weight, dense.weight)
