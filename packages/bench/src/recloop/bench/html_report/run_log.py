"""The logged metrics of a run, which may be in progress. Does not require PyTorch."""

import collections
import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recloop.bench.errors import UsageError
from recloop.bench.html_report.charts import Point

_RUN_FORMAT = "recloop-run"
_RUN_VERSION = 1
# In execution order. Each value is the time in seconds since the previous log record.
_PHASE_LABELS = {
    "data_wait_s": "waiting for data",
    "lookup_s": "looking up embeddings",
    "forward_s": "forward pass",
    "backward_s": "backward pass",
    "exchange_s": "gradient all-reduce",
    "update_main_s": "optimizer",
    "update_dense_s": "updating dense layers",
    "update_tables_s": "updating tables",
    "checkpoint_s": "checkpoints",
}


def _read_records(path: Path) -> Iterator[dict[str, Any]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return  # the line is still being written
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if not (isinstance(record, dict) and isinstance(record.get("step"), int)):
                raise UsageError(f"{path} is corrupt at line {line_number}")
            yield record


@dataclasses.dataclass(frozen=True)
class RunLog:
    metadata: dict[str, Any]
    """The contents of `run.json`."""
    series: dict[str, list[Point]]
    """The finite (step, value) pairs of each log key."""

    @classmethod
    def from_directory(cls, run_directory: Path) -> "RunLog":
        try:
            record = json.loads((run_directory / "run.json").read_bytes())
        except FileNotFoundError:
            raise UsageError(f"{run_directory} is not a run: it has no run.json") from None
        except ValueError:
            record = None
        if not isinstance(record, dict) or record.get("format") != _RUN_FORMAT:
            raise UsageError(f"{run_directory / 'run.json'} is corrupt")
        if record.get("version") != _RUN_VERSION:
            raise UsageError(
                f"{run_directory} has format version {record.get('version')}, "
                f"expected {_RUN_VERSION}; upgrade recloop-bench"
            )
        series = collections.defaultdict(list)
        for name in ("metrics.jsonl", "evaluations.jsonl"):
            for line in _read_records(run_directory / name):
                step = line.pop("step")
                prefix = f"{line.get('partition')} (watched)/" if name != "metrics.jsonl" else ""
                for key, value in line.items():
                    if isinstance(value, int | float) and math.isfinite(value):
                        series[prefix + key].append((step, value))
        return cls(record, {key: sorted(points) for key, points in series.items()})

    def get_last_value(self, key: str) -> float | None:
        return self.series[key][-1][1] if key in self.series else None

    def list_partitions(self) -> list[str]:
        return [key.removesuffix("/rows") for key in self.series if key.endswith("/rows")]

    def compute_phase_times_s(self) -> dict[str, float]:
        """Return the total time of each phase of the training loop, by label."""
        # `steps_per_s` excludes evaluation, which therefore accounts for the remaining time.
        step_time_s = 0.0
        previous_step = 0.0
        for step, steps_per_s in self.series.get("steps_per_s", []):
            if steps_per_s > 0:
                step_time_s += (step - previous_step) / steps_per_s
                previous_step = step
        total_s = self.get_last_value("train_time_s") or step_time_s
        if not total_s:
            return {}
        step_time_s = min(step_time_s, total_s)  # after a resume, an interval may be partly timed

        labels = dict(_PHASE_LABELS)
        for key in self.series:
            if key.startswith("update_") and key.endswith("_s"):
                optimizer_name = key.removeprefix("update_")[: -len("_s")]
                labels.setdefault(key, f"updating {optimizer_name}")
        times_s = {
            label: sum(value for _, value in self.series[key])
            for key, label in labels.items()
            if key in self.series
        }
        other_label = "the rest of the step" if "forward_s" in self.series else "computing the step"
        times_s[other_label] = max(step_time_s - sum(times_s.values()), 0)
        times_s["evaluation and logging"] = total_s - step_time_s
        return times_s
