"""Evaluation of a run's checkpoints."""

import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from recloop import core
from recloop.core import workers
from recloop.core.checkpoint.run_directory import CheckpointChoice, PathLike
from recloop.core.device.memory import release_memory_on_exit
from recloop.core.device.selection import choose_device
from recloop.core.errors import UserError
from recloop.core.training.checkpoint_evaluator import DEFAULT_TIMEOUT_S
from recloop.core.training.evaluation import Partitions
from recloop.sparse.data.dataset.preparation import write_store
from recloop.sparse.data.encoded_dataset import Store
from recloop.sparse.data.sources.discovery import Files, Input, resolve_inputs
from recloop.sparse.inference.run_loading import open_for_inference
from recloop.sparse.loaders.selection import create_scoring_batches
from recloop.sparse.models.ranking_model import Placement
from recloop.sparse.training.ranking_task import RankingEvaluation
from recloop.sparse.training.saved_run import SavedRun
from recloop.sparse.training.settings import PREPARED_DIRECTORY, PlacementSettings


def _open_dataset(
    saved_run: SavedRun, inputs: list[Input], positive: Sequence[str], stack: contextlib.ExitStack
) -> Store:
    """Encode `inputs` into a temporary dataset. Without inputs, open the validation split."""
    if not inputs:
        run_path = saved_run.directory.path
        validation_path = run_path / PREPARED_DIRECTORY / "valid"
        if not validation_path.exists():
            raise UserError(f"{run_path} has no validation rows; pass a file to evaluate")
        return Store.open(validation_path)
    label_parsers = saved_run.spec.create_label_parsers(positive)
    temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="recloop-")))
    chunks = workers.broadcast_items(saved_run.spec.read_encoded_chunks(inputs, label_parsers))
    return write_store(temporary_directory / "store", chunks)


def evaluate(
    run: PathLike,
    data: Files = (),
    *,
    checkpoint: CheckpointChoice = None,
    max_batches: int | None = None,
    positive: Sequence[str] = (),
    reading: Mapping[str, object] | None = None,
    model: str | None = None,
    **placement: object,
) -> dict[str, Any]:
    """Evaluate one checkpoint of a run.

    Args:
        run: A run directory or one of its checkpoint directories.
        data: Labelled files or tables. Defaults to the run's validation rows.
        checkpoint: `best`, `last` or a step. Defaults to the run's preferred checkpoint.
        max_batches: Evaluate at most this many batches.
        positive: The positive label values, if they differ from those in training.
        reading: Overrides of `columns`, `separator`, `decimal` and `day_first` for these files,
            and under `join` newer attribute tables by key column.
        model: The `module:Class` of a custom model, which is imported only if named here.
        **placement: Placement settings, such as `device` and `workers`.

    Returns:
        `step`, `rows`, `examples_per_s` and the metrics.

    Raises:
        UserError: If the run, the data or an option is invalid.
    """
    settings = PlacementSettings.load(placement)
    inputs = resolve_inputs(data)

    def evaluate_on_worker() -> dict[str, object]:
        saved_run = open_for_inference(run, checkpoint, reading, model)
        with contextlib.ExitStack() as stack:
            dataset = _open_dataset(saved_run, inputs, positive, stack)
            ranking_model, step = saved_run.load_model(settings.get_placement())
            task = RankingEvaluation(ranking_model, saved_run.settings.objective)
            batches = create_scoring_batches(dataset, ranking_model, max_batches)
            return {"step": step, **core.evaluate(task, batches, max_batches=max_batches)}

    return settings.run_on_workers(evaluate_on_worker)


def watch(
    run: PathLike,
    partitions: Mapping[str, Files] | None = None,
    *,
    max_batches: int | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    positive: Sequence[str] = (),
    reading: Mapping[str, object] | None = None,
    model: str | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Evaluate each new checkpoint of a run until training ends. See `recloop.core.watch`.

    Args:
        run: A run directory, which may not exist yet.
        partitions: Labelled data by partition name. Defaults to the run's validation rows.
        max_batches: Evaluate at most this many batches of each partition.
        timeout_s: Seconds to wait for a new checkpoint.
        positive: As in `evaluate`.
        reading: As in `evaluate`.
        model: As in `evaluate`.
        device: `cpu`, `cuda` or `auto`.

    Returns:
        The new `evaluations`, and the reason for returning under `ended_by`.

    Raises:
        UserError: If the run, the data or an option is invalid, or the world size is above 1.
    """
    inputs_by_partition = {
        name: resolve_inputs(data) for name, data in (partitions or {"valid": ()}).items()
    }
    if (world_size := workers.get_world_size()) > 1:
        raise UserError(f"watch must run in one process, but the world size is {world_size}")
    placement = Placement(choose_device(device))
    with release_memory_on_exit(), contextlib.ExitStack() as stack:

        def create_task_and_partitions() -> tuple[RankingEvaluation, Partitions]:
            saved_run = open_for_inference(run, None, reading, model)
            task = RankingEvaluation(
                saved_run.create_model(placement), saved_run.settings.objective
            )
            datasets = {
                name: _open_dataset(saved_run, inputs, positive, stack)
                for name, inputs in inputs_by_partition.items()
            }
            batches_by_partition = {
                name: create_scoring_batches(dataset, task.model, max_batches)
                for name, dataset in datasets.items()
            }
            return task, batches_by_partition

        return core.watch(
            run, create_task_and_partitions, max_batches=max_batches, timeout_s=timeout_s
        )
