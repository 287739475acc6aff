import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from jobs import (
    create_dataset,
    create_loop_settings,
    create_model,
    create_shuffled_loader,
    create_stochastic_task,
    flatten_weights,
    mse_loss,
    read_logged_values,
)
from loader_jobs import AugmentedDataset
from recloop.core import ModuleTask, RunFolder, ScheduleSettings, UserError, WarmupDecay, fit

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


class UnsizedDataset(IterableDataset):
    def __iter__(self):
        return (create_dataset()[index] for index in torch.randperm(50))


class PrivateRngShuffler:
    def __init__(self, items):
        self.items = list(items)
        self.random = random.Random(0)

    def __iter__(self):
        self.random.shuffle(self.items)
        return iter(self.items)


LOADERS = {
    "private rng": lambda: PrivateRngShuffler(DataLoader(create_dataset(), 8)),
    "sampler with private rng": lambda: DataLoader(
        create_dataset(), 8, sampler=PrivateRngShuffler(range(50))
    ),
    "list": lambda: list(DataLoader(create_dataset(), 8)),
    "shuffled": create_shuffled_loader,
    "custom generator": lambda: DataLoader(create_dataset(), 8, True, generator=torch.Generator()),
    "augmented": lambda: DataLoader(AugmentedDataset(create_dataset()), 8, True),
    "augmented in workers": lambda: DataLoader(
        AugmentedDataset(create_dataset()), 8, True, num_workers=1
    ),
    "augmented in forked workers": lambda: DataLoader(
        AugmentedDataset(create_dataset()), 8, True, num_workers=1, multiprocessing_context="fork"
    ),
    "persistent": lambda: DataLoader(
        create_dataset(), 8, True, num_workers=1, persistent_workers=True
    ),
    "by epoch": lambda: DataLoader(
        create_dataset(), 8, sampler=DistributedSampler(create_dataset(), 1, 0)
    ),
    "unsized": lambda: DataLoader(UnsizedDataset(), 8),
    "stateful": lambda: StatefulDataLoader(create_dataset(), 8, True),
    "stateful with workers": lambda: StatefulDataLoader(create_dataset(), 8, True, num_workers=1),
}


class CrashError(Exception):
    pass


def run_attempt(out, data, crash_step=None, **loop_settings):
    def train_step(batch):
        if task.updater.steps + 1 == crash_step:
            raise CrashError
        return ModuleTask.train_step(task, batch)

    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    task = create_stochastic_task()
    task.train_step = train_step
    settings = create_loop_settings(
        checkpoint={"every_steps": 1}, log={"every_steps": 4}, **loop_settings
    )
    result = fit(task, data(), settings, valid=DataLoader(create_dataset(9, 1), 4), out=out)
    return flatten_weights(task.model), result


@pytest.mark.parametrize("name", LOADERS)
def test_resume_after_crash_matches_uninterrupted_run(tmp_path, name):
    expected, _ = run_attempt(None, LOADERS[name], epochs=4)
    assert run_attempt(tmp_path / "reference", LOADERS[name], epochs=4)[0].equal(expected)
    for crash_step in (2, 7, 8, 9, 15, 19):  # epochs have 7 steps
        with pytest.raises(CrashError):
            run_attempt(tmp_path / "interrupted", LOADERS[name], crash_step, epochs=4)
    final_weights, result = run_attempt(tmp_path / "interrupted", LOADERS[name], epochs=4)
    assert (result.steps, result.resumed_from) == (28, 18)
    assert final_weights.equal(expected)
    for key in ("step", "epoch", "loss", "lr", "valid/loss"):
        assert read_logged_values(tmp_path / "interrupted", key) == read_logged_values(
            tmp_path / "reference", key
        )


@pytest.mark.parametrize("name", ["shuffled", "unsized", "stateful", "custom generator"])
def test_resume_with_higher_limit_matches_longer_run(tmp_path, name):
    for limit in ({"steps": 3}, {"steps": 7}, {"epochs": 1}, {"epochs": 2}, {"steps": 23}):
        final_weights, _ = run_attempt(tmp_path, LOADERS[name], **limit)
    assert final_weights.equal(run_attempt(None, LOADERS[name], steps=23)[0])


def test_resume_map_style_loader_skips_without_loading(tmp_path):
    run_attempt(tmp_path, LOADERS["augmented"], steps=5)
    data = AugmentedDataset(create_dataset())
    run_attempt(tmp_path, lambda: DataLoader(data, 8, True), steps=6)
    assert data.read_count == 8


def test_resume_finished_run_trains_no_step(tmp_path, caplog):
    caplog.set_level("INFO", "recloop")
    first_weights, first = run_attempt(tmp_path, create_shuffled_loader, steps=10)
    log = (tmp_path / "metrics.jsonl").read_bytes()
    for steps in (10, 4):
        repeated_weights, repeated = run_attempt(
            tmp_path, create_shuffled_loader, crash_step=11, steps=steps
        )
        assert (repeated.steps, repeated.resumed_from, repeated.evaluation) == (
            10,
            10,
            first.evaluation,
        )
        assert repeated_weights.equal(first_weights)
    assert "nothing to train" in caplog.text
    assert (tmp_path / "metrics.jsonl").read_bytes() == log


def test_resume_after_crash_preserves_early_stopping(tmp_path):
    stopping_options = {"eval_every_steps": 2, "stopping": {"patience": 4, "min_delta": 0.02}}
    expected_weights, expected = run_attempt(None, create_shuffled_loader, **stopping_options)
    with pytest.raises(CrashError):
        run_attempt(
            tmp_path, create_shuffled_loader, crash_step=expected.steps - 2, **stopping_options
        )
    final_weights, result = run_attempt(tmp_path, create_shuffled_loader, **stopping_options)
    assert (result.steps, result.best_step) == (expected.steps, expected.best_step)
    assert final_weights.equal(expected_weights)


def test_resume_after_schedule_end_uses_final_learning_rate(tmp_path):
    for steps in (10, 20):
        model = create_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = WarmupDecay(optimizer, ScheduleSettings(decay="linear", total_steps=steps))
        task = ModuleTask(model, optimizer, mse_loss, scheduler=scheduler)
        fit(
            task,
            create_shuffled_loader(),
            create_loop_settings(steps=steps, log={"every_steps": 1}),
            out=tmp_path,
        )
    assert read_logged_values(tmp_path, "lr")[9:] == pytest.approx([0.01] * 11)
    assert read_logged_values(tmp_path, "train_time_s") == sorted(
        read_logged_values(tmp_path, "train_time_s")
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"task": lambda: create_stochastic_task(hidden_size=9)},
            r"0.weight was \[8, 4\], is now \[9, 4\]",
        ),
        ({"task": lambda: create_stochastic_task(lr=0.5)}, r"lr was \[0.01\], is now \[0.5\]"),
        ({"data": DataLoader(create_dataset(), 9)}, "batch_size was 8, is now 9"),
        ({"data": DataLoader(create_dataset(51), 8)}, "examples was 50, is now 51"),
        ({"fixed": {"day": 2}}, "day was 1, is now 2"),
    ],
)
def test_resume_changed_fingerprint_reports_difference(tmp_path, change, message):
    def run_training(task=create_stochastic_task, data=None, fixed=None):
        fit(
            task(),
            data or create_shuffled_loader(),
            create_loop_settings(steps=2),
            out=tmp_path,
            fixed=fixed or {"day": 1},
        )

    run_training()
    with pytest.raises(UserError, match=message):
        run_training(**change)
    assert RunFolder(tmp_path).read_metadata()["status"] == "finished"
