"""Calibration curves: predicted and observed click rates on a run's validation rows."""

import itertools
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from recloop.bench.html_report.charts import Point
from recloop.core import UserError
from recloop.sparse.data.dataset.loader import Batches
from recloop.sparse.data.encoded_dataset import Store
from recloop.sparse.training.saved_run import SavedRun
from recloop.sparse.training.settings import PREPARED_DIRECTORY

_MAX_ROWS = 500_000
_MAX_BINS = 10
_ROWS_PER_BIN = 30


def bin_scores(
    scores: NDArray[np.float64], labels: NDArray[np.float64], weights: NDArray[np.float64]
) -> list[Point]:
    """Return the weighted mean score and label of each quantile bin. Ties are in one bin."""
    bin_count = min(max(len(scores) // _ROWS_PER_BIN, 2), _MAX_BINS)
    bin_edges = np.quantile(scores, np.arange(1, bin_count) / bin_count)
    bin_indices = np.searchsorted(bin_edges, scores)
    weight_sums = np.bincount(bin_indices, weights)
    score_sums = np.bincount(bin_indices, weights * scores)
    label_sums = np.bincount(bin_indices, weights * labels)
    return [
        (float(score_sum / weight_sum), float(label_sum / weight_sum))
        for score_sum, label_sum, weight_sum in zip(
            score_sums, label_sums, weight_sums, strict=True
        )
        if weight_sum
    ]


@torch.no_grad()
def compute_calibration_curves(
    run_directory: Path, custom_model: str | None
) -> tuple[dict[str, list[Point]], str]:
    """Return a curve for each label, and a caption with the step and the row count."""
    validation_directory = run_directory / PREPARED_DIRECTORY / "valid"
    if not validation_directory.exists():
        raise UserError("the run has no stored validation rows")
    model, step = SavedRun.open(run_directory, model=custom_model).load_model()
    batches = iter(Batches(Store.open(validation_directory)))
    first_batch = next(batches)
    later_batches = itertools.islice(batches, _MAX_ROWS // len(first_batch.labels))
    outputs = []
    for batch in itertools.chain([first_batch], later_batches):
        batch_size = len(batch.labels)
        batch_scores = model(batch.numbers, batch.bags).sigmoid().reshape(batch_size, -1)
        batch_weights = torch.ones(batch_size) if batch.weights is None else batch.weights
        outputs.append((batch_scores, batch.labels.reshape(batch_size, -1), batch_weights))
    scores, labels, weights = (
        torch.cat(tensors).double().numpy() for tensors in zip(*outputs, strict=True)
    )
    if not np.isfinite(scores).all():
        raise UserError(f"the model of step {step} produces non-finite scores")
    curves = {
        name: bin_scores(scores[:, index], labels[:, index], weights)
        for index, name in enumerate(model.labels)
    }
    return curves, f"step {step:,}, on {len(weights):,} validation rows"
