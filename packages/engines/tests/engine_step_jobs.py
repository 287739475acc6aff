"""Short training scenarios, batched into one job so that the workers start only once."""

import contextlib
import tempfile
import traceback
from functools import partial

import pytest
import torch

from engine_jobs import (
    ZERO_STAGES,
    build_gan,
    compute_gan_loss,
    create_oom_loss_fn,
    gather_result_or_error,
    gather_weights,
    generate_batches,
    inject_at_step,
    raise_key_error,
    run_steps,
    train_gan,
)
from recloop import core
from recloop.core import workers
from recloop.core.launchers.job import LostWorkerError
from recloop.engines.distributed.status_transport import GlooTransport, create_transport

CPU_OFFLOAD = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}


def compute_loss_with_gradient_penalty(models, batch, name):
    if name == "gen-1":
        return compute_gan_loss(models, batch, name)
    real = batch[1].clone().requires_grad_()
    (input_gradient,) = torch.autograd.grad(models[name](real).sum(), real, create_graph=True)
    return compute_gan_loss(models, batch, name) + input_gradient.square().sum(1).mean()


def compute_loss_with_unused_layers(engines, batch, name):
    if name == "gen-1" and engines.steps % 2:
        last_layer = engines[name].module[3]
        return last_layer(batch[0].repeat(1, 3)[:, :7]).square().mean()
    return compute_gan_loss(engines, batch, name)


def compute_nan_loss(engines, batch, name):
    return compute_gan_loss(engines, batch, name)[0] * float("nan")


def compute_loss_with_nan_gradient(engines, batch, name):
    loss = compute_gan_loss(engines, batch, name)[0]
    return loss + (loss - loss.detach()).abs().sqrt()


def compute_loss_with_delayed_critic(engines, batch, name):
    if name != "gen-1" and engines.steps < 2:
        return None
    return compute_gan_loss(engines, batch, name)


def compute_loss_with_many_statistics(engines, batch, name):
    loss, _ = compute_gan_loss(engines, batch, "gen-1")
    return loss, {f"statistic number {index}": index for index in range(200)}


def train_until_failure(stage, loss_fn, directory, **options):
    """Return the error, whether the failed step left the weights unchanged, and the saved steps."""
    with build_gan(stage, out=directory, **options) as engines:
        run_steps(engines, generate_batches()[:2])
        weights_before = gather_weights(engines)
        with pytest.raises(Exception) as exc_info:
            run_steps(engines, generate_batches()[2:], loss_fn)
        error = exc_info.value
        error.frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        weights = gather_weights(engines)
        is_unchanged = all(value.equal(weights_before[name]) for name, value in weights.items())
        if not engines.is_between_steps():
            with pytest.raises(core.RunError, match="only partially applied"):
                engines.save()
    saved_steps = [checkpoint.step for checkpoint in core.RunFolder(directory).list_checkpoints()]
    return error, is_unchanged, saved_steps


def train_after_failure(stage):
    """Fail in the second micro-batch, after the first has accumulated gradients, then train."""
    calls = []

    def compute_loss(engines, batch, name):
        calls.append(name)
        if len(calls) == 2 and workers.get_rank() == workers.get_world_size() - 1:
            raise_key_error()
        return compute_gan_loss(engines, batch, name)

    with build_gan(stage, {"accumulate": 2}) as engines:
        with pytest.raises((KeyError, LostWorkerError)):
            run_steps(engines, loss_fn=compute_loss)
        history = run_steps(engines)
        return gather_weights(engines), history


def train_with_gloo_transport():
    """Force the fallback to Gloo with a temporary directory too long for a Unix socket path."""
    with tempfile.TemporaryDirectory("-" * 120) as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", directory)
        with contextlib.ExitStack() as stack:
            is_gloo = isinstance(create_transport(stack), GlooTransport)
            assert is_gloo == (workers.get_world_size() > 1)
        return train_gan(2, loss_fn=create_oom_loss_fn(2, ranks=[0]))


def build_stage_scenarios(stage, directory):
    train = partial(train_gan, stage)
    scenarios = {
        "full_batch": train,
        "accumulation": partial(train, {"accumulate": 3}),
        "penalty": partial(train, {"accumulate": 2}, loss_fn=compute_loss_with_gradient_penalty),
        "clipping": partial(train, clip_norm=0.05, optimizer_class=torch.optim.SGD),
        "adagrad": partial(train, optimizer_class=torch.optim.Adagrad),
        "bf16": partial(train, {"accumulate": 2}, precision="bf16"),
        "unused_layers": partial(train, loss_fn=compute_loss_with_unused_layers),
        "delayed_critic": partial(train, loss_fn=compute_loss_with_delayed_critic),
    }
    faults = {
        "first_engine_error": inject_at_step(3, "gen-1", raise_key_error),
        "second_engine_error": inject_at_step(3, "gen-2.critic", raise_key_error),
        "nan_loss": inject_at_step(3, "gen-1", compute_nan_loss),
        "nan_gradient": inject_at_step(3, "gen-1", compute_loss_with_nan_gradient),
    }
    if workers.get_world_size() > 1:
        faults["skip_on_one_rank"] = inject_at_step(3, "gen-1", lambda *_: None)
    if stage < 3:
        scenarios["oom_on_all_ranks"] = partial(train, loss_fn=create_oom_loss_fn(2))
        scenarios["oom_on_one_rank"] = partial(train, loss_fn=create_oom_loss_fn(1, ranks=[0]))
        scenarios["recovery"] = partial(train_after_failure, stage)
        faults["persistent_oom"] = create_oom_loss_fn(0, ranks=[0])
    if stage < 2:
        loss_fn = create_oom_loss_fn(2, ranks=[0], in_backward=True)
        scenarios["oom_in_backward"] = partial(train, loss_fn=loss_fn)
    fail = partial(train_until_failure, stage)
    for name, loss_fn in faults.items():
        scenarios[name] = partial(fail, loss_fn, directory / f"{stage}-{name}")
    scenarios["bf16_nan_gradient"] = partial(
        fail, faults["nan_gradient"], directory / f"{stage}-bf16", precision="bf16"
    )
    return scenarios


def build_scenarios(directory):
    """Return the scenarios, keyed by name or by (name, ZeRO stage)."""
    scenarios = {
        "mixed_stages": partial(train_gan, (3, 1)),
        "offload": partial(train_gan, 2, deepspeed=CPU_OFFLOAD),
        "custom_config": partial(train_gan, 0, deepspeed={"prescale_gradients": True}),
        "offload_with_oom": partial(
            train_gan, 2, {"accumulate": 2}, deepspeed=CPU_OFFLOAD, loss_fn=create_oom_loss_fn(2)
        ),
    }
    for stage in ZERO_STAGES:
        for name, scenario in build_stage_scenarios(stage, directory).items():
            scenarios[name, stage] = scenario
    scenarios["many_statistics"] = partial(train_gan, loss_fn=compute_loss_with_many_statistics)
    scenarios["gloo_transport"] = train_with_gloo_transport
    return scenarios


def run_scenarios(directory):
    scenarios = build_scenarios(directory)
    return {key: gather_result_or_error(scenario) for key, scenario in scenarios.items()}
