"""`Engines.step` on one rank: rollback, retries, settings and input validation."""

import functools
import gc

import pytest
import torch
from torch import nn

from engine_jobs import (
    assert_identical,
    assert_same,
    build_gan,
    build_sgd_engine,
    compute_gan_loss,
    create_oom_loss_fn,
    gather_weights,
    generate_batches,
    run_steps,
    train_reference,
)
from recloop import core
from recloop.engines import Engines, StepSettings


def test_step_updates_batch_norm_statistics_only_in_trained_engine():
    def compute_loss(engines, x, name):
        loss = engines["second"](engines["first"](x)).square().mean()
        if len(x) > 8:
            raise MemoryError
        return loss if name == "first" else None

    named_engines = {name: build_sgd_engine(nn.BatchNorm1d(3)) for name in ("first", "second")}
    with Engines(named_engines) as engines:
        engines.step(compute_loss, torch.randn(16, 3) + 5)
        first, second = (engine.module for engine in engines.values())
        assert first.num_batches_tracked == 2
        assert first.running_mean.gt(0.5).all()
        assert second.num_batches_tracked == 0
        assert second.running_var.eq(1).all()


def test_oom_retry_restores_rng_and_preserves_batch():
    def compute_loss(max_batch_size, engines, batch, name):
        loss = engines["model"](batch.pop("x")).square().mean()
        if len(batch["names"]) > max_batch_size:
            return torch.empty(2**60, dtype=torch.int8)
        return loss

    final_weights = []
    for max_batch_size, accumulate in (4, 1), (16, 4):
        torch.manual_seed(0)
        batch = {"x": torch.randn(15, 3), "names": list("abcdefghijklmno")}
        engine = build_sgd_engine(nn.Sequential(nn.Dropout(), nn.Linear(3, 1)))
        with Engines({"model": engine}, StepSettings(accumulate=accumulate)) as engines:
            statistics = engines.step(functools.partial(compute_loss, max_batch_size), batch)
            final_weights.append(gather_weights(engines))
        assert statistics["model/pieces"] == 4
        assert len(batch["x"]) == len(batch["names"]) == 15
    assert_identical(*final_weights)


def test_step_with_exhausted_oom_retries_raises():
    with (
        build_gan(0, {"oom_retries": 1}) as engines,
        pytest.raises(torch.OutOfMemoryError) as exc_info,
    ):
        run_steps(engines, loss_fn=create_oom_loss_fn(3))
    assert "with 2 micro-batch(es)" in exc_info.value.__notes__[0]


class OpaqueBatch:
    def __init__(self, tensors):
        self.tensors = tensors


def test_step_with_custom_split_and_size_matches_reference():
    def split_batch(batch, count):
        chunks = zip(*(tensor.tensor_split(count) for tensor in batch.tensors), strict=True)
        return list(map(OpaqueBatch, chunks))

    def get_batch_size(batch):
        return len(batch.tensors[0])

    def compute_loss(engines, batch, name):
        return create_oom_loss_fn(2)(engines, batch.tensors, name)

    batches = [OpaqueBatch(batch) for batch in generate_batches()]
    with build_gan() as default_engines:
        with pytest.raises(torch.OutOfMemoryError) as exc_info:
            default_engines.step(compute_loss, batches[0])
        assert "no leaf has a batch dimension" in exc_info.value.__notes__[0]

        engines = Engines(default_engines, split=split_batch, size=get_batch_size)
        history = [engines.step(compute_loss, batch) for batch in batches]
        assert_same((gather_weights(engines), history), train_reference())

        engines_with_lossy_split = Engines(
            default_engines,
            StepSettings(accumulate=2),
            split=lambda *args: split_batch(*args)[1:],
            size=get_batch_size,
        )
        with pytest.raises(core.UserError, match=r"sizes \[6\], .* the batch size 12"):
            engines_with_lossy_split.step(compute_loss, batches[0])


@pytest.mark.parametrize(("mode", "expected_count"), [("never", 0), ("step", 1), ("engine", 2)])
def test_collect_garbage_mode_sets_collection_count(mode, expected_count):
    with build_gan(0, {"collect_garbage": mode}) as engines:
        gc.disable()
        try:
            initial_count = gc.get_stats()[2]["collections"]
            run_steps(engines, generate_batches()[:1])
            assert gc.get_stats()[2]["collections"] - initial_count == expected_count
        finally:
            gc.enable()


def test_step_after_keyboard_interrupt_matches_reference():
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with build_gan(2) as engines:
        with pytest.raises(KeyboardInterrupt):
            run_steps(engines, loss_fn=raise_interrupt)
        history = run_steps(engines)
        assert_same((gather_weights(engines), history), train_reference())


@pytest.mark.parametrize(
    ("build_output", "message"),
    [
        (lambda loss: loss.detach(), "has requires_grad=False"),
        (lambda loss: loss.expand(3), r"got a tensor of shape \[3\]"),
        (lambda loss: loss.item(), "got a float"),
        (lambda loss: (loss, dict.fromkeys(range(1001), 0)), "the maximum is 1000"),
        (lambda loss: (loss, {"lr": 1}), "'lr' is reserved"),
        (lambda loss: (loss, {"a": {"b": "text"}}), "a.b must be a scalar"),
    ],
)
def test_step_with_invalid_loss_output_raises_user_error(build_output, message):
    with build_gan() as engines, pytest.raises(core.UserError, match=message):
        run_steps(engines, loss_fn=lambda *args: build_output(compute_gan_loss(*args)[0]))
