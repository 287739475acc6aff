import collections

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from recloop.core.checkpoint.async_writer import AsyncCheckpointWriter
from recloop.core.checkpoint.format import Checkpoint, CheckpointSummary


def test_checkpoint_tensors_round_trip_and_load_with_dcp(tmp_path):
    state = {
        "a": {"b": torch.rand(3, 2).t(), 0: torch.tensor(True), "0": torch.empty(0, 2)},
        "a/b": torch.rand(4).bfloat16(),
        "array": np.arange(3, dtype=np.uint32),
        "sparse": torch.eye(3).to_sparse(1),
        "counts": collections.Counter([4, 4]),
    }
    with AsyncCheckpointWriter(tmp_path, keep=1) as writer:
        writer.save(CheckpointSummary(1), {"task": state})
        expected = state["a/b"].clone()
        state["a/b"].zero_()  # training continues while the thread writes
    checkpoint = Checkpoint.from_step(tmp_path, 1)
    loaded = checkpoint.load("task")
    torch.testing.assert_close(loaded, state | {"a/b": expected}, rtol=0, atol=0)
    assert type(loaded["counts"]) is collections.Counter
    dcp_state = {"task/a/b": torch.empty(2, 3)}
    dcp.load(dcp_state, checkpoint_id=checkpoint.path, no_dist=True)
    assert dcp_state["task/a/b"].equal(state["a"]["b"])
