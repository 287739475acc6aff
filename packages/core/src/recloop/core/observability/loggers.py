"""Metric loggers: JSON Lines and TensorBoard."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from recloop.core.errors import UserError
from recloop.core.filesystem.atomic_write import report_write_errors
from recloop.core.state_types import JsonObject


class Logger(Protocol):
    """A destination for metrics. The loop calls it on rank 0 only."""

    def start(self, step: int) -> None:
        """Begin or resume logging after `step`. Existing entries for later steps are stale."""

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Record the metrics of `step`. Called at most once per step."""

    def close(self) -> None:
        """Flush and release resources."""


def to_json_value(value: object) -> object:
    """Convert tensors and tuples to numbers and lists, and non-finite floats to None."""
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def read_json_lines(path: Path) -> list[JsonObject]:
    """Parse the complete lines of a file. A killed writer may have left an incomplete one."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]


def append_json_line(path: Path, record: Mapping[str, object]) -> None:
    json_record = {key: to_json_value(value) for key, value in record.items()}
    with report_write_errors(path), path.open("ab") as file:
        file.write(json.dumps(json_record).encode() + b"\n")


def truncate_json_lines(path: Path, max_step: float = math.inf) -> None:
    """Truncate the file at its first line that is incomplete or has a step above `max_step`."""
    if not path.exists():
        return
    valid_bytes = 0
    with path.open("rb") as file:
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > max_step:
                    break
            except ValueError:
                break
            valid_bytes += len(line)
    os.truncate(path, valid_bytes)


class JsonLinesLogger:
    """Appends one JSON object per logged step."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def start(self, step: int) -> None:
        truncate_json_lines(self._path, step)

    def log(self, step: int, values: Mapping[str, object]) -> None:
        append_json_line(self._path, {"step": step, **values})

    def close(self) -> None:
        pass


class TensorBoardLogger:
    """Writes scalar metrics as TensorBoard events."""

    def __init__(self, log_directory: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise UserError(
                "log.tensorboard=true requires TensorBoard. Install recloop-core[tensorboard]."
            ) from None
        self._writer_class = SummaryWriter
        self._log_directory = log_directory

    def start(self, step: int) -> None:
        self._writer = self._writer_class(str(self._log_directory), purge_step=step + 1)

    def log(self, step: int, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            if isinstance(value, int | float):
                self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def create_run_loggers(run_path: Path | None, use_tensorboard: bool) -> list[Logger]:
    """Create the loggers that write into the run directory, if there is one."""
    if run_path is None:
        if use_tensorboard:
            raise UserError("log.tensorboard=true requires a run directory, but out is None.")
        return []
    loggers: list[Logger] = [JsonLinesLogger(run_path / "metrics.jsonl")]
    if use_tensorboard:
        loggers.append(TensorBoardLogger(run_path / "tensorboard"))
    return loggers
