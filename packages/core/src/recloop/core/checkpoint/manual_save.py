"""Synchronous saving and opening of checkpoints outside the training loop."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from recloop.core import workers
from recloop.core.checkpoint.format import Checkpoint, CheckpointSummary
from recloop.core.checkpoint.manager import CheckpointManager
from recloop.core.checkpoint.run_directory import CheckpointChoice, PathLike, locate_run
from recloop.core.errors import UserError


def save_checkpoint(
    output_directory: PathLike,
    step: int,
    task_state: Mapping[str, object],
    *,
    tag: str | None = None,
    replaceable: Path | None = None,
    keep: int | None = None,
) -> Path:
    """Save a task's state, and block until it is committed. Collective.

    Args:
        output_directory: The run directory, which is created if necessary.
        step: The step of the state. Without a tag, it must exceed all steps in the run.
        task_state: The state to store under the key `task`.
        tag: Save under this name instead of the step, replacing any checkpoint with that tag.
        replaceable: The resolved path of a checkpoint for `step` that may be overwritten.
        keep: The number of latest step checkpoints to retain. Ignored with a tag.

    Returns:
        The resolved path of the checkpoint.

    Raises:
        UserError: If `tag` is malformed, or `step` conflicts with the run's checkpoints.
        RunError: If the write fails.
    """
    with contextlib.ExitStack() as stack:
        manager = CheckpointManager(stack, output_directory, keep if tag is None else None)
        path = manager.acquire_for_manual_save(step, tag, replaceable)
        manager.save(CheckpointSummary(step), {"task": task_state}, path)
        manager.wait()
    return path.resolve()


@contextlib.contextmanager
def open_checkpoint(
    source: PathLike, choice: CheckpointChoice = None, tag: str | None = None
) -> Iterator[Checkpoint]:
    """Yield a verified checkpoint that the loop or `save_checkpoint` wrote. Collective.

    Args:
        source: A run directory, or one of its step checkpoints.
        choice: Selects a step checkpoint, as in `RunFolder.reading`.
        tag: Selects a tagged checkpoint instead.

    Raises:
        UserError: If the run or the checkpoint does not exist.
        RunError: If the checkpoint is corrupt.
    """
    run, choice = locate_run(source, choice)

    def select_and_lock() -> Path:
        run.read_metadata()
        if run.find_backups():
            with run.lock_manual_saves():  # waits for the overwrite, or rolls it back
                pass
        if tag is None:
            return stack.enter_context(run.reading(choice)).path
        path = run.get_tag_path(tag)
        if not path.is_dir():
            tags = sorted(entry.name for entry in run.tag_directory.glob("[!.]*"))
            raise UserError(f"{run.path} has no tag {tag!r}; it has {tags or 'none'}.")
        return stack.enter_context(Checkpoint(path).open_verified()).path

    with contextlib.ExitStack() as stack:
        yield Checkpoint(workers.run_on_rank_zero(select_and_lock))
        workers.barrier()


@contextlib.contextmanager
def attach_errors_as_notes(error: BaseException) -> Iterator[None]:
    """Attach a failure of an emergency save to `error` as a note, instead of masking `error`."""
    try:
        yield
    except Exception as save_error:
        error.add_note(f"The state from before this error could not be saved: {save_error}")
