"""Profiles of models whose costs are known."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import pipe_jobs as jobs
from recloop import pipe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_profile_preserves_model_optimizer_and_rng_state(device):
    model = nn.Sequential(
        nn.ReLU(inplace=True),
        nn.utils.spectral_norm(nn.Linear(4, 4)),
        jobs.Lambda(lambda x: x + random.random() + np.random.rand()),  # noqa: NPY002
        *jobs.build_stateful_model(),
    )
    optimizer = torch.optim.Adam(model.parameters())
    batch = jobs.generate_regression_batch(8)
    model(batch[0].clone()).sum().backward()
    optimizer.step()

    def snapshot_state():
        gradients = [parameter.grad for parameter in model.parameters()]
        numpy_state = np.random.get_state()[1]  # noqa: NPY002
        rng_states = [torch.get_rng_state(), random.getstate()[1], numpy_state]
        if device == "cuda":
            rng_states.append(torch.cuda.get_rng_state())
        optimizer_state = optimizer.state_dict()["state"]
        return copy.deepcopy([model.state_dict(), gradients, optimizer_state, rng_states, batch])

    initial_state = snapshot_state()
    with torch.no_grad():
        profile = pipe.profile(model, batch, loss=nn.MSELoss(), optimizer=optimizer, device=device)
    torch.testing.assert_close(snapshot_state(), initial_state, rtol=0, atol=0)
    assert all(layer.forward_s > 0 for layer in profile.layers)
    assert [layer.backward_s > 0 for layer in profile.layers] == [False] + [True] * 8


@pytest.mark.parametrize("device", DEVICES)
def test_profile_counts_shared_memory_once(device):
    model = nn.Sequential(
        nn.Linear(8, 8, False), nn.ReLU(), nn.Linear(8, 8, False), nn.Linear(8, 2)
    )
    model[2].weight = model[0].weight
    model[3].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    profile = pipe.profile(
        model, torch.ones(10, 8), micro_batches=2, optimizer=optimizer, device=device
    )
    weight_bytes = 8 * 8 * 4
    trained_bytes = 3 * weight_bytes  # weight, gradient and momentum
    frozen_bytes = 18 * 4
    input_bytes = 5 * 8 * 4
    state_bytes = [layer.state_bytes for layer in profile.layers]
    assert state_bytes == [trained_bytes, 0, trained_bytes, frozen_bytes]
    assert [layer.activation_bytes for layer in profile.layers] == [input_bytes, input_bytes, 0, 0]
    scratch_bytes = 2 * input_bytes + weight_bytes
    expected_bytes = trained_bytes + frozen_bytes + 2 * 2 * input_bytes + scratch_bytes
    assert profile.plan(1).stages[0].memory_bytes == expected_bytes


@pytest.mark.parametrize("build_case", jobs.CASE_BUILDERS)
def test_profile_of_edge_case_models_covers_all_layers(build_case):
    model, generate_batch, loss_fn = build_case()
    plan = pipe.profile(model, generate_batch(9), loss=loss_fn, time_budget_s=0).plan(2)
    assert [name for stage in plan.stages for name in stage.layers] == list("01234")
    assert 0 < plan.idle_share < 1


def test_plan_balance_is_accepted_by_fairscale_pipe():
    from fairscale.nn import Pipe

    model = jobs.build_mlp()
    x = torch.randn(6, 4)
    plan = pipe.profile(model, x).plan(3, "memory")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pipeline = Pipe(model, plan.balance, devices=["cpu"] * 3, chunks=plan.micro_batches)
    torch.testing.assert_close(pipeline(x), model(x))
