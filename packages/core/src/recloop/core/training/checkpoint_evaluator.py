"""Evaluation of a run's checkpoints from a separate process, while the run trains."""

import contextlib
import time
from collections.abc import Callable

from recloop.core.checkpoint.format import Checkpoint, CorruptCheckpointError
from recloop.core.checkpoint.run_directory import PathLike, RunFolder
from recloop.core.errors import RunError, UserError
from recloop.core.filesystem.locks import lock_file
from recloop.core.observability.console import log_info, log_warning
from recloop.core.observability.loggers import (
    append_json_line,
    read_json_lines,
    truncate_json_lines,
)
from recloop.core.state_types import JsonObject
from recloop.core.tasks.base import Evaluable
from recloop.core.training.evaluation import Partitions, evaluate

DEFAULT_TIMEOUT_S = 3600.0
_POLL_INTERVAL_S = 0.2


def watch(
    run: PathLike,
    prepare: Callable[[], tuple[Evaluable, Partitions]],
    *,
    max_batches: int | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
) -> JsonObject:
    """Evaluate each checkpoint of a run until its training ends.

    Results are appended to `evaluations.jsonl`. A restarted evaluator skips those already there.

    Args:
        run: The run directory. It need not exist yet.
        prepare: Returns the task and its named partitions. Called once, at the first checkpoint.
        max_batches: The maximum number of batches per partition.
        timeout_s: The maximum time to wait for a new checkpoint.

    Returns:
        `ended_by`, which is `"training"` or `"timeout"`, and the list of new `evaluations`.

    Raises:
        UserError: If `run` is not a run directory at the timeout, or there are no partitions.
        RunError: If the run never has a checkpoint.
    """
    run_directory = RunFolder(run)
    evaluator = None
    if not run_directory.list_checkpoints():
        log_info(f"waiting up to {timeout_s:g} s for a checkpoint in {run_directory.path}")
    deadline_s = time.monotonic() + timeout_s
    while True:
        # Read before listing the checkpoints, so that the final checkpoint is not missed.
        has_ended = _has_training_ended(run_directory)
        for checkpoint in run_directory.list_checkpoints():
            if evaluator is None:
                evaluator = _CheckpointEvaluator(run_directory, *prepare(), max_batches)
            if evaluator.evaluate_checkpoint(checkpoint):
                deadline_s = time.monotonic() + timeout_s
        if has_ended or time.monotonic() > deadline_s:
            break
        time.sleep(_POLL_INTERVAL_S)
    if evaluator is None:
        run_directory.read_metadata()  # raises UserError if this is not a run
        raise RunError(f"{run_directory.path} never had a checkpoint to evaluate.")
    log_info("training has ended" if has_ended else f"no new checkpoint for {timeout_s:g} s")
    return {"ended_by": "training" if has_ended else "timeout", "evaluations": evaluator.results}


def _has_training_ended(run: RunFolder) -> bool:
    return run.exists() and run.read_metadata().get("status", "running") != "running"


class _CheckpointEvaluator:
    def __init__(
        self, run: RunFolder, task: Evaluable, partitions: Partitions, max_batches: int | None
    ) -> None:
        if not partitions:
            raise UserError("There is no data to evaluate on: at least one partition is required.")
        self._task = task
        self._partitions = partitions
        self._max_batches = max_batches
        self._log_path = run.path / "evaluations.jsonl"
        self._completed = {
            (record["step"], record["partition"])
            for record in read_json_lines(self._log_path)
            if record["max_batches"] == max_batches
        }
        self._corrupt_versions: set[tuple[int, int]] = set()
        self.results: list[JsonObject] = []

    def evaluate_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """Evaluate the partitions that have no result yet, and return whether there were any."""
        step = checkpoint.step
        pending_names = [name for name in self._partitions if (step, name) not in self._completed]
        if not pending_names or not self._try_load_weights(checkpoint):
            return False
        for name in pending_names:
            metrics = evaluate(self._task, self._partitions[name], max_batches=self._max_batches)
            record = {"step": step, "partition": name, "max_batches": self._max_batches, **metrics}
            self._append_record(record)
            self._completed.add((step, name))
            scalars = (
                f"{key} {value:.6g}"
                for key, value in metrics.items()
                if isinstance(value, int | float)
            )
            log_info(f"step {step}, {name}: {', '.join(scalars)}")
        return True

    def _append_record(self, record: JsonObject) -> None:
        self._log_path.touch()
        with lock_file(self._log_path, wait=True):  # other evaluators may share the file
            truncate_json_lines(self._log_path)
            append_json_line(self._log_path, record)
        self.results.append(record)

    def _try_load_weights(self, checkpoint: Checkpoint) -> bool:
        with contextlib.suppress(FileNotFoundError):  # pruned since it was listed
            # The trainer may replace a corrupt checkpoint with a valid one for the same step.
            version = (checkpoint.step, checkpoint.path.stat().st_mtime_ns)
            if version in self._corrupt_versions:
                return False
            try:
                with checkpoint.open_verified():
                    checkpoint.load_weights(self._task.model)
                return True
            except CorruptCheckpointError as error:
                log_warning(f"{error}; skipping this checkpoint")
                self._corrupt_versions.add(version)
        return False
