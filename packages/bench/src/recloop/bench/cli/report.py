"""`recbench report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from recloop.bench.cli import options
from recloop.bench.cli.console import CommandResult, JsonFlag, execute_command


def report(
    source: Annotated[Path, Argument(help="A run directory or a benchmark result file.")],
    out: Annotated[Path, Option(help="The HTML file.")],
    logs_only: Annotated[
        bool, Option("--logs-only", help="Do not load the model to draw its calibration curve.")
    ] = False,
    model: options.CustomModel = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a self-contained HTML report of a run or a benchmark."""

    def compute_result() -> CommandResult:
        from recloop.bench import write_report

        write_report(source, out, logs_only=logs_only, model=model)
        return {"out": str(out)}

    execute_command(compute_result, "the report is in {out}".format_map, as_json)
