import functools
from types import SimpleNamespace

import pytest
import torch

from recloop import core

pytest.importorskip("torchrec")

import own_torchrec_model as example
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel

import torchrec_task_jobs as jobs
from recloop.core.launchers.dispatch import group_of_one
from recloop.sparse.sharded import Sharder, TorchRecTask


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("torchrec_task")
    job = functools.partial(jobs.run_two_rank_jobs, directory)
    resumed_result, example_result = core.launch(job, core.LaunchSettings(workers=2))
    return SimpleNamespace(
        directory=directory, resumed_result=resumed_result, example_result=example_result
    )


def load_last_state(run_directory, key="model"):
    with core.RunFolder(run_directory).reading("last") as checkpoint:
        return checkpoint.load("task", key)


@pytest.mark.parametrize("plan_name", jobs.PLANS)
def test_task_under_any_plan_matches_unsharded_pytorch(runs, plan_name):
    model = jobs.create_unsharded_model()
    param_groups = [
        {"params": model.tables.parameters(), "momentum": 0},
        {"params": model.layers.parameters()},
    ]
    optimizer = torch.optim.SGD(param_groups, jobs.LEARNING_RATE, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    for batch in example.SyntheticClicks(range(jobs.STEP_COUNT)):
        optimizer.zero_grad()
        loss, _ = example.compute_loss_and_scores(model, batch)
        loss.backward()
        optimizer.step()
        scheduler.step()
    actual = load_last_state(runs.directory / plan_name)
    torch.testing.assert_close(actual, model.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("key", ["model", "optimizer"])
def test_sharder_with_rowwise_adagrad_matches_torchrec_sharder(runs, key):
    actual = load_last_state(runs.directory / "recloop", key)
    expected = load_last_state(runs.directory / "torchrec", key)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("key", ["model", "optimizer"])
def test_resume_under_another_plan_matches_uninterrupted_run(runs, key):
    actual = load_last_state(runs.directory / "resumed", key)
    expected = load_last_state(runs.directory / "uninterrupted", key)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_evaluation_with_rank_without_batches_counts_no_extra_rows(runs):
    assert runs.resumed_result.resumed_from == 7
    metrics = runs.resumed_result.evaluation["valid"]
    assert metrics["rows"] == 3 * example.BATCH_SIZE // 2
    assert 0 < metrics["auc"] < 1


def test_example_resumed_on_one_rank_matches_two_ranks(runs):
    result = example.train_model(runs.directory / "example copy", 80)
    assert result.resumed_from == 40
    assert result.evaluation["valid"]["auc"] > 0.7
    assert result.evaluation["valid"]["rows"] == 2400
    assert runs.example_result.evaluation["valid"]["rows"] == 2400
    actual = load_last_state(runs.directory / "example copy")
    expected = load_last_state(runs.directory / "example")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("key", "value"), [("accumulate", 2), ("clip_norm", 1), ("precision", "fp16")]
)
def test_task_with_unsupported_update_setting_raises(key, value):
    with pytest.raises(core.UserError, match=rf"does not support update\.{key}={value}"):
        TorchRecTask(None, None, None, update=core.UpdateSettings(**{key: value}))


def test_train_step_with_non_finite_loss_or_invalid_id_changes_no_weight():
    with group_of_one():
        task = example.create_task()
        batch = next(iter(example.SyntheticClicks([0])))
        initial_weights = [weight.clone() for weight in task.model.parameters()]
        batch.dense_features[0] = torch.nan
        with pytest.raises(core.NonFiniteError):
            task.train_step(batch)
        batch.sparse_features.values()[0] = example.USER_COUNT
        with pytest.raises(core.UserError, match="has id 200, but its table has rows 0 to 199"):
            task.train_step(batch)
        weights = [weight.detach() for weight in task.model.parameters()]
        torch.testing.assert_close(weights, initial_weights)


def test_sharder_with_unsupported_fused_param_falls_back_to_fbgemm(caplog):
    fused_params = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "weight_decay": 0.1}
    with group_of_one():
        model = DistributedModelParallel(example.Ranker(), sharders=[Sharder(fused_params)])
        class_names = {type(tbe).__name__ for _, tbe in model.module.tables.iter_tbe_modules()}
    assert class_names == {"SplitTableBatchedEmbeddingBagsCodegen"}
    assert "weight_decay" in caplog.text
