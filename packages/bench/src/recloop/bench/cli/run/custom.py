"""`recbench run command` and `recbench run function`, which time user-defined jobs."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from recloop.bench.cli.run.options import Suite, suite_command
from recloop.bench.errors import UsageError
from recloop.bench.harness.function_reference import FunctionReference

if TYPE_CHECKING:
    from recloop.bench.harness.process import Job

Baseline = Annotated[str | None, Option(help="The job that the others are measured against.")]
Names = Annotated[
    list[str] | None, Option("--name", help="A name for each job except the baseline, in order.")
]
WarmUpRuns = Annotated[int, Option(min=0, help="Warm-up runs to discard.")]
LossTolerance = Annotated[
    float,
    Option(min=0, help="Relative tolerance of the loss against the baseline's, or inf."),
]


def _create_suite(
    create_job: Callable[[str], "Job"],
    jobs: list[str],
    baseline: str | None,
    names: list[str] | None,
    warm_up_runs: int,
    loss_tolerance: float,
) -> Suite:
    from recloop.bench import Benchmark
    from recloop.bench.harness.gates import JOBS_SETTING

    if not names:
        numbered_names = [f"candidate {number}" for number in range(1, len(jobs) + 1)]
        names = numbered_names if len(jobs) > 1 else ["candidate"]
    if not len(names) == len({*names} - {"baseline"}) == len(jobs):
        raise UsageError(
            f"expected {len(jobs)} different --name value(s) other than 'baseline', got {names}"
        )
    definitions = {} if baseline is None else {"baseline": baseline}
    definitions.update(zip(names, jobs, strict=True))
    for name, definition in definitions.items():
        if not definition.strip():
            raise UsageError(f"job {name!r} is empty")
    benchmark = Benchmark(
        "jobs",
        {name: create_job(definition) for name, definition in definitions.items()},
        baseline=None if baseline is None else "baseline",
        settings={JOBS_SETTING: definitions},
        warm_up_runs=warm_up_runs,
        loss_tolerance=None if math.isinf(loss_tolerance) else loss_tolerance,
    )
    return Suite([benchmark])


@suite_command()
def command(
    commands: Annotated[list[str], Argument(help="Shell commands, each in quotes.")],
    baseline: Baseline = None,
    names: Names = None,
    warm_up: WarmUpRuns = 1,
    loss_tolerance: LossTolerance = 0.01,
) -> Suite:
    """Time shell commands.

    If the last line of output is a JSON object, its loss, examples and train_time_s are read.
    """
    return _create_suite(str, commands, baseline, names, warm_up, loss_tolerance)


@suite_command()
def function(
    functions: Annotated[list[str], Argument(help="Each is MODULE:NAME or FILE.py:NAME.")],
    baseline: Baseline = None,
    names: Names = None,
    warm_up: WarmUpRuns = 1,
    loss_tolerance: LossTolerance = 0.01,
) -> Suite:
    """Time Python functions, called without arguments.

    If one returns a dict, its loss, examples and train_time_s are read.
    """
    return _create_suite(FunctionReference, functions, baseline, names, warm_up, loss_tolerance)
