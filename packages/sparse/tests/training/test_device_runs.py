"""Whole runs from a file with each choice of kernels, and TorchRec's pipeline on one device."""

import numpy as np
import pytest
import torch

from device_jobs import create_click_task, generate_click_batches, interpreted
from recloop import sparse
from recloop.core import LoopSettings, NonFiniteError, Updater, UserError, fit, group_of_one
from recloop.sparse import Table
from recloop.sparse.models.ranking_model import Placement
from recloop.sparse.training.settings import fbgemm_runs_on_cuda
from sharded_jobs import assert_same, train, write_log

gpu = pytest.mark.gpu
ON_CPU = {"device": "cpu"}


@pytest.fixture
def log(tmp_path):
    pytest.importorskip("duckdb"), pytest.importorskip("tomli_w")
    return write_log(tmp_path / "log.csv", rows=90)


def require_fbgemm(device):
    pytest.importorskip("torchrec", exc_type=ImportError)
    if device == "cuda" and not fbgemm_runs_on_cuda():
        pytest.skip("FBGEMM's CUDA build does not load")


@pytest.mark.parametrize(
    ("device", "kernels"),
    [
        pytest.param("cpu", "triton", marks=interpreted),
        *(pytest.param("cuda", kernels, marks=gpu) for kernels in ("recloop", "triton", "pytorch")),
    ],
)
def test_train_with_any_backend_matches_cpu(log, tmp_path, device, kernels):
    placement, defaults = {"device": device, "sharding": {"kernels": kernels}}, {"batch_size": 16}
    defaults["update"] = {"precision": "fp32"}
    moved_run, cpu_run = tmp_path / "moved", tmp_path / "stayed"
    train(log, cpu_run, defaults, ON_CPU, {"steps": 8})
    for steps, device_settings in ((2, ON_CPU), (7, placement), (8, ON_CPU)):
        train(log, moved_run, defaults, device_settings, {"steps": steps})
    assert_same(moved_run, cpu_run, 1e-3)
    scores = sparse.predict(moved_run, log, **placement)
    np.testing.assert_allclose(scores, sparse.predict(moved_run, log, **ON_CPU), atol=1e-5)
    values = [
        sparse.evaluate(moved_run, log, **device_settings)["logloss"]
        for device_settings in (placement, ON_CPU)
    ]
    assert values[0] == pytest.approx(values[1], rel=1e-5)
    warm = {"steps": 2, "warm_start": {"source": moved_run, "optimizer": True}}
    for name, device_settings in (("warm", placement), ("warm on the cpu", ON_CPU)):
        train(log, tmp_path / name, defaults, warm, device_settings, valid=log)
    assert_same(tmp_path / "warm", tmp_path / "warm on the cpu", 1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("optimizer_type", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_fbgemm_matches_cpu_kernels_and_skips_non_finite_step(device, optimizer_type):
    require_fbgemm(device)
    if (device, optimizer_type) == ("cpu", "adam"):
        pytest.skip("FBGEMM has no Adam on the CPU")
    overrides, batches = (
        {"embeddings": {"optimizer": optimizer_type}},
        generate_click_batches([6] * 7),
    )
    loop = LoopSettings(steps=4, eval_every_steps=2, log={"progress": False})
    fit(expected := create_click_task(**overrides), batches, loop)
    batches[4].numbers[0, 0] = torch.nan
    with group_of_one():
        task = create_click_task("fbgemm", device, sharded=True, **overrides)
        optimizers, task.metrics = task.updater.optimizers, {}
        task.updater = Updater(task.model, optimizers, check_gradients=True, defer_check=True)
        with sparse.staged(batches, task.model) as data, pytest.raises(NonFiniteError, match="5"):
            fit(task, data, loop.replace({"steps": 6}), valid=batches[:2])
        for name, weight in task.model.tables.weights().items():
            (part,), full_table = weight.parts.values(), expected.model.tables.weights()[name]
            torch.testing.assert_close(part.cpu(), full_table, rtol=0, atol=1e-4)
        assert task.table_optimizer.steps == 4


def test_fbgemm_rejects_id_out_of_range():
    require_fbgemm("cpu")
    (batch,) = generate_click_batches([6])
    batch.bags.ids[0] = 40
    with group_of_one(), pytest.raises(UserError, match="'user' has id 40"):
        create_click_task("fbgemm", sharded=True).train_step(batch)


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_train_on_two_gpus_matches_cpu(log, tmp_path):
    require_fbgemm("cuda")
    kinds = {"sharding": {"kinds": {"tags": "row_wise"}}}
    fp32 = {"update": {"precision": "fp32"}}
    train(log, tmp_path / "two", {"steps": 10, "device": "cuda", "workers": 2}, kinds, fp32)
    train(log, tmp_path / "one", {"steps": 10}, ON_CPU)
    assert_same(tmp_path / "two", tmp_path / "one", 1e-3)


@pytest.mark.parametrize(
    ("embedding_dim", "capability", "expected"),
    [(6, (9, 0), "triton"), (1025, (9, 0), "pytorch"), (16, (7, 5), "pytorch")],
)
def test_select_backend_on_one_gpu_prefers_triton(monkeypatch, embedding_dim, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    tables = [Table("a", 3, embedding_dim)]
    assert Placement(torch.device("cuda")).select_backend(tables) == expected


@pytest.mark.parametrize(
    ("row_count", "on_cpu", "on_gpu"), [(900, 32, 32), (2**22 - 1, 1024, 1024), (2**22, 2048, 8192)]
)
def test_default_batch_size_grows_on_gpu_only_for_large_data(row_count, on_cpu, on_gpu):
    pytest.importorskip("duckdb"), pytest.importorskip("tomli_w")
    from recloop.sparse.training.run_setup import _get_default_batch_size

    sizes = [_get_default_batch_size(row_count, torch.device(name)) for name in ("cpu", "cuda")]
    assert sizes == [on_cpu, on_gpu]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_default_precision_follows_the_first_device(log, tmp_path, monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(
            "recloop.sparse.training.run_setup.get_default_precision", lambda device: "bf16"
        )
    train(log, tmp_path / "run", {"steps": 3, "device": device})
    train(
        log, tmp_path / "explicit", {"steps": 1, "device": device, "update": {"precision": "fp32"}}
    )
    monkeypatch.undo()
    train(log, tmp_path / "run", {"steps": 4}, ON_CPU)
    train(log, tmp_path / "on-cpu", {"steps": 1}, ON_CPU)
    runs = [sparse.SavedRun.open(tmp_path / name) for name in ("run", "explicit", "on-cpu")]
    assert [run.settings.update.precision for run in runs] == ["bf16", "fp32", "fp32"]


@gpu
@pytest.mark.parametrize(
    ("model", "kernels", "precision"),
    [
        *((model, "triton", "bf16") for model in ("deepfm", "dlrm", "dcnv2", "masknet")),
        ("deepfm", "triton", "fp16"),
        ("deepfm", "pytorch", "bf16"),
    ],
)
def test_resume_on_gpu_is_bit_identical(tmp_path, model, kernels, precision):
    pytest.importorskip("duckdb"), pytest.importorskip("tomli_w")
    log = write_log(tmp_path / "log.csv", rows=20_000)
    settings = {"device": "cuda", "batch_size": 3000, "model": {"name": model}}
    settings |= {"sharding": {"kernels": kernels}, "update": {"precision": precision}}
    settings |= {"schedule": {"warmup_steps": 12}}
    train(log, tmp_path / "uninterrupted", settings, {"steps": 30})
    for steps in (1, 7, 11, 30):  # the seventh step has an epoch's short last batch
        train(log, tmp_path / "resumed", settings, {"steps": steps})
    assert_same(tmp_path / "resumed", tmp_path / "uninterrupted", 0)


@interpreted
def test_train_without_requested_gpu_creates_no_run(log, tmp_path):
    with pytest.raises(UserError, match="no usable GPU"):
        train(log, tmp_path / "run", {"device": "cuda"})
    assert not (tmp_path / "run").exists()
