"""The stored result of a benchmark. Summary statistics are recomputed from samples on load."""

import datetime
import json
import os
import statistics
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, computed_field

from recloop.bench.errors import UsageError
from recloop.bench.harness.confidence_intervals import Ratio, SampleStatistics

FORMAT = "recloop-benchmark"
VERSION = 1
PositiveFiniteFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def format_validation_error(error: pydantic.ValidationError) -> str:
    """Describe the first error as `location = value: reason`."""
    details = error.errors()[0]
    location = ".".join(map(str, details["loc"]))
    value = f" = {details['input']}" if isinstance(details["input"], float | int | str) else ""
    return f"{location}{value}: {details['msg'].lower()}".lstrip(": ")


class Sample(BaseModel):
    """One run of one candidate."""

    train_time_s: PositiveFiniteFloat
    """The time that the job reported, else the sum of `turns_s`, else the duration of the job."""
    total_time_s: PositiveFiniteFloat
    """The lifetime of the process, excluding the time that it was suspended."""
    turns_s: list[float] = []
    """The duration of each timed interval on the slowest worker."""
    examples: PositiveFiniteFloat | None = None
    """The examples processed by all workers in all timed intervals."""
    loss: FiniteFloat | None = None
    """The value that the loss gate checks."""
    peak_bytes: dict[str, NonNegativeInt] = {}
    """Peak memory by label, such as `worker 0` or `worker 0 cuda:0`."""
    values: dict[str, Any] = {}
    """The other values that rank 0 recorded or the job returned."""
    worker_values: list[dict[str, Any]] = []
    """The values that each rank recorded. Empty for a single worker."""

    @property
    def time_per_example_s(self) -> float:
        """A job that does not report `examples` counts as one example."""
        return self.train_time_s / (self.examples or 1)


class Runs(BaseModel):
    """All runs of one candidate."""

    samples: list[Sample] = Field(min_length=1)
    """The runs, in execution order."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def train_time_s(self) -> SampleStatistics:
        return SampleStatistics.from_values([sample.train_time_s for sample in self.samples])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total_time_s(self) -> SampleStatistics:
        return SampleStatistics.from_values([sample.total_time_s for sample in self.samples])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def throughput(self) -> SampleStatistics:
        """Examples per second, or runs per second if the job does not report `examples`."""
        return SampleStatistics.from_values([1 / time_s for time_s in self.example_times_s])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def peak_bytes(self) -> dict[str, int]:
        names = dict.fromkeys(name for sample in self.samples for name in sample.peak_bytes)
        return {
            name: max(sample.peak_bytes.get(name, 0) for sample in self.samples) for name in names
        }

    @computed_field  # type: ignore[prop-decorator]
    @property
    def loss(self) -> float | None:
        losses = [sample.loss for sample in self.samples if sample.loss is not None]
        return statistics.median(losses) if losses else None

    @property
    def counts_examples(self) -> bool:
        return self.samples[0].examples is not None

    @property
    def example_times_s(self) -> list[float]:
        """The time per example in each run."""
        return [sample.time_per_example_s for sample in self.samples]

    def median(self, key: str) -> float:
        """Return the median over runs of the recorded value `key`."""
        return statistics.median(sample.values[key] for sample in self.samples)


class Case(BaseModel):
    """The measurements of one `Benchmark`. Index it by a candidate's name."""

    name: str
    """The benchmark's name."""
    settings: dict[str, Any] = {}
    """JSON values that identify the workload."""
    baseline: str | None = None
    """The reference candidate for `ratios` and the loss gate."""
    gated: list[str] = []
    """The candidates that the time and memory gates apply to."""
    loss_tolerance: float | None = None
    """The relative tolerance of the loss gate."""
    contenders: dict[str, Runs] = {}
    """The runs of each candidate."""

    @pydantic.model_validator(mode="after")
    def _validate_runs(self) -> Self:
        if len({len(runs.samples) for runs in self.contenders.values()}) > 1:
            raise ValueError("all contenders must have the same number of samples")
        referenced_names = {*self.gated, self.baseline} - {None}
        if self.contenders and not referenced_names <= self.contenders.keys():
            raise ValueError("baseline and gated must name contenders that have samples")
        return self

    def __getitem__(self, contender: str) -> Runs:
        return self.contenders[contender]

    def ratio(self, contender: str, to: str) -> Ratio:
        """Return the time per example of `contender` divided by that of `to`."""
        return Ratio.from_paired(self[contender].example_times_s, self[to].example_times_s)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ratios(self) -> dict[str, Ratio]:
        if self.baseline is None:
            return {}
        return {
            name: self.ratio(name, self.baseline)
            for name in self.contenders
            if name != self.baseline
        }

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total_time_ratios(self) -> dict[str, Ratio]:
        times = {
            name: [sample.total_time_s for sample in runs.samples]
            for name, runs in self.contenders.items()
        }
        return {
            name: Ratio.from_paired(times[name], times[self.baseline or ""]) for name in self.ratios
        }


class Gate(BaseModel):
    """The outcome of one pass/fail check."""

    case: str
    """The name of the case."""
    kind: str
    """One of `ratio`, `loss`, `check`, `throughput` and `memory`."""
    passed: bool
    """Whether the check passed."""
    text: str
    """The measured value and its limit, as a sentence."""


class Result(BaseModel):
    """The result of `measure`, and the schema of a result file."""

    format: str = FORMAT
    """The name of the file format."""
    version: int = VERSION
    """The version of the file format."""
    suite: str
    """The name of the suite."""
    started: datetime.datetime = Field(default_factory=lambda: datetime.datetime.now(datetime.UTC))
    """The start time in UTC."""
    hardware: dict[str, object]
    """The CPU model, core count, memory and GPUs."""
    environment: dict[str, str] = {}
    """The environment variables that set thread counts and the CPU target."""
    versions: dict[str, str] = {}
    """The versions of Python, the operating system and the libraries."""
    commit: str | None = None
    """The Git commit of the working directory."""
    recloop_commit: str | None = None
    """The Git commit of recloop, if it runs from a checkout."""
    cases: list[Case]
    """One entry for each benchmark."""
    gates: list[Gate] = []
    """The outcomes of all checks."""
    failure: str | None = None
    """The crash, timeout or interruption that invalidated the measurement, if any."""
    headline: dict[str, object] = Field({}, exclude=True)
    """The suite's summary metrics, which are stored as additional top-level keys."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.failure is None and all(gate.passed for gate in self.gates)

    def to_json_object(self) -> dict[str, object]:
        """Return the contents of the result file."""
        return self.headline | json.loads(self.model_dump_json())

    def write_json(self, path: Path) -> None:
        write_file_atomically(path, json.dumps(self.to_json_object(), indent=1).encode() + b"\n")

    @classmethod
    def read_json(cls, path: str | Path) -> Self:
        """Read a result file.

        Raises:
            UsageError: If the file is unreadable, corrupt, or of another format or version.
        """
        try:
            stored = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        except ValueError:
            stored = None
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise UsageError(f"{path} is not a result; `recbench run ... --out FILE` writes one")
        if stored.get("version") != VERSION:
            raise UsageError(
                f"{path} has format version {stored.get('version')}, expected {VERSION}; "
                "upgrade recloop-bench"
            )
        headline = {
            key: value for key, value in stored.items() if key not in (*cls.model_fields, "passed")
        }
        try:
            return cls.model_validate(stored | {"headline": headline})
        except pydantic.ValidationError as error:
            raise UsageError(f"{path} is corrupt: {format_validation_error(error)}") from None


def write_file_atomically(path: Path, contents: bytes) -> None:
    """Replace `path` atomically, creating its parent directories."""
    temporary_path = path.parent / f".{path.name}.{os.getpid()}"
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot write {path}: it is not a file")
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(contents)
        temporary_path.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
