"""Saving and loading: resharding, `core.fit`, crash recovery and the load options."""

import functools
import json
import shutil
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import MeanMetric

from engine_jobs import (
    ZERO_STAGES,
    assert_identical,
    assert_same,
    build_gan,
    build_models,
    check_fp16_training,
    compute_gan_loss,
    create_loader,
    fit_gan,
    gather_weights,
    generate_batches,
    inject_at_step,
    raise_key_error,
    run_steps,
    train_reference,
)
from engine_resume_jobs import (
    fit_with_unrecoverable_oom,
    resume_saved_runs,
    resume_training,
    save_runs_until_killed,
    train_with_checkpoint,
)
from recloop import core
from recloop.engines import Engine, Engines, EngineSettings, EnginesTask

TWO_WORKERS = core.LaunchSettings(workers=2, threads_per_worker=1)
STAGE_PAIRS = [(0, 1), (2, 3)]  # one ZeRO stage per engine


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def resumed_runs(runs_directory):
    """Fill `runs_directory` with a two-worker job that is killed, and resume its runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(runs_directory)
        train_with_checkpoint(1, "single-rank")
        with pytest.raises(core.RunError, match="worker 1 was killed by SIGKILL"):
            core.launch(save_runs_until_killed, TWO_WORKERS)
        shutil.copytree("killed", "killed-copy")
        return core.launch(resume_saved_runs, TWO_WORKERS)


def compute_resume_reference():
    weights, history = train_reference()
    return weights, history[3:]


def compute_fit_reference():
    loader = create_loader()
    batches = []
    for epoch in range(2):
        loader.set_epoch(epoch)
        batches += loader
    return train_reference(batches[:10])[0]


def test_resume_after_kill_on_two_workers_is_bit_identical(resumed_runs):
    weights, learning_rates, resumed_from = resumed_runs["killed"]
    expected_weights, expected_learning_rates, _ = resumed_runs["uninterrupted"]
    assert_identical(weights, expected_weights)
    torch.testing.assert_close(weights, compute_fit_reference(), rtol=0, atol=1e-5)
    assert resumed_from == 4
    assert learning_rates == expected_learning_rates
    assert learning_rates == pytest.approx(
        {"gen-1": 0.01 * 0.9**10, "gen-2.critic": 0.01 * 0.8**10}
    )


def test_resume_after_kill_on_one_worker_matches_uninterrupted_run(runs_directory, resumed_runs):
    weights, learning_rates, resumed_from = fit_gan((2, 3), runs_directory / "killed-copy")
    expected_weights, expected_learning_rates, _ = resumed_runs["uninterrupted"]
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-5)
    assert resumed_from == 4
    assert learning_rates == expected_learning_rates


def test_fit_after_error_on_one_rank_resumes_from_previous_step(resumed_runs):
    weights, _, resumed_from = resumed_runs["failed"]
    torch.testing.assert_close(weights, compute_fit_reference(), rtol=0, atol=1e-5)
    assert resumed_from == 5


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_load_at_other_stage_and_world_size_matches_reference(runs_directory, resumed_runs, stage):
    expected = compute_resume_reference()
    assert_same(resumed_runs[stage], expected)
    assert_same(resume_training(stage, runs_directory / f"manual-{stage}"), expected)
    assert_same(resume_training(3 - stage, runs_directory / f"manual-{stage}"), expected)


def test_load_single_rank_checkpoint_on_two_workers_matches_reference(resumed_runs):
    assert_same(resumed_runs["single-rank"], compute_resume_reference())


def test_resume_in_bf16_on_two_workers_is_bit_identical(resumed_runs):
    uninterrupted, resumed = resumed_runs["bf16"]
    assert_identical(resumed[0], uninterrupted[0])


@pytest.mark.parametrize("stage", ZERO_STAGES)
@pytest.mark.parametrize("optimizer_class", [torch.optim.Adagrad, torch.optim.NAdam])
def test_resume_in_bf16_with_other_optimizers_is_bit_identical(stage, optimizer_class):
    options = {"optimizer_class": optimizer_class, "precision": "bf16"}
    uninterrupted = train_with_checkpoint(stage, "run", **options)
    assert_identical(resume_training(stage, "run", **options)[0], uninterrupted[0])


def test_resume_with_factored_optimizer_state_is_bit_identical(tmp_path):
    options = {"optimizer_class": torch.optim.Adafactor}
    with build_gan(**options) as engines, build_gan(**options) as resumed:
        run_steps(engines)
        engines.save(tmp_path)
        resumed.load(tmp_path)
        run_steps(engines)
        run_steps(resumed)
        assert_identical(gather_weights(resumed), gather_weights(engines))


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_resume_in_fp16_restores_loss_scale(stage, monkeypatch):
    # DeepSpeed requires hardware fp16 support, but PyTorch can compute in fp16 on any CPU.
    accelerator = "deepspeed.accelerator.cpu_accelerator.CPU_Accelerator"
    build_gan().close()  # imports DeepSpeed with the CPU accelerator
    monkeypatch.setattr(f"{accelerator}.is_fp16_supported", lambda _: True)
    check_fp16_training(stage, "cpu")


def test_fit_after_partial_step_saves_no_checkpoint():
    with pytest.raises(KeyError):
        fit_gan(2, "run", inject_at_step(6, "gen-2.critic", raise_key_error))
    assert core.RunFolder("run").list_checkpoints()[-1].step == 4


def test_step_error_with_failing_save_raises_original_error():
    Path("run").write_text("a file")
    with build_gan(out="run") as engines, pytest.raises(KeyError) as exc_info:
        run_steps(engines, loss_fn=inject_at_step(2, "gen-1", raise_key_error))
    assert "could not be saved" in exc_info.value.__notes__[0]


@pytest.mark.parametrize("stages", STAGE_PAIRS)
@pytest.mark.parametrize("out", [None, "run"])
def test_fit_with_early_stopping_logs_and_restores_best_weights(stages, out):
    weights_by_step = {}

    def evaluate_batch(engines, batch):
        weights_by_step[engines.steps] = gather_weights(engines)
        assert not engines["gen-1"].module.training
        return torch.tensor(abs(engines.steps - 4.0)), engines["gen-1"](batch[0]).mean()

    log = {"progress": False, "every_steps": 1, "weights": ["gen-1.0.*"]}
    loop = core.LoopSettings(eval_every_steps=2, stopping={"patience": 1}, log=log)
    with build_gan(stages) as engines:
        metrics = {"mean": MeanMetric()}
        task = EnginesTask(engines, compute_gan_loss, evaluate=evaluate_batch, metrics=metrics)
        result = core.fit(task, create_loader(), loop, valid=generate_batches()[:1], out=out)
        assert_identical(gather_weights(engines), weights_by_step[4])
        reference_model = build_models()["gen-1"]
        reference_model.load_state_dict(engines["gen-1"].weights())
        noise = generate_batches()[0][0]
        assert engines["gen-1"](noise).allclose(reference_model(noise))
    assert (result.steps, result.best_step) == (6, 4)
    assert "mean" in result.evaluation["valid"]
    if out:
        record = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
        assert record["loss"] == pytest.approx(record["gen-1/loss"] + record["gen-2.critic/loss"])
        assert record["parameters"] == 287
        assert "weights/gen-1.0.weight/norm" in record


def test_warm_start_with_optimizer_matches_load_with_restart_steps():
    train_with_checkpoint(3, "source")
    with build_gan(2, seed=5) as engines, build_gan(0, seed=6) as loaded:
        core.WarmStart("source", optimizer=True).apply(EnginesTask(engines, compute_gan_loss))
        loaded.load("source", restart_steps=True)
        run_steps(engines)
        run_steps(loaded)
        expected = gather_weights(loaded)
        torch.testing.assert_close(gather_weights(engines), expected, rtol=0, atol=1e-5)


def get_training_progress(engines):
    generator = engines["gen-1"]
    has_optimizer_state = any(generator.adapter.optimizer.state.values())
    return engines.steps, generator.steps, round(generator.lr, 8), has_optimizer_state


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (3, 3, 0.5, True)),
        ({"weights_only": True}, (0, 0, 0.01, False)),
        ({"restart_steps": True}, (0, 0, 0.01, True)),
        ({"configured_rate": True}, (3, 3, 0.00729, True)),
    ],
)
def test_load_options_select_restored_state(options, expected):
    with build_gan(1, out="run") as engines, build_gan(2, seed=5) as restored:
        run_steps(engines, generate_batches()[:3])
        engines.set_lr(0.5)
        engines.save()
        assert restored.load("run", **options).step == 3
        assert get_training_progress(restored) == expected
        assert_identical(gather_weights(restored), gather_weights(engines))


def test_load_with_shape_mismatch_raises_if_strict_and_otherwise_reports():
    train_with_checkpoint(0, "run")
    saved_weights = core.RunFolder("run").list_checkpoints()[0].load("task", "model")
    model = build_models(seed=5)["gen-1"]
    model[3] = nn.Linear(7, 4)
    engine = Engine(model, torch.optim.AdamW(model.parameters()), EngineSettings(zero_stage=3))
    with Engines({"gen-1": engine}) as engines:
        initial_weights = gather_weights(engines)
        message = r"gen-1.3.weight has saved shape \[5, 7\], expected \[4, 7\]"
        with pytest.raises(core.UserError, match=message):
            engines.load("run")
        assert_identical(gather_weights(engines), initial_weights)
        report = engines.load("run", strict=False)
        expected_names = {"gen-1.3.bias", "gen-2.critic.0.bias", "the optimizer of gen-1"}
        assert expected_names < set(report.not_loaded)
        for name, value in gather_weights(engines).items():
            assert value.equal(initial_weights[name] if ".3." in name else saved_weights[name])


def test_save_replaces_tags_but_not_steps_of_other_runs():
    with build_gan(2, out="run") as engines, build_gan(out="run") as other:
        for batch in generate_batches()[:3]:
            run_steps(engines, [batch])
            engines.save(keep=2)
            engines.save(keep=2)
            engines.save(tag="best")
        assert [checkpoint.step for checkpoint in core.RunFolder("run").list_checkpoints()] == [
            2,
            3,
        ]
        with pytest.raises(core.UserError, match="already has step 2, and this is step 0"):
            other.save()
        assert other.load(step=2).step == 2
        assert other.load(tag="best").step == 3
        other.load(step=2)
        other.save(tag="best")
        # Simulates a writer that is killed between its two renames.
        Path("run/tags/best").rename("run/tags/.best.replaced")
        assert engines.load(tag="best").step == 2
        with pytest.raises(core.UserError, match="a tag is"):
            engines.save(tag="../elsewhere")


def test_save_into_fit_directory_accepts_only_tags():
    fit_gan(0, "run")
    with build_gan(out="run") as engines:
        assert engines.load().step == 10
        assert engines.save(tag="final").name == "final"
        with pytest.raises(core.UserError, match="belong to fit"):
            engines.save()


def test_load_missing_or_corrupt_checkpoint_raises():
    with build_gan(out="run") as engines:
        with pytest.raises(core.UserError, match="does not exist"):
            engines.load()
        path = engines.save(tag="start")
        with pytest.raises(core.UserError, match="no valid checkpoint"):
            engines.load()
        with pytest.raises(core.UserError, match=r"it has \['start'\]"):
            engines.load(tag="end")
        (path / "state.json").write_text("{}")
        with pytest.raises(core.RunError, match="altered"):
            engines.load(tag="start")


def test_resume_with_different_loader_seed_raises_user_error():
    loop = core.LoopSettings(steps=12, log={"progress": False})
    fit_gan(0, "run")
    loader = core.SharedBatches(TensorDataset(*generate_batches([45])[0]), 8, seed=4)
    with build_gan() as engines, pytest.raises(core.UserError, match="had seed 3, and now has 4"):
        core.fit(EnginesTask(engines, compute_gan_loss), loader, loop, out="run")


@pytest.mark.parametrize(("stage", "in_backward"), [(3, False), (2, True)])
def test_unrecoverable_oom_stops_all_workers_and_keeps_checkpoint(stage, in_backward):
    with pytest.raises(core.RunError, match=r"(?s)worker 1 failed.*OutOfMemoryError"):
        core.launch(functools.partial(fit_with_unrecoverable_oom, stage, in_backward), TWO_WORKERS)
    assert time.time() - float(Path("failure-time").read_text()) < 30
    weights, _, resumed_from = fit_gan(stage, "run")
    assert resumed_from == 4
    torch.testing.assert_close(weights, compute_fit_reference(), rtol=0, atol=1e-5)
