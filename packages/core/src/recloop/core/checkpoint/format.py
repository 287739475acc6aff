"""The on-disk checkpoint format and its commit protocol.

Every checkpoint, by step or by tag, is committed in the same way. The ranks write their tensors to
a hidden staging directory. Rank 0 adds `state.json` and then the manifest with all checksums,
flushes the directory and renames it. A checkpoint that is overwritten is first renamed to a backup,
which `recover_backup` restores after a crash.
"""

import contextlib
import dataclasses
import json
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist
import xxhash
from torch import nn

from recloop.core import workers
from recloop.core.checkpoint import serialization
from recloop.core.checkpoint.dcp_io import open_stored_tensors, read_tensors, write_tensors
from recloop.core.distributed.sharded_tensor import TensorLike
from recloop.core.errors import RunError, UserError
from recloop.core.filesystem.atomic_write import (
    create_directory_atomically,
    delete_directory_atomically,
    fsync_path,
    fsync_tree,
    read_versioned_json,
    report_write_errors,
)
from recloop.core.filesystem.checksums import compute_checksum
from recloop.core.filesystem.locks import lock_file
from recloop.core.optim.optimizer_state import unwrap_model
from recloop.core.state_types import JsonObject, StateDict

FORMAT = "recloop-checkpoint"
VERSION = 1
MANIFEST_FILE = "manifest.json"
BACKUP_SUFFIX = ".replaced"
_STATE_FILE = "state.json"
_STEP_DIRECTORY_PATTERN = re.compile(r"step-(\d+)")


class CorruptCheckpointError(RunError):
    """A checkpoint file is missing or does not match its checksum."""


@dataclasses.dataclass(frozen=True)
class CheckpointSummary:
    """The metadata in a checkpoint's manifest. The field names are serialized."""

    step: int
    best_step: int | None = None
    prefers_best: bool = False
    """Whether the run uses early stopping, so that readers default to the best checkpoint."""
    resumable: bool = True
    """False for the last finite weights of a failed run, which have no matching data position."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint directory, which is either complete or absent."""

    path: Path

    @classmethod
    def from_step(cls, directory: Path, step: int) -> Self:
        return cls(directory / f"step-{step:09d}")

    @classmethod
    def find_all(cls, directory: Path) -> list[Self]:
        """Return the step checkpoints in `directory`, in ascending order of step."""
        paths = directory.glob("step-*")
        checkpoints = [cls(path) for path in paths if _STEP_DIRECTORY_PATTERN.fullmatch(path.name)]
        return sorted(checkpoints, key=lambda checkpoint: checkpoint.step)

    @property
    def step(self) -> int:
        """The step in the directory's name. For a tagged checkpoint, use `read_summary`."""
        return int(self.path.name.removeprefix("step-"))

    def write(
        self,
        summary: CheckpointSummary,
        encoded_state: object,
        tensors: Mapping[str, TensorLike],
        group: dist.ProcessGroup | None = None,
        *,
        overwrite: bool = False,
    ) -> None:
        """Write and commit the checkpoint.

        Args:
            summary: The metadata for the manifest.
            encoded_state: The JSON value that `encode_state` returned.
            tensors: The tensors that this rank writes, by path.
            group: If set, all its ranks call this method and rank 0 commits their files.
            overwrite: Whether to replace an existing checkpoint, after its readers finish.

        Raises:
            RunError: If a file cannot be written.
        """

        def run_on_coordinator[T](function: Callable[[], T]) -> T:
            return function() if group is None else workers.run_on_rank_zero(function, group)

        def create_staging_directory() -> str:
            return staging_stack.enter_context(create_directory_atomically(self.path)).name

        def commit() -> None:
            (staging_directory / _STATE_FILE).write_text(json.dumps(encoded_state), "utf-8")
            _write_manifest(staging_directory, summary, shard_checksums)
            with contextlib.ExitStack() as backup_stack:
                if overwrite and self.path.exists():
                    fsync_tree(staging_directory)  # minimizes the time that `path` is absent
                    backup_stack.enter_context(self._move_to_backup())
                staging_stack.close()  # renames the staging directory to `path`

        with report_write_errors(self.path), contextlib.ExitStack() as staging_stack:
            staging_directory = self.path.with_name(run_on_coordinator(create_staging_directory))
            write_tensors(staging_directory, tensors, group)
            shard_checksums = {} if group is None else _flush_shard_files(staging_directory, group)
            run_on_coordinator(commit)

    @contextlib.contextmanager
    def _move_to_backup(self) -> Iterator[None]:
        backup_path = self.path.with_name(f".{self.path.name}{BACKUP_SUFFIX}")
        with report_write_errors(self.path), self._lock_manifest(wait=True):
            self.path.rename(backup_path)
            try:
                yield
            finally:
                recover_backup(backup_path)

    @contextlib.contextmanager
    def _lock_manifest(self, *, shared: bool = False, wait: bool = False) -> Iterator[None]:
        """Lock the manifest if it exists. Readers hold a shared lock."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(lock_file(self.path / MANIFEST_FILE, shared=shared, wait=wait))
            yield

    def _read_manifest(self) -> JsonObject:
        manifest_path = self.path / MANIFEST_FILE
        try:
            manifest = json.loads(manifest_path.read_bytes())
            if manifest.pop("seal") != _compute_manifest_checksum(manifest):
                raise ValueError("checksum mismatch, so it was altered")
        except (OSError, ValueError, LookupError, AttributeError, TypeError) as error:
            raise CorruptCheckpointError(f"{self.path} has an invalid manifest: {error}") from None
        return read_versioned_json(manifest_path, FORMAT, VERSION)

    def read_summary(self) -> CheckpointSummary:
        return CheckpointSummary(**self._read_manifest()["summary"])

    def verify_metadata_is_readable(self) -> None:
        """Raise `RunError` unless this installation can parse the metadata. Reads no tensors."""
        try:
            self.read_summary()
            self._read_encoded_state(())
            open_stored_tensors(self.path)
        except Exception as error:  # unpickling raises arbitrary exception types
            raise RunError(
                f"The checkpoint {self.path} was written, but this installation (Python "
                f"{platform.python_version()}, torch {torch.__version__}) cannot read it back, "
                f"so the run could not be resumed: {error}"
            ) from error

    @contextlib.contextmanager
    def open_verified(self) -> Iterator[Self]:
        """Verify all checksums, and protect the checkpoint from pruning until the block exits.

        Raises:
            FileNotFoundError: If the checkpoint has been pruned.
            CorruptCheckpointError: If a file is missing or does not match its checksum.
        """
        with self._lock_manifest(shared=True, wait=True):
            try:
                for name, expected_checksum in self._read_manifest()["files"].items():
                    path = self.path / Path(name).name
                    if not path.is_file() or compute_checksum(path) != expected_checksum:
                        raise CorruptCheckpointError(f"{path} is missing, truncated or altered")
            except CorruptCheckpointError:
                self.path.stat()  # raises FileNotFoundError if the cause is pruning
                raise
            yield self

    def _read_encoded_state(self, keys: Sequence[str]) -> object:
        node = json.loads((self.path / _STATE_FILE).read_bytes())
        for key in keys:
            if key not in node:
                raise UserError(f"The checkpoint {self.path} has no entry {'/'.join(keys)}.")
            node = node[key]
        return node

    def load(self, *keys: str, into: object = None) -> StateDict:
        """Load part of the state.

        Args:
            keys: The path of the entry, such as `"task", "model"`.
            into: A state of the same structure, whose matching tensors are filled in place.

        Raises:
            UserError: If the entry does not exist, or a sharded tensor in `into` does not match.
        """
        encoded_state = self._read_encoded_state(keys)
        target_tensors: StateDict = {}
        serialization.encode_state(into, target_tensors, "/".join(keys))
        tensors = read_tensors(self.path, "/".join([*keys, ""]), target_tensors)
        return serialization.decode_state(encoded_state, tensors)

    def load_lazy(self, *keys: str) -> StateDict:
        """Return the state under `keys`, with a lazy `StoredTensor` for each tensor."""
        encoded_state = self._read_encoded_state(keys)
        return serialization.decode_state(encoded_state, open_stored_tensors(self.path))

    def load_weights(self, model: nn.Module) -> None:
        """Load the task's model weights into `model`, which may be sharded, DDP or compiled."""
        model = unwrap_model(model)
        model.load_state_dict(self.load("task", "model", into=model.state_dict()))

    def delete_if_unused(self) -> None:
        """Delete the directory, unless a reader holds its lock."""
        with contextlib.suppress(BlockingIOError), self._lock_manifest():
            delete_directory_atomically(self.path)


def recover_backup(backup_path: Path) -> None:
    """Delete a backup if its replacement was committed, and otherwise restore it."""
    path = backup_path.with_name(backup_path.name[1:].removesuffix(BACKUP_SUFFIX))
    if path.exists():
        delete_directory_atomically(backup_path)
    else:
        backup_path.rename(path)


def _compute_manifest_checksum(manifest: Mapping[str, object]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())


def _flush_shard_files(directory: Path, group: dist.ProcessGroup) -> dict[str, str]:
    """Flush this rank's files, which no other machine can do, and all-gather the checksums."""
    local_checksums = {}
    for path in directory.glob(f"__{workers.get_rank()}_*"):
        fsync_path(path)
        local_checksums[path.name] = compute_checksum(path)
    checksums: dict[str, str] = {}
    for rank_checksums in workers.gather(local_checksums, group):
        checksums |= rank_checksums
    return checksums


def _write_manifest(
    directory: Path, summary: CheckpointSummary, shard_checksums: Mapping[str, str]
) -> None:
    checksums = dict(shard_checksums)
    for path in directory.iterdir():
        if path.name not in checksums:
            checksums[path.name] = compute_checksum(path)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "files": checksums,
        "summary": dataclasses.asdict(summary),
    }
    manifest["seal"] = _compute_manifest_checksum(manifest)
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1), "utf-8")
