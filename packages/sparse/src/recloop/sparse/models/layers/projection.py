"""Projection of pooled embeddings to a common dimension, for feature interactions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class EmbeddingProjections(nn.ModuleDict):
    """A bias-free linear layer for each feature whose dimension is not `output_dim`.

    Args:
        embedding_dims: The embedding dimension of each feature.
        output_dim: The dimension of every feature in the output.
    """

    def __init__(self, embedding_dims: Sequence[int], output_dim: int) -> None:
        super().__init__(
            {
                str(feature): nn.Linear(embedding_dim, output_dim, bias=False)
                for feature, embedding_dim in enumerate(embedding_dims)
                if embedding_dim != output_dim
            }
        )
        self._embedding_dims = list(embedding_dims)

    def forward(self, pooled: Tensor) -> Tensor:
        """Map [B, sum(embedding_dims)] to [B, len(embedding_dims) * output_dim]."""
        if len(self) == 0:
            return pooled
        embeddings = list(pooled.split(self._embedding_dims, dim=1))
        for feature, projection in self.items():
            embeddings[int(feature)] = projection(embeddings[int(feature)])
        return torch.cat(embeddings, dim=1)
