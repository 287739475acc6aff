"""The methods and input validation of `Engine`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from engine_jobs import (
    ZERO_STAGES,
    assert_identical,
    assert_same,
    build_gan,
    build_models,
    build_sgd_engine,
    compute_gan_loss,
    gather_weights,
    run_steps,
    train_gan,
    train_reference,
)
from recloop import core
from recloop.engines import Engine, Engines, EngineSettings


def get_requires_grad(engine):
    return [parameter.requires_grad for parameter in engine.module.parameters()]


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_freeze_blocks_updates_and_unfreeze_restores_requires_grad(stage):
    with build_gan(stage) as engines:
        generator = engines["gen-1"]
        initial_weights = gather_weights(engines)
        initial_requires_grad = get_requires_grad(generator)
        generator.freeze()
        generator.freeze()
        last_step = run_steps(engines)[-1]
        assert not any(get_requires_grad(generator))
        assert "gen-1/loss" in last_step
        assert generator.steps == 0
        for name, value in gather_weights(engines).items():
            assert value.equal(initial_weights[name]) == name.startswith("gen-1")
        generator.unfreeze()
        assert get_requires_grad(generator) == initial_requires_grad
        assert not all(initial_requires_grad)
        assert run_steps(engines)[-1]["gen-1/step"] == 6


def test_unfreeze_during_other_engine_step_matches_reference():
    def compute_loss(engines, batch, name):
        if name == "gen-1":
            engines["gen-2.critic"].freeze()
            engines["gen-2.critic"].unfreeze()
        return compute_gan_loss(engines, batch, name)

    assert_same(train_gan(2, loss_fn=compute_loss), train_reference())


@pytest.mark.parametrize("stage", ZERO_STAGES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_engine_without_optimizer_is_saved_but_not_trained(stage, precision, tmp_path):
    def build_engines():
        options = {"zero_stage": stage, "precision": precision}
        teacher_model = nn.Sequential(nn.Linear(3, 2), nn.Dropout())
        teacher = build_sgd_engine(teacher_model, has_optimizer=False, **options)
        student = build_sgd_engine(nn.Linear(3, 2), **options)
        return Engines({"teacher": teacher, "student": student})

    def compute_loss(engines, x, name):
        difference = engines["teacher"](x) - engines["student"](x)
        return difference.square().mean() if name == "student" else None

    with build_engines() as engines, build_engines() as restored:
        x = torch.randn(64, 3)
        initial_weights = engines["teacher"].weights()
        engines.train()
        losses = [engines.step(compute_loss, x)["student/loss"] for _ in range(60)]
        assert losses[-1] < 0.01 * losses[0]
        assert not engines["teacher"].module.training
        restored.step(compute_loss, x)
        engines.save(tmp_path)
        restored.load(tmp_path)
        assert_identical(restored["teacher"].weights(), initial_weights)
        assert restored["teacher"](x).equal(engines["teacher"](x))


def test_set_lr_overrides_schedule_until_cleared():
    with build_gan(3) as engines:
        engines.set_lr(0.0)
        engines["gen-1"].set_lr(0.5)
        initial_bias = gather_weights(engines)["gen-2.critic.0.bias"]
        last_step = run_steps(engines)[-1]
        assert (last_step["gen-1/lr"], last_step["gen-2.critic/lr"]) == (0.5, 0.0)
        assert gather_weights(engines)["gen-2.critic.0.bias"].equal(initial_bias)
        engines.set_lr(None)
        assert engines["gen-1"].lr == pytest.approx(0.01 * 0.9**6)


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_set_weights_before_training_matches_reference(stage):
    with build_gan(stage, seed=5) as engines:
        for name, model in build_models().items():
            engines[name].set_weights(model.state_dict())
        history = run_steps(engines)
        assert_same((gather_weights(engines), history), train_reference())


def test_gather_and_set_attribute_reach_nested_submodules():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.ReLU(), nn.Linear(2, 2)))
    model[0].temperature = 1.0
    model[1].register_buffer("temperature", torch.tensor(1.0))
    model[1][0].auxiliary = 3
    model[1][1].auxiliary = None
    with build_sgd_engine(model) as engine:
        engine.set_attribute("temperature", 0.5)
        assert engine.gather_attribute("temperature") == {"0": 0.5, "1": torch.tensor(0.5)}
        assert engine.gather_attribute("auxiliary", clear=True) == {"1.0": 3}
        assert engine.gather_attribute("auxiliary") == {}
        for name, message in ("temprature", "no submodule"), ("bias", "is a parameter"):
            with pytest.raises(core.UserError, match=message):
                engine.set_attribute(name, 0)


def test_constructors_with_invalid_arguments_raise_user_error():
    model = nn.Linear(2, 2)
    with pytest.raises(core.UserError, match=r"not in model\.parameters"):
        Engine(model, torch.optim.SGD(nn.Linear(2, 2).parameters()))
    with pytest.raises(core.UserError, match="Adafactor is not known to be elementwise"):
        Engine(model, torch.optim.Adafactor(model.parameters()), EngineSettings(zero_stage=1))
    with pytest.raises(core.UserError, match="key optimizer is reserved"):
        EngineSettings.load({"deepspeed": {"optimizer": {"type": "Adam"}}})
    with (
        build_sgd_engine(model) as first,
        build_sgd_engine(nn.Sequential(model)) as second,
        pytest.raises(core.UserError, match=r"a and b share the parameter 0\.weight"),
    ):
        Engines({"a": first, "b": second})
    assert not dist.is_initialized()
