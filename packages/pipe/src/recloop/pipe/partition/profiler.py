"""Profiling a model, with repeated passes over its layers on every rank."""

import contextlib
import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from recloop.core import rng_state, workers
from recloop.core.data.batch_ops import get_batch_size
from recloop.core.device.precision import use_tf32
from recloop.core.errors import UserError
from recloop.core.optim.updater import UpdateSettings
from recloop.pipe.partition.layer_profiler import LayerProfiler, get_state_tensors
from recloop.pipe.partition.plan import LayerCost, Profile
from recloop.pipe.runtime.malloc_tuning import retain_freed_memory
from recloop.pipe.runtime.micro_batches import (
    LossFn,
    UnpackFn,
    copy_tensors,
    split_micro_batches,
    unpack_inputs_and_target,
)
from recloop.pipe.runtime.stage import copy_loss_to_device, resolve_device
from recloop.pipe.split import get_named_layers

_MIN_PROFILING_PASSES = 3
_MAX_PROFILING_PASSES = 20
_MAX_TIME_RATIO = 1.25  # slower passes are outliers that do not represent training
_COLLECTIVES_PER_STEP = 4  # in a StageTask
_COLLECTIVE_REPETITIONS = 7


def profile(
    model: nn.Sequential,
    batch: object,
    *,
    micro_batches: int = 4,
    loss: LossFn | None = None,
    optimizer: Optimizer | None = None,
    device: torch.device | str | None = None,
    precision: str = "fp32",
    unpack: UnpackFn = unpack_inputs_and_target,
    time_budget_s: float = 4,
) -> Profile:
    """Measure the time and memory of each layer on one micro-batch.

    The model, the optimizer and the RNG state are not modified. In a process group, all ranks must
    call this: they measure concurrently, as they will train, and receive the same profile.

    Args:
        model: The model. Only one layer at a time is copied to `device`.
        batch: A representative batch of tensors of shape [batch_size, ...]. Without `loss`, only
            the model input.
        micro_batches: The number of micro-batches per batch.
        loss: `loss(output, target)`, whose cost is added to the last layer.
        optimizer: The optimizer whose step time and state size are included.
        device: Defaults to this rank's GPU, or else the CPU.
        precision: The value of `UpdateSettings.precision` in training.
        unpack: Converts `batch` to `(input, target)`.
        time_budget_s: After three passes over the layers, no pass starts later than this.

    Returns:
        The per-layer costs. Call `plan` on the result to choose a split.

    Raises:
        UserError: If `model` cannot be partitioned, or `micro_batches` is not in [1, batch_size].
    """
    named_layers = get_named_layers(model)
    device = resolve_device(device)
    input_and_target = unpack(batch) if loss else (batch, None)
    batch_size = get_batch_size(input_and_target)
    if not 1 <= micro_batches <= batch_size:
        raise UserError(
            f"micro_batches must be between 1 and the batch size {batch_size}, got {micro_batches}"
        )

    def copy_first_micro_batch() -> tuple[object, object]:
        first_micro_batch = split_micro_batches(input_and_target, batch_size, micro_batches)[0]
        return copy_tensors(first_micro_batch, "cpu")

    micro_batch = workers.run_on_rank_zero(copy_first_micro_batch)
    model_input, target = copy_tensors(micro_batch, device)
    loss_fn = copy_loss_to_device(loss, device) if loss else None

    def compute_loss(output: object) -> object:
        return output if loss_fn is None else loss_fn(output, target)

    retain_freed_memory(device)
    profiler = LayerProfiler(device, optimizer, precision)
    deadline_s = time.monotonic() + time_budget_s
    # `isolate_rng` restores the RNG state of the current CUDA device. Index -1 is a no-op.
    device_context = torch.cuda.device(device if device.type == "cuda" else -1)
    is_tf32 = UpdateSettings.load({"precision": precision}).precision == "tf32"
    matmul_context = use_tf32() if is_tf32 else contextlib.nullcontext()
    passes: list[list[LayerCost]] = []
    with device_context, matmul_context, rng_state.isolate_rng(0), torch.enable_grad():
        while len(passes) < _MIN_PROFILING_PASSES or (
            len(passes) < _MAX_PROFILING_PASSES and time.monotonic() < deadline_s
        ):
            passes.append(list(profiler.profile_layers(named_layers, model_input, compute_loss)))

    # The first pass is a warm-up that grows the heap.
    all_passes = list(itertools.chain.from_iterable(workers.gather(passes[1:])))
    # The first micro-batch may have one row more than the others.
    size_ratio = batch_size / micro_batches / get_batch_size(micro_batch)
    layer_costs, time_ratios = _aggregate_passes(all_passes, size_ratio)
    tied_weights = list(_find_tied_weights(model, profiler.state_bytes))
    result = Profile(layer_costs, micro_batches, tied_weights, time_ratios=time_ratios)
    return result if workers.get_world_size() == 1 else _add_communication_costs(result, profiler)


def _aggregate_passes(
    passes: Sequence[Sequence[LayerCost]], size_ratio: float
) -> tuple[list[LayerCost], list[float]]:
    """Return each layer's median cost, and each pass's duration over the sum of the medians."""
    # Shape: [pass, layer, 3].
    times_s = np.array([[(c.forward_s, c.backward_s, c.update_s) for c in row] for row in passes])
    medians_s = np.median(times_s, axis=0)
    time_ratios = np.minimum(times_s.sum(axis=(1, 2)) / medians_s.sum(), _MAX_TIME_RATIO)
    scaled_s = (medians_s * [size_ratio, size_ratio, 1]).tolist()
    layer_costs = [
        dataclasses.replace(cost, forward_s=forward_s, backward_s=backward_s, update_s=update_s)
        for cost, (forward_s, backward_s, update_s) in zip(passes[0], scaled_s, strict=True)
    ]
    return layer_costs, time_ratios.tolist()


def _add_communication_costs(model_profile: Profile, profiler: LayerProfiler) -> Profile:
    def time_collective(collective: Callable[[], object]) -> float:
        times_s = [profiler.time_call(collective)[0] for _ in range(_COLLECTIVE_REPETITIONS)]
        return max(workers.gather(statistics.median(times_s)))

    @functools.cache
    def time_transfer(size_bytes: int) -> float:
        message = torch.zeros(max(size_bytes, 1), dtype=torch.uint8, device=profiler.device)
        return time_collective(lambda: dist.broadcast(message, 0))

    *senders, last_layer = model_profile.layers
    layers = [dataclasses.replace(c, send_s=time_transfer(c.output_bytes)) for c in senders]
    overhead_s = _COLLECTIVES_PER_STEP * time_collective(workers.barrier)
    return dataclasses.replace(model_profile, layers=[*layers, last_layer], overhead_s=overhead_s)


def _find_tied_weights(
    layers: Iterable[nn.Module], state_bytes: Mapping[Tensor, int]
) -> Iterator[tuple[int, int, int]]:
    """Yield the entries of `Profile.tied_weights`."""
    previous_layer_indices: dict[Tensor, int] = {}
    for index, layer in enumerate(layers):
        for tensor in get_state_tensors(layer):
            if tensor in previous_layer_indices:
                yield previous_layer_indices[tensor], index, state_bytes[tensor]
            previous_layer_indices[tensor] = index
