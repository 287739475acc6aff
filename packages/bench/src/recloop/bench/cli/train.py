"""`recbench train`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from recloop.bench.cli import options
from recloop.bench.cli.console import (
    CommandResult,
    JsonFlag,
    execute_command,
    exit_with_error,
    format_scores,
    require_module,
)
from recloop.bench.cli.options import omit_unset, split_names

Names = list[str] | None


def format_training_result(result: CommandResult) -> str:
    lines = [f"{result['steps']:,} steps in {result['train_time_s']:.1f} s"]
    if result["stopped_early"]:
        lines[0] += f"; stopped early, and kept step {result['best_step']}"
    lines += [f"{name}: {format_scores(metrics)}" for name, metrics in result["evaluation"].items()]
    return "\n".join(lines)


def _parse_list_columns(flags: list[str]) -> dict[str, str]:
    columns = {}
    for flag in flags:
        name, _, separator = flag.partition(":") if flag.endswith(":") else flag.rpartition(":")
        if not (name and separator):
            exit_with_error(f"--list must be COLUMN:SEPARATOR, such as 'genres:|', got {flag!r}")
        columns[name] = separator
    return columns


def train(
    data: Annotated[
        list[Path],
        Argument(help="Files, directories or globs: CSV, Parquet, JSON lines or libSVM."),
    ],
    out: Annotated[Path, Option(help="The run directory. Repeat the command to resume.")],
    label: Annotated[
        Names, Option(metavar="COLUMN", help="A column to predict. Repeatable.")
    ] = None,
    valid: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A validation file. Repeatable.")
    ] = None,
    valid_by: Annotated[
        str | None, Option(metavar="COLUMN", help="Validate on the rows that are latest by this.")
    ] = None,
    file_format: Annotated[
        str | None, Option("--format", metavar="criteo|libsvm", help="Implies the label.")
    ] = None,
    columns: options.Columns = None,
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    day_first: options.DayFirst = None,
    join: options.Joins = None,
    positive: options.Positive = None,
    threshold: Annotated[float | None, Option(help="Labels at or above this are positive.")] = None,
    weight: Annotated[str | None, Option(metavar="COLUMN", help="Each example's weight.")] = None,
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="For grouped AUC, such as the user.")
    ] = None,
    categorical: Annotated[Names, Option(metavar="A,B", help="Categorical columns.")] = None,
    numeric: Annotated[Names, Option(metavar="A,B", help="Numeric columns.")] = None,
    times: Annotated[
        Names, Option("--time", metavar="A,B", help="Columns of dates or times.")
    ] = None,
    lists: Annotated[
        Names, Option("--list", metavar="COLUMN:SEP", help="A column of lists. Repeatable.")
    ] = None,
    ignore: Annotated[Names, Option(metavar="A,B", help="Columns to exclude.")] = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="deepfm, dlrm, dcnv2, masknet, or a custom MODULE:CLASS."),
    ] = None,
    epochs: Annotated[int | None, Option(help="By default, until early stopping.")] = None,
    steps: Annotated[int | None, Option(help="The number of optimizer steps.")] = None,
    batch_size: Annotated[
        int | None, Option(help="Global; by default set from the row count.")
    ] = None,
    accumulate: Annotated[
        int | None, Option(help="Gradient accumulation: micro-batches per step.")
    ] = None,
    seed: Annotated[int | None, Option(help="For weights, split and shuffling.")] = None,
    checkpoint_every: Annotated[int | None, Option(help="Steps between checkpoints.")] = None,
    warm_start: Annotated[Path | None, Option(help="A run or checkpoint to start from.")] = None,
    workers: options.Workers = None,
    launcher: options.Launcher = None,
    device: options.Device = None,
    config: Annotated[Path | None, Option(help="Settings in a TOML file.")] = None,
    assignments: options.Assignments = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a click model from files."""
    require_module("recloop.sparse", "recloop-sparse")
    flags = omit_unset(
        data=omit_unset(
            label=label[0] if label and len(label) == 1 else label,
            weight=weight,
            group=group,
            valid_by=valid_by,
            day_first=day_first,
            join=options.parse_joins(join),
            times=split_names(*times or ()),
            format=file_format,
            columns=split_names(columns),
            separator=separator,
            decimal=decimal,
            positive=positive,
            threshold=threshold,
            categorical=split_names(*categorical or ()),
            numeric=split_names(*numeric or ()),
            lists=_parse_list_columns(lists or []),
            ignore=split_names(*ignore or ()),
        ),
        model=omit_unset(name=model),
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        update=omit_unset(accumulate=accumulate),
        seed=seed,
        checkpoint=omit_unset(every_steps=checkpoint_every),
        warm_start=omit_unset(source=warm_start),
        workers=workers,
        launcher=launcher,
        device=device,
    )

    def compute_result() -> CommandResult:
        from recloop import sparse
        from recloop.core.settings import merge_settings, parse_assignment, read_toml

        overrides = merge_settings(flags, *map(parse_assignment, assignments or ()))
        settings = sparse.TrainSettings.load(read_toml(config) if config else {}, overrides)
        is_run_config = config is not None and (config.parent / "run.json").exists()
        if is_run_config and settings.model.is_custom and "name" not in overrides.get("model", {}):
            name = settings.model.name
            exit_with_error(
                f"--config {config} is in a run directory and names a custom model, which is not "
                f"imported automatically. If you trust it, add --model {name}"
            )
        return dataclasses.asdict(sparse.train(data, out, settings, valid=valid or ()))

    execute_command(compute_result, format_training_result, as_json)
