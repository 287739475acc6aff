"""DCN-v2 (Wang et al., 2021)."""

from typing import cast

from torch import Tensor, nn

from recloop.sparse.models.layers.elementwise import concat_features
from recloop.sparse.models.layers.mlp import MLP
from recloop.sparse.models.settings import ModelInputs, ModelSettings

_DEFAULT_RANK = 64
_DEFAULT_CROSS_LAYERS = 2


class DCNv2(nn.Module):
    """Low-rank cross layers, `x = x + x0 * cross(x)`, with an MLP stacked on them.

    Args:
        inputs: The input dimensions and the label count.
        settings: Reads `top`, `activation`, `cross_layers`, `rank` and `bottom`. If `bottom` is
            set, an MLP first embeds the dense features, as in MLPerf's DLRM-DCNv2.
    """

    def __init__(self, inputs: ModelInputs, settings: ModelSettings) -> None:
        super().__init__()
        self.bottom = None
        cross_dim = inputs.total
        if settings.bottom is not None and inputs.numbers:
            bottom_sizes = (inputs.numbers, *settings.bottom, inputs.width)
            self.bottom = MLP(bottom_sizes, settings.activation, activate_last=True)
            cross_dim += inputs.width - inputs.numbers
        rank = min(settings.rank or _DEFAULT_RANK, cross_dim)
        layer_count = settings.cross_layers or _DEFAULT_CROSS_LAYERS
        self.crosses = nn.ModuleList(
            MLP((cross_dim, rank, cross_dim), activation=None) for _ in range(layer_count)
        )
        self.top = MLP((cross_dim, *settings.top, inputs.labels), settings.activation)

    def forward(self, dense_features: Tensor, pooled: Tensor) -> Tensor:
        """Map dense features [B, N] and pooled embeddings [B, sum(dims)] to logits [B, L]."""
        if self.bottom is not None:
            dense_features = self.bottom(dense_features)
        x0 = concat_features(dense_features, pooled)
        x = x0
        for cross in self.crosses:
            x = cast(MLP, cross).apply_gated_residual(x, gate=x0)
        return self.top(x)
