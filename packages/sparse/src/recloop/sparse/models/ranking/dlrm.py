"""DLRM (Naumov et al., 2019)."""

from collections.abc import Sequence

from torch import Tensor, nn

from recloop.core.errors import UserError
from recloop.sparse.models.layers.elementwise import squeeze_logits
from recloop.sparse.models.layers.interaction import compute_pairwise_interaction
from recloop.sparse.models.layers.mlp import MLP
from recloop.sparse.models.layers.projection import EmbeddingProjections
from recloop.sparse.models.settings import ModelSettings

MAX_SPARSE_FEATURES = 512  # the top MLP's input size is quadratic in the feature count
_DEFAULT_BOTTOM_SIZES = (64,)


class DLRM(nn.Module):
    """A bottom MLP over the dense features, pairwise dot products, and a top MLP over both.

    Args:
        dense_feature_count: The number of dense features. With 0 there is no bottom MLP.
        embedding_dims: The embedding dimension of each sparse feature.
        interaction_dim: The dimension of the vectors in the dot products. Embeddings of another
            dimension are projected to it.
        settings: Reads `top`, `bottom` and `activation`. None selects the defaults.
        label_count: The number of logits per example.

    Raises:
        UserError: If there are more than 512 sparse features.
    """

    def __init__(
        self,
        dense_feature_count: int,
        embedding_dims: Sequence[int],
        interaction_dim: int,
        settings: ModelSettings | None = None,
        label_count: int = 1,
    ) -> None:
        super().__init__()
        if len(embedding_dims) > MAX_SPARSE_FEATURES:
            raise UserError(
                f"DLRM supports at most {MAX_SPARSE_FEATURES} id features, "
                f"got {len(embedding_dims)}."
            )
        settings = settings or ModelSettings()
        self.interaction_dim = interaction_dim
        self.bottom = None
        vector_count = len(embedding_dims)
        if dense_feature_count:
            hidden_sizes = _DEFAULT_BOTTOM_SIZES if settings.bottom is None else settings.bottom
            bottom_sizes = (dense_feature_count, *hidden_sizes, interaction_dim)
            self.bottom = MLP(bottom_sizes, settings.activation, activate_last=True)
            vector_count += 1
        self.projections = EmbeddingProjections(embedding_dims, interaction_dim)
        top_input_size = interaction_dim + vector_count * (vector_count - 1) // 2
        self.top = MLP((top_input_size, *settings.top, label_count), settings.activation)

    def forward(self, dense_features: Tensor, pooled: Tensor) -> Tensor:
        """Return logits of shape [B] for one label, and otherwise [B, label_count].

        Args:
            dense_features: Shape [B, dense_feature_count].
            pooled: The pooled embeddings, of shape [B, sum(embedding_dims)].
        """
        pooled = self.projections(pooled)
        if self.bottom is not None:
            dense = self.bottom(dense_features)
        else:
            # The first embedding goes to the top MLP instead, so a single feature has a gradient.
            dense = pooled[:, : self.interaction_dim]
            pooled = pooled[:, self.interaction_dim :]
        interactions = compute_pairwise_interaction(dense, pooled, self.interaction_dim)
        return squeeze_logits(self.top(interactions))
