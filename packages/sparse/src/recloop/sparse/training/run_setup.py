"""Setup of the run directory, for a first start or a resume."""

import dataclasses
from collections.abc import Mapping, Sequence

import tomli_w
import torch

from recloop.core.checkpoint.run_directory import RunFolder
from recloop.core.errors import UserError
from recloop.core.filesystem.atomic_write import report_write_errors, write_file_atomically
from recloop.core.observability.console import log_info, log_warning
from recloop.core.settings import flatten_settings, merge_settings, nest_setting
from recloop.sparse.data.dataset.leakage_check import find_leaks
from recloop.sparse.data.dataset.preparation import Inputs, prepare
from recloop.sparse.data.features.spec import FeatureSpec
from recloop.sparse.data.features.summary import (
    apply_inferred_roles,
    format_roles_table,
    format_roles_toml,
)
from recloop.sparse.data.settings import DataSettings
from recloop.sparse.training.inheritance import (
    inherit_encoding,
    inherit_shapes,
    restore_stored_settings,
)
from recloop.sparse.training.migrations import migrate_settings
from recloop.sparse.training.ranking_task import get_default_precision
from recloop.sparse.training.saved_run import SavedRun
from recloop.sparse.training.settings import (
    DEFAULT_LEARNING_RATE,
    FEATURES_DIRECTORY,
    FINGERPRINT_SECTION,
    PREPARED_DIRECTORY,
    TrainSettings,
)

type _DataChecksums = Mapping[str, Sequence[str]]

_DEFAULT_VALIDATION_FRACTION = 0.1
_MIN_DEFAULT_BATCH_SIZE = 32
_MAX_DEFAULT_BATCH_SIZE = 2048
_LR_REFERENCE_BATCH_SIZE = 1024
_LARGE_DATA_GPU_BATCH_SIZE = 8192  # leaves an epoch over 500 steps, which costs no accuracy
_GPU_LOG_EVERY_STEPS = 500  # logging synchronizes with the GPU, which costs several steps
_ROLE_FIELDS = {"numeric", "times", "categorical", "lists", "ignore"}
_DEFAULTS_VERSION = 2  # part of the run.json format; only earlier releases read it


def set_up_run(directory: RunFolder, settings: TrainSettings, inputs: Inputs) -> TrainSettings:
    """Prepare the data in `directory`, and return `settings` with the run's defaults resolved.

    Raises:
        UserError: If `directory` holds another kind of run, or one with other settings or data.
    """
    fingerprint = directory.get_fingerprint(FINGERPRINT_SECTION)
    if fingerprint is not None:
        stored = migrate_settings(fingerprint["settings"])
        return _resume_run(directory, settings, inputs, stored, fingerprint["data_checksums"])
    if directory.list_checkpoints():
        raise UserError(f"{directory.path} is not a ranking run; choose another output directory")
    return _start_run(directory, settings, inputs)


def apply_defaults(settings: TrainSettings, defaults: Mapping[str, object]) -> TrainSettings:
    """Replace each setting that is None by its value in `defaults`, which has dotted keys."""
    current = flatten_settings(settings.model_dump())
    changes = [nest_setting(key, value) for key, value in defaults.items() if current[key] is None]
    return settings.replace(merge_settings(*changes))


def _apply_device_defaults(settings: TrainSettings, precision: str | None = None) -> TrainSettings:
    """Default `update.precision` to `precision` or the device's, and set the log interval."""
    device = settings.get_placement().device
    if precision is None:
        # Autocast can break a custom model.
        precision = "fp32" if settings.model.is_custom else get_default_precision(device)
    device_defaults: dict[str, object] = {"update": {"precision": precision}}
    if device.type == "cuda":
        device_defaults["log"] = {"every_steps": _GPU_LOG_EVERY_STEPS}
    return settings.load(device_defaults, settings.model_dump(exclude_unset=True))


def _apply_validation_default(settings: TrainSettings, inputs: Inputs) -> TrainSettings:
    needs_split = (settings.uses_early_stopping or settings.data.valid_by) and not inputs.valid
    fraction = _DEFAULT_VALIDATION_FRACTION if needs_split else 0.0
    return apply_defaults(settings, {"data.valid_share": fraction})


def _get_default_batch_size(row_count: int, device: torch.device) -> int:
    """Return about `sqrt(row_count)`: small data needs many steps, large data high throughput."""
    if device.type == "cuda" and row_count >= _MAX_DEFAULT_BATCH_SIZE**2:
        return _LARGE_DATA_GPU_BATCH_SIZE
    batch_size = 1 << (row_count.bit_length() - 1) // 2
    return min(max(batch_size, _MIN_DEFAULT_BATCH_SIZE), _MAX_DEFAULT_BATCH_SIZE)


def _apply_row_count_defaults(settings: TrainSettings, row_count: int) -> TrainSettings:
    device = settings.get_placement().device
    batch_size = settings.batch_size or _get_default_batch_size(row_count, device)
    # Square-root scaling: the gradient of a smaller batch is noisier.
    learning_rate = DEFAULT_LEARNING_RATE * min(batch_size / _LR_REFERENCE_BATCH_SIZE, 1) ** 0.5
    defaults: dict[str, object] = {"batch_size": batch_size, "optimizer.lr": learning_rate}
    total_steps = settings.get_step_limit(-(-row_count // batch_size))
    if settings.schedule.decay != "none":
        defaults["schedule.total_steps"] = total_steps
    return apply_defaults(settings, defaults)


def _create_fingerprint(settings: TrainSettings, checksums: _DataChecksums) -> dict[str, object]:
    return {
        "settings": settings.get_resume_fingerprint(),
        "data_checksums": checksums,
        "defaults": _DEFAULTS_VERSION,
    }


def _write_run_files(
    directory: RunFolder, settings: TrainSettings, spec: FeatureSpec, user_data: DataSettings
) -> None:
    """Write the feature spec, `settings.toml`, and `roles.toml` on top of `user_data`."""
    contents = {
        "settings.toml": tomli_w.dumps(settings.model_dump(mode="json", exclude_none=True)),
        "roles.toml": format_roles_toml(dataclasses.replace(spec, settings=user_data)),
    }
    with report_write_errors(directory.path):
        spec.save(directory.path / FEATURES_DIRECTORY)
        for file_name, text in contents.items():
            with write_file_atomically(directory.path / file_name) as temporary_path:
                temporary_path.write_text(text, "utf-8")


def _start_run(directory: RunFolder, settings: TrainSettings, inputs: Inputs) -> TrainSettings:
    source = SavedRun.open(settings.warm_start.source) if settings.warm_start.source else None
    settings = _apply_device_defaults(settings)
    if source:
        settings = inherit_encoding(settings, source.settings, source.spec)
    user_data = settings.data  # has the paths of joins, and no default validation fraction
    settings = _apply_validation_default(settings, inputs)

    prepared = prepare(
        inputs,
        directory.path / PREPARED_DIRECTORY,
        settings.data,
        seed=settings.seed,
        previous=source.spec if source else None,
    )
    if source:
        settings = inherit_shapes(settings, source.settings, prepared.spec)
    settings = _apply_row_count_defaults(settings, len(prepared.train))

    log_info(
        f"{len(prepared.train):,} rows to train on, {len(prepared.valid or ()):,} to validate on\n"
        f"{format_roles_table(prepared.spec)}"
    )
    for message in find_leaks(prepared.spec, prepared.train):
        log_warning(message)
    _write_run_files(directory, settings, prepared.spec, user_data)
    directory.record_or_verify_fingerprint(
        FINGERPRINT_SECTION, _create_fingerprint(settings, inputs.checksums)
    )
    return settings


def _restore_roles(
    settings: TrainSettings, stored: TrainSettings, spec: FeatureSpec
) -> TrainSettings:
    """Treat the roles in the run's `roles.toml` as equal to those that it was started with."""
    inferred_roles = apply_inferred_roles(spec).model_dump(include=_ROLE_FIELDS)
    if settings.data.model_dump(include=_ROLE_FIELDS) != inferred_roles:
        return settings
    stored_roles = {role: getattr(stored.data, role) for role in _ROLE_FIELDS}
    return settings.model_copy(update={"data": settings.data.model_copy(update=stored_roles)})


def _resume_run(
    directory: RunFolder,
    settings: TrainSettings,
    inputs: Inputs,
    stored: TrainSettings,
    stored_checksums: _DataChecksums,
) -> TrainSettings:
    spec = FeatureSpec.load(directory.path / FEATURES_DIRECTORY)
    settings = _apply_device_defaults(settings, stored.update.precision)
    settings = restore_stored_settings(settings, stored)
    settings = _restore_roles(settings, stored, spec)

    expected = _create_fingerprint(stored, stored_checksums)
    actual = _create_fingerprint(settings, inputs.checksums)
    directory.record_or_verify_fingerprint(FINGERPRINT_SECTION, actual, lambda _: expected)

    prepared_path = directory.path / PREPARED_DIRECTORY
    if not prepared_path.exists():
        prepare(
            inputs, prepared_path, settings.data, seed=settings.seed, previous=spec, refit=False
        )
    return settings
