"""Exact min-max partitioning of a layer sequence into stages, by dynamic programming."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from recloop.core.errors import UserError

CostMatrix = NDArray[np.float64]
"""`[first, last]` is the cost of a stage with layers `first` to `last`. `inf` means infeasible."""


def build_cost_matrix(layer_costs: Sequence[float], reduction: np.ufunc = np.add) -> CostMatrix:
    """Reduce each contiguous range of the non-negative `layer_costs`."""
    rows = np.tile(np.asarray(layer_costs, dtype=np.float64), (len(layer_costs), 1))
    return reduction.accumulate(np.triu(rows), axis=1)


def _minimize_cost(
    stage_costs: Sequence[CostMatrix], reduction: Callable[[CostMatrix, CostMatrix], CostMatrix]
) -> tuple[float, list[int]]:
    """Return the minimum over all balances of the reduced stage costs, and that balance."""
    layer_count = len(stage_costs[0])
    is_non_empty = np.triu(np.ones((layer_count, layer_count), dtype=bool))
    # prefix_costs[n] is the minimum cost of assigning the first n layers to the stages so far.
    prefix_costs = np.array([0.0] + [np.inf] * layer_count)
    best_first_layers = []
    for costs in stage_costs:
        totals = np.where(is_non_empty, reduction(prefix_costs[:-1, None], costs), np.inf)
        # Searching in reverse breaks ties in favor of longer earlier stages.
        best_first_layers.append(layer_count - 1 - totals[::-1].argmin(axis=0))
        prefix_costs = np.array([np.inf, *totals.min(axis=0)])
    offsets = [layer_count]
    for first_layers in reversed(best_first_layers):
        offsets.insert(0, int(first_layers[offsets[0] - 1]))
    return float(prefix_costs[-1]), np.diff(offsets).tolist()


def find_optimal_balance(stage_costs: Sequence[CostMatrix]) -> list[int] | None:
    """Minimize the maximum stage cost, then the sum of squares. Return None if infeasible."""
    max_stage_cost, _ = _minimize_cost(stage_costs, np.maximum)
    if max_stage_cost == np.inf:
        return None
    scale = max_stage_cost or 1
    squared_costs = [
        np.where(costs <= max_stage_cost, costs / scale, np.inf) ** 2 for costs in stage_costs
    ]
    return _minimize_cost(squared_costs, np.add)[1]


def validate_stage_count(stage_count: int, layer_count: int) -> None:
    if not 1 <= stage_count <= layer_count:
        raise UserError(
            f"{layer_count} layers cannot make {stage_count} stages; "
            f"stages must be between 1 and {layer_count}"
        )


def balance(costs: Sequence[float], stages: int) -> list[int]:
    """Partition layers into contiguous stages, minimizing the largest sum of `costs`.

    Ties are broken by the smallest sum of squared stage costs.

    Args:
        costs: The cost of each layer.
        stages: The number of stages.

    Returns:
        The number of layers in each stage.

    Raises:
        UserError: If `stages` is not in [1, len(costs)], or a cost is negative or non-finite.
    """
    validate_stage_count(stages, len(costs))
    layer_counts = None
    if all(cost >= 0 for cost in costs):
        layer_counts = find_optimal_balance([build_cost_matrix(costs)] * stages)
    if layer_counts is None:
        raise UserError(f"costs must be finite and non-negative, got {list(costs)}")
    return layer_counts
