"""Engine state keyed by parameter name, independent of the ZeRO stage and the world size.

The keys of the TypedDicts are the checkpoint format.
"""

from collections.abc import Mapping
from typing import TypedDict

from recloop.core.distributed.sharded_tensor import is_tensor
from recloop.engines.backend.engine import Engine
from recloop.engines.backend.lr_control import LRState
from recloop.engines.backend.master_weights import MasterWeight

FORMAT_NAME = "recloop-engines"
FORMAT_VERSION = 1
SCALAR_STATE_KEYS = ("step", "mu_product")
"""Optimizer state that is one scalar per parameter, and is therefore never sharded."""


class OptimizerState(TypedDict):
    type: str
    parameters: list[str]
    state: dict[str, dict[str, object]]


class TrainingState(TypedDict):
    """An engine's state other than its weights and its optimizer state."""

    steps: int
    overflows: int
    frozen: bool
    rates: LRState
    scaler: dict[str, float]


class EnginesState(TypedDict):
    format: str
    version: int
    steps: int
    model: dict[str, object]
    optimizers: dict[str, OptimizerState]
    engines: dict[str, TrainingState]


def get_named_master_weights(engine_name: str, engine: Engine) -> dict[str, MasterWeight]:
    """Return the master weights of the trained parameters, keyed by `ENGINE.parameter`."""
    master_weights = engine.adapter.master_weights
    return {
        name: master_weights[parameter]
        for name, parameter in engine.module.named_parameters(engine_name)
        if parameter in master_weights
    }


def get_model_state(engines: Mapping[str, Engine]) -> dict[str, object]:
    """Return views of this rank's weights and buffers, keyed by `ENGINE.name`."""
    return {
        f"{engine_name}.{name}": value
        for engine_name, engine in engines.items()
        for name, value in engine.get_weight_views().items()
    }


def _get_optimizer_state(engine_name: str, engine: Engine) -> OptimizerState:
    optimizer = engine.adapter.optimizer
    master_weights = get_named_master_weights(engine_name, engine)
    state: dict[str, dict[str, object]] = {}
    for name, master_weight in master_weights.items():
        state[name] = {}
        for key, value in optimizer.state.get(master_weight.buffer, {}).items():
            is_shardable = is_tensor(value) and key not in SCALAR_STATE_KEYS
            state[name][key] = master_weight.get_view(value) if is_shardable else value
    return {"type": type(optimizer).__name__, "parameters": list(master_weights), "state": state}


def _get_training_state(engine: Engine) -> TrainingState:
    return {
        "steps": engine.steps,
        "overflows": engine.deepspeed.skipped_steps,
        "frozen": engine.frozen,
        "rates": engine.lr_controller.state_dict(),
        "scaler": engine.adapter.get_loss_scaler_state() if engine.loss_scale else {},
    }


def get_engines_state(engines: Mapping[str, Engine], global_step: int) -> EnginesState:
    """Return views of this rank's state, without copying or communication."""
    trained = {name: engine for name, engine in engines.items() if engine.has_optimizer}
    optimizers = {name: _get_optimizer_state(name, engine) for name, engine in trained.items()}
    return {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "steps": global_step,
        "model": get_model_state(engines),
        "optimizers": optimizers,
        "engines": {name: _get_training_state(engine) for name, engine in trained.items()},
    }
