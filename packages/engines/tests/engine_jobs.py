"""A small GAN under `Engines`, its PyTorch reference, and helpers for jobs that run on workers."""

import traceback

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import TensorDataset

from recloop import core
from recloop.core import workers
from recloop.engines import Engine, Engines, EngineSettings, EnginesTask, StepSettings

ZERO_STAGES = (0, 1, 2, 3)
# By default, ZeRO 3 replicates small parameters instead of sharding them.
SHARD_ALL_PARAMETERS = {"zero_optimization": {"stage3_param_persistence_threshold": 0}}


class IrregularLayer(nn.Module):
    """Has a 0-dim parameter, a 3-dim parameter and a frozen parameter."""

    def __init__(self):
        super().__init__()
        # The stored checkpoint in tests/stored uses these parameter names.
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.mix = nn.Parameter(torch.randn(3, 7, 7) / 5)
        self.fixed = nn.Parameter(torch.randn(7), requires_grad=False)

    def forward(self, x):
        return self.gain * (x @ self.mix.sum(0)) + self.fixed


def build_models(seed=0):
    torch.manual_seed(seed)
    return {
        "gen-1": nn.Sequential(nn.Linear(3, 7), nn.Tanh(), IrregularLayer(), nn.Linear(7, 5)),
        "gen-2.critic": nn.Sequential(nn.Linear(5, 9), nn.SiLU(), nn.Linear(9, 1)),
    }


def build_optimizers(models, optimizer_class=torch.optim.AdamW):
    """Return an (optimizer, scheduler) pair for each model."""
    optimizers = {}
    for index, (name, model) in enumerate(models.items()):
        matrices = [p for p in model.parameters() if p.dim() > 1]
        vectors = [p for p in model.parameters() if p.dim() <= 1]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "lr": 0.02}]
        optimizer = optimizer_class(groups, lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9 - index / 10)
        optimizers[name] = optimizer, scheduler
    return optimizers


def build_gan(
    stage=0, step_settings=None, *, seed=0, optimizer_class=torch.optim.AdamW, out=None, **overrides
):
    """`stage` is the ZeRO stage of both engines, or a pair with one for each."""
    models = build_models(seed)
    optimizers = build_optimizers(models, optimizer_class)
    zero_stages = stage if isinstance(stage, tuple) else (stage, stage)
    engines = {}
    for name, zero_stage in zip(models, zero_stages, strict=True):
        optimizer, scheduler = optimizers[name]
        defaults = {"device": "cpu", "deepspeed": SHARD_ALL_PARAMETERS if zero_stage == 3 else {}}
        settings = EngineSettings(**defaults | overrides, zero_stage=zero_stage)
        engines[name] = Engine(models[name], optimizer, settings, scheduler=scheduler)
    return Engines(engines, StepSettings(**(step_settings or {})), out=out)


def build_sgd_engine(model, has_optimizer=True, **settings):
    optimizer = torch.optim.SGD(model.parameters(), 0.1) if has_optimizer else None
    return Engine(model, optimizer, EngineSettings(device="cpu", **settings))


def compute_gan_loss(models, batch, name):
    noise, real = batch
    fake = models["gen-1"](noise)
    critic = models["gen-2.critic"]
    if name == "gen-1":
        return softplus(-critic(fake)).mean(), {"magnitude": fake.abs().mean()}
    return softplus(critic(fake.detach())).mean() + softplus(-critic(real)).mean()


def generate_batches(sizes=(12, 11, 12, 5, 1, 12)):
    generator = torch.Generator().manual_seed(1)
    return [[torch.randn(size, dim, generator=generator) for dim in (3, 5)] for size in sizes]


def get_local_batch(batch):
    return [tensor[workers.share(len(tensor))] for tensor in batch]


def gather_weights(engines):
    return {
        f"{engine_name}.{name}": weight
        for engine_name, engine in engines.items()
        for name, weight in engine.weights().items()
    }


def run_steps(engines, batches=None, loss_fn=compute_gan_loss):
    """Return the statistics of each step."""
    batches = batches or generate_batches()
    return [engines.step(loss_fn, get_local_batch(batch)) for batch in batches]


def train_gan(*args, loss_fn=compute_gan_loss, **kwargs):
    """Return the final weights and the statistics of each step."""
    with build_gan(*args, **kwargs) as engines:
        history = run_steps(engines, loss_fn=loss_fn)
        return gather_weights(engines), history


def train_reference(
    batches=None,
    *,
    clip_norm=float("inf"),
    optimizer_class=torch.optim.AdamW,
    loss_fn=compute_gan_loss,
):
    """The reference implementation of `train_gan`, without DeepSpeed."""
    models = build_models()
    optimizers = build_optimizers(models, optimizer_class)
    history = []
    for batch in batches or generate_batches():
        step_statistics = {}
        for name, (optimizer, scheduler) in optimizers.items():
            output = loss_fn(models, batch, name)
            if output is None:
                continue
            loss, user_statistics = output if isinstance(output, tuple) else (output, {})
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(models[name].parameters(), clip_norm)
            statistics = {"loss": loss, "gradient_norm": norm, "lr": scheduler.get_last_lr()[0]}
            for key, value in (statistics | user_statistics).items():
                step_statistics[f"{name}/{key}"] = torch.as_tensor(value).item()
            optimizer.step()
            scheduler.step()
        history.append(step_statistics)
    weights = {
        f"{model_name}.{name}": weight
        for model_name, model in models.items()
        for name, weight in model.state_dict().items()
    }
    return weights, history


def assert_same(actual, expected, tolerance=1e-5):
    """Compare two (weights, history) pairs, on the statistics that `expected` has."""
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=tolerance)
    for actual_step, expected_step in zip(actual[1], expected[1], strict=True):
        compared = {key: actual_step[key] for key in expected_step}
        torch.testing.assert_close(compared, expected_step, rtol=0, atol=tolerance)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def gather_result_or_error(function):
    try:
        return workers.gather(function())
    except Exception as error:
        error.add_note(traceback.format_exc())
        return workers.gather(error)


def create_oom_loss_fn(max_batch_size, ranks=(0, 1), in_backward=False):
    """Return a loss function that runs out of memory inside a model above `max_batch_size`."""

    def raise_oom(_=None):
        raise torch.OutOfMemoryError("CUDA out of memory (injected)")

    def check_batch_size(module, inputs, output):
        if len(output) <= max_batch_size or workers.get_rank() not in ranks:
            return
        if in_backward:
            output.register_hook(raise_oom)
        else:
            raise_oom()

    def compute_loss(engines, batch, name):
        with engines[name].module[0].register_forward_hook(check_batch_size):
            return compute_gan_loss(engines, batch, name)

    return compute_loss


def create_loader():
    return core.SharedBatches(TensorDataset(*generate_batches([45])[0]), 8, seed=3)


def fit_gan(stage, out, loss_fn=compute_gan_loss, steps=10, **options):
    """Return the final weights, the final learning rates and the step that was resumed from."""
    loop = core.LoopSettings(steps=steps, log={"progress": False}, checkpoint={"every_steps": 2})
    with build_gan(stage, **options) as engines:
        result = core.fit(EnginesTask(engines, loss_fn), create_loader(), loop, out=out)
        learning_rates = {name: engine.lr for name, engine in engines.items()}
        return gather_weights(engines), learning_rates, result.resumed_from


def inject_at_step(step, engine_name, injected_loss_fn, rank=1):
    """Return a loss function that calls `injected_loss_fn` for one step, engine and rank."""

    def compute_loss(engines, batch, name):
        is_target_rank = workers.get_rank() == rank % workers.get_world_size()
        if is_target_rank and engines.steps + 1 == step and name == engine_name:
            return injected_loss_fn(engines, batch, name)
        return compute_gan_loss(engines, batch, name)

    return compute_loss


def raise_key_error(*_):
    raise KeyError("injected")


def check_fp16_training(stage, device):
    """Train and resume, from a loss scale so large that the first steps overflow."""
    config = {"fp16": {"initial_scale_power": 22, "hysteresis": 1, "loss_scale_window": 3}}
    options = {
        "precision": "fp16",
        "device": device,
        "deepspeed": config,
        "optimizer_class": torch.optim.SGD,
    }
    with build_gan(stage, **options) as engines, build_gan(stage, seed=5, **options) as resumed:
        history = run_steps(engines)
        engines.save(f"fp16-{stage}")
        resumed.load(f"fp16-{stage}")
        assert "gen-1/gradient_norm" not in history[0]
        assert history[-1]["gen-1/loss_scale"] < 2**22
        last_step = run_steps(engines)[-1]
        resumed_last_step = run_steps(resumed)[-1]
        reference = train_reference(optimizer_class=torch.optim.SGD)[1][-1]
        assert abs(last_step["gen-1/gradient_norm"] / reference["gen-1/gradient_norm"] - 1) < 0.1
        assert last_step["gen-1/loss_scale"] == resumed_last_step["gen-1/loss_scale"]
        assert_identical(gather_weights(resumed), gather_weights(engines))


def check_all_stages(device):
    for stage in ZERO_STAGES:
        with build_gan(stage, {"offload_batch": bool(stage % 2)}, device=device) as engines:
            loss_fn = create_oom_loss_fn(4) if stage < 3 else compute_gan_loss
            history = run_steps(engines, loss_fn=loss_fn)
            assert_same((gather_weights(engines), history), train_reference(), 1e-4)
            engines.save(f"stage-{stage}")
        assert train_gan(stage, device=device, precision="bf16")[1][-1]["gen-1/step"] == 6
        check_fp16_training(stage, device)
