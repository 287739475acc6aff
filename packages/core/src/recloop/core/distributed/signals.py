"""Graceful shutdown: SIGTERM and SIGINT request a stop at the next step boundary."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from typing import Self

# A launcher may forward the terminal's SIGINT, so that one key press arrives twice.
_DUPLICATE_SIGNAL_WINDOW_S = 1

_active_handlers: list["StopSignalHandler"] = []


def has_active_handler() -> bool:
    """Return whether this process would handle a stop signal gracefully."""
    return bool(_active_handlers)


def forward_signal(signal_number: int) -> None:
    """Deliver a signal that a possibly remote launcher received. 0 means no signal."""
    for handler in _active_handlers:
        handler.signal_number = handler.signal_number or signal_number


class StopSignalHandler:
    """A context manager that records the first SIGTERM or SIGINT in `signal_number`.

    A later SIGINT raises `KeyboardInterrupt`.

    Args:
        on_signal: Called with the number of the first signal.
    """

    def __init__(self, on_signal: Callable[[int], object] | None = None) -> None:
        self.signal_number = 0
        self._on_signal = on_signal
        self._signal_time_s = 0.0
        self._restore_stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signal_number, self._handle_signal)
                self._restore_stack.callback(signal.signal, signal_number, previous_handler)
        _active_handlers.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active_handlers.remove(self)
        self._restore_stack.close()

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        if not self.signal_number:
            self._signal_time_s = time.monotonic()
            self.signal_number = signal_number
            if self._on_signal is not None:
                self._on_signal(signal_number)
        elif (
            signal_number == signal.SIGINT
            and time.monotonic() - self._signal_time_s > _DUPLICATE_SIGNAL_WINDOW_S
        ):
            raise KeyboardInterrupt
