"""Training metrics: loss, throughput and weight statistics."""

import fnmatch
import time
from collections.abc import Mapping, Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from recloop.core import workers
from recloop.core.distributed.sharded_tensor import TensorLike, get_local_shards, is_sharded
from recloop.core.errors import UserError
from recloop.core.observability.timers import pop_section_times
from recloop.core.optim.optimizer_state import unwrap_model
from recloop.core.settings import Settings
from recloop.core.tasks.base import StepResult


class LogSettings(Settings):
    """Metric logging."""

    every_steps: PositiveInt = 50
    """Interval between log records, in steps. Evaluations and the last step are always logged."""
    progress: bool = True
    """Whether to show a progress bar on standard error."""
    tensorboard: bool = False
    """Whether to write TensorBoard events. Requires `recloop-core[tensorboard]`."""
    weights: tuple[str, ...] = ()
    """Glob patterns, such as `tables.*`, that select the weights whose statistics are logged."""


class MetricsAccumulator:
    """Accumulates step results between log records. Losses stay on their device until read."""

    def __init__(self) -> None:
        self._results: list[StepResult] = []
        self._restored_losses: list[list[float]] = []
        self._start_time_s = time.perf_counter()
        self._initial_data_wait_s = 0.0

    def add_result(self, result: StepResult) -> None:
        self._results.append(result)

    def reset_timers(self, data_wait_s: float) -> None:
        """Start a timing interval. `data_wait_s` is the cumulative time blocked on data."""
        self._start_time_s = time.perf_counter()
        self._initial_data_wait_s = data_wait_s
        pop_section_times()

    def state_dict(self) -> list[list[float]]:
        """Return a `[loss, batch_size]` pair for each accumulated step."""
        if not self._results:
            return self._restored_losses
        losses = torch.stack([result.loss.reshape(()) for result in self._results]).tolist()
        pairs = [
            [loss, result.examples] for loss, result in zip(losses, self._results, strict=True)
        ]
        return self._restored_losses + pairs

    def load_state_dict(self, state: list[list[float]]) -> None:
        self._restored_losses = state

    def pop_metrics(self, data_wait_s: float) -> dict[str, float]:
        """Return averages over the accumulated steps and all ranks, and clear them. Collective."""
        losses = self.state_dict()
        step_count = len(self._results)
        elapsed_s = time.perf_counter() - self._start_time_s
        local_sums = [
            sum(loss * batch_size for loss, batch_size in losses),
            sum(batch_size for _, batch_size in losses),
            sum(result.examples for result in self._results),  # restored steps were not timed
            data_wait_s - self._initial_data_wait_s,
        ]
        loss_sum, example_count, timed_count, wait_sum_s = workers.all_reduce_floats(local_sums)
        self._results = []
        self._restored_losses = []
        world_size = workers.get_world_size()
        return {
            "loss": loss_sum / max(example_count, 1),
            "steps_per_s": step_count / elapsed_s,
            "examples_per_s": timed_count / elapsed_s,
            "examples_per_s_per_worker": timed_count / elapsed_s / world_size,
            "data_wait_s": wait_sum_s / world_size,
            **pop_section_times(),
        }


def select_weights(model: nn.Module, patterns: Sequence[str]) -> dict[str, TensorLike]:
    """Return the floating-point weights that match. Raises `UserError` for an unmatched pattern."""
    weights = unwrap_model(model).state_dict() if patterns else {}
    selected: dict[str, TensorLike] = {}
    for pattern in patterns:
        names = fnmatch.filter(weights, pattern)
        if not names:
            raise UserError(
                f"The log.weights pattern {pattern!r} matches no weight. "
                f"Weight names include {list(weights)[:8]}."
            )
        selected |= {name: weights[name] for name in names if weights[name].dtype.is_floating_point}
    return selected


def _compute_tensor_statistics(weight: TensorLike) -> dict[str, Tensor]:
    is_matrix = len(weight.shape) == 2
    moment_sums = torch.zeros(3, dtype=torch.float64)  # the sums of 1, x and x**2
    squared_row_norms = torch.zeros(weight.shape[0] if is_matrix else 0)
    for offsets, shard in get_local_shards(weight).items():
        variance, mean = torch.stack(torch.var_mean(shard, correction=0)).double().cpu()
        moment_sums += shard.numel() * torch.stack([mean.new_ones(()), mean, variance + mean**2])
        if is_matrix:
            row_norms = torch.linalg.vector_norm(shard, dim=1)
            rows = slice(offsets[0], offsets[0] + len(shard))
            squared_row_norms[rows] += row_norms.float().square().cpu()
    if is_sharded(weight):
        workers.all_reduce_sum(moment_sums)
        workers.all_reduce_sum(squared_row_norms)
    element_count = moment_sums[0]
    mean = moment_sums[1] / element_count
    mean_square = moment_sums[2] / element_count
    statistics = {
        "mean": mean,
        "std": (mean_square - mean**2).clamp(0).sqrt(),
        "norm": (mean_square * element_count).sqrt(),
    }
    if is_matrix:
        statistics["row_norm_mean"] = squared_row_norms.sqrt().mean()
        statistics["row_norm_max"] = squared_row_norms.max().sqrt()
    return statistics


def compute_weight_statistics(weights: Mapping[str, TensorLike]) -> dict[str, float]:
    """Return `weights/NAME/STATISTIC` values. Collective if a weight is sharded."""
    return {
        f"weights/{name}/{key}": float(value)
        for name, weight in weights.items()
        for key, value in _compute_tensor_statistics(weight).items()
    }
