"""State dicts that are sharded by stage, under the names of the unsplit model."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from recloop.core import workers
from recloop.core.distributed.sharded_tensor import Shards
from recloop.core.errors import UserError
from recloop.pipe.runtime.micro_batches import copy_tensors
from recloop.pipe.split import get_named_layers


def create_remote_placeholder(tensor: Tensor) -> Shards:
    """Describe a tensor of which this rank stores nothing."""
    return Shards(tensor.shape, tensor.dtype, {})


def _wrap_local_tensor(tensor: Tensor) -> Shards:
    return Shards(tensor.shape, tensor.dtype, {(0,) * tensor.dim(): tensor.to_dense()})


def to_sharded_state(local_state: Mapping[str, object]) -> dict[str, object]:
    """Return the entries of all ranks, with each tensor as `Shards`. All ranks must call this."""
    local_metadata = pytree.tree_map_only(Tensor, create_remote_placeholder, dict(local_state))
    state: dict[str, object] = {}
    for metadata in workers.gather(local_metadata):
        state.update(metadata)
    return state | pytree.tree_map_only(Tensor, _wrap_local_tensor, dict(local_state))


def from_sharded_state(local_state: dict[str, object]) -> dict[str, object]:
    """Unwrap the `Shards` in entries that this rank stores."""
    return pytree.tree_map_only(
        Shards, lambda shards: next(iter(shards.parts.values())), local_state
    )


def _reject_state_dict(*_: object) -> NoReturn:
    raise UserError("this process holds only one stage of the model; use task.gather_weights()")


class StageShardedModel(nn.Sequential):
    """The complete model, with the tensors of other stages replaced by empty tensors.

    This frees their memory, while every rank's optimizer keeps the parameter groups of the unsplit
    model, even on a stage without parameters. All ranks must call `state_dict` together.
    """

    def __init__(self, model: nn.Module, local_layers: nn.Module, device: torch.device) -> None:
        super().__init__(OrderedDict(get_named_layers(model)))
        self._local_layers: nn.Module
        # Bypasses submodule registration, which would give each local layer a second name.
        object.__setattr__(self, "_local_layers", local_layers)
        local_ids = set(map(id, [*local_layers.parameters(), *local_layers.buffers()]))
        for tensor in [*model.parameters(), *model.buffers()]:
            if id(tensor) not in local_ids:
                tensor.grad = None
                tensor.data = torch.empty(0, dtype=tensor.dtype, device=device)
        if workers.get_world_size() > 1:
            model.register_state_dict_pre_hook(_reject_state_dict)

    def state_dict(self) -> dict[str, object]:  # type: ignore[override]
        return to_sharded_state(self._local_layers.state_dict())

    def load_state_dict(self, state: Mapping[str, object]) -> object:  # type: ignore[override]
        """Load the local layers from a sharded state dict or from that of the unsplit model."""
        layer_names = self._local_layers._modules
        local_state = {k: v for k, v in state.items() if k.partition(".")[0] in layer_names}
        return self._local_layers.load_state_dict(from_sharded_state(local_state))

    def gather_weights(self) -> dict[str, Tensor]:
        local_state = copy_tensors(self._local_layers.state_dict(), "cpu")
        states = workers.gather(local_state)
        return {name: value for state in states for name, value in state.items()}
