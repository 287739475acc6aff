"""Asynchronous checkpoint writes, and pruning of old checkpoints."""

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from recloop.core import workers
from recloop.core.checkpoint import serialization
from recloop.core.checkpoint.device_staging import DeviceSnapshot
from recloop.core.checkpoint.format import Checkpoint, CheckpointSummary, CorruptCheckpointError
from recloop.core.distributed.sharded_tensor import Shards, TensorLike, get_local_shards, is_sharded
from recloop.core.settings import Settings
from recloop.core.state_types import StateDict

# A reader loads complete blocks, so this bounds its memory overhead when it reshards.
_MAX_BLOCK_BYTES = 64 << 20


class CheckpointSettings(Settings):
    """Checkpoint frequency and retention. The last step and each best step are always saved."""

    every_steps: PositiveInt | None = None
    """Interval between checkpoints, in steps."""
    every_s: PositiveFloat | None = 300.0
    """Maximum interval between checkpoints, in seconds."""
    keep: PositiveInt = 2
    """Number of latest checkpoints to retain, in addition to the best one."""


def _allocate_host_buffer(tensor: Tensor) -> Tensor:
    """Allocate through NumPy, whose huge pages make the first copy three times faster."""
    if tensor.nbytes == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).view(tensor.dtype).view(tensor.shape)


def _split_into_blocks(tensor: TensorLike) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Yield `(offsets, block)` pairs that split the local shards along dimension 0."""
    for offsets, shard in get_local_shards(tensor).items():
        if shard.nbytes <= _MAX_BLOCK_BYTES:
            yield offsets, shard
            continue
        rows_per_block = max(_MAX_BLOCK_BYTES // shard[0].nbytes, 1)
        for row in range(0, len(shard), rows_per_block):
            yield (offsets[0] + row, *offsets[1:]), shard[row : row + rows_per_block]


class AsyncCheckpointWriter:
    """Copies state into reusable host buffers, and writes them on a background thread.

    At most one write is in flight, so the memory overhead is one copy of the state. The error of a
    failed write is raised by the next `save`, `poll` or `wait`. The first write also fails if its
    metadata cannot be read back, for example because a newer PyTorch pickles unknown classes.

    Args:
        directory: The parent directory of the step checkpoints.
        keep: The number of latest step checkpoints to retain. None disables pruning.
    """

    def __init__(self, directory: Path, keep: int | None) -> None:
        self._directory = directory
        self._keep = keep
        self._buffers: dict[str, Shards] = {}
        self._executor = ThreadPoolExecutor(1, "recloop-checkpoint")
        self._pending_write: Future[None] | None = None
        self._has_verified_metadata = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._executor.shutdown()
        self._buffers.clear()
        if error_type is None:
            self.wait()

    def save(
        self,
        summary: CheckpointSummary,
        state: Mapping[str, object],
        *,
        path: Path | None = None,
        overwrite: bool = False,
    ) -> None:
        """Snapshot `state` and start writing it. Collective.

        Each rank writes its shards, and rank 0 also writes everything that is not sharded.

        Args:
            summary: The metadata for the manifest.
            state: The nested state. It may be modified as soon as this method returns.
            path: The destination. Defaults to the directory for `summary.step`.
            overwrite: Whether to replace an existing checkpoint at the destination.
        """
        self.wait()
        tensors: StateDict = {}
        encoded_state = serialization.encode_state(state, tensors)
        is_rank_zero = workers.get_rank() == 0
        group = None
        if any(map(is_sharded, tensors.values())):
            group = workers.get_host_group("checkpoint")
        if not is_rank_zero and group is None:
            return

        snapshot = DeviceSnapshot()
        self._buffers = {
            name: self._stage_tensor(name, tensor, snapshot)
            for name, tensor in tensors.items()
            if is_rank_zero or is_sharded(tensor)
        }
        if torch.cuda.is_initialized():
            # A new thread starts on GPU 0, where every rank would create a CUDA context.
            self._executor.submit(torch.cuda.set_device, torch.cuda.current_device())
        if path is None:
            checkpoint = Checkpoint.from_step(self._directory, summary.step)
        else:
            checkpoint = Checkpoint(path)
        self._pending_write = self._executor.submit(
            self._write_checkpoint, checkpoint, snapshot, summary, encoded_state, group, overwrite
        )

    def poll(self) -> bool:
        """Return whether a write is in flight."""
        if self._pending_write is not None and self._pending_write.done():
            self.wait()
        return self._pending_write is not None

    def wait(self) -> None:
        """Block until this rank's write has finished."""
        pending_write = self._pending_write
        self._pending_write = None
        if pending_write is not None:
            pending_write.result()

    def _stage_tensor(self, name: str, tensor: TensorLike, snapshot: DeviceSnapshot) -> Shards:
        previous_buffers = self._buffers[name].parts if name in self._buffers else {}
        buffers = {}
        for offsets, block in _split_into_blocks(tensor):
            buffer = previous_buffers.get(offsets)
            if buffer is None or (buffer.shape, buffer.dtype) != (block.shape, block.dtype):
                buffer = _allocate_host_buffer(block)
            buffers[offsets] = snapshot.stage_copy(buffer, block)
        return Shards(tensor.shape, tensor.dtype, buffers)

    def _write_checkpoint(
        self,
        checkpoint: Checkpoint,
        snapshot: DeviceSnapshot,
        summary: CheckpointSummary,
        encoded_state: object,
        group: dist.ProcessGroup | None,
        overwrite: bool,
    ) -> None:
        snapshot.finish_copies()
        checkpoint.write(summary, encoded_state, self._buffers, group, overwrite=overwrite)
        if workers.get_rank() != 0:
            return
        if not self._has_verified_metadata:  # before pruning deletes any readable checkpoint
            checkpoint.verify_metadata_is_readable()
            self._has_verified_metadata = True
        # A checkpoint that is not resumable must not evict the last one that is.
        if self._keep and summary.resumable:
            _prune_checkpoints(self._directory, self._keep)


def _prune_checkpoints(directory: Path, keep: int) -> None:
    checkpoints = Checkpoint.find_all(directory)
    # A resume may fall back to any retained checkpoint, and then needs that one's best step.
    retained_steps: set[int | None] = set()
    for checkpoint in checkpoints[-keep:]:
        retained_steps.add(checkpoint.step)
        with contextlib.suppress(CorruptCheckpointError):
            retained_steps.add(checkpoint.read_summary().best_step)
    for checkpoint in checkpoints:
        if checkpoint.step not in retained_steps:
            checkpoint.delete_if_unused()
