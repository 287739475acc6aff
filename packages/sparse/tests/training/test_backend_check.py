"""The check of a backend against the CPU accepts correct kernels and rejects injected faults."""

import pytest
import torch

from device_jobs import TABLES, interpreted
from recloop.bench.doctor.checks import check_gpu_backends
from recloop.core import LaunchSettings, RunError, launch
from recloop.sparse import Table, TaskSettings
from recloop.sparse.embeddings.sharding_settings import ShardingSettings
from recloop.sparse.kernels.triton import launch as triton_launch
from recloop.sparse.models.ranking_model import Placement
from recloop.sparse.training import backend_check
from recloop.sparse.training.backend_check import verify_backend, verify_default_model

DEVICES = [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]


def verify_small_model(device):
    settings = TaskSettings.load({"model": {"name": "dcnv2", "top": [8], "cross_layers": 1}})
    placement = Placement(torch.device(device), False, ShardingSettings(kernels="triton"), 64)
    verify_backend(2, TABLES[:1], ["label"], settings, placement)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("disabled_kernel", "message"),
    [(None, None), ("_update_rows", "tables.user"), ("_update_parameters", "dense.")],
)
def test_verify_backend_detects_a_disabled_kernel(monkeypatch, device, disabled_kernel, message):
    launch_kernel = triton_launch.launch_kernel

    def launch_others(kernel, *args, **kwargs):
        if kernel.fn.__name__ != disabled_kernel:
            launch_kernel(kernel, *args, **kwargs)

    monkeypatch.setattr(triton_launch, "launch_kernel", launch_others)
    if disabled_kernel is None:
        verify_small_model(device)
        return
    with pytest.raises(RunError, match=f"triton backend .* does not match .* {message}"):
        verify_small_model(device)


@pytest.mark.parametrize("model", ["deepfm", "dlrm", "dcnv2", "masknet"])
@pytest.mark.parametrize("optimizers", [("adam", "adagrad"), ("sgd", "sgd"), ("adagrad", "adam")])
def test_verify_backend_accepts_bf16_rounding(model, optimizers):
    settings = TaskSettings.load(
        {"model": {"name": model, "activation": "relu"}, "update": {"precision": "bf16"}},
        {"optimizer": {"name": optimizers[0]}, "embeddings": {"optimizer": optimizers[1]}},
    )
    tables = [Table(f"t{index}", 3**index, 16, "mean") for index in range(9)]
    placement = Placement(sharding=ShardingSettings(kernels="pytorch"), batch_size=64)
    verify_backend(13, tables, ["click", "buy"], settings, placement)


def test_verify_backend_accepts_sharded_tables_on_two_workers():
    pytest.importorskip("torchrec", exc_type=ImportError)
    placing = LaunchSettings(workers=2, device="cpu")
    assert launch(lambda: verify_default_model("fbgemm", "cpu"), placing) == "sharded"


@pytest.fixture
def select_on_mock_gpu(tmp_path, monkeypatch):
    """Return a function that gives the selected backend, and the backends that it checked."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))

    def select_backend(kernels="recloop", faulty=(), precision="bf16", gpu_name="A"):
        checked = []

        def verify_with_faults(dense_count, tables, labels, settings, placement):
            checked.append(placement.select_backend(tables))
            if checked[-1] in faulty:
                raise RunError(f"{checked[-1]} does not match")

        monkeypatch.setattr(backend_check, "verify_backend", verify_with_faults)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: gpu_name)
        settings = TaskSettings(update={"precision": precision})
        placement = Placement(torch.device("cuda"), False, ShardingSettings(kernels=kernels))
        placement = backend_check.select_verified_placement(2, TABLES, ["y"], settings, placement)
        return placement.select_backend(TABLES), checked

    return select_backend


def test_check_repeats_only_for_a_new_gpu_or_configuration(select_on_mock_gpu):
    assert select_on_mock_gpu() == ("triton", ["triton"])
    assert select_on_mock_gpu() == ("triton", [])
    assert select_on_mock_gpu(precision="fp32") == ("triton", ["triton"])
    assert select_on_mock_gpu(gpu_name="B") == ("triton", ["triton"])


def test_default_is_pytorch_where_triton_fails_the_check(select_on_mock_gpu, caplog):
    assert select_on_mock_gpu(faulty=["triton"]) == ("pytorch", ["triton", "pytorch"])
    assert "triton does not match" in caplog.text
    assert select_on_mock_gpu() == ("triton", ["triton"])


@pytest.mark.parametrize(
    ("kernels", "failed"), [("triton", "triton"), ("pytorch", "pytorch"), ("recloop", "pytorch")]
)
def test_mismatch_without_a_fallback_stops_the_run(select_on_mock_gpu, kernels, failed):
    with pytest.raises(RunError, match=f"{failed} does not match. Use another"):
        select_on_mock_gpu(kernels, faulty=["triton", "pytorch"])


@pytest.mark.gpu
def test_doctor_verifies_the_default_backend():
    assert check_gpu_backends(["recloop"]) == (["triton"], [])
