"""Loading saved state into engines. All of it is validated before any engine is modified."""

import dataclasses
from collections.abc import Mapping
from typing import TypeGuard

import torch
from torch import Tensor, nn

from recloop.core.checkpoint.dcp_io import StoredTensor, load_tensors_into, read_all_tensors
from recloop.core.distributed import sharded_tensor
from recloop.core.distributed.sharded_tensor import Shards
from recloop.core.errors import UserError
from recloop.core.observability.console import log_warning
from recloop.engines.backend.engine import Engine
from recloop.engines.checkpoint import state_dict
from recloop.engines.checkpoint.state_dict import EnginesState, OptimizerState, TrainingState

_MAX_LISTED_MISMATCHES = 6


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    """The options of `Engines.load`, which documents them."""

    weights_only: bool = False
    strict: bool = True
    restart_steps: bool = False
    configured_rate: bool = False


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """The result of `Engines.load`."""

    step: int | None
    """The global step at which the state was saved."""
    not_loaded: dict[str, str]
    """The reason for each skipped entry, by name. Always empty with `strict=True`."""


def _has_shape(value: object) -> TypeGuard[Tensor | Shards | StoredTensor]:
    return sharded_tensor.is_tensor(value) or isinstance(value, StoredTensor)


def _find_weight_mismatches(
    saved_state: Mapping[str, object], target_state: Mapping[str, object]
) -> dict[str, str]:
    mismatches = {name: "is not in the model" for name in saved_state if name not in target_state}
    for name, target in target_state.items():
        if name not in saved_state:
            mismatches[name] = "is not in the checkpoint"
            continue
        saved = saved_state[name]
        if _has_shape(target) and _has_shape(saved) and saved.shape != target.shape:
            mismatches[name] = f"has saved shape {list(saved.shape)}, expected {list(target.shape)}"
    return mismatches


def _find_optimizer_mismatch(
    engine_name: str, engine: Engine, saved: OptimizerState, weight_mismatches: Mapping[str, str]
) -> str | None:
    optimizer_type = type(engine.adapter.optimizer).__name__
    if saved["type"] != optimizer_type:
        return f"has saved type {saved['type']}, expected {optimizer_type}"
    # ZeRO keeps one step count per flat buffer, so the state cannot be loaded partially.
    names = state_dict.get_named_master_weights(engine_name, engine).keys()
    if names != set(saved["parameters"]) or not names.isdisjoint(weight_mismatches):
        return "was saved for different parameters"
    return None


def _find_mismatches(
    engines: Mapping[str, Engine], saved: EnginesState, options: LoadOptions
) -> dict[str, str]:
    mismatches = _find_weight_mismatches(saved["model"], state_dict.get_model_state(engines))
    for name, engine in engines.items():
        if options.weights_only or not engine.has_optimizer:
            continue
        if name not in saved["engines"]:
            mismatches[f"the training state of {name}"] = "is not in the checkpoint"
            continue
        if reason := _find_optimizer_mismatch(name, engine, saved["optimizers"][name], mismatches):
            mismatches[f"the optimizer of {name}"] = reason
        saved_signature = saved["engines"][name]["rates"]["kind"]
        signature = engine.lr_controller.get_signature()
        if saved_signature != signature and not options.configured_rate:
            reason = f"was saved as {saved_signature}, expected {signature}"
            mismatches[f"the schedule of {name}"] = reason
    return mismatches


def _load_weights(engine_name: str, engine: Engine, saved: Mapping[str, object]) -> None:
    copies = {}  # keyed by parameter, so that a tied weight is loaded once
    non_parameter_state = {}
    for name, value in engine.module.state_dict(keep_vars=True).items():
        source = saved.get(f"{engine_name}.{name}")
        if source is None:
            continue
        if isinstance(value, nn.Parameter):
            assert _has_shape(source)  # the shapes were compared before loading
            copies[value] = (source, engine.adapter.get_weight_view(value))
        else:
            non_parameter_state[name] = read_all_tensors(source)
    load_tensors_into(copies.values())
    if non_parameter_state:
        engine.module.load_state_dict(non_parameter_state, strict=False)
    engine.adapter.sync_model_weights()


def _read_unsharded_state(saved: object, device: torch.device | str) -> object:
    value = read_all_tensors(saved)
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def _reuse_or_allocate_state(existing: object, buffer: Tensor) -> Tensor:
    if isinstance(existing, Tensor) and existing.shape == buffer.shape:
        return existing
    return torch.zeros_like(buffer.detach())


def _load_optimizer_state(engine_name: str, engine: Engine, saved: OptimizerState) -> None:
    optimizer = engine.adapter.optimizer
    is_step_on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    copies = []
    # Under ZeRO, many parameters share one flat buffer and therefore one optimizer state entry.
    new_states: dict[Tensor, dict[str, object]] = {}
    for name, master_weight in state_dict.get_named_master_weights(engine_name, engine).items():
        buffer = master_weight.buffer
        new_state = new_states.setdefault(buffer, {})
        old_state = optimizer.state.get(buffer, {})
        for key, value in saved["state"].get(name, {}).items():
            is_elementwise = key not in state_dict.SCALAR_STATE_KEYS
            if is_elementwise and _has_shape(value) and value.shape == master_weight.shape:
                target = _reuse_or_allocate_state(new_state.get(key, old_state.get(key)), buffer)
                new_state[key] = target
                copies.append((value, master_weight.get_view(target)))
            elif key not in new_state:
                is_on_host = key == "step" and not is_step_on_device
                device = torch.device("cpu") if is_on_host else buffer.device
                new_state[key] = _read_unsharded_state(value, device)
    load_tensors_into(copies)
    optimizer.state.update(new_states)


def _load_training_state(engine: Engine, saved: TrainingState, options: LoadOptions) -> None:
    engine.steps = 0 if options.restart_steps else saved["steps"]
    engine.deepspeed.global_steps = engine.steps
    engine.deepspeed.skipped_steps = 0 if options.restart_steps else saved["overflows"]
    if not options.restart_steps:  # a restarted run keeps its current frozen state
        if saved["frozen"]:
            engine.freeze()
        else:
            engine.unfreeze()
    if engine.loss_scale:
        engine.adapter.load_loss_scaler_state(saved["scaler"])

    saved_signature = saved["rates"]["kind"]
    is_compatible = saved_signature == engine.lr_controller.get_signature()
    # A schedule is a function of the step count, so it restarts with the step count.
    restarts_schedule = options.restart_steps and saved_signature["scheduler"]
    if options.configured_rate or restarts_schedule or not is_compatible:
        engine.lr_controller.replay_schedule(engine.steps - engine.deepspeed.skipped_steps)
    else:
        engine.lr_controller.load_state_dict(saved["rates"])


def _format_mismatches(mismatches: Mapping[str, str]) -> str:
    descriptions = [f"{name} {reason}" for name, reason in mismatches.items()]
    omitted_count = len(descriptions) - _MAX_LISTED_MISMATCHES
    if omitted_count > 0:
        descriptions[_MAX_LISTED_MISMATCHES:] = [f"and {omitted_count} more"]
    return "; ".join(descriptions)


def _validate_format(saved: EnginesState, options: LoadOptions) -> None:
    if saved.get("format") != state_dict.FORMAT_NAME and not options.weights_only:
        raise UserError(
            f"the checkpoint has format={saved.get('format')!r}, expected "
            f"{state_dict.FORMAT_NAME!r}; pass weights_only=True to load only its weights"
        )
    if saved.get("version", 0) > state_dict.FORMAT_VERSION:
        raise UserError(
            f"the checkpoint has version={saved['version']}, but this recloop supports versions "
            f"up to {state_dict.FORMAT_VERSION}; upgrade recloop"
        )


def load_engines_state(
    engines: Mapping[str, Engine], saved: EnginesState, options: LoadOptions
) -> LoadReport:
    """Load `saved`, whose tensors may be in memory or lazy `StoredTensor`s, into `engines`."""
    _validate_format(saved, options)
    mismatches = _find_mismatches(engines, saved, options)
    weights = {name: value for name, value in saved["model"].items() if name not in mismatches}
    if mismatches and (options.strict or not weights):
        raise UserError(
            f"the checkpoint does not match the engines: {_format_mismatches(mismatches)}"
        )
    for name, engine in engines.items():
        _load_weights(name, engine, weights)
        if options.weights_only or not engine.has_optimizer or name not in saved["engines"]:
            continue
        if f"the optimizer of {name}" not in mismatches:
            _load_optimizer_state(name, engine, saved["optimizers"][name])
        _load_training_state(engine, read_all_tensors(saved["engines"][name]), options)
    if mismatches:
        log_warning(f"not loaded: {_format_mismatches(mismatches)}")
    return LoadReport(saved.get("steps"), mismatches)
