"""A group of named engines that are stepped in order on each batch."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, cast

from recloop.core.checkpoint import manual_save
from recloop.core.checkpoint.run_directory import CheckpointChoice, PathLike
from recloop.core.errors import NonFiniteError, RunError, UserError
from recloop.core.observability.console import log_info
from recloop.engines.backend.engine import Engine
from recloop.engines.checkpoint.load import LoadOptions, LoadReport, load_engines_state
from recloop.engines.checkpoint.state_dict import EnginesState, get_engines_state
from recloop.engines.settings import StepSettings
from recloop.engines.step.batches import infer_batch_size, split_batch
from recloop.engines.step.loss_output import LossOutput
from recloop.engines.step.micro_batches import MicroBatchSplitter, SizeFn, SplitFn
from recloop.engines.step.step_runner import StepRunner

LossFn = Callable[["Engines", Any, str], LossOutput]
"""`(engines, micro_batch, engine_name)` to that engine's loss. The public API calls it `feeder`."""


def _validate_engines(engines: Mapping[str, Engine]) -> None:
    if not engines:
        raise UserError("engines must contain at least one Engine")
    owners: dict[int, str] = {}
    for name, engine in engines.items():
        if not isinstance(name, str) or not name or not isinstance(engine, Engine):
            raise UserError(
                "engines must map non-empty strings to Engine objects, "
                f"got {name!r}: {type(engine).__name__}"
            )
        for parameter_name, parameter in engine.module.named_parameters():
            owner = owners.setdefault(id(parameter), name)
            if owner != name:
                raise UserError(
                    f"engines {owner} and {name} share the parameter {parameter_name}; "
                    "move the shared module into a separate Engine"
                )


class Engines(Mapping[str, Engine]):
    """Named engines that are trained on the same batches and checkpointed together.

    All ranks must construct the same engines and call their methods in the same order.

    Args:
        engines: The engines by name, in the order in which they are stepped.
        settings: Gradient accumulation, out-of-memory retries and the failure timeout.
        out: The default directory of `save` and `load`. A failed `step` also saves there.
        split: `split(batch, count)` returns at most `count` micro-batches.
        size: `size(batch)` returns the number of items that the loss averages over.

    Attributes:
        steps: The number of completed steps, including those in which engines were skipped.

    Raises:
        UserError: If `engines` is empty, or two engines share a parameter.
    """

    def __init__(
        self,
        engines: Mapping[str, Engine],
        settings: StepSettings | None = None,
        *,
        out: PathLike | None = None,
        split: SplitFn[Any] = split_batch,
        size: SizeFn[Any] = infer_batch_size,
    ) -> None:
        _validate_engines(engines)
        self.settings = settings or StepSettings()
        self.out = out
        self.steps = 0
        self._engines = dict(engines)
        self._split_fn = split
        self._size_fn = size
        self._device = next(iter(engines.values())).device
        self._exit_stack = contextlib.ExitStack()
        for engine in engines.values():
            self._exit_stack.enter_context(engine)
        self._runner = StepRunner(self._engines, self.settings, self._exit_stack)
        self._has_partial_step = False
        self._last_checkpoint: Path | None = None

    def __getitem__(self, name: str) -> Engine:
        return self._engines[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._engines)

    def __len__(self) -> int:
        return len(self._engines)

    def step(self, feeder: LossFn, batch: object) -> dict[str, float]:
        """Train each engine in order on `batch`, with the other engines frozen.

        If the step fails before any engine is updated, the previous step is saved to `out`.

        Args:
            feeder: The loss function `feeder(engines, micro_batch, name)`. It returns the mean
                loss for the engine `name`, a `(loss, statistics)` pair, or None to skip it.
            batch: This rank's local batch: nested tensors of shape [batch_size, ...].

        Returns:
            Statistics averaged over the global batch, keyed by `ENGINE/statistic`, and
            `batch_size` and `global_step`.

        Raises:
            UserError: If `feeder` returns an invalid value.
            NonFiniteError: If a loss or a gradient is non-finite, except in an fp16 overflow.
            RunError: If only some ranks skip an engine.
        """
        try:
            return self.run_step(feeder, self.create_splitter(batch))
        except Exception as error:
            if self.out is not None and self.steps and self.is_between_steps():
                with manual_save.attach_errors_as_notes(error):
                    path = self.save()
                    log_info(f"step {self.steps + 1} failed; saved step {self.steps} to {path}")
                    if isinstance(error, NonFiniteError):
                        error.saved_step = self.steps
            raise

    def create_splitter(self, batch: object) -> MicroBatchSplitter[object]:
        """Wrap `batch` for `run_step`."""
        return MicroBatchSplitter(
            batch, self._split_fn, self._size_fn, self._device, self.settings.offload_batch
        )

    def run_step(self, loss_fn: LossFn, splitter: MicroBatchSplitter[object]) -> dict[str, float]:
        """Run `step` without saving a checkpoint on failure."""
        if not self._runner.is_usable:
            raise RunError(
                "the engines are unusable after a failed step; "
                "create new engines and load a checkpoint"
            )
        start_s = time.perf_counter()
        statistics: dict[str, float] = {}
        for name, engine in self._engines.items():
            result = self._runner.step_engine(
                name,
                lambda micro_batch: loss_fn(self, micro_batch, name),  # noqa: B023
                splitter,
                global_step=self.steps + 1,
            )
            for key, value in result.statistics.items():
                statistics[f"{name}/{key}"] = value
            if result.was_updated:
                self._has_partial_step = True
                statistics[f"{name}/step"] = engine.steps
            if self.settings.collect_garbage == "engine":
                gc.collect()
        self.steps += 1
        self._has_partial_step = False
        if self.settings.collect_garbage == "step":
            gc.collect()
        self._runner.last_step_s = time.perf_counter() - start_s
        return statistics | {"batch_size": result.global_batch_size, "global_step": self.steps}

    def is_between_steps(self) -> bool:
        """Return False if a step failed after an update, or without all ranks being notified."""
        return self._runner.ranks_in_sync and not self._has_partial_step

    def train(self, mode: bool = True) -> None:
        """Call `Engine.train` on all engines."""
        for engine in self._engines.values():
            engine.train(mode)

    def eval(self) -> None:
        """Set all engines to evaluation mode."""
        self.train(False)

    def set_lr(self, rate: float | None) -> None:
        """Call `Engine.set_lr` on all engines."""
        for engine in self._engines.values():
            engine.set_lr(rate)

    def state_dict(self) -> dict[str, Any]:
        """Return views, not copies, of this rank's weights, optimizer state and counters.

        Raises:
            RunError: If a failed step was partially applied.
        """
        if not self.is_between_steps():
            raise RunError("cannot save the engines: the last step was only partially applied")
        return dict(get_engines_state(self._engines, self.steps))

    def load_state_dict(
        self, saved: Mapping[str, object], options: LoadOptions | None = None
    ) -> LoadReport:
        """Load the result of `state_dict`. See `load` for the options and errors."""
        options = options or LoadOptions()
        state = cast(EnginesState, saved)
        report = load_engines_state(self._engines, state, options)
        if not options.weights_only:
            self.steps = state["steps"]
            self._has_partial_step = False
        if options.restart_steps:
            self.steps = 0
        return report

    def _resolve_directory(self, directory: PathLike | None) -> PathLike:
        if directory is not None:
            return directory
        if self.out is None:
            raise UserError("no checkpoint directory: pass `folder` here, or `out` to Engines")
        return self.out

    def save(
        self, folder: PathLike | None = None, *, tag: str | None = None, keep: int | None = None
    ) -> Path:
        """Save one checkpoint of all engines. All ranks must call this.

        Args:
            folder: The run directory. Defaults to `out`.
            tag: Save under this name, replacing any previous one, instead of the global step.
            keep: Retain only this many of the most recent step checkpoints.

        Returns:
            The checkpoint's directory.

        Raises:
            UserError: If there is no directory, `tag` is invalid, or the directory has a later
                step, the same step of another run, or checkpoints of `core.fit`.
            RunError: If a failed step was partially applied.
        """
        path = manual_save.save_checkpoint(
            self._resolve_directory(folder),
            self.steps,
            self.state_dict(),
            tag=tag,
            replaceable=self._last_checkpoint,
            keep=keep,
        )
        if tag is None:
            self._last_checkpoint = path
        return path

    def load(
        self,
        folder: PathLike | None = None,
        *,
        step: CheckpointChoice = None,
        tag: str | None = None,
        weights_only: bool = False,
        strict: bool = True,
        restart_steps: bool = False,
        configured_rate: bool = False,
    ) -> LoadReport:
        """Load a checkpoint that was saved at any ZeRO stage, precision and world size.

        Args:
            folder: The run directory. Defaults to `out`.
            step: The step to load. Defaults to the last, or the best after early stopping.
            tag: The tag to load instead of a step.
            weights_only: Leave optimizer state, step counts and learning rates unchanged.
            strict: If False, load the entries whose names and shapes match, and report the rest.
            restart_steps: Reset step counts and schedules, and ignore the saved frozen state.
            configured_rate: Replay the current scheduler up to the saved step, instead of loading
                the saved learning rates.

        Returns:
            The saved global step and the entries that were not loaded.

        Raises:
            UserError: If the checkpoint is missing or does not match the engines, or if both
                `step` and `tag` are set. The engines are unchanged.
            RunError: If the checkpoint is corrupt.
        """
        if step is not None and tag is not None:
            raise UserError(f"step={step!r} and tag={tag!r} are mutually exclusive")
        options = LoadOptions(weights_only, strict, restart_steps, configured_rate)
        with manual_save.open_checkpoint(self._resolve_directory(folder), step, tag) as checkpoint:
            report = self.load_state_dict(checkpoint.load_lazy("task"), options)
        is_exact_resume = options == LoadOptions()
        self._last_checkpoint = checkpoint.path.resolve() if is_exact_resume else None
        return report

    def close(self) -> None:
        """Close all engines and the connections between ranks."""
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
