"""The only module that uses DeepSpeed's private names. `pyproject.toml` pins the version.

DeepSpeed wraps the optimizer in a different class for each ZeRO stage and precision. An
`OptimizerAdapter` gives uniform access to the master weights and gradients of each.
"""

from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Protocol, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recloop.core import workers
from recloop.core.distributed.gradient_all_reduce import GradientAllReduce
from recloop.core.distributed.sharded_tensor import Shards
from recloop.core.errors import UserError
from recloop.engines.backend.master_weights import FlatRange, MasterWeight

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

_LOSS_SCALER_KEYS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class _LossScaler(Protocol):
    cur_scale: float


class _Zero3Parameter(Protocol):
    """The attributes that ZeRO 3 adds to a parameter and to its local shard."""

    ds_numel: int
    ds_tensor: "_Zero3Parameter"


def init_distributed(deepspeed: ModuleType) -> None:
    """Attach DeepSpeed to the current default process group, discarding any cached group."""
    deepspeed.comm.comm.cdb = None
    deepspeed.utils.groups._WORLD_GROUP = None
    # Without this, DeepSpeed probes for compilers and spends a minute on deepspeed_shm_comm.
    deepspeed.ops.__compatible_ops__ = {}
    try:
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
    finally:
        del deepspeed.ops.__compatible_ops__


def get_full_shape(parameter: Tensor) -> torch.Size:
    """Return the unsharded shape. ZeRO 3 leaves `parameter` itself empty."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def count_parameters(model: nn.Module) -> int:
    """Return the number of parameter elements on all ranks."""
    return sum(get_full_shape(parameter).numel() for parameter in model.parameters())


def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    """Multiply the gradients in place, including those in DeepSpeed's accumulation buffers."""
    for parameter in parameters:
        for gradient in (parameter.grad, getattr(parameter, "grad_accum", None)):
            if gradient is not None:
                gradient.mul_(factor)


class OptimizerAdapter:
    """Adapter for ZeRO 0 in fp32, where the parameters are their own master weights.

    Attributes:
        optimizer: The PyTorch optimizer inside DeepSpeed's wrapper.
        master_weights: The master weights of each trained parameter.
    """

    def __init__(self, engine: "DeepSpeedEngine") -> None:
        self._engine = engine
        self._wrapper = engine.optimizer
        self.optimizer: Optimizer = getattr(self._wrapper, "optimizer", self._wrapper)
        self.master_weights = self._locate_master_weights()

    def _locate_master_weights(self) -> dict[Tensor, MasterWeight]:
        return {
            parameter: MasterWeight(parameter, parameter.shape)
            for group in self.optimizer.param_groups
            for parameter in group["params"]
            if parameter.requires_grad and parameter.numel()
        }

    def get_weight_view(self, parameter: Tensor) -> Tensor | Shards:
        """Return a view of this rank's shard of `parameter`, in fp32 if it is trained."""
        master_weight = self.master_weights.get(parameter)
        if master_weight is None:
            return self._get_untrained_weight_view(parameter)
        return master_weight.get_view(master_weight.buffer)

    def _get_untrained_weight_view(self, parameter: Tensor) -> Tensor | Shards:
        return parameter.detach()

    def sync_model_weights(self) -> None:
        """Update the model's parameters after a write to a view from `get_weight_view`."""

    def backward(self, loss: Tensor) -> None:
        if self._engine.zero_optimization():
            # DeepSpeedEngine.forward normally does this, but Engine calls the module directly.
            self._wrapper.clear_backward_seen_flag()
            self._wrapper.set_gradient_accumulation_boundary(False)
        self._engine.backward(loss, scale_wrt_gas=False)

    def finalize_gradients(self) -> None:
        """Prepare the gradients for the optimizer step, after the last backward pass."""

    def discard_gradients(self) -> None:
        """Reset the gradients and DeepSpeed's step state after a failed or retried step."""
        self._engine.zero_grad()
        self._engine._running_engine_step = False

    def compute_gradient_norm(self) -> float:
        """Return the global L2 norm. Valid only in the optimizer's step pre-hook.

        The result is negative or non-finite if a gradient is non-finite.
        """
        gradients = [p.grad for p in self.master_weights if p.grad is not None]
        if gradients and gradients[0].is_cpu and not any(g.is_sparse for g in gradients):
            # On the CPU, `dot` is three times as fast as `norm`.
            flat_gradients = (gradient.reshape(-1) for gradient in gradients)
            return sum(gradient.dot(gradient).item() for gradient in flat_gradients) ** 0.5
        dense_gradients = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        return float(nn.utils.get_total_norm(dense_gradients))

    def _get_loss_scaler(self) -> _LossScaler:
        return self._wrapper.loss_scaler

    def get_loss_scale(self) -> float:
        """Return the current fp16 loss scale."""
        return self._get_loss_scaler().cur_scale

    def get_loss_scaler_state(self) -> dict[str, float]:
        scaler = self._get_loss_scaler()
        return {key: getattr(scaler, key) for key in _LOSS_SCALER_KEYS if hasattr(scaler, key)}

    def load_loss_scaler_state(self, state: Mapping[str, float]) -> None:
        """Restore a dynamic loss scale. A static one keeps its configured value."""
        if self._engine.dynamic_loss_scale():
            for key, value in state.items():
                setattr(self._get_loss_scaler(), key, value)


class _AllReduceAdapter(OptimizerAdapter):
    """ZeRO 0 in fp32, with the gradients all-reduced in one persistent buffer.

    DeepSpeed would copy them to a new buffer and back in every step, even on a single rank.
    """

    def __init__(self, engine: "DeepSpeedEngine") -> None:
        super().__init__(engine)
        engine.enable_backward_allreduce = False
        self._all_reduce: GradientAllReduce | None = None
        if workers.get_world_size() > 1:
            self._all_reduce = GradientAllReduce(list(self.master_weights))

    def backward(self, loss: Tensor) -> None:
        super().backward(loss / workers.get_world_size() if self._all_reduce else loss)

    def finalize_gradients(self) -> None:
        if self._all_reduce:
            self._all_reduce(self._all_reduce.flat_gradients.new_zeros(()), ())
        for parameter in self.master_weights:
            if not parameter.requires_grad:
                parameter.grad = None
            elif parameter.grad is None:
                # The other ZeRO stages also give an unused parameter a zero gradient.
                parameter.grad = torch.zeros_like(parameter)


class _InferenceAdapter(OptimizerAdapter):
    """An engine without an optimizer, below ZeRO 3."""

    def _locate_master_weights(self) -> dict[Tensor, MasterWeight]:
        return {}


class _MixedPrecisionAdapter(OptimizerAdapter):
    """ZeRO 0 in bf16 or fp16: each parameter has an unsharded fp32 copy."""

    def _locate_master_weights(self) -> dict[Tensor, MasterWeight]:
        # DeepSpeed has run one optimizer step with zero gradients. Undo its step count and decay.
        self.optimizer.state.clear()
        master_weights = {}
        groups = zip(self._wrapper.fp16_groups, self._wrapper.fp32_groups, strict=True)
        for parameters, fp32_copies in groups:
            for parameter, fp32_copy in zip(parameters, fp32_copies, strict=True):
                fp32_copy.data.copy_(parameter.data)
                master_weights[parameter] = MasterWeight(fp32_copy, fp32_copy.shape)
        return master_weights

    def sync_model_weights(self) -> None:
        for parameter, master_weight in self.master_weights.items():
            parameter.data.copy_(master_weight.buffer.data)

    def backward(self, loss: Tensor) -> None:
        # With this wrapper, DeepSpeed unscales the gradients but does not scale the loss.
        super().backward(loss.float() * self.get_loss_scale())

    def compute_gradient_norm(self) -> float:
        return float(self._wrapper._global_grad_norm) / self.get_loss_scale()

    def _get_loss_scaler(self) -> _LossScaler:
        return self._wrapper.loss_scale_config


class _Zero12Adapter(OptimizerAdapter):
    """ZeRO 1 and 2: each parameter group is flattened and then sharded across the ranks."""

    def _locate_master_weights(self) -> dict[Tensor, MasterWeight]:
        wrapper = self._wrapper
        master_weights = {}
        groups = zip(wrapper.bit16_groups, wrapper.single_partition_of_fp32_groups, strict=True)
        for parameters, buffer in groups:
            for parameter in parameters:
                flat_range = FlatRange(0, 0, 0)
                if mapping := getattr(parameter, "_hp_mapping", None):
                    flat_range = FlatRange(
                        buffer_offset=mapping.hp_fragment_address.start,
                        parameter_offset=mapping.lp_fragment_address.start,
                        length=mapping.lp_fragment_address.numel,
                    )
                master_weights[parameter] = MasterWeight(buffer, parameter.shape, flat_range)
        return master_weights

    def sync_model_weights(self) -> None:
        self._wrapper.update_lp_params()

    def discard_gradients(self) -> None:
        # Mirrors DeepSpeed's cleanup after an fp16 overflow.
        super().discard_gradients()
        wrapper = self._wrapper
        wrapper.zero_grad()
        wrapper._release_preflattened_grad_buffers()
        for group_index in range(len(wrapper.bit16_groups)):
            wrapper.averaged_gradients[group_index] = None
            wrapper.all_grad_tensors[group_index] = None
        if wrapper.cpu_offload:
            wrapper.reset_cpu_buffers()
            wrapper._offload_accumulated_param_ids.clear()
            wrapper._offload_partition_only_param_ids.clear()
            wrapper._offload_unpublished_param_ids.clear()

    def compute_gradient_norm(self) -> float:
        return float(self._wrapper._global_grad_norm or 0.0)


def _get_zero3_flat_range(parameter: Tensor, buffer_offset: int) -> FlatRange:
    sharded_parameter = cast(_Zero3Parameter, parameter)
    shard_numel = sharded_parameter.ds_tensor.ds_numel
    parameter_offset = workers.get_rank() * shard_numel
    # The last shards are padded.
    length = max(min(shard_numel, sharded_parameter.ds_numel - parameter_offset), 0)
    return FlatRange(buffer_offset, parameter_offset, length)


class _Zero3Adapter(OptimizerAdapter):
    """ZeRO 3: each parameter is sharded across the ranks, in the model as in the optimizer."""

    def _locate_master_weights(self) -> dict[Tensor, MasterWeight]:
        wrapper = self._wrapper
        master_weights = {}
        for parameters in getattr(wrapper, "fp16_groups", ()):
            for parameter in parameters:
                group_index, offset, _ = wrapper.grad_position[wrapper.get_param_id(parameter)]
                master_weights[parameter] = MasterWeight(
                    wrapper.fp32_partitioned_groups_flat[group_index],
                    get_full_shape(parameter),
                    _get_zero3_flat_range(parameter, offset),
                )
        return master_weights

    def _get_untrained_weight_view(self, parameter: Tensor) -> Tensor | Shards:
        local_shard = cast(Tensor, cast(_Zero3Parameter, parameter).ds_tensor)
        flat_range = _get_zero3_flat_range(parameter, 0)
        weight = MasterWeight(local_shard, get_full_shape(parameter), flat_range)
        return weight.get_view(local_shard)

    def sync_model_weights(self) -> None:
        self._wrapper.empty_partition_cache()  # all-gathered parameters are now stale
        for group_index in range(len(getattr(self._wrapper, "fp16_groups", ()))):
            self._wrapper._reassign_or_swap_out_partitioned_parameters(group_index)

    def compute_gradient_norm(self) -> float:
        return float(self._wrapper._global_grad_norm)


def create_optimizer_adapter(
    engine: "DeepSpeedEngine", has_custom_config: bool
) -> OptimizerAdapter:
    """Create the adapter for the optimizer wrapper that DeepSpeed selected.

    Args:
        engine: An initialized engine.
        has_custom_config: Whether `EngineSettings.deepspeed` is set. It may configure gradient
            reduction, which is then left to DeepSpeed.

    Raises:
        UserError: If the wrapper is not supported.
    """
    wrapper_name = type(engine.optimizer).__name__
    if wrapper_name in ("DeepSpeedZeroOptimizer_Stage3", "DeepSpeedZeRoOffload"):
        return _Zero3Adapter(engine)
    if engine.basic_optimizer is None:
        return _InferenceAdapter(engine)
    if engine.optimizer is engine.basic_optimizer:
        modules = engine.module.modules()
        if has_custom_config or any(getattr(module, "sparse", False) for module in modules):
            return OptimizerAdapter(engine)
        return _AllReduceAdapter(engine)
    if wrapper_name == "FP16_UnfusedOptimizer":
        return _MixedPrecisionAdapter(engine)
    if wrapper_name == "DeepSpeedZeroOptimizer":
        return _Zero12Adapter(engine)
    raise UserError(
        f"these EngineSettings select DeepSpeed's optimizer wrapper {wrapper_name}, "
        "whose state cannot be checkpointed"
    )
