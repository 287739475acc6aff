"""Weights that are tied across stages: each stage has a replica, and the gradients are summed."""

from collections import OrderedDict
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import nn

from recloop.core import workers
from recloop.core.errors import UserError
from recloop.pipe.split import Split, get_named_layers


class _TiedParameter(NamedTuple):
    parameter: nn.Parameter
    source_rank: int
    group: dist.ProcessGroup


def _find_tied_parameters(model: nn.Module, split: Split) -> dict[nn.Parameter, tuple[int, ...]]:
    """Return the stage indices of each parameter that more than one stage uses."""
    named_layers = get_named_layers(model)
    stages_by_parameter: dict[nn.Parameter, list[int]] = {}
    stage_by_norm_layer: dict[nn.Module, int] = {}
    for stage_index, layer_range in enumerate(split.get_layer_ranges()):
        layers = nn.Sequential(OrderedDict(named_layers[layer_range.start : layer_range.stop]))
        for parameter in layers.parameters():
            stages_by_parameter.setdefault(parameter, []).append(stage_index)
        for name, module in layers.named_modules():
            if not getattr(module, "track_running_stats", False):
                continue
            if stage_by_norm_layer.setdefault(module, stage_index) != stage_index:
                raise UserError(
                    f"layer {name} has track_running_stats=True and is used by two stages, "
                    "whose running statistics would diverge"
                )
    return {p: tuple(stages) for p, stages in stages_by_parameter.items() if len(stages) > 1}


class TiedWeights:
    """Synchronizes tied parameters. All ranks construct this before the model is sharded.

    Attributes:
        replicas: This rank's parameters that an earlier stage also has.
    """

    def __init__(self, model: nn.Module, split: Split) -> None:
        rank = workers.get_rank()
        ranks_by_parameter = _find_tied_parameters(model, split)
        # `new_group` is a collective of all ranks, including those outside the group.
        groups = {
            ranks: cast(dist.ProcessGroup, dist.new_group(ranks))
            for ranks in dict.fromkeys(ranks_by_parameter.values())
        }
        self._tied_parameters = [
            _TiedParameter(parameter, ranks[0], groups[ranks])
            for parameter, ranks in ranks_by_parameter.items()
            if rank in ranks
        ]
        self.replicas = {tie.parameter for tie in self._tied_parameters if tie.source_rank != rank}

    def broadcast_weights(self) -> None:
        """Copy from the earliest stage, since ranks may initialize with different seeds."""
        for parameter, source_rank, group in self._tied_parameters:
            value = parameter.detach().contiguous()
            dist.broadcast(value, source_rank, group)
            parameter.detach().copy_(value)

    def all_reduce_gradients(self) -> None:
        for parameter, _, group in self._tied_parameters:
            if not parameter.requires_grad:
                continue
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradient = gradient.to_dense().contiguous()
            dist.all_reduce(gradient, group=group)
            if not parameter.is_contiguous():
                # Fused optimizers require the gradient to have the parameter's strides.
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient
