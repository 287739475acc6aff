"""Optimizer state keyed by parameter name, so that it can be loaded into a different model."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from recloop.core import compat
from recloop.core.state_types import JsonObject, StateDict

# An allowlist, so that an option added by a later PyTorch does not change a run's fingerprint.
_HYPERPARAMETERS = ("alpha", "amsgrad", "betas", "eps", "momentum", "nesterov", "weight_decay")


def unwrap_model(model: nn.Module) -> nn.Module:
    """Remove DDP and `torch.compile` wrappers, which add prefixes to parameter names."""
    while True:
        if (source_module := compat.get_compiled_source_module(model)) is not None:
            model = source_module
        elif isinstance(model, DistributedDataParallel):
            model = model.get_submodule("module")
        else:
            return model


def describe_optimizer(optimizer: Optimizer) -> JsonObject:
    """Return the optimizer's type, initial learning rates and hyperparameters."""
    initial_lrs = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
    options = {key: value for key, value in optimizer.defaults.items() if key in _HYPERPARAMETERS}
    return {"type": type(optimizer).__name__, "lr": initial_lrs, **options}


def _get_parameter_names(optimizer: Optimizer, model: nn.Module) -> list[str]:
    names = {id(parameter): name for name, parameter in unwrap_model(model).named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [names.get(id(parameter), f"#{index}") for index, parameter in enumerate(parameters)]


def get_named_state_dict(optimizer: Optimizer, model: nn.Module) -> StateDict:
    """Return the optimizer's state dict with names for indices. String keys are unchanged."""
    state_dict = optimizer.state_dict()
    names = _get_parameter_names(optimizer, model)
    named_state = {
        names[key] if isinstance(key, int) else key: parameter_state
        for key, parameter_state in state_dict["state"].items()
    }
    string_keys = [key for key in state_dict["state"] if isinstance(key, str)]
    return {
        **state_dict,
        "type": type(optimizer).__name__,
        "parameters": string_keys or names,
        "state": named_state,
    }


def load_named_state_dict(optimizer: Optimizer, model: nn.Module, state_dict: StateDict) -> None:
    """Load a state dict that `get_named_state_dict` returned."""
    indices = {name: index for index, name in enumerate(_get_parameter_names(optimizer, model))}
    indexed_state = {
        indices.get(name, name): parameter_state
        for name, parameter_state in state_dict["state"].items()
    }
    entries = {key: value for key, value in state_dict.items() if key not in ("type", "parameters")}
    optimizer.load_state_dict({**entries, "state": indexed_state})
