"""Distributed evaluation without side effects on training."""

import itertools
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torchmetrics import Metric

from recloop.core import compat, rng_state, workers
from recloop.core.errors import UserError
from recloop.core.observability.loggers import to_json_value
from recloop.core.state_types import MetricValues
from recloop.core.tasks.base import Evaluable

Partitions = Mapping[str, Iterable[object]]
"""Evaluation datasets by name, each an iterable of batches."""


def evaluate(
    task: Evaluable, data: Iterable[object], *, max_batches: int | None = None
) -> MetricValues:
    """Evaluate a task on all ranks' data. Collective.

    Evaluation uses a fixed seed, and restores the RNG state and each module's training mode.

    Args:
        task: The model, evaluation step and metrics.
        data: This rank's batches.
        max_batches: The maximum number of batches per rank.

    Returns:
        `rows`, the mean loss under `task.loss_name`, the task's metrics and `examples_per_s`.
        A non-finite value is returned as None.

    Raises:
        UserError: If no rank has any example.
    """
    training_modes = [(module, module.training) for module in task.model.modules()]
    for metric in task.metrics.values():
        metric.reset()
    start_time_s = time.perf_counter()
    task.model.eval()
    try:
        with torch.no_grad(), rng_state.isolate_rng(seed=0):
            loss_sum, row_count = _run_eval_steps(task, itertools.islice(data, max_batches))
    finally:
        for module, was_training in training_modes:
            module.training = was_training

    total_loss, total_rows = workers.all_reduce_floats([float(loss_sum), row_count])
    if total_rows == 0:
        raise UserError(
            "The evaluation data yielded no rows. An iterator can be consumed only once: "
            "pass a re-iterable object."
        )
    values: dict[str, object] = {"rows": int(total_rows), task.loss_name: total_loss / total_rows}
    for name, metric in task.metrics.items():
        result = _compute_metric(metric)
        values |= result if isinstance(result, Mapping) else {name: result}
        metric.reset()
    values["examples_per_s"] = total_rows / (time.perf_counter() - start_time_s)
    return {name: to_json_value(value) for name, value in values.items()}


def _run_eval_steps(task: Evaluable, batches: Iterator[object]) -> tuple[Tensor | float, int]:
    """Update the task's metrics, and return this rank's loss sum and row count."""
    if task.evaluates_together and workers.get_world_size() > 1:
        steps = _pad_to_longest_rank(batches)
    else:
        steps = ((batch, False) for batch in batches)
    loss_sum: Tensor | float = 0.0
    row_count = 0
    for batch, is_padding in steps:
        result = task.eval_step(batch)
        if is_padding or not result.examples:
            continue
        loss_sum = loss_sum + result.loss.double() * result.examples
        row_count += result.examples
        for metric in task.metrics.values():
            metric.update(*result.metric_inputs)
    return loss_sum, row_count


def _pad_to_longest_rank(batches: Iterator[object]) -> Iterator[tuple[object, bool]]:
    """Yield `(batch, is_padding)`. An exhausted rank repeats a batch to join the collectives."""
    last_batch = None
    for index in itertools.count():
        batch = next(batches, None)
        has_batch = workers.gather(batch is not None)
        if not any(has_batch):
            return
        if index == 0 and not all(has_batch):
            last_batch = workers.run_on_rank(has_batch.index(True), lambda: batch)  # noqa: B023
        if batch is not None:
            last_batch = batch
        yield last_batch, batch is None


def _compute_metric(metric: Metric) -> object:
    if workers.get_world_size() > 1:
        _pad_empty_list_states(metric)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* was called before the ``update`` method")
        return metric.compute()


def _pad_empty_list_states(metric: Metric) -> None:
    """Add a zero-length tensor to empty list states, on which torchmetrics' all-gather fails."""
    for name in compat.get_metric_state_names(metric):
        state = getattr(metric, name)
        if not isinstance(state, list):
            continue
        templates = workers.gather(state[0][:0].cpu() if state and state[0].dim() else None)
        template = next((tensor for tensor in templates if tensor is not None), None)
        if template is not None and not state:
            state.append(template.to(metric.device))
