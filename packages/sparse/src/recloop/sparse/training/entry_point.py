"""`train`: from data files to a trained run."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from recloop.core import workers
from recloop.core.checkpoint.run_directory import PathLike, RunFolder
from recloop.core.errors import UserError
from recloop.core.rng_state import isolate_rng
from recloop.core.settings import merge_settings
from recloop.core.training.loop import fit
from recloop.core.training.trainer import FitResult
from recloop.core.training.warm_start import WarmStart
from recloop.sparse.data.dataset.loader import Batches
from recloop.sparse.data.dataset.preparation import Inputs, Prepared, get_join_inputs
from recloop.sparse.data.features.spec import FeatureSpec
from recloop.sparse.data.settings import normalize_column_name
from recloop.sparse.data.sources.discovery import Files, resolve_inputs
from recloop.sparse.embeddings.vocabulary_remap import compute_row_maps
from recloop.sparse.loaders.selection import create_batches, create_scoring_batches
from recloop.sparse.models.registry import init_output_bias
from recloop.sparse.training.ranking_task import ClickTask, staged
from recloop.sparse.training.run_setup import apply_defaults, set_up_run
from recloop.sparse.training.saved_run import SavedRun, build_model
from recloop.sparse.training.settings import PREPARED_DIRECTORY, TrainSettings

_DEFAULT_EARLY_STOPPING_PATIENCE = 3  # evaluations without improvement
_LARGE_VALIDATION_ROW_COUNT = 20_000
_LARGE_VALIDATION_EVALS_PER_EPOCH = 4
_MIN_EVAL_INTERVAL_STEPS = 20


def train(
    files: Files,
    out: PathLike,
    settings: TrainSettings | None = None,
    *,
    label: str | Sequence[str] | None = None,
    valid: Files = (),
    join: Mapping[str, Files] | None = None,
    **overrides: object,
) -> FitResult:
    """Train a ranking model, or resume the run in `out`.

    Without `steps` and `epochs`, training stops early on `valid` or on a validation split.

    Args:
        files: Training data: paths or in-memory tables.
        out: The run directory.
        settings: Base settings, which the other arguments override.
        label: The label column, or several. Sets `data.label`.
        valid: Validation data.
        join: A file or table of attributes for each key column.
        **overrides: Settings, such as `epochs=2` or `embeddings={"width": 32}`.

    Returns:
        The step count, the final evaluation and how the run ended.

    Raises:
        UserError: If the settings or the data are invalid, or differ from those of the run in
            `out`.
        NonFiniteError: If the loss or a gradient is not finite.
    """
    label_override = {"data": {"label": label}} if label else {}
    settings = (settings or TrainSettings()).replace(merge_settings(overrides, label_override))
    join_tables = {normalize_column_name(key): table for key, table in (join or {}).items()}
    settings = _add_joins(settings, list(join_tables))
    join_inputs = [resolve_inputs(table) for table in get_join_inputs(settings.data, join_tables)]
    # Deferred, so that only rank 0 computes the checksums.
    create_inputs = functools.partial(
        Inputs.from_files, resolve_inputs(files), resolve_inputs(valid), join_inputs
    )
    return settings.run_on_workers(
        functools.partial(_train_on_worker, create_inputs, Path(out), settings)
    )


def _add_joins(settings: TrainSettings, keys: Sequence[str]) -> TrainSettings:
    """Append an entry to `data.join` for each of `keys` that has none."""
    existing_keys = {join.key for join in settings.data.join}
    new_joins = [{"key": key} for key in keys if key not in existing_keys]
    if not new_joins:
        return settings
    existing_joins = [join.model_dump(exclude_unset=True) for join in settings.data.join]
    return settings.replace({"data": {"join": existing_joins + new_joins}})


def _train_on_worker(
    create_inputs: Callable[[], Inputs], output_directory: Path, user_settings: TrainSettings
) -> FitResult:
    directory = RunFolder(output_directory)
    with contextlib.ExitStack() as stack:

        def lock_and_set_up_run() -> TrainSettings:
            with workers.use_all_local_threads():
                stack.enter_context(directory.acquire_trainer_lock())
                return set_up_run(directory, user_settings, create_inputs())

        settings = workers.run_on_rank_zero(lock_and_set_up_run)
        directory.verify_shared_storage()
        prepared = Prepared.open(output_directory / PREPARED_DIRECTORY)
        task = create_task(prepared, settings)
        train_batches = create_training_batches(prepared, settings, task)
        valid_batches = None
        if prepared.valid is not None:
            valid_batches = create_scoring_batches(
                prepared.valid, task.model, settings.eval_max_batches
            )
        # Each rank needs its own dropout masks in a custom model.
        stack.enter_context(isolate_rng(settings.seed + workers.get_rank()))
        return fit(
            task,
            stack.enter_context(staged(train_batches, task.model)),
            _apply_early_stopping_defaults(settings, len(train_batches), len(prepared.valid or ())),
            valid=valid_batches,
            out=directory,
            warm_start=_create_warm_start(settings, prepared.spec),
        )


def create_task(prepared: Prepared, settings: TrainSettings) -> ClickTask:
    """Build the model and the optimizers that `train` uses for `prepared`."""
    dataset = prepared.train
    batch_size = settings.batch_size or 1
    placement = dataclasses.replace(
        settings.get_placement(),
        batch_size=batch_size,
        pooling_factors=dataset.estimate_pooling_factors(),
    )
    model = build_model(prepared.spec, settings, placement)
    # Without this bias, the first steps on rare positives would push every weight negative.
    label_means = torch.tensor(dataset.labels.mean(axis=0, dtype="float64"))
    bias = settings.objective.compute_initial_bias(label_means)
    init_output_bias(model.dense, settings.model.name, bias)
    # An example's gradient is divided by the batch size and spread over the embedding dimension.
    accumulator_value = settings.regularisation.damping / batch_size**2 / settings.embeddings.width
    return ClickTask(model, settings, initial_accumulator_value=accumulator_value)


def create_training_batches(
    prepared: Prepared, settings: TrainSettings, task: ClickTask
) -> Batches:
    """Return this rank's shuffled training batches, with their L2 penalties."""
    return create_batches(
        prepared.train,
        task.model,
        settings.batch_size or 1,
        seed=settings.seed,
        window=settings.shuffle_window,
        lookups=prepared.spec.lookups,
        l2_penalty=settings.regularisation.prior,
    )


def _apply_early_stopping_defaults(
    settings: TrainSettings, steps_per_epoch: int, validation_row_count: int
) -> TrainSettings:
    if not settings.uses_early_stopping:
        return settings
    if validation_row_count == 0:
        raise UserError(
            "early stopping needs validation rows, but there are none; pass --steps or --epochs"
        )
    # A small validation set is evaluated once per epoch. More often, its noise would select a
    # checkpoint that has not seen every training row.
    interval = steps_per_epoch
    if validation_row_count >= _LARGE_VALIDATION_ROW_COUNT:
        interval = -(-steps_per_epoch // _LARGE_VALIDATION_EVALS_PER_EPOCH)
    interval *= -(-_MIN_EVAL_INTERVAL_STEPS // interval)
    defaults = {"eval_every_steps": interval, "stopping.patience": _DEFAULT_EARLY_STOPPING_PATIENCE}
    return apply_defaults(settings, defaults)


def _create_warm_start(settings: TrainSettings, spec: FeatureSpec) -> WarmStart | None:
    source = settings.warm_start.source
    if source is None:
        return None
    return WarmStart(
        source,
        optimizer=settings.warm_start.optimizer,
        row_maps=lambda: compute_row_maps(SavedRun.open(source).spec, spec),
    )
