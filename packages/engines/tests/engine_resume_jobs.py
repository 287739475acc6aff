"""Jobs that save, are interrupted, and resume."""

import os
import signal
import time
from pathlib import Path

from engine_jobs import (
    ZERO_STAGES,
    build_gan,
    create_oom_loss_fn,
    fit_gan,
    gather_result_or_error,
    gather_weights,
    generate_batches,
    inject_at_step,
    raise_key_error,
    run_steps,
)


def resume_training(stage, directory, **options):
    """Load the checkpoint of `train_with_checkpoint`, and run the remaining three steps."""
    with build_gan(stage, seed=5, **options) as engines:
        engines.load(directory)
        history = run_steps(engines, generate_batches()[3:])
        return gather_weights(engines), history


def train_with_checkpoint(stage, directory, **options):
    """Run three steps, save, and run three more."""
    with build_gan(stage, **options) as engines:
        run_steps(engines, generate_batches()[:3])
        engines.save(directory)
        history = run_steps(engines, generate_batches()[3:])
        return gather_weights(engines), history


def kill_self_after_checkpoint(*_):
    while not Path("killed/checkpoints/step-000000004").exists():
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)


def save_runs_until_killed():
    for stage in ZERO_STAGES:
        train_with_checkpoint(stage, f"manual-{stage}")
    fit_gan((2, 3), "uninterrupted")
    failing_loss_fn = inject_at_step(6, "gen-1", raise_key_error)
    assert all(gather_result_or_error(lambda: fit_gan((0, 1), "failed", failing_loss_fn)))
    fit_gan((2, 3), "killed", inject_at_step(6, "gen-2.critic", kill_self_after_checkpoint))


def resume_saved_runs():
    results = {stage: resume_training((stage + 1) % 4, f"manual-{stage}") for stage in ZERO_STAGES}
    results["bf16"] = (
        train_with_checkpoint(2, "bf16", precision="bf16"),
        resume_training(2, "bf16", precision="bf16"),
    )
    results["single-rank"] = resume_training((3, 2), "single-rank")
    for name, stages in (("uninterrupted", (2, 3)), ("killed", (2, 3)), ("failed", (0, 1))):
        results[name] = fit_gan(stages, name)
    return results


def fit_with_unrecoverable_oom(stage, in_backward):
    oom_loss_fn = create_oom_loss_fn(0, [1], in_backward)

    def record_time_and_fail(*args):
        Path("failure-time").write_text(str(time.time()))
        return oom_loss_fn(*args)

    # Without prefetching or caching, rank 0 blocks in an all-gather inside the model.
    keys = ("prefetch_bucket_size", "param_persistence_threshold", "max_reuse_distance")
    fit_gan(
        stage,
        "run",
        inject_at_step(6, "gen-1", record_time_and_fail),
        step_settings={"failure_wait_s": 1},
        deepspeed={"zero_optimization": {f"stage3_{key}": 0 for key in keys}},
    )
