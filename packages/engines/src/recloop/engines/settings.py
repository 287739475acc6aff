"""Settings of one engine and of the training step of an engine group."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from recloop.core.device.selection import DeviceName
from recloop.core.settings import Settings, flatten_settings

# DeepSpeed configuration keys that recloop controls, each with a hint for the error message.
_RESERVED_DEEPSPEED_KEYS = {
    "optimizer": "pass a PyTorch optimizer to Engine",
    "scheduler": "pass a PyTorch scheduler to Engine",
    "train_batch_size": "the batch size is read from each batch",
    "train_micro_batch_size_per_gpu": "set StepSettings.accumulate",
    "gradient_accumulation_steps": "set StepSettings.accumulate",
    "managed_gradient_accumulation": "set StepSettings.accumulate",
    "gradient_clipping": "set clip_norm",
    "zero_optimization.stage": "set zero_stage",
    "bf16.enabled": "set precision",
    "fp16.enabled": "set precision",
    "torch_autocast": "set precision, or use torch.autocast in the feeder",
    "tensor_parallel": "engines support only data parallelism",
    "expert_parallel": "engines support only data parallelism",
}


class EngineSettings(Settings):
    """DeepSpeed settings of one `Engine`."""

    zero_stage: Literal[0, 1, 2, 3] = 0
    """ZeRO stage: 1 shards the optimizer state, 2 also the gradients, 3 also the parameters."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Compute dtype of the model. The optimizer always updates fp32 master weights."""
    clip_norm: PositiveFloat | None = None
    """Maximum global L2 norm of the gradients. None disables clipping."""
    device: DeviceName = "auto"
    """`auto` selects this rank's GPU, unless there is none or the job was launched for the CPU."""
    deepspeed: dict[str, Any] = {}  # noqa: RUF012
    """Additional DeepSpeed configuration, such as offloading or bucket sizes."""

    @property
    def uses_unwrapped_optimizer(self) -> bool:
        """Whether DeepSpeed steps the PyTorch optimizer directly, without a wrapper.

        `Engine` then clips the gradients, because DeepSpeed's clipping fails on 0-dim parameters.
        """
        return self.zero_stage == 0 and self.precision == "fp32"

    @field_validator("deepspeed")
    @classmethod
    def _validate_deepspeed_config(cls, config: dict[str, object]) -> dict[str, object]:
        for key, value in flatten_settings(config).items():
            for reserved_key, hint in _RESERVED_DEEPSPEED_KEYS.items():
                if f"{key}.".startswith(f"{reserved_key}."):
                    raise ValueError(f"the DeepSpeed key {reserved_key} is reserved: {hint}")
            if key.endswith(".device") and value == "nvme":
                raise ValueError(
                    f"{key}='nvme' is not supported, because state on NVMe cannot be "
                    "checkpointed; use 'cpu' or 'none'"
                )
        return config


class StepSettings(Settings):
    """Settings of `Engines.step`."""

    accumulate: PositiveInt = 1
    """Gradient accumulation: the number of micro-batches per batch."""
    oom_retries: NonNegativeInt = 6
    """Maximum number of times that the micro-batch count doubles after running out of memory."""
    offload_batch: bool = False
    """Keep the batch on the host, and copy a micro-batch to the device for its forward pass."""
    collect_garbage: Literal["never", "step", "engine"] = "never"
    """Run `gc.collect()` never, after each step, or after each engine's part of a step."""
    failure_wait_s: PositiveFloat = 15.0
    """Timeout for a failed rank's status exchange, added to the duration of the previous step."""
