"""One model with its optimizer and scheduler, run by DeepSpeed."""

import contextlib
import math
import weakref
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.optim.lr_scheduler import LRScheduler

from recloop.core import workers
from recloop.core.distributed import sharded_tensor
from recloop.core.distributed.sharded_tensor import Shards
from recloop.core.errors import UserError
from recloop.core.optim import optimizer_state
from recloop.engines.backend import deepspeed_compat, initialization
from recloop.engines.backend.lr_control import LRController
from recloop.engines.settings import EngineSettings
from recloop.engines.tree_map import map_leaves

_LOW_PRECISION_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# ZeRO passes flattened weights to the optimizer, which is correct only for elementwise updates.
_ELEMENTWISE_OPTIMIZERS = (
    optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.Adamax, optim.NAdam,
    optim.RAdam, optim.Adadelta,
)  # fmt: skip


class _NonFiniteGradientError(Exception):
    """Aborts `DeepSpeedEngine.step` from the optimizer's step pre-hook."""


def _cast_floats[T](values: T, dtype: torch.dtype) -> T:
    def cast_leaf(leaf: object) -> object:
        return leaf.to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    return map_leaves(cast_leaf, values)


class Engine:
    """A model, its optimizer and its scheduler, wrapped in a `DeepSpeedEngine`.

    Call the engine as you would call the model. All ranks start from rank 0's weights.

    Args:
        model: The model. It is moved to the engine's device and dtype.
        optimizer: A PyTorch optimizer over parameters of `model`; the other parameters are frozen.
            With None, the model is never trained and stays in evaluation mode.
        settings: ZeRO stage, precision, gradient clipping and device.
        scheduler: A scheduler of `optimizer`, stepped once per optimizer step.

    Attributes:
        module: The model.
        deepspeed: The `DeepSpeedEngine`.
        steps: The number of optimizer steps, including those skipped for an fp16 overflow.
        gradient_norm: The global L2 norm in the last optimizer step, before clipping.

    Raises:
        UserError: If `optimizer` or `scheduler` is incompatible with `model` or `settings`, or the
            device is unavailable.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer | None,
        settings: EngineSettings | None = None,
        *,
        scheduler: LRScheduler | None = None,
    ) -> None:
        self.module = model
        self.settings = settings or EngineSettings()
        self.device = initialization.select_device(self.settings.device)
        self.has_optimizer = optimizer is not None
        self.steps = 0
        self.gradient_norm: float | None = None
        self._parameters = list(model.parameters())
        self._parameters_to_unfreeze: list[nn.Parameter] | None = None
        self._pending_gradient_norm: float | None = None
        self._frozen_by_user = False
        self._temporarily_frozen = False
        self._low_precision_dtype = _LOW_PRECISION_DTYPES.get(self.settings.precision)

        if optimizer is not None:
            self._prepare_optimizer(optimizer)
        config = self._build_config(optimizer)
        self.optimizer_description = optimizer and optimizer_state.describe_optimizer(optimizer)
        self.lr_controller = LRController(optimizer, scheduler)
        with contextlib.ExitStack() as stack:
            self.deepspeed = stack.enter_context(
                initialization.initialize_deepspeed(model, optimizer, config, self.device)
            )
            self.adapter = deepspeed_compat.create_optimizer_adapter(
                self.deepspeed, has_custom_config=bool(self.settings.deepspeed)
            )
            if optimizer is not None:
                weak_self = weakref.proxy(self)
                hook = self.adapter.optimizer.register_step_pre_hook(
                    lambda *_: weak_self._check_and_clip_gradients()
                )
                stack.callback(hook.remove)
            self._finalizer = weakref.finalize(self, stack.pop_all().close)
        if workers.get_world_size() > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)  # DeepSpeed broadcasts only the parameters
        self._update_requires_grad()
        self.train(model.training)

    def _prepare_optimizer(self, optimizer: optim.Optimizer) -> None:
        model_parameters = set(self._parameters)
        groups = [group["params"] for group in optimizer.param_groups]
        if not all(model_parameters.issuperset(group) for group in groups):
            raise UserError("optimizer has parameters that are not in model.parameters()")
        for index, group in enumerate(groups):
            if not any(parameter.requires_grad for parameter in group):
                raise UserError(f"optimizer.param_groups[{index}] has no trainable parameter")
        # Gradients outside the optimizer would never be zeroed, and would count towards the norm.
        for parameter in model_parameters.difference(*groups):
            parameter.requires_grad_(False)
        # Adagrad allocates its accumulators at construction, on the model's original device.
        for state in optimizer.state.values():
            if "sum" in state:
                state["sum"] = state["sum"].to(self.device)

    def _build_config(self, optimizer: optim.Optimizer | None) -> dict[str, object]:
        settings = self.settings
        if optimizer is None:
            # ZeRO 1 and 2 shard only optimizer state and gradients.
            settings = settings.replace({"zero_stage": 3 if settings.zero_stage == 3 else 0})
            return initialization.build_deepspeed_config(settings, self.module)
        config = initialization.build_deepspeed_config(settings, self.module)
        supports_zero = config.setdefault(
            "zero_allow_untested_optimizer", type(optimizer) in _ELEMENTWISE_OPTIMIZERS
        )
        if settings.zero_stage and not supports_zero:
            raise UserError(
                f"zero_stage={settings.zero_stage} flattens the weights, and "
                f"{type(optimizer).__name__} is not known to be elementwise; use zero_stage=0, "
                "or deepspeed={'zero_allow_untested_optimizer': True}"
            )
        return config

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Run the model. In bf16 and fp16, cast float inputs to that dtype and outputs to fp32."""
        # Bypass DeepSpeedEngine.forward: it would treat every backward pass through its output as
        # this engine's, including that of another engine's loss or of a gradient penalty.
        dtype = self._low_precision_dtype
        if dtype is None:
            return self.module(*args, **kwargs)
        outputs = self.module(*_cast_floats(args, dtype), **_cast_floats(kwargs, dtype))
        return _cast_floats(outputs, torch.float32)

    @property
    def frozen(self) -> bool:
        """True after `freeze()`, and always for an engine without an optimizer."""
        return self._frozen_by_user or not self.has_optimizer

    def freeze(self) -> None:
        """Disable gradients and optimizer steps for the model until `unfreeze()`."""
        self._frozen_by_user = True
        self._update_requires_grad()

    def unfreeze(self) -> None:
        """Re-enable gradients for exactly the parameters that were trainable before `freeze()`."""
        self._frozen_by_user = False
        self._update_requires_grad()

    def set_temporarily_frozen(self, is_frozen: bool) -> None:
        """Disable gradients while another engine is stepped, independently of `freeze()`."""
        self._temporarily_frozen = is_frozen
        self._update_requires_grad()

    def _update_requires_grad(self) -> None:
        should_freeze = self.frozen or self._temporarily_frozen
        if should_freeze and self._parameters_to_unfreeze is None:
            self._parameters_to_unfreeze = [p for p in self._parameters if p.requires_grad]
            for parameter in self._parameters_to_unfreeze:
                parameter.requires_grad = False
        elif not should_freeze and self._parameters_to_unfreeze is not None:
            for parameter in self._parameters_to_unfreeze:
                parameter.requires_grad = True
            self._parameters_to_unfreeze = None

    def train(self, mode: bool = True) -> None:
        """Set the training mode. An engine without an optimizer stays in evaluation mode."""
        self.module.train(mode and self.has_optimizer)

    def eval(self) -> None:
        """Set the model to evaluation mode."""
        self.train(False)

    @property
    def lr(self) -> float | None:
        """The learning rate of the first parameter group in the next optimizer step."""
        return self.lr_controller.get_lr()

    def set_lr(self, rate: float | None) -> None:
        """Override the learning rate of all parameter groups. The scheduler keeps stepping.

        Args:
            rate: The learning rate, or None to remove the override.

        Raises:
            UserError: If `rate` is negative or non-finite.
        """
        self.lr_controller.set_override(rate)

    @property
    def loss_scale(self) -> float | None:
        """The current loss scale, or None unless the engine trains in fp16."""
        if self.has_optimizer and self.settings.precision == "fp16":
            return float(self.adapter.get_loss_scale())
        return None

    def _find_modules_with(self, attribute: str) -> dict[str, nn.Module]:
        modules = self.module.named_modules()
        return {path: module for path, module in modules if hasattr(module, attribute)}

    def gather_attribute(self, name: str, *, clear: bool = False) -> dict[str, Any]:
        """Collect an attribute, such as an auxiliary loss, from all submodules on this rank.

        Args:
            name: The attribute name.
            clear: Set the attribute to None after reading it.

        Returns:
            The values that are not None, by submodule path.
        """
        modules = self._find_modules_with(name)
        values = {path: getattr(module, name) for path, module in modules.items()}
        if clear:
            for module in modules.values():
                setattr(module, name, None)
        return {path: value for path, value in values.items() if value is not None}

    def set_attribute(self, name: str, value: object) -> None:
        """Set an attribute, such as a temperature, in every submodule that has it.

        Args:
            name: The attribute name. A buffer is overwritten in place.
            value: The new value.

        Raises:
            UserError: If no submodule has the attribute, or it is a parameter.
        """
        modules = self._find_modules_with(name).values()
        if not modules:
            raise UserError(f"no submodule has an attribute {name!r}")
        if any(name in module._parameters for module in modules):
            raise UserError(f"{name!r} is a parameter; use set_weights to change it")
        for module in modules:
            if (buffer := module._buffers.get(name)) is not None:
                buffer.copy_(torch.as_tensor(value))
            else:
                setattr(module, name, value)

    def get_weight_views(self) -> dict[str, Tensor | Shards]:
        """Return the model's state dict, with views of this rank's master weight shards."""
        return {
            name: self.adapter.get_weight_view(value) if isinstance(value, nn.Parameter) else value
            for name, value in self.module.state_dict(keep_vars=True).items()
        }

    def weights(self) -> dict[str, Any]:
        """Gather an unsharded CPU copy of the model's state dict. All ranks must call this.

        Trained parameters are in fp32, at any `precision`.
        """
        state: dict[str, object] = {}
        for name, value in self.get_weight_views().items():
            is_tensor = sharded_tensor.is_tensor(value)  # False for a module's extra state
            state[name] = sharded_tensor.gather_full_tensor(value) if is_tensor else value
        return state

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Overwrite entries of the model's state dict. All ranks must pass the same values.

        Args:
            weights: Unsharded tensors for some or all state dict keys.

        Raises:
            UserError: If a key or a shape does not match the model. No weight is changed.
        """
        views = self.get_weight_views()
        for name, value in weights.items():
            if name not in views or views[name].shape != value.shape:
                raise UserError(f"the model has no weight {name} of shape {list(value.shape)}")
        for name, value in weights.items():
            sharded_tensor.copy_into(views[name], value)
        self.adapter.sync_model_weights()

    def scale_gradients(self, factor: float) -> None:
        """Multiply this rank's accumulated gradients by `factor`."""
        deepspeed_compat.scale_gradients(self._parameters, factor)

    def _check_and_clip_gradients(self) -> None:
        """Step pre-hook: only here are the gradients reduced but unapplied at every ZeRO stage."""
        if self._pending_gradient_norm is not None:
            return  # ZeRO steps the optimizer once per parameter group
        norm = self.adapter.compute_gradient_norm()
        self._pending_gradient_norm = norm
        if not 0 <= norm < math.inf:
            raise _NonFiniteGradientError
        max_norm = self.settings.clip_norm or math.inf
        if self.settings.uses_unwrapped_optimizer and norm > max_norm:
            self.scale_gradients(max_norm / (norm + 1e-6))

    def apply_gradients(self) -> bool:
        """Run the optimizer step and the scheduler step on the accumulated gradients.

        Returns:
            False on all ranks, with the weights unchanged, if a gradient is non-finite. An fp16
            overflow is expected under loss scaling: it counts as a step and returns True.
        """
        self._pending_gradient_norm = None
        self.adapter.finalize_gradients()
        try:
            self.deepspeed.step()
        except _NonFiniteGradientError:
            return False
        was_applied = self.deepspeed.was_step_applied()
        if was_applied:
            self.lr_controller.step()
        elif self.settings.precision != "fp16":
            return False
        self.steps += 1
        self.gradient_norm = self._pending_gradient_norm if was_applied else None
        return True

    def close(self) -> None:
        """Destroy the `DeepSpeedEngine`. The last engine also ends a single-rank process group."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
