"""Combines the messages from a candidate's processes into one `Sample`."""

import contextlib
import dataclasses
import json
from typing import Any

import pydantic

from recloop.bench.errors import EXIT_USAGE, UsageError
from recloop.bench.harness.results import Sample, format_validation_error
from recloop.bench.harness.worker_api import Message

_SAMPLE_KEYS = ("loss", "examples", "train_time_s")


class JobFailedError(Exception):
    """A run that produced no valid sample."""


@dataclasses.dataclass
class _WorkerState:
    rank: int = 0
    peaks: dict[str, int] = dataclasses.field(default_factory=dict)
    interval_times_s: list[float] = dataclasses.field(default_factory=list)
    values: dict[str, Any] = dataclasses.field(default_factory=dict)


def label_peaks(peaks_by_rank: list[dict[str, int]]) -> dict[str, int]:
    """Flatten per-rank peaks into the keys `worker RANK` and `worker RANK cuda:INDEX`."""
    return {
        f"worker {rank}" + ("" if device == "host" else f" {device}"): peak
        for rank, peaks in enumerate(peaks_by_rank)
        for device, peak in peaks.items()
    }


def _parse_json_object(line: str) -> dict[str, object]:
    with contextlib.suppress(ValueError):
        if isinstance(values := json.loads(line), dict):
            return values
    return {}


class SampleCollector:
    """Accumulates the messages of one run."""

    def __init__(self) -> None:
        self._workers_by_pid: dict[int, _WorkerState] = {}
        self._final_message: Message | None = None
        self._uses_intervals = False

    def add_message(self, message: Message) -> None:
        self._uses_intervals |= message["kind"] == "pause"
        if message["kind"] in ("return", "error"):
            self._final_message = message
            if self._workers_by_pid and message["pid"] not in self._workers_by_pid:
                return  # the sender is the launcher, not a worker
        worker = self._workers_by_pid.setdefault(message["pid"], _WorkerState(message["rank"]))
        worker.peaks = message["peaks"]
        worker.values |= message.get("values", {})
        if (interval_s := message.get("interval_s")) is not None:
            worker.interval_times_s.append(interval_s)

    @property
    def has_returned(self) -> bool:
        return self._final_message is not None and self._final_message["kind"] == "return"

    def raise_reported_error(self) -> None:
        """Raise the error that the job reported, if any."""
        message = self._final_message
        if message is None or message["kind"] != "error":
            return
        if message["exit_code"] == EXIT_USAGE:
            raise UsageError(message["text"])
        raise JobFailedError(f"failed: {message['text']}")

    def _get_interval_times_s(self, workers: list[_WorkerState]) -> list[float]:
        """Return each interval's time on the slowest worker."""
        times_by_worker = [worker.interval_times_s for worker in workers]
        if len(set(map(len, times_by_worker))) > 1:
            raise JobFailedError("has workers with different numbers of timed intervals")
        interval_times_s = [max(times) for times in zip(*times_by_worker, strict=True)]
        if self._uses_intervals and not interval_times_s:
            raise JobFailedError("exited before completing a timed interval")
        return interval_times_s

    def build_sample(self, total_time_s: float, peak_rss_bytes: int, last_line: str) -> Sample:
        """Build the sample of a job that has exited successfully.

        Args:
            total_time_s: The process's lifetime, excluding suspensions.
            peak_rss_bytes: The peak memory to report if the job sent no message.
            last_line: The last line of standard output, where a command may report JSON values.
        """
        workers = sorted(self._workers_by_pid.values(), key=lambda worker: worker.rank)
        workers = workers or [_WorkerState(peaks={"host": peak_rss_bytes})]
        interval_times_s = self._get_interval_times_s(workers)
        if self._final_message is None:
            values = _parse_json_object(last_line) | workers[0].values
            duration_s = total_time_s
        else:
            values = workers[0].values | self._final_message.get("values", {})
            duration_s = self._final_message.get("call_s", total_time_s)
        reported = {key: values.pop(key) for key in _SAMPLE_KEYS if key in values}
        peaks = label_peaks([worker.peaks for worker in workers])
        try:
            for rank_values in (values, *(worker.values for worker in workers[1:])):
                peaks |= rank_values.pop("peak_bytes", {})
            return Sample(
                **{"train_time_s": sum(interval_times_s) or duration_s} | reported,
                total_time_s=total_time_s,
                turns_s=interval_times_s,
                peak_bytes=peaks,
                values=values,
                worker_values=[worker.values for worker in workers] if len(workers) > 1 else [],
            )
        except pydantic.ValidationError as error:
            raise JobFailedError(f"reported {format_validation_error(error)}") from None
        except (TypeError, ValueError):
            raise JobFailedError("reported invalid peak_bytes; expected {name: bytes}") from None
