"""A decoder-only Transformer language model as an `nn.Sequential`.

The attribute names of the modules are `state_dict` keys.
"""

from collections import OrderedDict
from typing import Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from recloop.core.errors import UserError
from recloop.core.settings import Settings


class LanguageModelSettings(Settings):
    """Hyperparameters of `language_model`."""

    layers: PositiveInt = 8
    """The number of Transformer blocks. Each is two pipeline layers, for a finer balance."""
    width: PositiveInt = 128
    """The embedding dimension (`d_model`). It must be divisible by `heads`."""
    feed_forward: PositiveInt = 512
    """The hidden dimension of the feed-forward layers."""
    heads: PositiveInt = 4
    """The number of attention heads."""
    length: PositiveInt = 64
    """The maximum sequence length."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """The dropout probability after the embedding and on each residual branch."""
    tied: bool = False
    """Tie the output projection's weight to the token embedding."""

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.width % self.heads:
            raise ValueError(
                f"width={self.width} cannot be shared by {self.heads} heads; "
                "it must be divisible by heads"
            )
        return self


class Embedding(nn.Module):
    """The sum of token embeddings (`words`) and learned position embeddings (`places`)."""

    def __init__(self, vocabulary_size: int, settings: LanguageModelSettings) -> None:
        super().__init__()
        embedding_dim = settings.width
        self.words = nn.Parameter(torch.randn(vocabulary_size, embedding_dim) / embedding_dim**0.5)
        self.places = nn.Parameter(torch.randn(settings.length, embedding_dim) * 0.02)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        sequence_length = tokens.shape[1]
        if sequence_length > len(self.places):
            raise UserError(
                f"the sequence length {sequence_length} exceeds the model's maximum, "
                f"length={len(self.places)}"
            )
        x = functional.embedding(tokens, self.words) + self.places[:sequence_length]
        # Without the sqrt(d_model) factor, the residual branches dominate and training stalls.
        return self.dropout(x * x.shape[2] ** 0.5)


class CausalAttention(nn.Module):
    def __init__(self, embedding_dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qkv = nn.Linear(embedding_dim, 3 * embedding_dim)
        self.out = nn.Linear(embedding_dim, embedding_dim)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (3, self.num_heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each [batch, head, position, head_dim]
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(attended.transpose(1, 2).flatten(2))


class Residual(nn.Module):
    """A pre-norm residual block."""

    def __init__(self, settings: LanguageModelSettings, *branch: nn.Module) -> None:
        super().__init__()
        self.inner = nn.Sequential(
            nn.LayerNorm(settings.width), *branch, nn.Dropout(settings.dropout)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.inner(x)


def language_model(vocabulary: int, settings: LanguageModelSettings | None = None) -> nn.Sequential:
    """Build a causal Transformer with `2 * settings.layers + 2` pipeline layers.

    Args:
        vocabulary: The vocabulary size.
        settings: The hyperparameters.

    Returns:
        A model that maps token IDs of shape [batch_size, length] to next-token logits of shape
        [batch_size, length, vocabulary].
    """
    settings = settings or LanguageModelSettings()
    embedding_dim = settings.width
    embedding = Embedding(vocabulary, settings)
    layers = OrderedDict[str, nn.Module](embedding=embedding)
    for block_number in range(1, settings.layers + 1):
        attention = CausalAttention(embedding_dim, settings.heads)
        layers[f"attention{block_number}"] = Residual(settings, attention)
        layers[f"feed_forward{block_number}"] = Residual(
            settings,
            nn.Linear(embedding_dim, settings.feed_forward),
            nn.GELU(),
            nn.Linear(settings.feed_forward, embedding_dim),
        )
    output_projection = nn.Linear(embedding_dim, vocabulary)
    if settings.tied:
        output_projection.weight = embedding.words
    layers["output"] = nn.Sequential(nn.LayerNorm(embedding_dim), output_projection)
    return nn.Sequential(layers)


def next_word_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy per token, which is the logarithm of the perplexity.

    Args:
        logits: Shape [batch_size, length, vocabulary].
        targets: Token IDs of shape [batch_size, length].
    """
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
