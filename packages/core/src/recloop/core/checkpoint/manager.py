"""The single entry point for writing checkpoints, from the training loop or manually."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType

from recloop.core import workers
from recloop.core.checkpoint.async_writer import AsyncCheckpointWriter
from recloop.core.checkpoint.format import Checkpoint, CheckpointSummary
from recloop.core.checkpoint.run_directory import PathLike, RunFolder, RunStatus
from recloop.core.errors import RunError, StoppedBySignal, UserError
from recloop.core.state_types import JsonObject

_FINGERPRINT_SECTION = "loop"


class CheckpointManager:
    """Locks a run directory and saves checkpoints to it, by step or by tag.

    Call one `acquire_*` method before `save`. All methods except `poll` are collective, and only
    rank 0 holds locks.

    Args:
        stack: On exit, finishes the pending write and then releases the locks.
        run: The run directory. A `RunFolder` must already hold `acquire_trainer_lock()`.
        keep: The number of latest step checkpoints to retain. None disables pruning.
    """

    def __init__(
        self, stack: contextlib.ExitStack, run: PathLike | RunFolder, keep: int | None
    ) -> None:
        self.run = run if isinstance(run, RunFolder) else RunFolder(run)
        self.last_saved_step = 0
        self._is_locked_by_caller = isinstance(run, RunFolder)
        self._stack = stack
        self._writer = AsyncCheckpointWriter(self.run.checkpoint_directory, keep)

    def acquire_for_training(self, fingerprint: Mapping[str, object]) -> Checkpoint | None:
        """Lock the run, track its status, and return the checkpoint to resume from, if any.

        Raises:
            UserError: If the run is locked, or was started with a different `fingerprint`.
        """

        def acquire_lock() -> int | None:
            self._lock_run()
            self.run.record_or_verify_fingerprint(
                _FINGERPRINT_SECTION, fingerprint, _remove_world_size
            )
            checkpoint = self.run.select_resume_checkpoint()
            self.run.set_status("running")
            self._stack.push(self._record_final_status)
            return checkpoint.step if checkpoint else None

        step = workers.run_on_rank_zero(acquire_lock)
        self._start_writer()
        if not step:
            return None
        self.last_saved_step = step
        return Checkpoint.from_step(self.run.checkpoint_directory, step)

    def acquire_for_manual_save(
        self, step: int, tag: str | None, replaceable_path: Path | None
    ) -> Path:
        """Lock the run for one save outside the loop, and return the checkpoint's path.

        Raises:
            UserError: If `tag` is malformed. Without a tag, if `fit` owns the run, or the run has
                a checkpoint for `step` or later that is not at `replaceable_path`.
        """
        if tag is None:
            path = Checkpoint.from_step(self.run.checkpoint_directory, step).path
        else:
            path = self.run.get_tag_path(tag)

        def acquire_lock() -> None:
            if tag is None or not self.run.exists():  # a tag may be saved while `fit` is running
                self._lock_run()
            self._stack.enter_context(self.run.lock_manual_saves())
            if tag is None:
                self._validate_manual_step(step, replaceable_path)

        workers.run_on_rank_zero(acquire_lock)
        self._start_writer()
        return path

    def save(
        self,
        summary: CheckpointSummary,
        state: Mapping[str, object],
        manual_path: Path | None = None,
    ) -> None:
        """Snapshot `state` and write it in the background.

        Args:
            summary: The metadata for the manifest.
            state: The nested state.
            manual_path: The result of `acquire_for_manual_save`. A checkpoint there is replaced.
        """
        self._writer.save(summary, state, path=manual_path, overwrite=manual_path is not None)
        self.last_saved_step = summary.step

    def poll(self) -> None:
        """Raise the error of this rank's background write, if it has failed."""
        self._writer.poll()

    def wait(self) -> None:
        """Block until the pending checkpoint is committed. All ranks raise rank 0's error."""
        workers.run_on_rank_zero(self._writer.wait)
        self._writer.wait()

    def _lock_run(self) -> None:
        if not self._is_locked_by_caller:
            self._stack.enter_context(self.run.acquire_trainer_lock())

    def _start_writer(self) -> None:
        self.run.verify_shared_storage()
        self._stack.enter_context(self._writer)

    def _validate_manual_step(self, step: int, replaceable_path: Path | None) -> None:
        if self.run.get_fingerprint(_FINGERPRINT_SECTION) is not None:
            raise UserError(
                f"The step checkpoints in {self.run.path} belong to fit. "
                "Save with a tag, or to another directory."
            )
        for checkpoint in self.run.list_checkpoints():
            if checkpoint.step > step or (
                checkpoint.step == step and checkpoint.path.resolve() != replaceable_path
            ):
                raise UserError(
                    f"{self.run.path} already has step {checkpoint.step}, and this is step {step}. "
                    "Load that checkpoint first, save with a tag, or save to another directory."
                )

    def _record_final_status(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        status: RunStatus
        if error is None:
            status = "finished"
        elif isinstance(error, StoppedBySignal | KeyboardInterrupt):
            status = "stopped"
        else:
            status = "failed"
        try:
            self.run.set_status(status)
        except RunError:
            if error is None:  # otherwise the original error is the one to report
                raise


def _remove_world_size(fingerprint: JsonObject) -> JsonObject:
    """Drop the key that the first release stored. The data now determines if it may change."""
    return {key: value for key, value in fingerprint.items() if key != "workers"}
