"""Binary classification: sigmoid outputs and the binary cross-entropy loss."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics import Metric

from recloop.sparse.kernels.triton.step_context import get_active_step
from recloop.sparse.metrics.binary import HIGHER_IS_BETTER, ClickMetrics

_LOGIT_EPS = 1e-6


class BinaryObjective:
    """The `Objective` for labels that are 0 or 1."""

    loss_name = "logloss"

    def compute_loss(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        if len(logits) and (step := get_active_step()):
            from recloop.sparse.models.layers.triton_functions import BinaryLoss

            return BinaryLoss.apply(step, logits, labels, weights)
        if weights is not None and labels.dim() == 2:
            weights = weights[:, None]
        reduction = "mean" if len(logits) else "sum"  # the mean of an empty batch is NaN
        return binary_cross_entropy_with_logits(logits, labels, weights, reduction=reduction)

    def transform_output(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def compute_initial_bias(self, label_means: Tensor) -> Tensor:
        return label_means.logit(_LOGIT_EPS)

    def create_metrics(self, label_names: Sequence[str]) -> dict[str, Metric]:
        return {"clicks": ClickMetrics(label_names)}

    def is_higher_better(self, metric_name: str) -> bool:
        return metric_name.rpartition("/")[2] in HIGHER_IS_BETTER


BINARY_OBJECTIVE = BinaryObjective()
