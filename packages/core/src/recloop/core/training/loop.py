"""The training loop for all tasks."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence

from recloop.core.checkpoint.run_directory import PathLike, RunFolder
from recloop.core.errors import NonFiniteError
from recloop.core.observability.loggers import Logger
from recloop.core.tasks.base import Task
from recloop.core.training.evaluation import Partitions
from recloop.core.training.trainer import FitResult, LoopSettings, Trainer
from recloop.core.training.warm_start import WarmStart


def fit(
    task: Task,
    data: Iterable[object],
    settings: LoopSettings,
    *,
    valid: Iterable[object] | Partitions | None = None,
    out: PathLike | RunFolder | None = None,
    fixed: Mapping[str, object] | None = None,
    warm_start: WarmStart | None = None,
    loggers: Sequence[Logger] = (),
) -> FitResult:
    """Train until `settings.steps`, `settings.epochs` or early stopping. Collective.

    Each step is followed by evaluation, logging and checkpointing, in that order and each when due.
    All three follow the last step.

    Args:
        task: The model and its training step.
        data: This rank's training batches, iterated once per epoch.
        settings: Limits and intervals.
        valid: Validation batches, or named partitions of which the first selects the best step.
        out: The run directory. If it has a checkpoint, training resumes from it. A `RunFolder` must
            already be inside its `acquire_trainer_lock()` block.
        fixed: JSON values that identify the data and the model, and must match on a resume.
        warm_start: Initial weights. Ignored on a resume.
        loggers: Additional metric loggers.

    Raises:
        UserError: If the settings are inconsistent, or differ from those of the resumed run.
        NonFiniteError: If a loss, gradient or weight is non-finite.
        StoppedBySignal: With `out`, on SIGTERM or SIGINT, after saving a checkpoint.
        RunError: If a checkpoint or log cannot be written, or the first checkpoint is unreadable.
    """
    trainer = Trainer(task, data, settings, valid)
    with contextlib.ExitStack() as stack:
        if out is not None:
            trainer.attach_checkpointing(stack, out, fixed or {})
        trainer.start_training(stack, warm_start, loggers)
        try:
            while not trainer.is_finished():
                _run_iteration(trainer, settings)
        except NonFiniteError as error:
            trainer.save_last_finite_weights(error)
            raise
        return trainer.finish_training()


def _run_iteration(trainer: Trainer, settings: LoopSettings) -> None:
    trainer.train_step()
    stop_signal, should_save = trainer.get_save_decision()
    eval_interval = settings.eval_every_steps
    should_evaluate = eval_interval is not None and trainer.step % eval_interval == 0
    # No batch is prefetched after the last step, because the data may be a one-shot iterator.
    if not trainer.is_finished():
        has_epoch_ended = trainer.check_epoch_end(may_save=should_save or should_evaluate)
        if has_epoch_ended and eval_interval is None:
            should_evaluate = True

    eval_metrics = trainer.evaluate() if should_evaluate or trainer.is_finished() else {}
    is_last_step = trainer.is_finished()
    if is_last_step or eval_metrics or trainer.step % settings.log.every_steps == 0:
        trainer.log_metrics(eval_metrics)
    if is_last_step or should_save or trainer.early_stopping.best_step == trainer.step:
        trainer.save_checkpoint()
    if stop_signal and not is_last_step:
        trainer.stop_for_signal(stop_signal)
