"""SGD, Adagrad and AdamW for many float32 parameters in one launch.

PyTorch's fused optimizers give a thread block 65,536 elements, so a ranking model's MLPs occupy
only a few multiprocessors.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from recloop.sparse.kernels.triton import launch
from recloop.sparse.kernels.triton.launch import divide_up, wait_for_predecessor

_BLOCK_SIZE = tl.constexpr(1024)
_MAX_PARAMETERS_PER_LAUNCH = 32


class ParameterState(NamedTuple):
    """Contiguous float32 tensors. Those that an optimizer does not have may be any tensor."""

    parameter: Tensor
    gradient: Tensor
    step: Tensor
    first_moment: Tensor
    second_moment: Tensor


@triton.jit
def _update_parameters(
    states: tl.tuple,
    learning_rate: tl.tensor,
    skip: tl.tensor,
    eps: tl.float32,
    weight_decay: tl.float32,
    one_minus_beta1: tl.float32,
    one_minus_beta2: tl.float32,
    log_beta1: tl.float32,
    log_beta2: tl.float32,
    optimizer_type: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    block = tl.program_id(0)
    parameters, gradients, step, first_moments, second_moments = states[0][:5]
    size = tl.full((), 0, tl.int64) + states[0][5]
    remaining = block
    for index in tl.static_range(1, len(states)):
        remaining -= (states[index - 1][5] + _BLOCK_SIZE - 1) // _BLOCK_SIZE
        if remaining >= 0:
            block = remaining
            parameters, gradients, step, first_moments, second_moments = states[index][:5]
            size = tl.full((), 0, tl.int64) + states[index][5]

    elements = block.to(tl.int64) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    mask = elements < size
    parameter = tl.load(parameters + elements, mask, 0.0)
    update = tl.load(gradients + elements, mask, 0.0)
    rate = tl.load(learning_rate)
    if tl.load(skip) == 0:
        if optimizer_type == "adam":
            mean = tl.load(first_moments + elements, mask, 0.0)
            square = tl.load(second_moments + elements, mask, 0.0)
            mean += (update - mean) * one_minus_beta1
            square += (update * update - square) * one_minus_beta2
            tl.store(first_moments + elements, mean, mask)
            tl.store(second_moments + elements, square, mask)
            # In float64, since 1 - beta2**step cancels in the first steps.
            step_number = tl.load(step).to(tl.float64) + 1.0
            correction1 = (1.0 - tl.exp(step_number * log_beta1)).to(tl.float32)
            correction2 = (1.0 - tl.exp(step_number * log_beta2)).to(tl.float32)
            update = mean / correction1 / (tl.sqrt(square / correction2) + eps)
        update += weight_decay * parameter
        if optimizer_type == "adagrad":
            total = tl.load(first_moments + elements, mask, 0.0) + update * update
            tl.store(first_moments + elements, total, mask)
            update /= tl.sqrt(total) + eps
        tl.store(parameters + elements, parameter - rate * update, mask)


@triton.jit
def _increment_steps(steps: tl.tuple, skip: tl.tensor, use_pdl: tl.constexpr) -> None:
    wait_for_predecessor(use_pdl)
    if tl.load(skip) == 0:
        for index in tl.static_range(len(steps)):
            tl.atomic_add(steps[index], 1.0, sem="relaxed")


def update_parameters(
    optimizer_type: str,
    states: Sequence[ParameterState],
    learning_rate: Tensor,
    skip: Tensor,
    *,
    eps: float,
    weight_decay: float,
    betas: tuple[float, float],
) -> None:
    """Apply one step of `sgd`, `adagrad` or `adam` (AdamW), unless the scalar `skip` is not 0."""
    constants = eps, weight_decay, 1 - betas[0], 1 - betas[1], *map(math.log, betas)
    for group in itertools.batched(states, _MAX_PARAMETERS_PER_LAUNCH):
        arguments = tuple((*state, state.parameter.numel()) for state in group)
        block_count = sum(divide_up(argument[-1], _BLOCK_SIZE.value) for argument in arguments)
        launch.launch_kernel(
            _update_parameters, (block_count,), skip.device,
            arguments, learning_rate, skip, *map(float, constants), optimizer_type,
        )  # fmt: skip
        if optimizer_type != "sgd":
            steps = tuple(state.step for state in group)
            launch.launch_kernel(_increment_steps, (1,), skip.device, steps, skip, num_warps=1)
