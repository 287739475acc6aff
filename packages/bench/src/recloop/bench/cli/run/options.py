"""The flags, result table and exit code that all `recbench run` commands share."""

import contextlib
import dataclasses
import functools
import inspect
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from recloop.bench.cli.console import (
    CommandResult,
    JsonFlag,
    execute_command,
    exit_with_error,
    format_table,
    require_module,
)
from recloop.bench.errors import EXIT_FAILURE, EXIT_SIGNAL_BASE
from recloop.bench.harness import MAX_RATIO

if TYPE_CHECKING:
    from recloop.bench import Benchmark, Case

ScratchDirectory = Annotated[
    Path | None, Option(exists=True, file_okay=False, help="The directory for temporary files.")
]


@dataclasses.dataclass(frozen=True)
class Suite:
    """The benchmarks of one `recbench run` command, and its summary."""

    benchmarks: Sequence["Benchmark"]
    """Empty for a dry run."""
    headline: Callable[[list["Case"]], Mapping[str, object]] | None = None
    """Computes summary metrics, which become top-level keys of the JSON result."""
    show: Callable[[CommandResult], str] | None = None
    """Formats the JSON result as text that follows the harness's table."""


SuiteBuilder = Callable[..., Suite | Iterator[Suite]]


def _format_statistics(statistics: CommandResult) -> str:
    deviation = "" if statistics["deviation"] is None else f" ± {statistics['deviation']:.3f}"
    return f"{statistics['mean']:.3f}{deviation}"


def format_ratio(ratio: CommandResult) -> str:
    if ratio["high"] is None:
        return f"{ratio['value']:.3f}x, {ratio['verdict']} from one run"
    return f"{ratio['value']:.3f}x [{ratio['low']:.3f}, {ratio['high']:.3f}], {ratio['verdict']}"


def _format_case(case: CommandResult) -> str:
    rows = [
        [
            name,
            _format_statistics(runs["train_time_s"]),
            f"{runs['train_time_s']['median']:.3f}",
            f"{runs['total_time_s']['mean']:.2f}",
            "+".join(f"{peak / 1e6:,.0f}" for peak in runs["peak_bytes"].values()),
            "" if runs["loss"] is None else f"{runs['loss']:.5g}",
        ]
        for name, runs in case["contenders"].items()
    ]
    header = [case["name"], "training s", "median", "total s", "peak MB", "loss"]
    ratio_lines = [
        f"  {name} / {case['baseline']}: {format_ratio(ratio)}"
        for name, ratio in case["ratios"].items()
    ]
    return "\n".join([format_table(header, rows), *ratio_lines])


def _format_result(suite: Suite, result: CommandResult) -> str:
    sections = [_format_case(case) for case in result["cases"] if case["contenders"]]
    if suite.show and not result["failure"]:
        sections.append(suite.show(result))
    return "\n".join(sections)


def _run_suite(
    name: str,
    open_suite: Callable[[], contextlib.AbstractContextManager[Suite]],
    *,
    runs: Annotated[
        int | None, Option(min=1, help="The exact number of runs per candidate.")
    ] = None,
    out: Annotated[Path | None, Option(help="A JSON file for the result.")] = None,
    max_ratio: Annotated[
        float, Option(help="Fail if the time ratio to the baseline exceeds this; inf to disable.")
    ] = MAX_RATIO,
    golden: Annotated[
        Path | None, Option(help="An earlier result to check throughput and memory against.")
    ] = None,
    timeout: Annotated[float, Option(help="Seconds for one run of one candidate.")] = 3600,
    as_json: JsonFlag = False,
) -> None:
    """Measure a suite. `suite_command` exposes the keyword-only parameters as flags."""
    suite = Suite([])

    def compute_result() -> CommandResult:
        from recloop.bench import measure

        nonlocal suite
        with open_suite() as suite:
            return measure(
                *suite.benchmarks,
                suite=name,
                runs=runs,
                max_ratio=max_ratio,
                golden=golden,
                timeout_s=timeout,
                out=out,
                headline=suite.headline,
            ).to_json_object()

    # SystemExit unwinds the stack, which stops the jobs and removes temporary directories.
    previous_handler = signal.signal(
        signal.SIGTERM, lambda signal_number, _: sys.exit(EXIT_SIGNAL_BASE + signal_number)
    )
    try:
        result = execute_command(
            compute_result, lambda result: _format_result(suite, result), as_json
        )
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    exit_unless_passed(result)


def exit_unless_passed(result: CommandResult) -> None:
    if result["passed"]:
        return
    errors = [f"{gate['case']}: {gate['text']}" for gate in result["gates"] if not gate["passed"]]
    if result.get("failure"):
        errors.append(result["failure"])
    exit_with_error("\nerror: ".join(errors), EXIT_FAILURE)


def suite_command(
    needs: Mapping[str, str] | None = None,
) -> Callable[[SuiteBuilder], Callable[..., None]]:
    """Return a decorator that turns a suite builder into a command with the harness's flags.

    The builder's name is the suite's name, and its parameters are the suite's flags. It returns a
    `Suite`, or yields one and cleans up afterwards.

    Args:
        needs: Maps each required module to the distribution that provides it.
    """

    def create_command(build_suite: SuiteBuilder) -> Callable[..., None]:
        suite_parameters = inspect.signature(build_suite).parameters
        harness_parameters = list(inspect.signature(_run_suite).parameters.values())[2:]

        @contextlib.contextmanager
        def open_suite(flags: Mapping[str, object]) -> Iterator[Suite]:
            suite = build_suite(**flags)
            if isinstance(suite, Suite):
                yield suite
            else:
                yield from suite

        @functools.wraps(build_suite, assigned=("__name__", "__doc__"))
        def run_command(**flags: Any) -> None:
            for module, distribution in (needs or {}).items():
                require_module(module, distribution)
            suite_flags = {name: flags.pop(name) for name in suite_parameters}
            _run_suite(build_suite.__name__, lambda: open_suite(suite_flags), **flags)

        # Typer derives the flags from the signature and the annotations.
        signature = inspect.Signature([*suite_parameters.values(), *harness_parameters])
        run_command.__signature__ = signature  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            name: parameter.annotation for name, parameter in signature.parameters.items()
        }
        return run_command

    return create_command
