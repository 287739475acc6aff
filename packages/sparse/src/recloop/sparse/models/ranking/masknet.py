"""Parallel MaskNet (Wang, She and Zhang, 2021)."""

import torch
from torch import Tensor, nn

from recloop.sparse.models.layers.elementwise import concat_features
from recloop.sparse.models.layers.mlp import MLP
from recloop.sparse.models.settings import ModelInputs, ModelSettings

_BLOCK_OUTPUT_DIM = 64
_DEFAULT_RANK = 64
_DEFAULT_BLOCKS = 3


class _MaskBlock(nn.Module):
    def __init__(self, input_dim: int, settings: ModelSettings) -> None:
        super().__init__()
        self.mask = MLP((input_dim, settings.rank or _DEFAULT_RANK, input_dim), settings.activation)
        self.hidden = MLP((input_dim, _BLOCK_OUTPUT_DIM))
        self.norm = nn.LayerNorm(_BLOCK_OUTPUT_DIM)
        self._activation = getattr(nn.functional, settings.activation)

    def forward(self, x: Tensor) -> Tensor:
        # The mask is 1 + mask(x), so that a newly initialized block is close to a dense layer.
        hidden = self.hidden(self.mask.apply_gated_residual(x, gate=x))
        return self._activation(self.norm(hidden))


class MaskNet(nn.Module):
    """Parallel blocks that each apply an instance-guided mask to the input, then an MLP.

    The paper's per-embedding layer normalization is omitted, because it would undo the L2
    regularization of rare ids.

    Args:
        inputs: The input dimensions and the label count.
        settings: Reads `top`, `activation`, `blocks` and `rank`.
    """

    def __init__(self, inputs: ModelInputs, settings: ModelSettings) -> None:
        super().__init__()
        block_count = settings.blocks or _DEFAULT_BLOCKS
        self.blocks = nn.ModuleList(_MaskBlock(inputs.total, settings) for _ in range(block_count))
        top_sizes = (block_count * _BLOCK_OUTPUT_DIM, *settings.top, inputs.labels)
        self.top = MLP(top_sizes, settings.activation)

    def forward(self, dense_features: Tensor, pooled: Tensor) -> Tensor:
        """Map dense features [B, N] and pooled embeddings [B, sum(dims)] to logits [B, L]."""
        x = concat_features(dense_features, pooled)
        return self.top(torch.cat([block(x) for block in self.blocks], dim=1))
