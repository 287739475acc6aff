"""The model registry, which maps `model.name` to a class, its builder and the settings it reads.

`ModelSettings` validates against the registry, and the model classes import `ModelSettings`.
Classes are therefore registered by `module:Class` path, as a custom model is, and imported on use.
"""

import dataclasses
import importlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from recloop.core.errors import UserError

_CLASS_PATH_PATTERN = re.compile(r"[\w.]+:[\w.]+")
_PROBE_BATCH_SIZE = 2


class _Inputs(Protocol):
    """The members of `ModelInputs` that builders read."""

    @property
    def numbers(self) -> int: ...
    @property
    def widths(self) -> Sequence[int]: ...
    @property
    def width(self) -> int: ...
    @property
    def labels(self) -> int: ...


class _Settings(Protocol):
    """The members of `ModelSettings` that builders read."""

    @property
    def name(self) -> str: ...
    @property
    def options(self) -> Mapping[str, object]: ...


type _ModelClass = Callable[..., nn.Module]


def _build_from_settings(
    model_class: _ModelClass, inputs: _Inputs, settings: _Settings
) -> nn.Module:
    return model_class(inputs, settings)


def _build_dlrm(model_class: _ModelClass, inputs: _Inputs, settings: _Settings) -> nn.Module:
    return model_class(inputs.numbers, inputs.widths, inputs.width, settings, inputs.labels)


def _build_from_options(
    model_class: _ModelClass, inputs: _Inputs, settings: _Settings
) -> nn.Module:
    """Instantiate a custom class, and validate its output shape with one forward pass."""
    try:
        model = model_class(inputs, **settings.options)
    except TypeError as error:
        raise UserError(f"cannot call {settings.name}(inputs, **model.options): {error}") from error
    dense_features = torch.zeros(_PROBE_BATCH_SIZE, inputs.numbers)
    pooled = torch.zeros(_PROBE_BATCH_SIZE, sum(inputs.widths))
    with torch.no_grad():
        shape = list(model.eval()(dense_features, pooled).shape)
    valid_shapes = [[_PROBE_BATCH_SIZE, inputs.labels]]
    if inputs.labels == 1:
        valid_shapes.append([_PROBE_BATCH_SIZE])
    if shape not in valid_shapes:
        raise UserError(
            f"{settings.name} returned shape {shape} for batch size {_PROBE_BATCH_SIZE}; "
            f"expected one logit per label, of shape {' or '.join(map(str, valid_shapes))}"
        )
    return model.train()


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """One entry of the registry."""

    class_path: str
    """The `torch.nn.Module` subclass, as `module:Class`."""
    setting_names: tuple[str, ...] = ()
    """The model-specific fields of `ModelSettings` that the model reads."""
    builder: Callable[[_ModelClass, _Inputs, _Settings], nn.Module] = _build_from_settings
    """Instantiates the class."""
    output_layers: str | None = "top.layers"
    """The submodule whose last child computes the logits, or None if it is unknown."""
    aliases: tuple[str, ...] = ()
    """Other accepted values of `model.name`."""


BUILT_IN_MODELS = {
    "deepfm": ModelSpec("recloop.sparse.models.ranking.deepfm:DeepFM"),
    "dlrm": ModelSpec("recloop.sparse.models.ranking.dlrm:DLRM", ("bottom",), _build_dlrm),
    "dcnv2": ModelSpec(
        "recloop.sparse.models.ranking.dcn:DCNv2",
        ("bottom", "cross_layers", "rank"),
        aliases=("dcn",),
    ),
    "masknet": ModelSpec("recloop.sparse.models.ranking.masknet:MaskNet", ("blocks", "rank")),
}
_CUSTOM_MODEL = ModelSpec("module:Class", ("options",), _build_from_options, output_layers=None)


def normalize_model_name(name: str) -> str:
    """Return the registry key for `name`, ignoring case, `-` and `_`. A class path is unchanged.

    Raises:
        ValueError: If `name` is neither a built-in model nor a `module:Class` path.
    """
    if _CLASS_PATH_PATTERN.fullmatch(name):
        return name
    normalized_name = re.sub("[-_]", "", name.lower())
    for key, spec in BUILT_IN_MODELS.items():
        if normalized_name in (key, *spec.aliases):
            return key
    raise ValueError(f"{name!r} is none of {', '.join(BUILT_IN_MODELS)}, nor a module:Class")


def get_model_spec(name: str) -> ModelSpec:
    """Return the entry for a normalized model name, without importing the model."""
    return BUILT_IN_MODELS.get(name) or dataclasses.replace(_CUSTOM_MODEL, class_path=name)


def find_models_by_setting(setting_name: str) -> list[str]:
    """Return the models that read a model-specific setting; empty for any other setting."""
    specs = BUILT_IN_MODELS | {_CUSTOM_MODEL.class_path: _CUSTOM_MODEL}
    return [name for name, spec in specs.items() if setting_name in spec.setting_names]


def _import_model_class(class_path: str) -> type[nn.Module]:
    module_name, _, class_name = class_path.partition(":")
    if not module_name.startswith("recloop.") and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # a custom module may be in the working directory
    try:
        model_class = attrgetter(class_name)(importlib.import_module(module_name))
    except (ImportError, AttributeError) as error:
        raise UserError(f"cannot load the model {class_path}: {error}") from error
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module)):
        raise UserError(f"{class_path} is not a subclass of torch.nn.Module")
    return model_class


def build_dense_model(inputs: _Inputs, settings: _Settings) -> nn.Module:
    """Build the dense model that `settings.name` selects.

    Args:
        inputs: The `ModelInputs`, which hold the input and output dimensions.
        settings: The `ModelSettings`.

    Returns:
        A module that maps dense features [B, inputs.numbers] and pooled embeddings
        [B, sum(inputs.widths)] to logits [B] or [B, inputs.labels].

    Raises:
        UserError: If the class cannot be imported or instantiated, or its output shape is wrong.
    """
    spec = get_model_spec(settings.name)
    return spec.builder(_import_model_class(spec.class_path), inputs, settings)


def init_output_bias(dense_model: nn.Module, model_name: str, bias: Tensor) -> None:
    """Copy `bias` into the output layer of `dense_model`, if the registry knows that layer."""
    path = get_model_spec(model_name).output_layers
    if path is not None:
        *_, output_layer = dense_model.get_submodule(path).children()
        output_layer.get_parameter("bias").data.copy_(bias)
