"""Binary classification metrics over a complete data set, at any world size."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics import Metric

from recloop.core import workers
from recloop.sparse.metrics.exact_auc import AucAccumulator

HIGHER_IS_BETTER = ("auc", "grouped_auc", "relative_cross_entropy")
_METRIC_NAMES = ("logloss", "calibration", "auc", "normalised_entropy", "relative_cross_entropy")

# Maps a metric's name to its value, or to the reason that it is undefined.
type _MetricResults = dict[str, float | str]


class ClickMetrics(Metric):
    """Weighted log loss, calibration, normalised entropy, and exact AUC and grouped AUC.

    Args:
        labels: The label names. With several, the results have a key `LABEL/METRIC` for each, and
            `METRIC` is their mean.
    """

    full_state_update = False
    sums: Tensor
    """Shape [4, L]: the weighted sums of positives, negatives, probabilities and losses."""

    def __init__(self, labels: Sequence[str] = ("label",)) -> None:
        super().__init__(sync_on_compute=False)  # some ranks may have had no update
        self.labels = tuple(labels)
        self.add_state("sums", torch.zeros(4, len(labels), dtype=torch.float64), "sum")
        self._auc_accumulator = AucAccumulator()
        self._has_groups = False

    def update(
        self,
        logits: Tensor,
        labels: Tensor,
        weights: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> None:
        """Accumulate a batch of B examples.

        Args:
            logits: Shape [B, L], or [B] for one label.
            labels: Values 0 or 1, of the same shape.
            weights: Example weights of shape [B]. Defaults to 1.
            groups: Integer group ids of shape [B], for the grouped AUC.
        """
        shape = (len(labels), len(self.labels))
        logits = logits.reshape(shape).double()
        labels = labels.reshape(shape).double()
        weights = logits.new_ones(len(labels)) if weights is None else weights.double()
        probabilities = logits.sigmoid()
        losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
        self.sums += weights @ torch.stack([labels, 1 - labels, probabilities, losses])

        columns = {"weight": weights.float()}
        if groups is not None:
            columns["group_id"] = groups
            self._has_groups = True
        # Rounded from float64 as in `predict`, so that both have the same ties.
        scores = probabilities.float()
        for index in range(len(self.labels)):
            columns[f"score{index}"] = scores[:, index]
            columns[f"label{index}"] = labels[:, index].to(torch.int8)
        self._auc_accumulator.add_rows(
            {name: column.detach().clone() for name, column in columns.items()}
        )

    def reset(self) -> None:
        super().reset()
        self._auc_accumulator.close()
        self._auc_accumulator = AucAccumulator()
        self._has_groups = False

    def compute(self) -> dict[str, float | dict[str, str] | None]:
        """Return the metrics over all ranks. This is a collective call.

        An undefined metric is None, and the key `undefined` maps its name to the reason.
        """
        sums_by_label = workers.all_reduce_sum(self.sums.to("cpu", copy=True)).T.tolist()
        has_groups = any(workers.gather(self._has_groups))
        self._gather_scores_on_rank_zero()
        results_by_label = workers.run_on_rank_zero(
            lambda: [
                self._compute_label_metrics(index, sums, has_groups)
                for index, sums in enumerate(sums_by_label)
            ]
        )
        results = self._merge_label_metrics(results_by_label)
        values: dict[str, float | dict[str, str] | None] = {
            name: None if isinstance(result, str) else result for name, result in results.items()
        }
        reasons = {name: result for name, result in results.items() if isinstance(result, str)}
        if reasons:
            values["undefined"] = reasons
        return values

    def _gather_scores_on_rank_zero(self) -> None:
        """Transfer one block at a time, which bounds the memory use."""
        for source_rank in range(1, workers.get_world_size()):
            get_next_block = functools.partial(next, self._auc_accumulator.iter_blocks(), None)
            while (block := workers.run_on_rank(source_rank, get_next_block)) is not None:
                if workers.get_rank() == 0:
                    self._auc_accumulator.add_rows(block)

    def _merge_label_metrics(self, results_by_label: Sequence[_MetricResults]) -> _MetricResults:
        """Return each metric's mean over the labels, followed by its `LABEL/METRIC` entries."""
        if len(results_by_label) == 1:
            return results_by_label[0]
        labelled_results = list(zip(self.labels, results_by_label, strict=True))
        merged: _MetricResults = {}
        for name in results_by_label[0]:
            reasons = [
                f"{label}: {results[name]}"
                for label, results in labelled_results
                if isinstance(results[name], str)
            ]
            if reasons:
                merged[name] = reasons[0]
            else:
                total = sum(float(results[name]) for results in results_by_label)
                merged[name] = total / len(results_by_label)
        for label, results in labelled_results:
            merged |= {f"{label}/{name}": result for name, result in results.items()}
        return merged

    def _compute_label_metrics(
        self, label_index: int, sums: Sequence[float], has_groups: bool
    ) -> _MetricResults:
        positive_weight, negative_weight, probability_sum, loss_sum = sums
        total_weight = positive_weight + negative_weight
        names = (*_METRIC_NAMES, "grouped_auc") if has_groups else _METRIC_NAMES
        if total_weight == 0:
            return dict.fromkeys(names, "all weights are 0")
        if not math.isfinite(loss_sum):
            return dict.fromkeys(names, "the scores are not finite")

        missing_class = "negative" if positive_weight else "positive"
        results: _MetricResults = dict.fromkeys(names, f"no row is {missing_class}")
        results["logloss"] = loss_sum / total_weight
        if positive_weight:
            results["calibration"] = probability_sum / positive_weight
        if not (positive_weight and negative_weight):
            return results

        class_weights = (positive_weight, negative_weight)
        entropy = -sum(weight * math.log(weight / total_weight) for weight in class_weights)
        auc = self._auc_accumulator.compute_auc(label_index)
        if auc is not None:
            results["auc"] = auc
        results["normalised_entropy"] = loss_sum / entropy
        results["relative_cross_entropy"] = 100 * (1 - loss_sum / entropy)
        if has_groups:
            auc = self._auc_accumulator.compute_auc(label_index, grouped=True)
            results["grouped_auc"] = "no group has both classes" if auc is None else auc
        return results
