"""DeepFM (Guo et al., 2017)."""

import torch
from torch import Tensor, nn

from recloop.core.errors import UserError
from recloop.sparse.models.layers.interaction import add_shallow_terms
from recloop.sparse.models.layers.mlp import MLP
from recloop.sparse.models.layers.projection import EmbeddingProjections
from recloop.sparse.models.settings import ModelInputs, ModelSettings


class DeepFM(nn.Module):
    """The sum of a linear model, a factorization machine and an MLP.

    With L labels, the first L dimensions of an embedding are its linear weights. The factorization
    machine uses the other dimensions, scaled by a learned `importance` per label and feature.
    `slopes` holds the linear weights of the dense features.

    Args:
        inputs: The input dimensions and the label count.
        settings: Reads `top` and `activation`.

    Raises:
        UserError: If the embedding dimension is less than the label count.
    """

    def __init__(self, inputs: ModelInputs, settings: ModelSettings) -> None:
        super().__init__()
        if inputs.labels > inputs.width:
            raise UserError(
                f"DeepFM needs embeddings.width >= {inputs.labels} (the label count), "
                f"got {inputs.width}."
            )
        self.projections = EmbeddingProjections(inputs.widths, inputs.width)
        self.slopes = nn.Parameter(torch.zeros(inputs.numbers, inputs.labels))
        self.importance = nn.Parameter(torch.ones(inputs.labels, len(inputs.widths)))
        self.top = MLP((inputs.total, *settings.top, inputs.labels), settings.activation)

    def forward(self, dense_features: Tensor, pooled: Tensor) -> Tensor:
        """Map dense features [B, N] and pooled embeddings [B, sum(dims)] to logits [B, L]."""
        logits = self.top(dense_features, pooled)
        projected = self.projections(pooled)
        return add_shallow_terms(logits, dense_features, self.slopes, projected, self.importance)
