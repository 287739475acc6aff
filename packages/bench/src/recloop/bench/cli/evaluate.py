"""`recbench eval`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from recloop.bench.cli import options
from recloop.bench.cli.console import (
    CommandResult,
    JsonFlag,
    execute_command,
    exit_with_error,
    format_metric,
    format_scores,
    require_module,
)
from recloop.bench.cli.options import omit_unset


def _parse_partitions(data: list[Path]) -> dict[str, list[Path]]:
    """Group `NAME=FILE` arguments by name. A bare `FILE` uses its path as the name."""
    partitions: dict[str, list[Path]] = {}
    for path in data:
        name, equals, file = str(path).partition("=")
        if not equals or path.exists():
            name, file = str(path), str(path)
        partitions.setdefault(name, []).append(Path(file))
    return partitions


def _format_metrics(result: CommandResult) -> str:
    excluded_keys = ("step", "rows", "auc", "logloss", "examples_per_s", "undefined")
    lines = [format_scores(result)]
    lines += [
        f"  {name}: {format_metric(result, name)}" for name in result if name not in excluded_keys
    ]
    return "\n".join(lines)


def _format_watch_result(result: CommandResult) -> str:
    return f"{len(result['evaluations'])} new evaluations; ended by {result['ended_by']}"


def evaluate(
    run: options.RunDirectory,
    data: Annotated[
        list[Path] | None,
        Argument(help="Labelled files; by default the validation rows. With --watch, NAME=FILE."),
    ] = None,
    watch: Annotated[
        bool, Option("--watch", help="Evaluate each checkpoint until training ends.")
    ] = False,
    timeout: Annotated[
        float | None, Option(min=0, help="With --watch, seconds to wait for a checkpoint (3600).")
    ] = None,
    max_batches: Annotated[int | None, Option(min=1, help="Batches of 2,048 rows to use.")] = None,
    checkpoint: options.Checkpoint = None,
    positive: options.Positive = None,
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
    """Measure a run's AUC, log loss, calibration and more."""
    require_module("recloop.sparse", "recloop-sparse")
    if watch and checkpoint is not None:
        exit_with_error("--checkpoint cannot be combined with --watch")
    if not watch and timeout is not None:
        exit_with_error("--timeout requires --watch")
    if watch and (workers or launcher or assignments):
        exit_with_error(
            "--watch runs in one process and does not accept --workers, --launcher or --set"
        )
    read_options = options.parse_read_options(
        columns, join, separator=separator, decimal=decimal, day_first=day_first
    )
    arguments = omit_unset(
        max_batches=max_batches, positive=positive, reading=read_options, model=model
    )

    def compute_result() -> CommandResult:
        from recloop import sparse

        if watch:
            watch_arguments = omit_unset(timeout_s=timeout, device=device)
            result = sparse.watch(
                run, _parse_partitions(data or []), **arguments, **watch_arguments
            )
            return (result["evaluations"] or [{}])[-1] | result
        placement = options.parse_placement(
            assignments, workers=workers, launcher=launcher, device=device
        )
        return sparse.evaluate(
            run,
            data or (),
            checkpoint=options.parse_checkpoint(checkpoint),
            **arguments,
            **placement,
        )

    execute_command(compute_result, _format_watch_result if watch else _format_metrics, as_json)
