"""Settings and input dimensions of the dense model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, Self

from pydantic import Field, JsonValue, PositiveInt, field_validator, model_validator

from recloop.core.settings import Settings
from recloop.sparse.models.registry import (
    BUILT_IN_MODELS,
    find_models_by_setting,
    get_model_spec,
    normalize_model_name,
)

Activation = Literal["relu", "silu"]


class ModelSettings(Settings):
    """The dense model, which maps dense features and pooled embeddings to logits."""

    name: str = "deepfm"
    """`deepfm`, `dlrm`, `dcnv2`, `masknet`, or a custom `module:Class`."""
    top: tuple[PositiveInt, ...] = (256, 128)
    """Hidden sizes of the top MLP. An output layer with one logit per label follows."""
    activation: Activation = "silu"
    """The activation function of the MLPs. `relu` amplifies rounding differences faster."""
    bottom: tuple[PositiveInt, ...] | None = None
    """Hidden sizes of the bottom MLP over the dense features, whose output size is
    `embeddings.width`. Implies `dlrm` unless `model.name` is set. Defaults to `[64]` for `dlrm`;
    `dcnv2` has a bottom MLP only if this is set."""
    cross_layers: PositiveInt | None = None
    """Number of cross layers in `dcnv2`. Defaults to 2."""
    blocks: PositiveInt | None = None
    """Number of parallel mask blocks in `masknet`. Defaults to 3."""
    rank: PositiveInt | None = None
    """Inner dimension of a `dcnv2` cross layer or a `masknet` mask. Defaults to 64."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the constructor of a custom `module:Class`."""

    @model_validator(mode="before")
    @classmethod
    def _infer_name_from_bottom(cls, values: object) -> object:
        if isinstance(values, Mapping) and values.get("bottom") is not None:
            return {"name": "dlrm", **values}
        return values

    @field_validator("name")
    @classmethod
    def _normalize_name(cls, name: str) -> str:
        return normalize_model_name(name)

    @model_validator(mode="after")
    def _reject_unused_settings(self) -> Self:
        supported_names = get_model_spec(self.name).setting_names
        for setting_name, value in self:
            if value in (None, {}) or setting_name in supported_names:
                continue
            if model_names := find_models_by_setting(setting_name):
                raise ValueError(
                    f"{setting_name} is a setting of {' and '.join(model_names)}, not {self.name}"
                )
        return self

    @property
    def is_custom(self) -> bool:
        """Whether `name` is a custom `module:Class`."""
        return self.name not in BUILT_IN_MODELS


@dataclasses.dataclass(frozen=True)
class ModelInputs:
    """The dimensions that a dense model is built for.

    For batch size B, `forward(numbers, pooled)` receives dense features of shape [B, numbers] and
    the concatenated pooled embeddings of shape [B, sum(widths)]. It returns logits of shape
    [B, labels], or [B] for one label.
    """

    numbers: int
    """Number of dense features."""
    widths: Sequence[int]
    """Embedding dimension of each sparse feature, in the order of `pooled`."""
    width: int
    """The default embedding dimension, `embeddings.width`."""
    labels: int = 1
    """Number of labels."""
    tables: Sequence[str] = ()
    """Name of the embedding table of each sparse feature."""

    @property
    def total(self) -> int:
        """Dimension of the concatenated dense features and pooled embeddings."""
        return self.numbers + sum(self.widths)
