"""Exact AUC in bounded memory.

Scores are stored in DuckDB, which sorts them out of core. Scores on a GPU are sorted there if
they fit in its memory.
"""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from recloop.core.device.memory import get_free_bytes

if TYPE_CHECKING:
    import duckdb

_BUFFER_ROWS = 1 << 18
_DEVICE_BYTES_PER_ROW = 256  # about twice the peak of `compute_auc`
# The Mann-Whitney statistic of each group: a positive counts the negatives with lower scores, and
# half of those with an equal score.
_AUC_BY_GROUP = """
    SELECT sum(positive * (cumulative - negative / 2)) / sum(positive) / sum(negative) AS auc,
        sum(positive + negative) AS weight
    FROM (
        SELECT *,
            sum(negative) OVER (PARTITION BY key ORDER BY score ROWS UNBOUNDED PRECEDING)
                AS cumulative
        FROM (
            SELECT {key} AS key, score{label_index} AS score,
                sum(weight::DOUBLE * label{label_index}) AS positive,
                sum(weight::DOUBLE * (1 - label{label_index})) AS negative
            FROM scores GROUP BY 1, 2))
    GROUP BY key HAVING sum(positive) > 0 AND sum(negative) > 0
"""


def _sum_segments(values: Tensor, is_segment_end: Tensor) -> Tensor:
    """Return the sum of each segment of `values`. `is_segment_end` marks their last elements."""
    totals = values.cumsum(0)[is_segment_end]
    return totals.diff(prepend=totals.new_zeros(1))


def compute_auc(
    scores: Tensor, labels: Tensor, weights: Tensor, groups: Tensor | None
) -> float | None:
    """Compute the weighted mean of the groups' AUCs on the device of `scores`.

    Args:
        scores: Shape [N].
        labels: Values 0 or 1, of shape [N].
        weights: Example weights of shape [N].
        groups: Integer group ids of shape [N], or None for a single group.

    Returns:
        The mean over the groups that have both classes, or None if there is no such group.
    """
    order = scores.argsort(stable=True)
    is_group_end = torch.zeros_like(scores, dtype=torch.bool)
    if groups is not None:
        groups, group_order = groups[order].sort(stable=True)
        order = order[group_order]
        is_group_end[:-1] = groups[1:] != groups[:-1]
    is_group_end[-1] = True
    scores = scores[order]
    is_tie_end = is_group_end | (scores != scores.roll(-1))
    weights = weights[order].double()
    is_positive = labels[order] > 0
    positives = _sum_segments(weights * is_positive, is_tie_end)
    negatives = _sum_segments(weights * ~is_positive, is_tie_end)

    ends_group = is_group_end[is_tie_end]
    group_positives = _sum_segments(positives, ends_group)
    group_negatives = _sum_segments(negatives, ends_group)
    group_indices = ends_group.cumsum(0) - ends_group.long()
    negatives_before = (group_negatives.cumsum(0) - group_negatives)[group_indices]
    negatives_below = negatives.cumsum(0) - negatives_before - negatives / 2
    # Counted in integers, since a difference of running sums is not exactly 0 for a missing class.
    has_both_classes = _sum_segments(is_positive & (weights > 0), is_group_end) > 0
    has_both_classes &= _sum_segments(~is_positive & (weights > 0), is_group_end) > 0
    if not has_both_classes.any():
        return None
    group_weights = (group_positives + group_negatives) * has_both_classes
    pair_counts = (group_positives * group_negatives).clamp(min=torch.finfo(torch.float64).tiny)
    auc_terms = positives * (negatives_below / pair_counts[group_indices]).clamp(min=0)
    weighted_terms = torch.where(
        has_both_classes[group_indices], auc_terms * group_weights[group_indices], 0
    )
    return float((weighted_terms.sum() / group_weights.sum()).clamp(max=1))


class AucAccumulator:
    """Stores the rows of an evaluation and computes their exact AUC.

    The columns are `weight`, optionally `group_id`, and `scoreN` and `labelN` for label index N.
    """

    def __init__(self) -> None:
        self._pending: list[dict[str, Tensor]] = []
        self._pending_row_count = 0
        self._max_pending_rows: float = _BUFFER_ROWS
        self._connection: duckdb.DuckDBPyConnection | None = None

    def add_rows(self, columns: Mapping[str, Tensor | NDArray[np.generic]]) -> None:
        """Store `columns` without a copy. The caller must not modify them afterwards."""
        tensors = {name: torch.as_tensor(column) for name, column in columns.items()}
        device = tensors["weight"].device
        if device.type == "cuda" and not self._pending and self._connection is None:
            self._max_pending_rows = get_free_bytes(device) / _DEVICE_BYTES_PER_ROW
        self._pending.append(tensors)
        self._pending_row_count += len(tensors["weight"])
        if self._pending_row_count >= self._max_pending_rows:
            self._flush_pending()

    def _concatenate_column(self, name: str, device: torch.device | str) -> Tensor:
        return torch.cat([columns[name].to(device) for columns in self._pending])

    def _flush_pending(self) -> None:
        """Move the pending rows into DuckDB."""
        if not self._pending:
            return
        table = pa.table(
            {name: self._concatenate_column(name, "cpu").numpy() for name in self._pending[0]}
        )
        self._pending = []
        self._pending_row_count = 0
        self._max_pending_rows = _BUFFER_ROWS
        if self._connection is None:
            from recloop.sparse.data.duckdb_connection import connect_duckdb

            self._spill_directory = tempfile.TemporaryDirectory(prefix="recloop-")
            self._connection = connect_duckdb(Path(self._spill_directory.name))
            self._connection.from_arrow(table).create("scores")
        else:
            self._connection.from_arrow(table).insert_into("scores")

    def iter_blocks(self) -> Iterator[dict[str, NDArray[np.generic]]]:
        """Yield all rows, in blocks of bounded size that `add_rows` accepts."""
        self._flush_pending()
        if self._connection is None:
            return
        for batch in self._connection.table("scores").to_arrow_reader(_BUFFER_ROWS):
            yield {
                name: batch[name].to_numpy(zero_copy_only=False, writable=True)
                for name in batch.schema.names
            }

    def compute_auc(self, label_index: int, *, grouped: bool = False) -> float | None:
        """Return the AUC of one label, or None if it is undefined.

        Args:
            label_index: The index of the label.
            grouped: Return the weighted mean AUC of the groups that have both classes.
        """
        if self._connection is None and self._pending and self._pending[0]["weight"].is_cuda:
            device = self._pending[0]["weight"].device
            return compute_auc(
                self._concatenate_column(f"score{label_index}", device),
                self._concatenate_column(f"label{label_index}", device),
                self._concatenate_column("weight", device),
                self._concatenate_column("group_id", device) if grouped else None,
            )
        self._flush_pending()
        if self._connection is None:
            return None
        key = "group_id" if grouped else "0::INTEGER"
        subquery = _AUC_BY_GROUP.format(key=key, label_index=label_index)
        aggregate = "sum(auc * weight) / sum(weight)" if grouped else "max(auc)"
        return self._connection.execute(f"SELECT {aggregate} FROM ({subquery})").fetchall()[0][0]

    def close(self) -> None:
        """Close the database and delete its spill files."""
        if self._connection is not None:
            self._connection.close()
            self._spill_directory.cleanup()
