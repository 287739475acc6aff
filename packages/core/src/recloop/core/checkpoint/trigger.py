"""The decision, identical on all ranks, to save a checkpoint or to stop after a step."""

import time
from typing import NamedTuple

from recloop.core import workers
from recloop.core.checkpoint.async_writer import CheckpointSettings
from recloop.core.distributed.signals import StopSignalHandler

_SYNC_INTERVAL_S = 0.1
_MAX_SYNC_INTERVAL_STEPS = 32


class SaveDecision(NamedTuple):
    stop_signal: int
    """The number of the signal that requested a stop, or 0."""
    should_save: bool


class CheckpointTrigger:
    """Requests a checkpoint by step count, by elapsed time, or on a stop signal."""

    def __init__(
        self, settings: CheckpointSettings, stop_handler: StopSignalHandler, initial_step: int
    ) -> None:
        self._settings = settings
        self._stop_handler = stop_handler
        self._is_distributed = workers.get_world_size() > 1
        self._last_save_time_s = time.monotonic()
        self._last_sync_time_s = self._last_save_time_s
        self._last_sync_step = initial_step
        self._next_sync_step = initial_step

    def reset_timer(self) -> None:
        """Restart the `every_s` interval after a save."""
        self._last_save_time_s = time.monotonic()

    def get_decision(self, step: int) -> SaveDecision:
        """Return the decision for `step`. Collective."""
        every_s = self._settings.every_s
        every_steps = self._settings.every_steps
        stop_signal = self._stop_handler.signal_number
        is_time_due = every_s is not None and time.monotonic() - self._last_save_time_s >= every_s
        if self._is_distributed:
            if step >= self._next_sync_step:
                stop_signal, is_time_due = self._synchronize_ranks(step, stop_signal, is_time_due)
            else:
                stop_signal = 0
                is_time_due = False
        is_step_due = every_steps is not None and step % every_steps == 0
        return SaveDecision(stop_signal, is_step_due or is_time_due or stop_signal > 0)

    def _synchronize_ranks(
        self, step: int, stop_signal: int, is_time_due: bool
    ) -> tuple[int, bool]:
        """Combine all ranks' requests, and choose the next step at which to do so.

        An all-reduce costs a tenth of a short step, so it does not run at every step.
        """
        now_s = time.monotonic()
        step_time_s = (now_s - self._last_sync_time_s) / max(step - self._last_sync_step, 1)
        signal_sum, due_count, step_time_sum_s = workers.all_reduce_floats(
            [stop_signal, is_time_due, step_time_s]
        )
        interval_steps = int(_SYNC_INTERVAL_S * workers.get_world_size() / step_time_sum_s)
        self._last_sync_time_s = now_s
        self._last_sync_step = step
        self._next_sync_step = step + min(interval_steps, _MAX_SYNC_INTERVAL_STEPS)
        global_stop_signal = max(workers.gather(stop_signal)) if signal_sum else 0
        return global_stop_signal, due_count > 0
