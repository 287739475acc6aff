"""`FairscaleTask` against the unsplit model."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

import pipe_jobs as jobs
from recloop import core, pipe


@pytest.mark.parametrize("build_case", jobs.CASE_BUILDERS)
@pytest.mark.parametrize("recompute", ["never", "always", "except_last"])
def test_fairscale_task_matches_unsplit_model(build_case, recompute):
    for balance in ([2, 3], [1, 1, 1, 1, 1]):
        devices = ["cpu"] * len(balance)
        for count in (1, 3, 4):
            split = pipe.Split(balance=balance, micro_batches=count, recompute=recompute)
            jobs.assert_matches_unsplit_model(
                build_case, pipe.FairscaleTask, split, devices=devices
            )


def test_recompute_reuses_dropout_masks_and_updates_statistics_once():
    states = []
    masks_by_mode = []
    for recompute in ("never", "except_last", "always"):
        task = jobs.build_stateful_task(pipe.FairscaleTask, [2, 4], recompute=recompute)
        masks_by_mode.append([])
        task.model[1].register_forward_hook(
            lambda module, inputs, output: masks_by_mode[-1].append(output != 0)
        )
        task.train_step(jobs.generate_regression_batch(12))
        states.append(task.model.state_dict())
    assert [len(masks) for masks in masks_by_mode] == [3, 5, 6]
    assert not torch.equal(masks_by_mode[0][0], masks_by_mode[0][1])
    assert states[0]["2.num_batches_tracked"] == 3
    torch.testing.assert_close(states[1:], [states[0]] * 2)


def test_custom_unpack_and_weigh_match_unsplit_loss():
    def compute_masked_loss(output, target):
        return (output - target)[target > 0].square().mean()

    model = jobs.build_mlp()
    x, y = jobs.generate_regression_batch(11)
    reference = copy.deepcopy(model)
    task = pipe.FairscaleTask(
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        compute_masked_loss,
        pipe.Split(balance=[2, 3]),
        devices=["cpu", "cpu"],
        unpack=lambda batch: (batch["x"], batch["y"]),
        weigh=lambda target: (target > 0).sum(),
    )
    loss = task.train_step({"x": x, "y": y}).loss
    torch.testing.assert_close(loss, compute_masked_loss(reference(x), y))


@dataclasses.dataclass
class OpaqueOutput:
    tensor: torch.Tensor


class ResidualSequential(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (ResidualSequential(nn.Linear(4, 4), nn.Tanh()), {}, "does not override forward"),
        (nn.Sequential(nn.Linear(4, 2)), {}, "has 2 layers, but the model has 1"),
        (nn.Sequential(nn.LazyLinear(2), nn.Tanh()), {}, "lazy"),
        (nn.Sequential(jobs.Lambda(OpaqueOutput), nn.Linear(4, 2)), {}, "cannot output a Opaque"),
        (jobs.build_mlp()[:2], {"update": core.UpdateSettings(accumulate=2)}, "micro_batches"),
    ],
)
def test_fairscale_task_with_unsupported_input_raises_user_error(model, options, message):
    batch = jobs.generate_regression_batch(4)
    with pytest.raises(core.UserError, match=message):
        jobs.build_sgd_task(pipe.FairscaleTask, model, [1, 1], **options).train_step(batch)


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", ["never", "always"])
def test_fairscale_task_on_gpus_matches_unsplit_model(recompute):
    split = pipe.Split(balance=[2, 3], micro_batches=3, recompute=recompute)

    def check_case(build_case, **options):
        jobs.assert_matches_unsplit_model(build_case, pipe.FairscaleTask, split, **options)

    check_case(jobs.build_mlp_case)
    check_case(jobs.build_in_place_case)
    check_case(jobs.build_frozen_case)
    check_case(jobs.build_nested_case)
    check_case(jobs.build_tied_case, devices=["cuda", "cuda:0"])
    with pytest.raises(core.UserError, match="is tied to"):
        check_case(jobs.build_tied_case, devices=["cpu", "cuda"])
