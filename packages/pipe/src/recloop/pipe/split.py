"""The partition of a model into stages, and of a batch into micro-batches."""

import itertools
from typing import Literal

from pydantic import Field, PositiveInt
from torch import nn

from recloop.core.errors import UserError
from recloop.core.settings import Settings

Schedule = Literal["gpipe", "1f1b"]
Recompute = Literal["always", "except_last", "never"]


class Split(Settings):
    """A pipeline configuration for `StageTask` or `FairscaleTask`."""

    balance: list[PositiveInt] = Field(min_length=1)
    """The number of layers in each stage."""
    micro_batches: PositiveInt = 4
    """The number of micro-batches per batch. A batch with fewer rows has one per row."""
    schedule: Schedule = "gpipe"
    """The pipeline schedule. `1f1b` stores fewer activations, and needs a micro-batch per stage."""
    recompute: Recompute = "never"
    """The micro-batches that use activation checkpointing."""

    def get_layer_ranges(self) -> list[range]:
        """Return the layer indices of each stage."""
        offsets = [0, *itertools.accumulate(self.balance)]
        return [range(start, stop) for start, stop in itertools.pairwise(offsets)]

    def count_recomputed(self) -> int:
        """Return the number of leading micro-batches that use activation checkpointing."""
        counts = {"always": self.micro_batches, "except_last": self.micro_batches - 1, "never": 0}
        return counts[self.recompute]

    def check_compatibility(self, layer_count: int) -> None:
        """Raise `UserError` unless this split can run a model with `layer_count` layers."""
        if sum(self.balance) != layer_count:
            raise UserError(
                f"balance={self.balance} has {sum(self.balance)} layers, "
                f"but the model has {layer_count}"
            )
        if self.schedule == "1f1b" and self.micro_batches < len(self.balance):
            raise UserError(
                "1F1B needs at least as many micro-batches as stages, got "
                f"micro_batches={self.micro_batches} for {len(self.balance)} stages; "
                "increase micro_batches, or use schedule='gpipe'"
            )


def get_named_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the layers in order. Unlike `named_children`, this includes repeated layers.

    Raises:
        UserError: If running the layers in sequence is not equivalent to calling `model`.
    """
    if not isinstance(model, nn.Sequential) or type(model).forward is not nn.Sequential.forward:
        raise UserError(
            "model must be an nn.Sequential that does not override forward, "
            f"got {type(model).__name__}"
        )
    if not len(model):
        raise UserError("model has no layers")
    if [*model.parameters(recurse=False), *model.buffers(recurse=False)]:
        raise UserError("all parameters and buffers must belong to a layer, not to model itself")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UserError("model has uninitialized lazy layers; run one forward pass first")
    if any(hasattr(module, "stashable_names") for module in model.modules()):
        raise UserError(
            "fairscale's skippable layers are not supported; pass skip connections in a tuple"
        )
    return list(zip(model._modules, model, strict=True))
