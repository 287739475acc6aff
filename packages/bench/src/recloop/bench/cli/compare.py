"""`recbench compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from recloop.bench.cli.console import CommandResult, JsonFlag, execute_command
from recloop.bench.cli.run.options import exit_unless_passed, format_ratio
from recloop.bench.harness import DRIFT, MAX_RATIO


def _format_change(change: CommandResult) -> str:
    times = f"{change['old_train_time_s']:.4g} s to {change['new_train_time_s']:.4g} s"
    if change["relative_to"]:
        times += f", and relative to {change['relative_to']}"
    line = f"{change['case']}, {change['contender']}: {times}, {format_ratio(change['ratio'])}"
    if change["memory_ratio"]:
        line += f"; memory {change['memory_ratio']:.2f}x"
    return line


def _format_comparison(result: CommandResult) -> str:
    lines = [_format_change(change) for change in result["changes"]]
    lines += [f"note: {note}" for note in result["notes"]]
    return "\n".join(lines)


def compare(
    old: Annotated[Path, Argument(help="A result from `recbench run ... --out`.")],
    new: Annotated[Path, Argument(help="A later result of the same suite.")],
    drift: Annotated[
        float, Option(help="Assumed relative change in machine speed between the results.")
    ] = DRIFT,
    max_ratio: Annotated[
        float, Option(help="Fail if a candidate's new/old time ratio exceeds this.")
    ] = MAX_RATIO,
    absolute: Annotated[
        bool, Option("--absolute", help="Do not normalize times by the baseline's.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Allow different hardware or settings.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Report whether each candidate is faster, slower or not distinguishable."""

    def compute_result() -> CommandResult:
        from recloop import bench

        return bench.compare(
            old, new, drift=drift, max_ratio=max_ratio, absolute=absolute, force=force
        ).model_dump()

    exit_unless_passed(execute_command(compute_result, _format_comparison, as_json))
