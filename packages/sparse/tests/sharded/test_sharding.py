"""Multi-rank runs against the same runs on one rank. All tests share one launch per world size."""

import functools
import logging

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from recloop import core, sparse
from recloop.core.launchers.dispatch import group_of_one
from recloop.core.observability.loggers import read_json_lines
from recloop.sparse.models.ranking_model import Placement
from recloop.sparse.training.saved_run import build_model
from sharded_jobs import (
    INVALID_RUNS,
    NON_FINITE_RUNS,
    RESUMED_RUN_NAMES,
    RUNS,
    SEED_RUNS,
    assert_same,
    load_last_state,
    run_all_jobs,
    train,
    write_log,
)

pytest.importorskip("torchrec")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharding")
    write_log(directory / "log.csv")
    for seed, (name, row_count) in enumerate({"a": 1000, "b": 130, "one": 1}.items(), 1):
        write_log(directory / f"{name}.csv", row_count, seed)
    return directory


@pytest.fixture(scope="module")
def results(directory):
    """The results of `run_all_jobs`, by world size."""
    results = {}
    for world_size in (2, 1, 3):
        job = functools.partial(run_all_jobs, directory, world_size)
        results[world_size] = core.launch(job, core.LaunchSettings(workers=world_size))
    return results


def read_metrics(run_directory):
    return read_json_lines(run_directory / "metrics.jsonl")


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("name", RUNS)
def test_train_on_several_ranks_matches_single_rank(directory, results, name, world_size):
    actual_run = directory / f"{world_size}/{name}"
    expected_run = directory / f"1/{name}"
    assert_same(actual_run, expected_run)
    assert results[world_size][name].best_step == results[1][name].best_step
    for actual, expected in zip(read_metrics(actual_run), read_metrics(expected_run), strict=True):
        for key, value in expected.items():
            if not key.endswith(("_s", "_worker", "undefined")):
                assert actual[key] == (value and pytest.approx(value, rel=1e-3, abs=1e-4)), key


@pytest.mark.parametrize("name", SEED_RUNS)
def test_train_with_gradient_accumulation_matches_full_batch(directory, results, name, tmp_path):
    train(directory / "log.csv", tmp_path, *SEED_RUNS[name], {"update": {"accumulate": 4}})
    assert_same(tmp_path, directory / f"1/{name}")


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("name", RESUMED_RUN_NAMES)
def test_resume_with_another_world_size_matches_uninterrupted_run(
    directory, results, name, world_size
):
    assert results[world_size]["resumed"][name].resumed_from == 23
    resumed_run = directory / f"resumed on {world_size}/{name}"
    uninterrupted_run = directory / f"2/{name}"
    assert_same(resumed_run, uninterrupted_run)
    assert read_metrics(resumed_run)[-1]["step"] == 50
    assert read_metrics(uninterrupted_run)[-1]["step"] == 50


@pytest.mark.parametrize("world_size", [2, 3])
def test_warm_start_on_several_ranks_matches_single_rank(directory, results, world_size):
    assert_same(directory / f"{world_size}/warm start", directory / "1/warm start")


@pytest.mark.parametrize("world_size", [2, 3])
def test_evaluation_during_training_does_not_change_weights(directory, results, world_size):
    parent = directory / str(world_size)
    assert_same(parent / "periodic evaluation", parent / "final evaluation", within=0)


@pytest.mark.parametrize("world_size", [2, 3])
def test_inference_on_several_ranks_scores_each_row_once(directory, results, world_size):
    actual = results[world_size]
    expected = results[1]
    assert actual["scores"] == pytest.approx(expected["scores"], abs=1e-6)
    written_scores = np.loadtxt(directory / f"{world_size}/scores.csv", skiprows=1)
    assert written_scores == pytest.approx(expected["scores"][:1130], abs=1e-6)

    examples = pd.concat(pd.read_csv(directory / name) for name in ("a.csv", "b.csv"))
    assert actual["metrics"]["rows"] == 1130
    for key, compute_metric in (("auc", roc_auc_score), ("logloss", log_loss)):
        assert actual["metrics"][key] == pytest.approx(expected["metrics"][key], abs=1e-5)
        sklearn_value = compute_metric(
            examples["clicked"], written_scores, sample_weight=examples["worth"]
        )
        assert actual["metrics"][key] == pytest.approx(sklearn_value, abs=1e-5)

    one_row_metrics = actual["one-row metrics"]
    assert (one_row_metrics["rows"], one_row_metrics["auc"]) == (1, None)
    expected_loss = expected["one-row metrics"]["logloss"]
    assert one_row_metrics["logloss"] == pytest.approx(expected_loss, abs=1e-6)


@pytest.mark.parametrize("expected_message", INVALID_RUNS)
def test_train_with_invalid_sharding_raises_and_writes_nothing(
    directory, results, expected_message
):
    assert expected_message in results[2][expected_message]
    assert not (directory / "invalid" / expected_message).exists()


def test_train_with_non_finite_step_keeps_finite_weights_on_all_ranks(directory, results):
    assert "not finite at step 2; the weights of step 1 are kept" in results[2]["diverged"]
    last_metrics = read_metrics(directory / "non-finite/fp16")[-1]
    assert 0 < last_metrics["overflows"] < last_metrics["step"] == 20
    for name in NON_FINITE_RUNS:
        weights = load_last_state(directory / "non-finite" / name)["model"]
        assert all(weight.isfinite().all() for weight in weights.values())


def test_sharded_model_logs_plan_and_detaches_pipeline(tmp_path, caplog):
    data = sparse.DataSettings(label="clicked", lists={"tags": "|"})
    prepared = sparse.prepare(write_log(tmp_path / "log.csv"), tmp_path / "prepared", data)
    settings = sparse.TaskSettings()
    loop_settings = core.LoopSettings(steps=5, log={"progress": False})
    batches = sparse.Batches(prepared.train, 64, seed=0)
    models = []
    with group_of_one(), caplog.at_level(logging.INFO, "recloop"):
        for sharded in (True, False):
            model = build_model(prepared.spec, settings, Placement(sharded=sharded))
            models.append(model)
            with sparse.staged(batches, model) as staged_batches:
                core.fit(sparse.ClickTask(model, settings), staged_batches, loop_settings)
                assert staged_batches.state_dict()["next"] == 5
        parallel_module = models[0].tables.parallel_module
        assert not parallel_module._forward_hooks
        assert not parallel_module.module._forward_hooks
        collection = parallel_module.module.collection
        assert collection.forward.__self__ is collection
        batch = next(iter(batches))
        torch.testing.assert_close(*(model(batch.numbers, batch.bags) for model in models))
    assert "worker 0: 0.0 MB" in caplog.text
    assert "'tags'" in caplog.text


def test_checkpoint_of_row_wise_table_has_one_shard_per_rank(directory, results):
    run_directory = directory / "3/row-wise"
    assert load_last_state(run_directory)["model"]["tables.user.weight"].shape == (41, 16)
    with core.RunFolder(run_directory).reading() as checkpoint:
        saved_weight = checkpoint.load_lazy("task", "model")["tables.user.weight"]
        assert [len(block) for _, block in saved_weight.iterate_blocks()] == [14, 14, 13]
        assert len(list(checkpoint.path.glob("*.distcp"))) == 3
