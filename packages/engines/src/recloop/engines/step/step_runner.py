"""One engine step: forward and backward passes, status exchange, OOM retries and the update."""

import contextlib
import dataclasses
import gc
import itertools
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn, SupportsFloat

import torch
from torch import Tensor

from recloop.core import workers
from recloop.core.errors import NonFiniteError, RunError, UserError
from recloop.core.launchers.job import LostWorkerError
from recloop.core.observability.console import log_warning
from recloop.engines.backend.engine import Engine
from recloop.engines.distributed.status_transport import create_transport
from recloop.engines.distributed.step_status import (
    FAILURE_KINDS,
    PeerStatusMismatch,
    StatusKind,
    StepStatus,
    Zero3ForwardGuard,
)
from recloop.engines.settings import StepSettings
from recloop.engines.step.loss_output import LossOutput, parse_loss_output
from recloop.engines.step.micro_batches import MicroBatchSplitter
from recloop.engines.step.rollback import BufferSnapshot, RngSnapshot

_OOM_PATTERN = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED|bad_alloc")
_MAX_ERROR_LENGTH = 400


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OOM_PATTERN.search(str(error)))


class EngineStepResult(NamedTuple):
    statistics: dict[str, float]
    global_batch_size: int
    was_updated: bool


@dataclasses.dataclass
class _EngineStep:
    """This rank's mutable state during one engine step."""

    name: str
    engine: Engine
    loss_fn: Callable[[object], LossOutput]
    splitter: MicroBatchSplitter[object]
    micro_batch_count: int
    backward_has_collectives: bool
    """If True, ranks exchange their status before each backward pass, and a rank that fails
    inside the backward pass cannot notify its peers."""
    kind: StatusKind | None = None
    statistics: list[tuple[str, SupportsFloat, int]] = dataclasses.field(default_factory=list)
    """The name, value and micro-batch size of each statistic returned so far."""
    error: BaseException | None = None

    def build_status(self, has_more_micro_batches: bool) -> StepStatus:
        sums: dict[str, tuple[float, int]] = {}
        for name, value, size in self.statistics:
            total, example_count = sums.get(name, (0.0, 0))
            sums[name] = (total + float(value) * size, example_count + size)
        return StepStatus(
            self.kind or StatusKind.SKIPPED,
            batch_size=self.splitter.batch_size,
            statistic_sums=sums,
            can_continue=has_more_micro_batches,
        )


class StepRunner:
    """Steps one engine of a group at a time, and keeps the ranks consistent when one fails.

    Attributes:
        ranks_in_sync: After a failure, whether all ranks raised at the same point of the step.
        is_usable: After a failure, whether the engines can run another step.
        last_step_s: The duration of the previous step, which extends the failure timeout.
    """

    def __init__(
        self,
        engines: Mapping[str, Engine],
        settings: StepSettings,
        exit_stack: contextlib.ExitStack,
    ) -> None:
        self._engines = engines
        self._settings = settings
        self._transport = create_transport(exit_stack)
        self._snapshots = {name: BufferSnapshot(engine.module) for name, engine in engines.items()}
        self._forward_guard = Zero3ForwardGuard(self._transport)
        zero3_names = [name for name, engine in engines.items() if engine.settings.zero_stage == 3]
        if workers.get_world_size() > 1:
            for name in zero3_names:
                self._forward_guard.register_hooks(name, engines[name].module, exit_stack)
        self._uses_zero3 = bool(zero3_names)
        self._has_logged_oom = False
        self.ranks_in_sync = True
        self.is_usable = True
        self.last_step_s = 0.0

    def step_engine(
        self,
        name: str,
        loss_fn: Callable[[object], LossOutput],
        splitter: MicroBatchSplitter[object],
        global_step: int,
    ) -> EngineStepResult:
        """Train the engine `name` on one batch, with all other engines frozen."""
        start_s = time.perf_counter()
        engine = self._engines[name]
        step = _EngineStep(
            name,
            engine,
            loss_fn,
            splitter,
            micro_batch_count=self._settings.accumulate,
            backward_has_collectives=self._uses_zero3 or engine.settings.zero_stage == 2,
        )
        for engine_name, snapshot in self._snapshots.items():
            self._engines[engine_name].set_temporarily_frozen(engine_name != name)
            snapshot.save_buffers()
        self.ranks_in_sync = False
        self.is_usable = False
        was_updated = False
        try:
            statuses = self._run_with_oom_retries(step)
            statistics = _average_statistics(statuses)
            if step.kind is StatusKind.TRAINING_LOSS:
                loss = statistics.get("loss", 0.0)
                statistics |= self._update_engine(step, statuses, loss, global_step)
                statistics["time_s"] = time.perf_counter() - start_s
                was_updated = True
        finally:
            for engine_name, snapshot in self._snapshots.items():
                self._engines[engine_name].set_temporarily_frozen(False)
                if engine_name != name or not was_updated:
                    snapshot.restore_buffers()
        self.ranks_in_sync = True
        self.is_usable = True
        return EngineStepResult(statistics, _get_global_batch_size(statuses), was_updated)

    def _run_with_oom_retries(self, step: _EngineStep) -> list[StepStatus]:
        rng_snapshot = RngSnapshot(step.engine.device)
        for retry_count in itertools.count():
            statuses = self._run_micro_batches(step)
            failures = [status for status in statuses if status.kind in FAILURE_KINDS]
            if not failures:
                break
            error = step.error or _build_peer_error(step.name, statuses)
            if not all(f.kind is StatusKind.OUT_OF_MEMORY and f.can_continue for f in failures):
                self._abort_step(step, error)
            if retry_count == self._settings.oom_retries:
                error.add_note(
                    f"Out of memory with {step.micro_batch_count} micro-batch(es), "
                    f"after oom_retries={retry_count}."
                )
                self._abort_step(step, error)
            del error  # its traceback references the activations of the failed attempt
            self._prepare_retry(step, rng_snapshot)
        if len({(status.kind, status.detail) for status in statuses}) > 1:
            self._abort_step(step, _build_mismatch_error(step.name, statuses))
        return statuses

    def _prepare_retry(self, step: _EngineStep, rng_snapshot: RngSnapshot) -> None:
        step.micro_batch_count *= 2
        step.kind = None
        step.statistics = []
        step.error = None
        step.engine.adapter.discard_gradients()
        rng_snapshot.restore_state()
        for snapshot in self._snapshots.values():
            snapshot.restore_buffers()
        if step.engine.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
        if not self._has_logged_oom:
            self._has_logged_oom = True
            log_warning(
                f"engine {step.name} ran out of memory and is retrying with more micro-batches; "
                "increase StepSettings.accumulate to avoid the retries"
            )

    def _run_micro_batches(self, step: _EngineStep) -> list[StepStatus]:
        """Accumulate gradients over all micro-batches. Return the last status of each rank."""
        try:
            micro_batches = step.splitter.split_batch(step.micro_batch_count)
        except Exception as error:
            return self._report_failure(step, error)
        for index in itertools.count():
            # A rank with no remaining micro-batch reruns micro-batch 0 with loss weight 0, so all
            # ranks issue the same collectives.
            is_padding = index >= len(micro_batches)
            data, size = (micro_batches[0].data, 0) if is_padding else micro_batches[index]
            has_more = index + 1 < len(micro_batches)
            try:
                loss = self._run_forward(step, data, size)
                if not step.backward_has_collectives:
                    _run_backward(step, loss, size / max(step.splitter.batch_size, 1))
                    if has_more:
                        continue
                status = step.build_status(has_more)
            except PeerStatusMismatch as mismatch:
                return mismatch.statuses
            except BaseException as error:  # the engines stay usable after KeyboardInterrupt too
                return self._report_failure(step, error)
            statuses = self._transport.all_gather(status)
            if not step.backward_has_collectives:
                break
            if any(peer_status.kind is not status.kind for peer_status in statuses):
                break
            _run_backward(step, loss, size * _compute_example_weight(statuses))
            if not any(peer_status.can_continue for peer_status in statuses):
                break
        return statuses

    def _run_forward(self, step: _EngineStep, data: object, size: int) -> Tensor | None:
        """Call the loss function on one micro-batch. Return the loss if it needs a backward."""
        with self._forward_guard.enable_checks():
            loss, statistics = parse_loss_output(step.loss_fn(step.splitter.move_to_device(data)))
        if size:
            step.statistics += [(name, value, size) for name, value in statistics]
        if loss is None:
            kind = StatusKind.SKIPPED
        elif step.engine.frozen:
            kind = StatusKind.FROZEN_LOSS
        else:
            kind = StatusKind.TRAINING_LOSS
        if step.kind not in (None, kind):
            raise RunError(f"feeder skipped engine {step.name} for only some micro-batches")
        step.kind = kind
        if loss is None or kind is not StatusKind.TRAINING_LOSS:
            return None
        if not loss.requires_grad:
            raise UserError(
                f"the loss for engine {step.name} has requires_grad=False; compute it from that "
                f"engine's parameters in the feeder call with name={step.name!r}"
            )
        return loss

    def _report_failure(self, step: _EngineStep, error: BaseException) -> list[StepStatus]:
        """Send `error` to the peers, and return the status of each rank.

        Peers that are blocked in a collective cannot respond. `error` is then raised after the
        timeout, so that this rank exits and unblocks them.
        """
        step.error = error
        # An interrupted ZeRO 3 model has all-gathers in flight, so it cannot retry.
        is_recoverable_oom = is_out_of_memory(error) and not self._uses_zero3
        can_retry = False
        if is_recoverable_oom:
            try:
                can_retry = step.splitter.can_split_further(step.micro_batch_count)
            except Exception as split_error:
                error.add_note(f"Cannot retry with smaller micro-batches: {split_error}")
        status = StepStatus(
            StatusKind.OUT_OF_MEMORY if is_recoverable_oom else StatusKind.FAILED,
            detail=f"{type(error).__name__}: {error}"[:_MAX_ERROR_LENGTH],
            can_continue=can_retry,
        )
        timeout_s = self._settings.failure_wait_s + self.last_step_s
        with contextlib.suppress(RuntimeError):
            return self._transport.all_gather(status, timeout_s)
        error.add_note("The other workers did not respond, so no checkpoint is saved.")
        raise error

    def _update_engine(
        self, step: _EngineStep, statuses: list[StepStatus], loss: float, global_step: int
    ) -> dict[str, float]:
        engine = step.engine
        learning_rate = engine.lr
        if not math.isfinite(loss) and engine.settings.precision != "fp16":
            self._abort_step(step, NonFiniteError(global_step, f"the loss of {step.name}"))
        has_uneven_batches = len({status.batch_size for status in statuses}) > 1
        if has_uneven_batches and not step.backward_has_collectives:
            # The backward passes ran before the peers' batch sizes were known.
            engine.scale_gradients(step.splitter.batch_size * _compute_example_weight(statuses))
        if not engine.apply_gradients():
            self._abort_step(step, NonFiniteError(global_step, f"the gradient of {step.name}"))
        statistics = {
            "lr": learning_rate,
            "gradient_norm": engine.gradient_norm,
            "pieces": step.micro_batch_count,
            "loss_scale": engine.loss_scale,
        }
        return {name: value for name, value in statistics.items() if value is not None}

    def _abort_step(self, step: _EngineStep, error: BaseException) -> NoReturn:
        """Discard the gradients and raise `error`. All ranks call this at the same point."""
        self.ranks_in_sync = True
        self.is_usable = not self._uses_zero3
        if step.engine.has_optimizer:
            step.engine.adapter.discard_gradients()
        raise error


def _run_backward(step: _EngineStep, loss: Tensor | None, loss_weight: float) -> None:
    if loss is None:
        return
    if loss.dim():
        loss = loss.reshape(())
    step.engine.adapter.backward(loss if loss_weight == 1 else loss * loss_weight)


def _get_global_batch_size(statuses: list[StepStatus]) -> int:
    return sum(status.batch_size for status in statuses)


def _compute_example_weight(statuses: list[StepStatus]) -> float:
    """Return `world_size / global_batch_size`. DeepSpeed divides gradients by the world size."""
    return len(statuses) / max(_get_global_batch_size(statuses), 1)


def _average_statistics(statuses: list[StepStatus]) -> dict[str, float]:
    sums_by_rank = [status.statistic_sums for status in statuses]
    means = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(sums_by_rank)):
        pairs = [sums[name] for sums in sums_by_rank if name in sums]
        means[name] = sum(total for total, _ in pairs) / sum(count for _, count in pairs)
    return means


def _build_peer_error(engine_name: str, statuses: list[StepStatus]) -> LostWorkerError:
    rank = next(rank for rank, status in enumerate(statuses) if status.kind in FAILURE_KINDS)
    return LostWorkerError(
        f"worker {rank} failed in the step of engine {engine_name}: {statuses[rank].detail}"
    )


def _build_mismatch_error(engine_name: str, statuses: list[StepStatus]) -> RunError:
    descriptions = (
        f"worker {rank} {status.kind.value} {status.detail}".strip()
        for rank, status in enumerate(statuses)
    )
    return RunError(f"step status mismatch for engine {engine_name}: {'; '.join(descriptions)}")
