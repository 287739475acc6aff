"""The state of a training run, and the operations that the loop performs on it."""

import contextlib
import copy
import dataclasses
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

from pydantic import PositiveInt

from recloop.core import workers
from recloop.core.checkpoint import manual_save, serialization
from recloop.core.checkpoint.async_writer import CheckpointSettings
from recloop.core.checkpoint.format import Checkpoint, CheckpointSummary
from recloop.core.checkpoint.manager import CheckpointManager
from recloop.core.checkpoint.run_directory import PathLike, RunFolder
from recloop.core.checkpoint.trigger import CheckpointTrigger, SaveDecision
from recloop.core.data.epoch_iterator import EpochIterator, get_data_fingerprint, get_length
from recloop.core.distributed import sharded_tensor
from recloop.core.distributed.signals import StopSignalHandler
from recloop.core.errors import NonFiniteError, StoppedBySignal, UserError
from recloop.core.observability.console import ProgressBar, log_info
from recloop.core.observability.loggers import Logger, create_run_loggers
from recloop.core.observability.timers import time_section
from recloop.core.optim.optimizer_state import unwrap_model
from recloop.core.settings import Settings
from recloop.core.state_types import MetricValues, StateDict
from recloop.core.tasks.base import Task
from recloop.core.training.early_stopping import EarlyStoppingState, StoppingSettings
from recloop.core.training.evaluation import Partitions, evaluate
from recloop.core.training.train_metrics import (
    LogSettings,
    MetricsAccumulator,
    compute_weight_statistics,
    select_weights,
)
from recloop.core.training.warm_start import WarmStart

_NO_SAVE = SaveDecision(stop_signal=0, should_save=False)


class LoopSettings(Settings):
    """The limits and intervals of the training loop."""

    steps: PositiveInt | None = None
    """Maximum number of optimizer steps."""
    epochs: PositiveInt | None = None
    """Maximum number of passes over the data. With `steps`, the first limit reached applies."""
    eval_every_steps: PositiveInt | None = None
    """Interval between evaluations, in steps. Defaults to one evaluation per epoch."""
    eval_max_batches: PositiveInt | None = None
    """Maximum number of batches per validation partition. Defaults to all."""
    stopping: StoppingSettings = StoppingSettings()
    """Early stopping."""
    checkpoint: CheckpointSettings = CheckpointSettings()
    """Checkpoint frequency and retention."""
    log: LogSettings = LogSettings()
    """Metric logging."""

    def get_step_limit(self, steps_per_epoch: int | None) -> int | None:
        """Return the step limit that `steps` and `epochs` imply, or None if it is unknown."""
        epoch_limit = self.epochs * steps_per_epoch if self.epochs and steps_per_epoch else None
        return min(filter(None, (self.steps, epoch_limit)), default=None)


@dataclasses.dataclass(frozen=True)
class FitResult:
    """The outcome of `fit`."""

    steps: int
    """The number of completed steps, including those before a resume."""
    epochs: int
    """The number of epochs whose end the loop observed."""
    resumed_from: int | None
    """The step of the checkpoint that this call resumed from."""
    stopped_early: bool
    """Whether `stopping.patience` ended the run."""
    best_step: int | None
    """The step of the best evaluation."""
    train_time_s: float
    """The training time, including that before a resume."""
    loss: float | None
    """The last logged training loss."""
    evaluation: dict[str, MetricValues]
    """The metrics of the final weights, by validation partition."""


@dataclasses.dataclass
class _LatestMetrics:
    """The field names are serialized."""

    loss: float | None = None
    evaluation: dict[str, MetricValues] = dataclasses.field(default_factory=dict)
    best_evaluation: dict[str, MetricValues] = dataclasses.field(default_factory=dict)


class Trainer:
    """Holds the state of one `fit` call. All ranks call its methods in the same order."""

    def __init__(
        self,
        task: Task,
        data: Iterable[object],
        settings: LoopSettings,
        valid: Iterable[object] | Partitions | None,
    ) -> None:
        self._task = task
        self._data = data
        self._settings = settings
        self._partitions: Partitions = {}
        if valid is not None:
            self._partitions = valid if isinstance(valid, Mapping) else {"valid": valid}
        self._patience = settings.stopping.patience
        if self._patience and not self._partitions:
            raise UserError(f"stopping.patience={self._patience} requires validation data.")
        if not (settings.steps or settings.epochs or self._patience):
            raise UserError("No stopping criterion: set steps, epochs or stopping.patience.")
        select_weights(task.model, settings.log.weights)  # validates the patterns

        self.step = 0
        self.early_stopping = EarlyStoppingState()
        self._batches = EpochIterator(data)
        self._accumulator = MetricsAccumulator()
        self._latest_metrics = _LatestMetrics()
        self._checkpoint_manager: CheckpointManager | None = None
        self._saves_after_errors = False
        self._resumed_from: int | None = None
        self._best_weights: StateDict = {}
        self._previous_train_time_s = 0.0

    def attach_checkpointing(
        self,
        stack: contextlib.ExitStack,
        run: PathLike | RunFolder,
        user_fingerprint: Mapping[str, object],
    ) -> None:
        """Lock the run directory, and resume from its latest checkpoint if it has one."""
        # State that cannot be serialized must fail now, not at the first checkpoint.
        serialization.encode_state(self._task.state_dict(), {})
        fingerprint = {
            "data": get_data_fingerprint(self._data),
            "stopping": self._settings.stopping.model_dump(include={"metric", "goal"}),
            **self._task.describe(),
            "given": user_fingerprint,
        }
        settings = self._settings.checkpoint
        manager = CheckpointManager(stack, run, settings.keep)
        checkpoint = manager.acquire_for_training(fingerprint)
        stop_handler = stack.enter_context(StopSignalHandler())
        self._checkpoint_manager = manager
        self._trigger = CheckpointTrigger(settings, stop_handler, manager.last_saved_step)
        self._saves_after_errors = self._task.saves_after_errors
        if checkpoint is not None:
            self._resume_from(checkpoint)

    def _resume_from(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.load("loop")
        self._validate_world_size(state)
        self._task.resume(checkpoint)
        self.step = checkpoint.step
        self._resumed_from = checkpoint.step
        self.early_stopping = EarlyStoppingState.from_state_dict(state["best"])
        self._latest_metrics = _LatestMetrics(**state["latest"])
        self._previous_train_time_s = state["train_time_s"]

        rank = workers.get_rank()
        rank_states = state["workers"]
        # If the world size changed, each saved loss is restored on exactly one rank.
        assigned_states = rank_states[rank :: workers.get_world_size()]
        losses = [pair for rank_state in assigned_states for pair in rank_state["window"]]
        self._accumulator.load_state_dict(losses)

        data_position = rank_states[rank % len(rank_states)]["stream"]
        self._batches.epoch = data_position["epoch"]
        if not self.is_finished():
            self._batches.load_state_dict(data_position)
            self._batches.check_epoch_end()
        if self.is_finished():
            log_info(f"the run is finished at step {self.step}: nothing to train")
        else:
            log_info(f"resuming from step {self.step}")

    def _validate_world_size(self, loop_state: StateDict) -> None:
        saved_world_size = len(loop_state["workers"])
        world_size = workers.get_world_size()
        had_single_loader = saved_world_size == 1 or loop_state.get("shares_batches")
        has_single_loader = world_size == 1 or self._task.shares_batches
        supports_resharding = (had_single_loader and has_single_loader) or getattr(
            self._data, "suits_any_worker_count", False
        )
        if saved_world_size != world_size and not supports_resharding:
            raise UserError(
                f"Cannot resume with workers={world_size}: the checkpoint has per-rank dataloader "
                f"state for workers={saved_world_size}. Resume with workers={saved_world_size}, "
                "or use core.SharedBatches, which supports resharding."
            )

    def start_training(
        self, stack: contextlib.ExitStack, warm_start: WarmStart | None, loggers: Sequence[Logger]
    ) -> None:
        """Apply the warm start, open the loggers and the progress bar, and start the timers."""
        if warm_start is not None and self._resumed_from is None:
            warm_start.apply(self._task)
        log_settings = self._settings.log
        is_rank_zero = workers.get_rank() == 0
        self._loggers: list[Logger] = []
        if is_rank_zero:
            run_path = self._checkpoint_manager.run.path if self._checkpoint_manager else None
            self._loggers = [*loggers, *create_run_loggers(run_path, log_settings.tensorboard)]
        for logger in self._loggers:
            logger.start(self.step)
            stack.callback(logger.close)
        self._progress_bar = stack.enter_context(
            ProgressBar(
                total=self._estimate_final_step(),
                initial=self.step,
                unit=" steps",
                mininterval=0.2 if sys.stderr.isatty() else 10,
                disable=self.is_finished() or not (is_rank_zero and log_settings.progress),
            )
        )
        self._task.start(self.step)
        self._task.model.train()
        self._start_time_s = time.monotonic()
        self._accumulator.reset_timers(self._batches.data_wait_s)

    def _estimate_final_step(self) -> int | None:
        """Return the step at which the run ends if the monitored metric never improves again."""
        steps_per_epoch = get_length(self._data)
        step_limit = self._settings.get_step_limit(steps_per_epoch)
        eval_interval = self._settings.eval_every_steps or steps_per_epoch
        if not (self._patience and eval_interval):
            return step_limit
        remaining_evaluations = self._patience - self.early_stopping.wait_count
        if self.early_stopping.best_step is None:
            remaining_evaluations += 1
        early_stop_step = (self.step // eval_interval + remaining_evaluations) * eval_interval
        return min(max(early_stop_step, self.step), step_limit or early_stop_step)

    def _has_stopped_early(self) -> bool:
        return self._patience is not None and self.early_stopping.wait_count >= self._patience

    def is_finished(self) -> bool:
        settings = self._settings
        return (
            (settings.steps is not None and self.step >= settings.steps)
            or (settings.epochs is not None and self._batches.epoch >= settings.epochs)
            or self._has_stopped_early()
        )

    def _get_train_time_s(self) -> float:
        return self._previous_train_time_s + time.monotonic() - self._start_time_s

    def train_step(self) -> None:
        data_position = self._batches.state_dict() if self._saves_after_errors else None
        batch = self._batches.next_batch()
        try:
            result = self._task.train_step(batch)
        except Exception as error:
            if data_position is not None and self._task.is_as_before_step():
                with manual_save.attach_errors_as_notes(error):
                    self._save_after_failed_step(data_position)
            raise
        self.step += 1
        self._accumulator.add_result(result)
        self._progress_bar.update()

    def _save_after_failed_step(self, data_position: StateDict) -> None:
        manager = self._checkpoint_manager
        if manager and self.step > manager.last_saved_step:
            self.save_checkpoint(data_position)
            manager.wait()
            log_info(f"step {self.step + 1} failed; saved a checkpoint for step {self.step}")

    def check_epoch_end(self, *, may_save: bool) -> bool:
        """Prefetch the next batch, and return whether the epoch has ended."""
        will_need_position = may_save and self._checkpoint_manager is not None
        save_position = self._saves_after_errors or will_need_position
        return self._batches.check_epoch_end(save_position=save_position)

    def get_save_decision(self) -> SaveDecision:
        """Return whether to stop or save after this step. Raises if a background write failed."""
        if self._checkpoint_manager is None:
            return _NO_SAVE
        self._checkpoint_manager.poll()
        return self._trigger.get_decision(self.step)

    def evaluate(self) -> MetricValues:
        """Evaluate all partitions, and return the training and validation metrics to log."""
        if not self._partitions:
            return {}
        self._task.check()
        # Computed first, so that training throughput excludes the evaluation time.
        train_metrics = self._accumulator.pop_metrics(self._batches.data_wait_s)
        results = {
            name: evaluate(self._task, data, max_batches=self._settings.eval_max_batches)
            for name, data in self._partitions.items()
        }
        self._latest_metrics.evaluation = results
        monitored_metrics = next(iter(results.values()))
        if self.early_stopping.record_evaluation(
            self.step, monitored_metrics, self._settings.stopping, self._task
        ):
            self._latest_metrics.best_evaluation = results
            if self._patience and self._checkpoint_manager is None:
                self._best_weights = self._clone_weights()
        self._progress_bar.total = self._estimate_final_step()
        validation_metrics = {
            f"{partition}/{name}": value
            for partition, metrics in results.items()
            for name, value in metrics.items()
        }
        return train_metrics | validation_metrics

    def _clone_weights(self) -> StateDict:
        return {
            name: sharded_tensor.clone_shards(weight)
            if sharded_tensor.is_sharded(weight)
            else copy.deepcopy(weight)
            for name, weight in unwrap_model(self._task.model).state_dict().items()
        }

    def log_metrics(self, eval_metrics: MetricValues) -> None:
        """Write one log record. `eval_metrics` is this step's `evaluate` result, or is empty."""
        self._task.check()
        values = {
            "epoch": self._batches.epoch,
            **(eval_metrics or self._accumulator.pop_metrics(self._batches.data_wait_s)),
            **self._task.statistics(),
            "train_time_s": self._get_train_time_s(),
        }
        weights = select_weights(self._task.model, self._settings.log.weights)
        values |= compute_weight_statistics(weights)
        if self._latest_metrics.loss is None:  # the run's first record
            values["parameters"] = self._task.parameter_count()
        self._latest_metrics.loss = values["loss"]
        for logger in self._loggers:
            logger.log(self.step, values)
        postfix = f"{values['examples_per_s']:,.0f} examples/s, loss {values['loss']:.4f}"
        if self.early_stopping.best_value is not None:
            postfix += f", best {self.early_stopping.best_value:.4f}"
        self._progress_bar.set_postfix_str(postfix, refresh=False)
        self._accumulator.reset_timers(self._batches.data_wait_s)

    def _create_summary(self, step: int, *, resumable: bool) -> CheckpointSummary:
        return CheckpointSummary(
            step=step,
            best_step=self.early_stopping.best_step,
            prefers_best=bool(self._patience),
            resumable=resumable,
        )

    def save_checkpoint(self, data_position: StateDict | None = None) -> None:
        """Start saving the current step. `data_position` defaults to the iterator's."""
        if self._checkpoint_manager is None:
            return
        self._task.check()
        rank_state = {
            "stream": data_position or self._batches.state_dict(),
            "window": self._accumulator.state_dict(),
        }
        loop_state = {
            "best": self.early_stopping.state_dict(),
            "latest": dataclasses.asdict(self._latest_metrics),
            "train_time_s": self._get_train_time_s(),
            "workers": workers.gather(rank_state),
            "shares_batches": self._task.shares_batches,
        }
        summary = self._create_summary(self.step, resumable=True)
        with time_section("checkpoint_s"):
            state = {"task": self._task.state_dict(), "loop": loop_state}
            self._checkpoint_manager.save(summary, state)
        self._trigger.reset_timer()

    def stop_for_signal(self, signal_number: int) -> NoReturn:
        if self._checkpoint_manager:
            self._checkpoint_manager.wait()
        raise StoppedBySignal(self.step, signal_number)

    def save_last_finite_weights(self, error: NonFiniteError) -> None:
        """Save the weights from before the failed step, if they still produce a finite loss."""
        manager = self._checkpoint_manager
        if manager is None:
            return
        last_finite_step = error.step - 1
        if (
            last_finite_step > manager.last_saved_step
            and not self._saves_after_errors
            and self._has_usable_weights()
        ):
            summary = self._create_summary(last_finite_step, resumable=False)
            manager.save(summary, {"task": self._task.state_dict()})
        manager.wait()
        error.saved_step = manager.last_saved_step or None

    def _has_usable_weights(self) -> bool:
        has_local_nan = any(
            shard.sum().isnan()
            for weight in unwrap_model(self._task.model).state_dict().values()
            if sharded_tensor.is_tensor(weight)
            for shard in sharded_tensor.get_local_shards(weight).values()
        )
        if any(workers.gather(has_local_nan)):
            return False
        metrics = evaluate(self._task, [self._batches.first_batch])
        return metrics[self._task.loss_name] is not None

    def finish_training(self) -> FitResult:
        """Wait for the last checkpoint, and restore the best weights after early stopping."""
        train_time_s = self._get_train_time_s()
        if self._checkpoint_manager:
            self._checkpoint_manager.wait()
        evaluation = self._latest_metrics.evaluation
        if self._patience and self.early_stopping.best_step not in (None, self.step):
            self._restore_best_weights()
            evaluation = self._latest_metrics.best_evaluation
        return FitResult(
            steps=self.step,
            epochs=self._batches.epoch,
            resumed_from=self._resumed_from,
            stopped_early=self._has_stopped_early(),
            best_step=self.early_stopping.best_step,
            train_time_s=train_time_s,
            loss=self._latest_metrics.loss,
            evaluation=evaluation,
        )

    def _restore_best_weights(self) -> None:
        if self._checkpoint_manager:
            with self._checkpoint_manager.run.open_checkpoint_on_all_ranks() as checkpoint:
                checkpoint.load_weights(self._task.model)
            return
        model = unwrap_model(self._task.model)
        for name, weight in model.state_dict().items():
            if sharded_tensor.is_sharded(weight):
                sharded_tensor.copy_into(weight, self._best_weights[name])
                self._best_weights[name] = weight
        model.load_state_dict(self._best_weights)
