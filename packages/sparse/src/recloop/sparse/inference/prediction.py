"""Batch prediction with a trained run."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from recloop.core import workers
from recloop.core.checkpoint.run_directory import CheckpointChoice, PathLike
from recloop.core.errors import RunError
from recloop.core.filesystem.atomic_write import report_write_errors
from recloop.sparse.data.encoded_dataset import Store
from recloop.sparse.data.sources.discovery import Files, Input, resolve_inputs
from recloop.sparse.inference.prediction_writer import WriteScores, open_prediction_writer
from recloop.sparse.inference.run_loading import open_for_inference
from recloop.sparse.loaders.selection import create_scoring_batches
from recloop.sparse.models.ranking_model import Placement
from recloop.sparse.training.saved_run import SavedRun
from recloop.sparse.training.settings import PlacementSettings

_PREFETCH_CHUNK_COUNT = 12


def _prefetch_chunks(chunks: Iterator[Store]) -> Iterator[Store]:
    """Alternate between reading and scoring: kernel threads stall if one shares its core."""
    while prefetch_group := list(itertools.islice(chunks, _PREFETCH_CHUNK_COUNT)):
        yield from prefetch_group


def _iter_scores(
    saved_run: SavedRun, inputs: list[Input], placement: Placement
) -> Iterator[NDArray[np.float32]]:
    """Yield the scores of each chunk. Rank 0 reads, and each rank scores its local batches."""
    model, step = saved_run.load_model(placement)
    objective = saved_run.settings.objective
    chunks = workers.broadcast_items(saved_run.spec.read_encoded_chunks(inputs, labels=None))
    for chunk in _prefetch_chunks(chunks):
        with torch.no_grad():
            batches = create_scoring_batches(chunk, model)
            device_logits = [model(*batch.to(placement.device)[:2]) for batch in batches]
        logits_by_rank = workers.gather([logits.cpu() for logits in device_logits])
        logits_by_batch = zip(*logits_by_rank, strict=True)
        logits = torch.cat(list(itertools.chain.from_iterable(logits_by_batch)))
        if logits.isnan().any():
            raise RunError(f"the model of step {step} has diverged and returns NaN scores")
        # In float32, the vectorized and scalar code paths differ, so a row's score would depend on
        # its index.
        yield objective.transform_output(logits.double()).float().numpy()


def predict(
    run: PathLike,
    data: Files,
    *,
    checkpoint: CheckpointChoice = None,
    reading: Mapping[str, object] | None = None,
    model: str | None = None,
    **placement: object,
) -> NDArray[np.float32]:
    """Return the predicted probability of each row of `data`, in input order.

    Args:
        run: A run directory or one of its checkpoint directories.
        data: Files or tables. They need no label column.
        checkpoint: `best`, `last` or a step. Defaults to the run's preferred checkpoint.
        reading: Overrides of `columns`, `separator`, `decimal` and `day_first` for these files,
            and under `join` newer attribute tables by key column.
        model: The `module:Class` of a custom model, which is imported only if named here.
        **placement: Placement settings, such as `device` and `workers`.

    Returns:
        Scores of shape [N] for one label, or [N, L] for L labels.

    Raises:
        UserError: If the run, the data or an option is invalid.
        RunError: If the model returns NaN.
    """
    settings = PlacementSettings.load(placement)
    inputs = resolve_inputs(data)

    def predict_on_worker() -> NDArray[np.float32]:
        saved_run = open_for_inference(run, checkpoint, reading, model)
        return np.concatenate(list(_iter_scores(saved_run, inputs, settings.get_placement())))

    return settings.run_on_workers(predict_on_worker)


def write_predictions(
    run: PathLike,
    data: Files,
    out: PathLike,
    *,
    checkpoint: CheckpointChoice = None,
    reading: Mapping[str, object] | None = None,
    model: str | None = None,
    **placement: object,
) -> int:
    """Stream the scores of `predict` to a file, which is replaced atomically.

    Args:
        run: As in `predict`.
        data: As in `predict`.
        out: The output path, ending in `.csv` or `.parquet`.
        checkpoint: As in `predict`.
        reading: As in `predict`.
        model: As in `predict`.
        **placement: As in `predict`.

    Returns:
        The number of rows written.

    Raises:
        UserError: As in `predict`, or if `out` exists and holds anything but scores.
        RunError: If the model returns NaN, or the write fails.
    """
    settings = PlacementSettings.load(placement)
    inputs = resolve_inputs(data)
    output_path = Path(out)

    def write_on_worker() -> int:
        saved_run = open_for_inference(run, checkpoint, reading, model)
        row_count = 0
        write_scores: WriteScores | None = None
        with report_write_errors(output_path), contextlib.ExitStack() as stack:

            def open_writer() -> None:
                nonlocal write_scores
                writer = open_prediction_writer(output_path, saved_run.spec.settings.labels)
                write_scores = stack.enter_context(writer)

            workers.run_on_rank_zero(open_writer)
            for scores in _iter_scores(saved_run, inputs, settings.get_placement()):
                if write_scores is not None:
                    write_scores(scores)
                row_count += len(scores)
        return row_count

    return settings.run_on_workers(write_on_worker)
