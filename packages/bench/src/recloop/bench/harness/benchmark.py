"""The definition of a benchmark."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence

from recloop.bench.errors import UsageError
from recloop.bench.harness.process import Job
from recloop.bench.harness.results import Case


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Candidates that do the same work. Each run of a candidate gets a new process."""

    name: str
    """The name of the resulting `Case`."""
    contenders: Mapping[str, Job]
    """The candidates by name: functions without arguments, shell commands or argument lists."""
    _: dataclasses.KW_ONLY
    baseline: str | None = None
    """The candidate that is the reference for time ratios and for the loss gate."""
    other_baselines: Sequence[str] = ()
    """The fastest of these and `baseline` becomes the result's baseline."""
    gated: Sequence[str] | None = None
    """The candidates that the time and memory gates apply to. By default, all but the baselines."""
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """JSON values that identify the workload. Only results with equal settings are comparable."""
    runs: int = 10
    """The minimum number of timed runs."""
    precision: float = 0.05
    """The target relative half-width of each gated ratio's confidence interval."""
    time_budget_s: float = 60
    """Runs are added until `precision` is reached or this much time has elapsed."""
    warm_up_runs: int = 1
    """Initial runs that are discarded. Jobs with warm-up intervals need none."""
    in_turns: bool = True
    """Whether the candidates' timed intervals are interleaved. If not, each runs to completion."""
    concurrent_setup: bool = False
    """Whether the candidates run concurrently until they call `turns`, which all must do."""
    loss_tolerance: float | None = 0.01
    """The relative tolerance of each run's loss against the baseline's. None disables the gate."""
    check: Callable[[Case], str | None] | None = None
    """A custom gate, which returns an error message, or None to pass."""

    def create_case(self) -> Case:
        """Validate the fields and return a `Case` without runs.

        Raises:
            UsageError: If fields conflict or name an unknown candidate.
        """
        if not self.contenders or self.runs < 1:
            raise UsageError(
                f"{self.name} requires at least one contender and runs >= 1, "
                f"got {len(self.contenders)} contenders and runs={self.runs}"
            )
        if self.other_baselines and self.baseline is None:
            raise UsageError(f"{self.name} has other_baselines, which requires a baseline")
        if self.concurrent_setup and not self.in_turns:
            raise UsageError(f"{self.name} has concurrent_setup=True, which requires in_turns=True")
        baselines = self.baseline, *self.other_baselines
        if self.gated is None:
            gated = [name for name in self.contenders if name not in baselines] or [
                *self.contenders
            ]
        else:
            gated = list(self.gated)
        for name in (*gated, *baselines):
            if name is not None and name not in self.contenders:
                valid_names = ", ".join(self.contenders)
                raise UsageError(f"{self.name}: unknown contender {name!r}; expected {valid_names}")
        return Case(
            name=self.name,
            settings=json.loads(json.dumps(dict(self.settings), default=str)),
            baseline=self.baseline,
            gated=gated,
            loss_tolerance=self.loss_tolerance,
        )
