"""Opening a run for inference, with read options that differ from those of training."""

import dataclasses
from collections.abc import Mapping
from typing import cast

from recloop.core.checkpoint.run_directory import CheckpointChoice, PathLike
from recloop.core.errors import UserError
from recloop.sparse.data.settings import normalize_column_name
from recloop.sparse.data.sources.discovery import Files, resolve_inputs
from recloop.sparse.training.saved_run import SavedRun

_READ_OPTION_NAMES = ("columns", "separator", "decimal", "day_first", "join")


def open_for_inference(
    run: PathLike,
    checkpoint: CheckpointChoice,
    read_options: Mapping[str, object] | None,
    model_name: str | None,
) -> SavedRun:
    """Open `run`, and apply `read_options` to its feature spec.

    Raises:
        UserError: If `read_options` has an unknown key, or a join that training did not have.
    """
    saved_run = SavedRun.open(run, checkpoint, model=model_name)
    overrides = dict(read_options or {})
    if unknown_names := overrides.keys() - _READ_OPTION_NAMES:
        raise UserError(
            f"reading cannot set {min(unknown_names)!r}; "
            f"the accepted keys are {', '.join(_READ_OPTION_NAMES)}"
        )
    join_option = cast(Mapping[str, Files], overrides.pop("join", {}))
    join_tables = {normalize_column_name(key): table for key, table in join_option.items()}
    settings = saved_run.spec.settings.replace(overrides)
    join_keys = [join.key for join in settings.join]
    if unknown_keys := join_tables.keys() - join_keys:
        raise UserError(
            f"the run was not trained with a join on {min(unknown_keys)!r}; "
            f"its join keys are {join_keys}"
        )
    joins = []
    for join, join_settings in zip(saved_run.spec.joins, settings.join, strict=True):
        if join.key in join_tables:
            joins.append(
                join.reload_attributes(resolve_inputs(join_tables[join.key]), join_settings)
            )
        else:
            joins.append(join)
    spec = dataclasses.replace(saved_run.spec, settings=settings, joins=tuple(joins))
    return dataclasses.replace(saved_run, spec=spec)
