"""The step that a GPU runs: on the CPU as far as that goes, and then on a GPU."""

import contextlib
import gc
import os
import subprocess
import sys

import pytest
import torch

import device_jobs
from device_jobs import (
    ReplayRunner,
    SynchronizationCheck,
    create_click_task,
    generate_click_batches,
    interpreted,
)
from recloop.core import (
    LaunchSettings,
    LoopSettings,
    NonFiniteError,
    RunFolder,
    UserError,
    evaluate,
    fit,
    launch,
)
from recloop.core.optim import cuda_graph
from recloop.sparse import EmbeddingTables, Table
from recloop.sparse.batch.packed_batch import get_id_capacity, pack_batch
from recloop.sparse.kernels.triton import launch as triton_launch
from recloop.sparse.training.graph_inputs import GraphInputs
from recloop.sparse.training.ranking_task import RankingEvaluation

gpu = pytest.mark.gpu
BACKENDS = [
    pytest.param("pytorch", "cpu"),
    pytest.param("triton", "cpu", marks=interpreted),
    pytest.param("pytorch", "cuda", marks=gpu),
    pytest.param("triton", "cuda", marks=gpu),
]
SCHEDULE = {"warmup_steps": 2, "decay": "linear", "total_steps": 9}
CASES = {
    "deepfm": {"schedule": SCHEDULE, "update": {"clip_norm": 0.05, "accumulate": 2}},
    "dlrm": {
        "embeddings": {"optimizer": "adam"},
        "optimizer": {"name": "adagrad"},
        "schedule": SCHEDULE,
    },
    "dcnv2": {"embeddings": {"optimizer": "rowwise_adagrad"}, "optimizer": {"name": "sgd"}},
    "masknet": {"embeddings": {"optimizer": "sgd"}, "update": {"clip_value": 0.01}},
}


@pytest.fixture(autouse=True)
def replayed_on_the_cpu(monkeypatch):
    real = cuda_graph.create_graph_runner
    monkeypatch.setattr(
        cuda_graph, "create_graph_runner", lambda d: ReplayRunner() if d.type == "cpu" else real(d)
    )


def get_case_settings(model):
    return {"model": {"name": model}, **CASES[model]}


def create_loop_settings(steps, **others):
    return LoopSettings(steps=steps, log={"progress": False, "every_steps": 4}, **others)


def assert_same_run(task, expected, tolerance=2e-4):
    def get_state(instance):
        state = instance.state_dict()
        moments = {name: optimizer["state"] for name, optimizer in state["optimizers"].items()}
        return state["model"], moments, state["steps"], instance.statistics()

    torch.testing.assert_close(
        get_state(task), get_state(expected), rtol=tolerance, atol=tolerance, check_device=False
    )


@pytest.mark.parametrize(("kernels", "device"), BACKENDS)
@pytest.mark.parametrize("model", CASES)
def test_fit_matches_cpu_kernels(kernels, device, model):
    batches, replays = generate_click_batches([6, 6, 3]), ReplayRunner.replays
    task, expected = (
        create_click_task(kernels, device, **get_case_settings(model)),
        create_click_task(**get_case_settings(model)),
    )
    losses = [fit(instance, batches, create_loop_settings(9)).loss for instance in (task, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert_same_run(task, expected)
    if (kernels, device) == ("triton", "cpu"):  # each of two shapes was rehearsed and captured
        assert ReplayRunner.replays - replays == 5


@pytest.mark.parametrize(("kernels", "device"), BACKENDS)
def test_resume_on_device_and_back_matches_cpu_run(tmp_path, kernels, device):
    batches, expected = (
        generate_click_batches([4] * 5),
        create_click_task(**get_case_settings("dlrm")),
    )
    fit(expected, batches, create_loop_settings(9))
    for steps, placement in ((2, ()), (7, (kernels, device)), (9, ())):
        task = create_click_task(*placement, **get_case_settings("dlrm"))
        fit(task, batches, create_loop_settings(steps, checkpoint={"every_steps": 2}), out=tmp_path)
    assert_same_run(task, expected)


@pytest.mark.parametrize(("kernels", "device"), BACKENDS[1::2])
def test_load_state_dict_discards_captured_graphs(kernels, device):
    batches, task, expected = (
        generate_click_batches([3] * 6),
        create_click_task(kernels, device),
        create_click_task(),
    )
    fit(expected, batches[:3], create_loop_settings(3))
    fit(task, batches[3:], create_loop_settings(3))
    task.load_state_dict(
        torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, expected.state_dict())
    )
    for batch in batches[3:]:
        task.train_step(batch), expected.train_step(batch)
    assert_same_run(task, expected)


@pytest.mark.parametrize(("kernels", "device"), BACKENDS)
def test_non_finite_step_is_skipped_and_reported_later(tmp_path, kernels, device):
    overrides = {"embeddings": {"optimizer": "adam"}}
    batches, task = generate_click_batches([3] * 6), create_click_task(kernels, device, **overrides)
    fit(expected := create_click_task(**overrides), batches, create_loop_settings(4))
    batches[4].numbers[0, 0], task.metrics = torch.nan, {}  # AUC needs DuckDB
    with pytest.raises(NonFiniteError, match="at step 5; the weights of step 4 are kept"):
        fit(task, batches, create_loop_settings(6), out=tmp_path)
    task.updater.steps = 4
    assert_same_run(task, expected)
    assert RunFolder(tmp_path).list_checkpoints()[-1].step == 4


@pytest.mark.parametrize(("kernels", "device"), BACKENDS)
def test_fp16_overflow_lowers_scale_and_holds_schedule(kernels, device):
    overrides = {"update": {"precision": "fp16"}, "embeddings": {"optimizer": "adam"}}
    overrides["schedule"] = SCHEDULE
    batches, task = generate_click_batches([3] * 6), create_click_task(kernels, device, **overrides)
    for index, batch in enumerate(batches):  # far too large a gradient, or far too small to be
        batch.weights.fill_(1e4 if index in (0, 3) else 0.05)
    for instance in (task, expected := create_click_task(**overrides)):
        fit(instance, batches, create_loop_settings(6))
    assert (task.statistics()["overflows"], task.statistics()["loss_scale"]) == (2, 2**14)
    assert task.table_optimizer.steps == 4
    assert [scheduler.last_epoch for scheduler in task.updater.schedulers] == [4, 4]
    assert_same_run(task, expected, 5e-3)


@pytest.mark.parametrize("kernels", ["pytorch", "triton"])
@pytest.mark.parametrize("model", CASES)
def test_step_reads_no_device_value(monkeypatch, kernels, model):
    for module in ("adam", "adagrad", "sgd"):
        checker = sys.modules[f"torch.optim.{module}"], "_device_dtype_check_for_fused"
        monkeypatch.setattr(*checker, lambda *_, **__: None)
    monkeypatch.setattr(triton_launch, "launch_kernel", lambda *_, **__: None)
    task = create_click_task(kernels, "meta", **get_case_settings(model))
    evaluation = RankingEvaluation(task.model)
    with SynchronizationCheck():
        losses = [task.train_step(batch).loss for batch in generate_click_batches([6, 6, 6, 3])]
        assert evaluation.eval_step(generate_click_batches([5])[0]).loss.is_meta
    assert all(loss.is_meta for loss in losses)
    assert evaluation.metrics["clicks"].sums.is_meta


def test_id_padding_bounds_the_graph_count():
    counts = range(0, 10**6, 37)
    assert all(count <= get_id_capacity(count) <= max(1.25 * count, count + 64) for count in counts)
    graph_inputs = GraphInputs()

    def load_batch(batch):
        return graph_inputs.load_batch(pack_batch(batch, batch.bags, torch.device("cpu")))

    used = {
        load_batch(batch) for n in (300, 150, 20) for batch in generate_click_batches([64] * 30, n)
    }
    assert len(used) <= 6
    (batch,) = generate_click_batches([64], 250)
    loaded = load_batch(batch).batch
    assert loaded.bags.ids[: len(batch.bags.ids)].equal(batch.bags.ids.int())
    torch.testing.assert_close(loaded.get_tensors(), batch.get_tensors())
    assert None in [load_batch(batch) for batch in generate_click_batches(range(1, 40))]


def test_kernels_compile_for_hopper():
    without = {
        name: instance for name, instance in os.environ.items() if name != "TRITON_INTERPRET"
    }
    done = subprocess.run(
        [sys.executable, device_jobs.__file__], env=without, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kernels = [line.split() for line in done.stdout.splitlines()]

    def find_kernels_with(instruction):
        return {name for name, *instructions in kernels if instruction in instructions}

    assert all("griddepcontrol.wait" in kernel for kernel in kernels)
    assert find_kernels_with(".v4.") >= {"_pool_bags", "sum_chunks", "_update_rows"}
    products = {"_linear_forward", "_linear_backward", "_compute_weight_gradients"}
    assert find_kernels_with("wgmma") >= products


def test_triton_rejects_unsupported_dim_and_device(monkeypatch):
    with pytest.raises(UserError, match="up to 1024, got 1025"):
        EmbeddingTables([Table("a", 1, 1025)], use_kernels="triton", device="meta")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UserError, match="need device cuda"):
        create_click_task("triton")


@contextlib.contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@gpu
@pytest.mark.parametrize("kernels", ["pytorch", "triton"])
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_step_in_any_precision_does_not_synchronize(kernels, precision):
    # With fp16, a schedule waits for the overflow flag.
    overrides = get_case_settings("dlrm") | ({"schedule": {}} if precision == "fp16" else {})
    batches, expected = generate_click_batches([512] * 10, 8) * 3, create_click_task(**overrides)
    task = create_click_task(kernels, "cuda", **overrides, update={"precision": precision})
    losses = [task.train_step(batch).loss for batch in batches[:20]]  # captures every graph
    with forbid_synchronization():
        losses += [task.train_step(batch).loss for batch in batches[20:]]
    task.check()
    on_cpu = torch.stack([expected.train_step(batch).loss for batch in batches])
    torch.testing.assert_close(torch.stack(losses).cpu(), on_cpu, rtol=0.05, atol=0.01)
    tables = task.table_optimizer
    state_tensors = [tables.tables.flat_weights, *tables.get_moments()["mean"].values()]
    assert {instance.dtype for instance in state_tensors} == {torch.float32}


@gpu
@pytest.mark.parametrize("kernels", ["pytorch", "triton"])
def test_evaluate_on_gpu_matches_cpu(kernels):
    tasks = [
        RankingEvaluation(instance.model)
        for instance in (create_click_task(kernels, "cuda"), create_click_task())
    ]
    for task in tasks:
        task.metrics = {}  # AUC needs DuckDB
    on_gpu, on_cpu = (evaluate(task, generate_click_batches([50, 7]))["logloss"] for task in tasks)
    assert on_gpu == pytest.approx(on_cpu, rel=1e-5)


@gpu
@pytest.mark.parametrize("kernels", ["pytorch", "triton"])
def test_launch_releases_gpu_memory(tmp_path, kernels):
    def job(name):
        task = create_click_task(kernels, "cuda")
        task.ballast = torch.zeros(1 << 28, device="cuda"), task
        fit(task, generate_click_batches([64] * 4), create_loop_settings(8), out=tmp_path / name)

    memory_usage = []
    for name in "ab":  # the first leaves cuBLAS's workspaces
        gc.disable()
        launch(lambda: job(name), LaunchSettings(device="cuda"))  # noqa: B023
        gc.enable()
        memory_usage.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert memory_usage[1][0] <= memory_usage[0][0]
    assert memory_usage[1][1] < 1 << 30
