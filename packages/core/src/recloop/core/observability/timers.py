"""Per-thread wall-clock timers for named sections of training."""

import threading
import time

import torch


class _SectionTimes(threading.local):
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}


_section_times = _SectionTimes()


class time_section:  # noqa: N801
    """A context manager that adds its elapsed time to the timer `key`.

    It records nothing for a GPU `device`: the host only enqueues the work, and synchronizing would
    slow the step.
    """

    def __init__(self, key: str, device: torch.device | None = None) -> None:
        self._key = key
        self._is_enabled = device is None or device.type == "cpu"

    def __enter__(self) -> None:
        self._start_time_s = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        if self._is_enabled:
            elapsed_s = time.perf_counter() - self._start_time_s
            seconds = _section_times.seconds
            seconds[self._key] = seconds.get(self._key, 0) + elapsed_s


def pop_section_times() -> dict[str, float]:
    """Return this thread's accumulated seconds by section, and reset them."""
    seconds = _section_times.seconds
    _section_times.seconds = {}
    return seconds
