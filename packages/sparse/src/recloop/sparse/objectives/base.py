"""The interface between a label type and training, evaluation, prediction and export."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor
from torchmetrics import Metric


class Objective(Protocol):
    """Defines what a model's logits mean.

    With batch size B and L labels, logits and labels have shape [B] if L is 1, else [B, L].
    """

    @property
    def loss_name(self) -> str:
        """The key of the mean loss in evaluation results."""

    def compute_loss(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        """Return the scalar mean loss, which is 0 for an empty batch.

        It runs inside CUDA graph capture, so it must not synchronize with the device.

        Args:
            logits: Model outputs of shape [B] or [B, L].
            labels: Targets of the same shape.
            weights: Example weights of shape [B]. The weighted sum is still divided by B * L.
        """

    def transform_output(self, logits: Tensor) -> Tensor:
        """Map logits to scores of the same shape and dtype, using ONNX-exportable operators."""

    def compute_initial_bias(self, label_means: Tensor) -> Tensor:
        """Return the output bias that predicts `label_means`, of shape [] or [L]."""

    def create_metrics(self, label_names: Sequence[str]) -> dict[str, Metric]:
        """Return metrics by name, each with `update(logits, labels, weights, groups)`."""

    def is_higher_better(self, metric_name: str) -> bool:
        """Return whether early stopping maximizes `metric_name`, which may be `LABEL/METRIC`."""
