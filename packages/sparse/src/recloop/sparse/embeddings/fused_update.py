"""The optimizer types of the fused table update, with their state and coefficients."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

TableOptimizerType = Literal["sgd", "adagrad", "rowwise_adagrad", "adam"]

MOMENT_NAMES: dict[TableOptimizerType, tuple[str, ...]] = {
    "sgd": (),
    "adagrad": ("sum",),
    "rowwise_adagrad": ("sum",),
    "adam": ("mean", "square"),
}
"""The state tensors of each optimizer type. The names are checkpoint keys."""


class Hyperparameters(NamedTuple):
    """The optimizer's hyperparameters in one step. `lr` may be a scalar on the device."""

    lr: float | Tensor
    eps: float
    betas: tuple[float, float]


class UpdateCoefficients(NamedTuple):
    """The scalars that the update kernels read, in their argument order."""

    step_size: float | Tensor
    """The learning rate, which for Adam includes the bias correction."""
    eps: float
    one_minus_beta1: float
    one_minus_beta2: float


def count_floats_per_row(embedding_dim: int, optimizer_type: TableOptimizerType) -> int:
    """Return the number of weights and optimizer state values in one table row."""
    moment_dim = 1 if optimizer_type == "rowwise_adagrad" else embedding_dim
    return embedding_dim + len(MOMENT_NAMES[optimizer_type]) * moment_dim


def compute_update_coefficients(
    optimizer_type: TableOptimizerType, hyperparameters: Hyperparameters, step_count: int | Tensor
) -> UpdateCoefficients:
    """Return the coefficients of the update that follows `step_count` completed steps."""
    step_size, eps, betas = hyperparameters
    if optimizer_type == "adam":
        step_size = _apply_bias_correction(step_size, step_count + 1, betas)
    return UpdateCoefficients(step_size, eps, 1.0 - betas[0], 1.0 - betas[1])


def _apply_bias_correction(
    lr: float | Tensor, step: int | Tensor, betas: tuple[float, float]
) -> float | Tensor:
    if not isinstance(step, Tensor):
        return lr * (math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step))
    # Reading `step` would synchronize with the device.
    correction1, correction2 = (1 - torch.full_like(step, beta).pow(step) for beta in betas)
    return (lr * correction2.sqrt() / correction1).float()
