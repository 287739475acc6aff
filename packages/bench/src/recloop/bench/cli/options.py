"""Flags that several commands share, and their parsers."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from recloop.bench.cli.console import exit_with_error

Columns = Annotated[
    str | None, Option(metavar="A,B,C", help="The columns of a file that has no header.")
]
Separator = Annotated[str | None, Option(help="The field separator, if it is not detected.")]
Decimal = Annotated[str | None, Option(help="The decimal mark, if the numbers are ambiguous.")]
DayFirst = Annotated[
    bool | None, Option("--day-first/--month-first", help="For dates like 3/4/2024.")
]
Positive = Annotated[
    list[str] | None, Option(metavar="VALUE", help="A label that is a click. Repeatable.")
]
Device = Annotated[
    str | None, Option(metavar="auto|cpu|cuda", help="By default, auto: a GPU if there is one.")
]
Workers = Annotated[int | None, Option(help="Processes to shard the tables over. By default 1.")]
Launcher = Annotated[str | None, Option(metavar="local|ray", help="The worker launcher.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="SECTION.KEY=VALUE", help="Any setting. Repeatable.")
]
Joins = Annotated[
    list[str] | None,
    Option("--join", metavar="FILE:KEY", help="Attributes to add by a key column. Repeatable."),
]
CustomModel = Annotated[
    str | None,
    Option("--model", metavar="MODULE:CLASS", help="Allow the run's custom model to be imported."),
]
RunDirectory = Annotated[Path, Argument(help="A run directory, or one of its checkpoints.")]
Checkpoint = Annotated[
    str | None,
    Option(
        metavar="best|last|STEP", help="By default the best if the run stops early, or the last."
    ),
]


def parse_checkpoint(flag: str | None) -> Literal["best", "last"] | int | None:
    if flag is None:
        return None
    if flag == "best":
        return "best"
    if flag == "last":
        return "last"
    if not flag.isdecimal():
        exit_with_error(f"--checkpoint must be best, last or a step number, got {flag!r}")
    return int(flag)


def parse_joins(flags: list[str] | None) -> list[dict[str, str]]:
    """Parse `FILE:KEY`, or `FILE:KEY=NAME` if the key column is named `NAME` in the file."""
    joins = []
    for flag in flags or ():
        # Paths and keys may contain colons, so prefer the first prefix that is an existing path.
        colons = [index for index, character in enumerate(flag) if character == ":"]
        last_colon = colons[-1] if colons else 0
        colon = next((index for index in colons if Path(flag[:index]).exists()), last_colon)
        key, _, file_key = flag[colon + 1 :].partition("=")
        if not (colon and key):
            exit_with_error(f"--join must be FILE:KEY, such as movies.csv:movie_id, got {flag!r}")
        joins.append(omit_unset(file=flag[:colon], key=key, file_key=file_key or None))
    return joins


def split_names(*flags: str | None) -> list[str] | None:
    """Concatenate comma-separated lists. Return None if there are no names."""
    return [name for flag in flags if flag for name in flag.split(",")] or None


def omit_unset(**values: object) -> dict[str, Any]:
    """Return `values` without the entries that are None or an empty list or dict."""
    return {key: value for key, value in values.items() if value not in (None, {}, [])}


def parse_read_options(
    columns: str | None, join: list[str] | None, **flags: object
) -> dict[str, object]:
    """Return the `reading` argument of `sparse.evaluate` and `sparse.predict`."""
    join_files = {entry["key"]: entry["file"] for entry in parse_joins(join)}
    return omit_unset(columns=split_names(columns), join=join_files, **flags)


def parse_placement(assignments: list[str] | None, **flags: object) -> dict[str, Any]:
    """Validate the launch flags and `--set` values, and return those that are set."""
    from recloop.core.settings import parse_assignment
    from recloop.sparse.training.settings import PlacementSettings

    overrides = map(parse_assignment, assignments or ())
    return PlacementSettings.load(omit_unset(**flags), *overrides).model_dump(exclude_unset=True)
