"""The run directory: its locks, its resume fingerprint and checkpoint selection."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal, Self

from recloop.core import workers
from recloop.core.checkpoint.format import (
    BACKUP_SUFFIX,
    MANIFEST_FILE,
    Checkpoint,
    CorruptCheckpointError,
    recover_backup,
)
from recloop.core.errors import RunError, UserError
from recloop.core.filesystem.atomic_write import PARTIAL_SUFFIX, read_versioned_json, write_json
from recloop.core.filesystem.locks import lock_file
from recloop.core.observability.console import log_warning
from recloop.core.settings import diff_settings
from recloop.core.state_types import JsonObject

FORMAT = "recloop-run"
VERSION = 1
_METADATA_FILE = "run.json"
_TRAINER_LOCK_FILE = ".trainer.lock"
_SAVE_LOCK_FILE = ".saving.lock"
_TAG_PATTERN = re.compile(r"\w[\w.=-]{0,99}", re.ASCII)
_MAX_REPORTED_CHANGES = 6

RunStatus = Literal["running", "finished", "stopped", "failed"]
CheckpointChoice = Literal["best", "last"] | int | None
PathLike = str | os.PathLike[str]


class RunFolder:
    """A run directory, which holds `run.json`, logs and checkpoints.

    Args:
        path: The directory. It need not exist yet.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.checkpoint_directory = self.path / "checkpoints"
        self.tag_directory = self.path / "tags"

    def exists(self) -> bool:
        """Return whether the directory contains `run.json`."""
        return (self.path / _METADATA_FILE).is_file()

    def read_metadata(self) -> JsonObject:
        """Read `run.json`. Raises `UserError` if the directory is not a run."""
        if not self.exists():
            reason = f"it has no {_METADATA_FILE}" if self.path.exists() else "it does not exist"
            raise UserError(f"{self.path} is not a run directory: {reason}.")
        return read_versioned_json(self.path / _METADATA_FILE, FORMAT, VERSION)

    def set_status(self, status: RunStatus) -> None:
        write_json(self.path / _METADATA_FILE, {**self.read_metadata(), "status": status})

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return the step checkpoints in ascending order of step, without verifying them."""
        return Checkpoint.find_all(self.checkpoint_directory)

    def get_tag_path(self, tag: str) -> Path:
        """Return the path of a tagged checkpoint. Raises `UserError` if `tag` is malformed."""
        if not _TAG_PATTERN.fullmatch(tag):
            raise UserError(
                f"Invalid tag={tag!r}: a tag is 1 to 100 ASCII letters, digits and the characters "
                "_ . = -, and starts with a letter, a digit or _."
            )
        return self.tag_directory / tag

    @contextlib.contextmanager
    def acquire_trainer_lock(self) -> Iterator[Self]:
        """Create or reopen the run, and hold its exclusive trainer lock.

        Raises:
            UserError: If another process holds the lock, or the path cannot be used for a run.
        """
        was_created = self._create_directory()
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock_file(self.path / _TRAINER_LOCK_FILE))
            except BlockingIOError:
                raise UserError(f"Another process is training in {self.path}.") from None
            if not self.exists():
                write_json(self.path / _METADATA_FILE, {"format": FORMAT, "version": VERSION})
            self.checkpoint_directory.mkdir(exist_ok=True)
            _delete_staging_directories(self.checkpoint_directory)
            try:
                yield self
            except UserError:
                # Invalid input must not leave a directory that blocks the corrected command.
                if was_created and not self.list_checkpoints():
                    shutil.rmtree(self.path)
                raise

    def _create_directory(self) -> bool:
        """Ensure that the directory is a run or is empty, and return whether it was created."""
        try:
            was_created = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            if self.exists():
                self.read_metadata()  # validates the format version
            elif any(
                entry.name != _TRAINER_LOCK_FILE
                and not entry.match(f".{_METADATA_FILE}.*{PARTIAL_SUFFIX}")
                for entry in self.path.iterdir()
            ):
                raise UserError(
                    f"{self.path} is not empty and is not a run directory. "
                    "Choose another output directory."
                )
            (self.path / _TRAINER_LOCK_FILE).touch()
        except OSError as error:
            raise UserError(
                f"Cannot use {self.path} as a run directory: {error.strerror}"
            ) from None
        return was_created

    def find_backups(self) -> list[Path]:
        """Return the backups of overwrites that are in progress or were interrupted."""
        return list(self.path.glob(f"*/.*{BACKUP_SUFFIX}"))

    @contextlib.contextmanager
    def lock_manual_saves(self) -> Iterator[None]:
        """Hold the lock that serializes manual saves, and clean up after interrupted ones."""
        lock_path = self.path / _SAVE_LOCK_FILE
        lock_path.touch()
        with lock_file(lock_path, wait=True):
            for backup_path in self.find_backups():
                recover_backup(backup_path)
            _delete_staging_directories(self.tag_directory)
            yield

    def get_fingerprint(self, section: str) -> JsonObject | None:
        """Return a section of the resume fingerprint, or None if the run has no checkpoint."""
        if not self.list_checkpoints():
            return None
        return self.read_metadata().get("fixed", {}).get(section)

    def record_or_verify_fingerprint(
        self,
        section: str,
        fingerprint: Mapping[str, object],
        migrate: Callable[[JsonObject], Mapping[str, object]] = dict,
    ) -> None:
        """Store a section of the resume fingerprint, or compare it with the stored one.

        Args:
            section: The key under `fixed` in `run.json`.
            fingerprint: The values that must not change when the run resumes.
            migrate: Converts a fingerprint that an earlier release stored to the current schema.

        Raises:
            UserError: If the run has a checkpoint and a different fingerprint.
        """
        current = json.loads(json.dumps(fingerprint, default=str))
        stored = self.get_fingerprint(section)
        if stored is None:
            metadata = self.read_metadata()
            metadata.setdefault("fixed", {})[section] = current
            write_json(self.path / _METADATA_FILE, metadata)
            return
        changes = diff_settings(migrate(stored), current)
        if not changes:
            return
        description = "; ".join(changes[:_MAX_REPORTED_CHANGES])
        if len(changes) > _MAX_REPORTED_CHANGES:
            description += f"; and {len(changes) - _MAX_REPORTED_CHANGES} more"
        raise UserError(
            f"Cannot resume {self.path} with a different configuration: {description}.\n"
            "Train in a new output directory, optionally with this run as a warm start."
        )

    def select_resume_checkpoint(self) -> Checkpoint | None:
        """Return the latest valid, resumable checkpoint, and quarantine all later ones.

        Raises:
            RunError: If there is none and at least one checkpoint is corrupt.
        """
        resume_checkpoint = None
        quarantine_prefixes: dict[Path, str] = {}
        for checkpoint in reversed(self.list_checkpoints()):
            try:
                with checkpoint.open_verified():
                    if checkpoint.read_summary().resumable:
                        resume_checkpoint = checkpoint
                        break
                quarantine_prefixes[checkpoint.path] = "rescued"
            except CorruptCheckpointError as error:
                log_warning(f"{error}; falling back to the previous checkpoint")
                quarantine_prefixes[checkpoint.path] = "damaged"
        if resume_checkpoint is None and "damaged" in quarantine_prefixes.values():
            raise RunError(f"{self.path} has no valid checkpoint to resume from.")
        for path, prefix in quarantine_prefixes.items():
            quarantine_path = path.with_name(f"{prefix}-{path.name}")
            shutil.rmtree(quarantine_path, ignore_errors=True)
            path.rename(quarantine_path)
        return resume_checkpoint

    @contextlib.contextmanager
    def reading(self, choice: CheckpointChoice = None) -> Iterator[Checkpoint]:
        """Yield a verified checkpoint, which is protected from pruning until the block exits.

        Args:
            choice: A step, `"best"` or `"last"`. The default is the best checkpoint if the run uses
                early stopping, and otherwise the last. It and `"last"` skip corrupt checkpoints.

        Raises:
            UserError: If the directory is not a run, or has no such checkpoint.
            RunError: If the requested checkpoint is corrupt and there is no fallback.
        """
        self.read_metadata()
        with contextlib.ExitStack() as stack:
            skipped_steps: set[int] = set()
            while True:
                checkpoint = self._select_checkpoint(choice, skipped_steps)
                try:
                    stack.enter_context(checkpoint.open_verified())
                    break
                except FileNotFoundError:  # pruned since it was listed
                    skipped_steps.add(checkpoint.step)
                except CorruptCheckpointError as error:
                    if choice not in (None, "last"):
                        raise
                    log_warning(f"{error}; trying another checkpoint")
                    skipped_steps.add(checkpoint.step)
            yield checkpoint

    @contextlib.contextmanager
    def open_checkpoint_on_all_ranks(self, choice: CheckpointChoice = None) -> Iterator[Checkpoint]:
        """The collective form of `reading`: rank 0 selects, verifies and locks the checkpoint."""
        with contextlib.ExitStack() as stack:
            step = workers.run_on_rank_zero(lambda: stack.enter_context(self.reading(choice)).step)
            yield Checkpoint.from_step(self.checkpoint_directory, step)
            workers.barrier()

    def verify_shared_storage(self) -> None:
        """Raise `UserError` unless all ranks can access the run that rank 0 created. Collective."""
        is_visible = workers.gather(self.exists())
        if not all(is_visible):
            raise UserError(
                f"Rank {is_visible.index(False)} cannot access the run directory {self.path}. "
                "Use a file system that all machines share."
            )

    def _select_checkpoint(self, choice: CheckpointChoice, skipped_steps: set[int]) -> Checkpoint:
        candidates = {
            checkpoint.step: checkpoint
            for checkpoint in self.list_checkpoints()
            if checkpoint.step not in skipped_steps
        }
        if not candidates:
            error_class = RunError if skipped_steps else UserError
            raise error_class(f"{self.path} has no valid checkpoint.")
        latest = candidates[max(candidates)]
        requested = choice
        if choice in (None, "best"):
            try:
                summary = latest.read_summary()
            except CorruptCheckpointError:
                return latest  # opening it reports the corruption
            if choice is None and not (summary.prefers_best and summary.best_step in candidates):
                return latest
            requested = summary.best_step
        if requested == "last":
            return latest
        if requested not in candidates:
            raise UserError(
                f"{self.path} has no checkpoint {choice}. Available steps: {list(candidates)}."
            )
        return candidates[requested]


def _delete_staging_directories(parent: Path) -> None:
    for path in parent.glob(f".*{PARTIAL_SUFFIX}"):
        shutil.rmtree(path)


def locate_run(
    path: PathLike, choice: CheckpointChoice = None
) -> tuple[RunFolder, CheckpointChoice]:
    """Resolve a run or step checkpoint directory. A checkpoint's step overrides `choice`."""
    path = Path(path)
    if (path / MANIFEST_FILE).exists() and path.resolve().parent.name == "checkpoints":
        checkpoint = Checkpoint(path.resolve())
        return RunFolder(checkpoint.path.parent.parent), checkpoint.read_summary().step
    return RunFolder(path), choice
