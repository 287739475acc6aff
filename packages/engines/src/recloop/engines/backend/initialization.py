"""Initializing DeepSpeed in any Python process, without a launcher, MPI or a compiler."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from recloop.core import workers
from recloop.core.device.selection import DeviceName, choose_device
from recloop.core.errors import UserError
from recloop.core.launchers.dispatch import group_of_one, is_externally_launched, launch
from recloop.core.launchers.environment import get_loopback_environment, set_environment
from recloop.core.launchers.settings import LaunchSettings
from recloop.core.settings import merge_settings
from recloop.engines.backend import deepspeed_compat
from recloop.engines.settings import EngineSettings

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

# DeepSpeed's default bucket size in elements, which it allocates regardless of the model size.
_MAX_REDUCE_BUCKET_SIZE = 500_000_000


class _ProcessState:
    """Reference-counted global state that all engines in a process share."""

    def __init__(self) -> None:
        self._process_group: dist.ProcessGroup | None = None
        self._exit_stack = contextlib.ExitStack()
        self._engine_count = 0

    @contextlib.contextmanager
    def acquire(self, deepspeed: ModuleType) -> Iterator[None]:
        self._exit_stack.enter_context(group_of_one())
        if self._engine_count == 0:
            # ZeRO 3 patches `functional.linear` for the entire process.
            self._exit_stack.callback(setattr, nn.functional, "linear", nn.functional.linear)
        self._engine_count += 1
        try:
            if self._process_group is not dist.group.WORLD:
                self._process_group = dist.group.WORLD
                deepspeed_compat.init_distributed(deepspeed)
            yield
        finally:
            self._engine_count -= 1
            if self._engine_count == 0:
                self._exit_stack.close()


_process_state = _ProcessState()


def select_device(name: DeviceName) -> torch.device:
    """Return this rank's device. Under `torchrun`, join the process group first."""
    if is_externally_launched():
        launch(lambda: None, LaunchSettings(device=name))
    if choose_device(name).type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _should_log(record: logging.LogRecord) -> bool:
    # DeepSpeed reports even SGD as untested. Engine validates the optimizer instead.
    return "untested optimizer" not in record.getMessage()


def _import_deepspeed(device: torch.device) -> ModuleType:
    """Import DeepSpeed, which selects its accelerator once per process."""
    with set_environment({"DS_ACCELERATOR": device.type}):
        import deepspeed

        accelerator = deepspeed.get_accelerator().device_name()
    # ZeRO 3 would emit this warning many times per step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    deepspeed.utils.logger.addFilter(_should_log)
    if accelerator != device.type:
        raise UserError(
            f"cannot use device={device}: DeepSpeed is already initialized for {accelerator} "
            "in this process"
        )
    return deepspeed


def build_deepspeed_config(settings: EngineSettings, model: nn.Module) -> dict[str, Any]:
    """Translate `settings` into a DeepSpeed configuration for `model`."""
    parameter_count = deepspeed_compat.count_parameters(model)
    clip_norm = None if settings.uses_unwrapped_optimizer else settings.clip_norm
    base_config = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # the micro-batch count varies between steps
        "gradient_clipping": clip_norm or 0.0,
        "bf16": {"enabled": settings.precision == "bf16"},
        "fp16": {"enabled": settings.precision == "fp16"},
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeedCPUAdam needs a compiler
        "timers": {"throughput": {"enabled": False}},
        "zero_optimization": {
            "stage": settings.zero_stage,
            "reduce_bucket_size": min(parameter_count, _MAX_REDUCE_BUCKET_SIZE),
        },
    }
    return merge_settings(base_config, settings.deepspeed)


@contextlib.contextmanager
def initialize_deepspeed(
    model: nn.Module,
    optimizer: Optimizer | None,
    config: Mapping[str, object],
    device: torch.device,
) -> Iterator["DeepSpeedEngine"]:
    """Create a `DeepSpeedEngine`, and destroy it on exit."""
    deepspeed = _import_deepspeed(device)
    os.environ.setdefault("LOCAL_RANK", str(device.index or 0))
    with _process_state.acquire(deepspeed):
        # DeepSpeed creates a second process group. With one rank, it must bind to loopback.
        with set_environment(get_loopback_environment() if workers.get_world_size() == 1 else {}):
            engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        try:
            yield engine
        finally:
            engine.destroy()
