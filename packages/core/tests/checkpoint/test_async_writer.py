import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jobs import (
    create_dataset,
    create_loop_settings,
    create_model,
    flatten_weights,
    mse_loss,
)
from recloop.core import (
    ModuleTask,
    RunFolder,
    Shards,
    fit,
)
from recloop.core.checkpoint import async_writer, device_staging
from recloop.core.checkpoint.async_writer import AsyncCheckpointWriter
from recloop.core.checkpoint.format import Checkpoint, CheckpointSummary


def test_writer_thread_selects_rank_device_before_writing(tmp_path, monkeypatch):
    calls = []

    def record_call(value):
        calls.append((value, threading.current_thread().name))

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", record_call)
    monkeypatch.setattr(AsyncCheckpointWriter, "_write_checkpoint", lambda *_: record_call("write"))
    with AsyncCheckpointWriter(tmp_path, keep=1) as writer:
        writer.save(CheckpointSummary(1), {"task": {"weight": torch.ones(2)}})
    assert calls == [(3, "recloop-checkpoint_0"), ("write", "recloop-checkpoint_0")]


@pytest.mark.gpu
@pytest.mark.parametrize("free_bytes", [0, 3 << 20, 1 << 30])
def test_save_concurrent_gpu_updates_do_not_affect_snapshot(tmp_path, monkeypatch, free_bytes):
    monkeypatch.setattr(device_staging, "get_free_bytes", lambda device: free_bytes)
    state = {name: torch.zeros(1 << 18, device="cuda") for name in "abc"}
    with AsyncCheckpointWriter(tmp_path, keep=2) as writer:
        torch.cuda._sleep(200_000_000)
        torch._foreach_add_(list(state.values()), 1)
        writer.save(CheckpointSummary(1), {"task": state})
        torch._foreach_add_(list(state.values()), 1)
    saved = Checkpoint.from_step(tmp_path, 1).load("task")
    torch.testing.assert_close(saved, dict.fromkeys("abc", torch.ones(1 << 18)))


@pytest.mark.gpu
def test_resume_across_cpu_and_gpu_matches_cpu_run(tmp_path):
    def run_training(device, steps, out):
        model = create_model().to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
        fit(
            ModuleTask(model, optimizer, mse_loss),
            [create_dataset()[:]],
            create_loop_settings(steps=steps),
            out=tmp_path / out,
        )
        return flatten_weights(model)

    for device, steps in (("cpu", 3), ("cuda", 6), ("cpu", 9)):
        migrated_weights = run_training(device, steps, "migrated")
    torch.testing.assert_close(
        migrated_weights, run_training("cpu", 9, "reference"), rtol=1e-4, atol=1e-4
    )
    assert RunFolder(tmp_path / "migrated").read_metadata()["status"] == "finished"


@given(st.integers(1, 40), st.integers(1, 6), st.integers(4, 400), st.data())
def test_save_in_blocks_loads_into_any_shard(
    tmp_path_factory, row_count, column_count, block_bytes, data
):
    directory = tmp_path_factory.mktemp("blocks")
    full_tensor = torch.randn(row_count, column_count)
    with (
        pytest.MonkeyPatch.context() as patch,
        async_writer.AsyncCheckpointWriter(directory, keep=1) as writer,
    ):
        patch.setattr(async_writer, "_MAX_BLOCK_BYTES", block_bytes)
        writer.save(
            CheckpointSummary(1), {"task": {"weight": full_tensor, "empty": full_tensor[:0]}}
        )
    row = data.draw(st.integers(0, row_count - 1))
    column = data.draw(st.integers(0, column_count - 1))
    shard = torch.zeros(data.draw(st.integers(1, row_count - row)), column_count - column)
    target = Shards(full_tensor.shape, full_tensor.dtype, {(row, column): shard})
    assert Checkpoint.from_step(directory, 1).load("task", into={"weight": target})[
        "empty"
    ].shape == (0, column_count)
    assert shard.equal(full_tensor[row : row + len(shard), column:])
    blocks = [
        block
        for _, block in Checkpoint.from_step(directory, 1)
        .load_lazy("task")["weight"]
        .iterate_blocks()
    ]
    assert torch.cat(blocks).equal(full_tensor)
    assert max(block.nbytes for block in blocks) <= max(block_bytes, 4 * column_count)
