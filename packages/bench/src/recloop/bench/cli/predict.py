"""`recbench predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from recloop.bench.cli import options
from recloop.bench.cli.console import CommandResult, JsonFlag, execute_command, require_module


def predict(
    run: options.RunDirectory,
    data: Annotated[list[Path], Argument(help="Files to score, with or without a label.")],
    out: Annotated[Path, Option(help="A .csv or .parquet file for the column `score`.")],
    checkpoint: options.Checkpoint = None,
    columns: options.Columns = None,
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    day_first: options.DayFirst = None,
    join: options.Joins = None,
    model: options.CustomModel = None,
    workers: options.Workers = None,
    launcher: options.Launcher = None,
    device: options.Device = None,
    assignments: options.Assignments = None,
    as_json: JsonFlag = False,
) -> None:
    """Write each row's click probability, in input order."""
    require_module("recloop.sparse", "recloop-sparse")
    read_options = options.parse_read_options(
        columns, join, separator=separator, decimal=decimal, day_first=day_first
    )
    arguments = options.omit_unset(
        checkpoint=options.parse_checkpoint(checkpoint), reading=read_options, model=model
    )

    def compute_result() -> CommandResult:
        from recloop import sparse

        placement = options.parse_placement(
            assignments, workers=workers, launcher=launcher, device=device
        )
        row_count = sparse.write_predictions(run, data, out, **arguments, **placement)
        return {"rows": row_count, "out": str(out)}

    execute_command(compute_result, "{rows:,} scores in {out}".format_map, as_json)
