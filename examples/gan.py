"""Train a GAN on points of a unit circle, as two engines under `core.fit`.

    python examples/gan.py runs/gan --zero 2 --workers 2

Rerunning the command resumes the run, also at another ZeRO stage or world size.
"""

import argparse
import functools

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import TensorDataset

from recloop import core
from recloop.engines import Engine, Engines, EngineSettings, EnginesTask

NOISE_DIM = 8
CENTER = torch.tensor([2.0, -1.0])
CRITIC_WARMUP_STEPS = 20


def build_engine(input_dim, output_dim, zero_stage):
    model = nn.Sequential(
        nn.Linear(input_dim, 64),
        nn.LeakyReLU(0.2),
        nn.Linear(64, 64),
        nn.LeakyReLU(0.2),
        nn.Linear(64, output_dim),
    )
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, betas=(0.5, 0.9))
    scheduler = core.WarmupDecay(optimizer, core.ScheduleSettings(decay="cosine", total_steps=600))
    return Engine(model, optimizer, EngineSettings(zero_stage=zero_stage), scheduler=scheduler)


def compute_loss(engines, batch, name):
    real, noise = batch
    critic = engines["critic"]
    generator = engines["generator"]
    if name == "generator":
        if engines.steps < CRITIC_WARMUP_STEPS:
            return None
        return softplus(-critic(generator(noise))).mean()
    real_logits = critic(real)
    fake_logits = critic(generator(noise))
    loss = softplus(-real_logits).mean() + softplus(fake_logits).mean()
    return loss, {"false_positive_rate": (fake_logits > 0).float().mean()}


def train_gan(output_directory, steps=600, zero_stage=0):
    """Return the mean and standard deviation of the generated points' distance from `CENTER`."""
    torch.manual_seed(0)
    real = CENTER + nn.functional.normalize(torch.randn(50_000, 2))
    # Noise that is part of the dataset does not depend on the world size.
    dataset = TensorDataset(real, torch.randn(len(real), NOISE_DIM))
    loader = core.SharedBatches(dataset, batch_size=256)
    critic = build_engine(2, 1, zero_stage)
    generator = build_engine(NOISE_DIM, 2, zero_stage)
    with Engines({"critic": critic, "generator": generator}) as engines:
        task = EnginesTask(engines, compute_loss)
        core.fit(task, loader, core.LoopSettings(steps=steps), out=output_directory)
        with torch.no_grad():
            points = generator(torch.randn(2000, NOISE_DIM, device=generator.device)).cpu()
    radii = (points - CENTER).norm(dim=1)
    return radii.mean().item(), radii.std().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--zero", type=int, choices=range(4), default=0)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    job = functools.partial(train_gan, args.output_directory, args.steps, args.zero)
    mean, std = core.launch(job, core.LaunchSettings(workers=args.workers, device="auto"))
    print(f"radius {mean:.2f} ± {std:.2f}; expected 1")
