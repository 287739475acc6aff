"""Result formatting and error handling for all commands."""

import contextlib
import importlib.util
import json
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NoReturn

import typer

from recloop.bench.errors import EXIT_SIGNAL_BASE, EXIT_USAGE, get_exit_code

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
CommandResult = Mapping[str, Any]
"""The object that `--json` prints."""


def exit_with_error(message: str, exit_code: int = EXIT_USAGE) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise typer.Exit(exit_code)


def require_module(module: str, distribution: str) -> None:
    """Exit with the install command for `distribution` if `module` is not importable."""
    if importlib.util.find_spec(module) is None:
        from recloop.bench.doctor.install_commands import format_install_command

        command = format_install_command(distribution)
        exit_with_error(f"this command requires {distribution}, which is not installed: {command}")


def execute_command(
    compute_result: Callable[[], CommandResult],
    format_result: Callable[[CommandResult], str],
    as_json: bool,
) -> CommandResult:
    """Call `compute_result` and print its result. All other output goes to standard error."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            result = compute_result()
    except Exception as error:
        exit_code = get_exit_code(error)
        if exit_code is None:
            raise
        print(error if exit_code > EXIT_SIGNAL_BASE else f"error: {error}", file=sys.stderr)
        raise typer.Exit(exit_code) from None
    workers = sys.modules.get("recloop.core.workers")
    if workers is None or workers.get_rank() == 0:  # under torchrun, every rank runs the command
        print(json.dumps(result) if as_json else format_result(result))
    return result


def format_metric(metrics: CommandResult, name: str) -> str:
    if metrics[name] is None:
        return f"undefined ({metrics['undefined'][name]})"
    return f"{metrics[name]:.4f}"


def format_scores(metrics: CommandResult) -> str:
    auc = format_metric(metrics, "auc")
    logloss = format_metric(metrics, "logloss")
    return f"{metrics['rows']:,} rows, AUC {auc}, log loss {logloss}"


def format_table(header: list[str], rows: list[list[str]]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    value_columns = [Column(name, justify="right") for name in header[1:]]
    table = Table(header[0], *value_columns, box=box.SIMPLE)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False)
    with console.capture() as capture:
        console.print(table)
    return capture.get().strip("\n")
