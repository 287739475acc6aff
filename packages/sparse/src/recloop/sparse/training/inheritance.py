"""Settings that a run inherits: from its first start on a resume, or from its warm-start source.

A setting that the user has set is never replaced.
"""

import json
from collections.abc import Iterable, Mapping
from operator import attrgetter

from recloop.core.observability.console import log_info
from recloop.core.settings import Settings, merge_settings, nest_setting
from recloop.sparse.data.features.spec import FeatureSpec
from recloop.sparse.training.settings import TrainSettings

_ENCODING_KEYS = ("data.bins", "data.hash_rows", "data.shared")
_SHAPE_KEYS = (
    "model.name",
    "model.top",
    "model.bottom",
    "model.cross_layers",
    "model.blocks",
    "model.rank",
    "embeddings.width",
    "embeddings.widths",
)
# These default to None, which the first start resolves from the data.
_DATA_DEPENDENT_KEYS = ("batch_size", "data.valid_share", "optimizer.lr", "schedule.total_steps")
# These have had other defaults. Restoring them lets the command that started a run resume it after
# an upgrade. Any other omitted setting is reported as a mismatch.
_RELEASE_DEPENDENT_KEYS = (
    "shuffle_window",
    "data.bins",
    "model.name",
    "model.bottom",
    "embeddings.init_scale",
    "embeddings.optimizer",
    "regularisation.prior",
    "regularisation.damping",
)


def _is_set(settings: Settings, key: str) -> bool:
    """Return whether the user set the dotted `key`."""
    name, _, subkey = key.partition(".")
    if subkey:
        return _is_set(getattr(settings, name), subkey)
    return name in settings.model_fields_set


def _select_inherited(
    settings: TrainSettings, source: TrainSettings, keys: Iterable[str]
) -> dict[str, object]:
    """Return the values of `source` for those `keys` that are unset and differ in `settings`."""
    is_other_model = _is_set(settings, "model.name") and settings.model.name != source.model.name
    # Inheriting a `module:Class` would import code that only a run directory names.
    if is_other_model or source.model.is_custom:
        keys = [key for key in keys if not key.startswith("model.")]
    return {
        key: attrgetter(key)(source)
        for key in keys
        if not _is_set(settings, key) and attrgetter(key)(settings) != attrgetter(key)(source)
    }


def _replace_values(settings: TrainSettings, values: Mapping[str, object]) -> TrainSettings:
    changes = [nest_setting(key, value) for key, value in values.items()]
    return settings.replace(merge_settings(*changes))


def _log_inherited(description: str, values: Mapping[str, object]) -> None:
    if values:
        assignments = ", ".join(f"{key}={json.dumps(value)}" for key, value in values.items())
        log_info(f"warm start inherits {description} (set a key to override it): {assignments}")


def inherit_encoding(
    settings: TrainSettings, source: TrainSettings, source_spec: FeatureSpec
) -> TrainSettings:
    """Inherit from a warm-start `source` the settings that map values to embedding rows."""
    # The spec omits the entries of columns that the source's own data already lacked.
    table_settings = source_spec.settings.model_dump(include={"hash_rows", "shared"})
    source = source.model_copy(update={"data": source.data.model_copy(update=table_settings)})
    values = _select_inherited(settings, source, _ENCODING_KEYS)
    _log_inherited("the encoding", values)
    return _replace_values(settings, values)


def inherit_shapes(
    settings: TrainSettings, source: TrainSettings, spec: FeatureSpec
) -> TrainSettings:
    """Inherit from a warm-start `source` the settings that determine tensor shapes.

    Args:
        settings: The settings of the new run.
        source: The stored settings of the warm-start source.
        spec: The features of the new run, which may lack some tables of `source`.
    """
    keys = list(_SHAPE_KEYS)
    if settings.warm_start.optimizer:
        keys.append("embeddings.optimizer")  # determines the shapes of the optimizer state
    values = _select_inherited(settings, source, keys)
    if values.pop("embeddings.widths", None):
        table_names = {lookup.table for lookup in spec.lookups}
        dims = {name: dim for name, dim in source.embeddings.widths.items() if name in table_names}
        if dims:
            values["embeddings.widths"] = dims
    _log_inherited("tensor shapes", values)
    return _replace_values(settings, values)


def restore_stored_settings(settings: TrainSettings, stored: TrainSettings) -> TrainSettings:
    """Restore on a resume the values that the run's first start chose for unset settings."""
    keys = list(_RELEASE_DEPENDENT_KEYS)
    if stored.warm_start.source is not None:
        keys += [*_ENCODING_KEYS, *_SHAPE_KEYS]
    values = _select_inherited(settings, stored, keys)
    for key in _DATA_DEPENDENT_KEYS:
        if attrgetter(key)(settings) is None:
            values[key] = attrgetter(key)(stored)
    if settings.warm_start.source is None:
        values["warm_start"] = stored.warm_start
    return _replace_values(settings, values)
