"""Choosing a split from per-layer costs, and predicting its time and memory."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from recloop.core.errors import UserError
from recloop.core.settings import Settings
from recloop.pipe.partition.schedule_simulator import count_stored_micro_batches, simulate_schedule
from recloop.pipe.partition.solver import (
    CostMatrix,
    build_cost_matrix,
    find_optimal_balance,
    validate_stage_count,
)
from recloop.pipe.split import Recompute, Schedule, Split

Criterion = Literal["time", "memory", "count"]


@dataclasses.dataclass(frozen=True)
class LayerCost:
    """The measured cost of one layer. The last layer's cost includes the loss.

    All values are per micro-batch, except `update_s` and `state_bytes`.
    """

    name: str
    forward_s: float = 0
    backward_s: float = 0
    update_s: float = 0
    """The time of the optimizer step for this layer's parameters."""
    send_s: float = 0
    """The time to transfer the output to another rank."""
    state_bytes: int = 0
    """Parameters, gradients, optimizer state and buffers."""
    activation_bytes: int = 0
    """Tensors saved for the backward pass."""
    output_bytes: int = 0
    scratch_bytes: int = 0
    """Temporary memory of the backward pass."""


class StageCost(Settings):
    """The predicted cost of one stage."""

    layers: list[str]
    """The names of the stage's layers."""
    busy_s: float
    """Compute time per step."""
    memory_bytes: int
    """Peak memory, excluding PyTorch itself and allocator fragmentation."""


class Plan(Split):
    """A `Split` with predictions, which assume a dedicated device or core per stage."""

    stages: list[StageCost]
    """The predicted cost of each stage."""
    step_s: float
    """The predicted step time."""
    idle_share: float
    """The pipeline bubble: the mean fraction of a step in which a stage is idle."""

    def __str__(self) -> str:
        lines = [f"{'stage':>5}{'ms a step':>11}{'memory MB':>11}  layers"]
        for index, stage in enumerate(self.stages):
            names = stage.layers
            span = " to ".join([names[0], names[-1]] if len(names) > 1 else names)
            costs = f"{stage.busy_s * 1e3:>11,.1f}{stage.memory_bytes / 1e6:>11,.1f}"
            lines.append(f"{index:>5}{costs}  {len(names)}: {span}")
        lines.append(
            f"balance {self.balance}, {self.micro_batches} micro-batches, {self.schedule}: "
            f"{self.step_s * 1e3:,.1f} ms a step, {self.idle_share:.0%} idle"
        )
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Profile:
    """The per-layer costs of a model, as `profile` measures them."""

    layers: Sequence[LayerCost]
    micro_batches: int
    tied_weights: Sequence[tuple[int, int, int]] = ()
    """Per tied tensor: a layer index, the index of the next layer that uses it, its state bytes."""
    overhead_s: float = 0
    """The time per step for collectives other than activation transfers."""
    time_ratios: Sequence[float] = (1,)
    """Timing jitter: the duration of each profiling pass relative to the median."""

    def plan(
        self,
        stages: int | Sequence[int],
        by: Criterion = "time",
        *,
        memory_cap_bytes: float | Sequence[float] | None = None,
        schedule: Schedule = "gpipe",
        recompute: Recompute = "never",
    ) -> Plan:
        """Find the split that minimizes the maximum stage cost, and predict its time and memory.

        Args:
            stages: The number of stages, or an explicit balance to predict without a search.
            by: The cost criterion: compute time, memory or layer count.
            memory_cap_bytes: The memory limit of every stage, or one limit per stage.
            schedule: The pipeline schedule.
            recompute: The micro-batches that use activation checkpointing.

        Raises:
            UserError: If an argument is invalid, or no split satisfies `memory_cap_bytes`.
        """
        layer_count = len(self.layers)
        split = self._create_initial_split(stages, schedule, recompute)
        stage_count = len(split.balance)
        caps = _broadcast_memory_caps(memory_cap_bytes, stage_count)
        time_costs = self._build_time_costs(split)
        memory_costs = [self._build_memory_costs(split, index) for index in range(stage_count)]
        costs_by_criterion = {
            "time": [time_costs] * stage_count,
            "memory": memory_costs,
            "count": [build_cost_matrix([1] * layer_count)] * stage_count,
        }
        if by not in costs_by_criterion:
            raise UserError(f"by={by!r} is invalid; expected one of {list(costs_by_criterion)}")
        if isinstance(stages, int):
            feasible_costs = [
                np.where(memory <= cap, cost, np.inf)
                for cost, memory, cap in zip(
                    costs_by_criterion[by], memory_costs, caps, strict=True
                )
            ]
            # If no split is feasible, the error below reports the one with the least memory.
            balance = find_optimal_balance(feasible_costs) or find_optimal_balance(memory_costs)
            split = split.replace({"balance": balance})
        plan = self._predict_costs(split, time_costs, memory_costs)
        memory_bytes = [stage.memory_bytes for stage in plan.stages]
        if not all(size <= cap for size, cap in zip(memory_bytes, caps, strict=True)):
            subject = "even the minimum-memory split" if isinstance(stages, int) else "the split"
            required_mb = ", ".join(f"{size / 1e6:,.1f}" for size in memory_bytes)
            raise UserError(
                f"{subject}, {plan.balance}, is over the memory cap: its stages need "
                f"{required_mb} MB, and memory_cap_bytes={memory_cap_bytes}. "
                "Use more stages, a smaller batch, schedule='1f1b' or recompute='always'"
            )
        return plan

    def _create_initial_split(
        self, stages: int | Sequence[int], schedule: Schedule, recompute: Recompute
    ) -> Split:
        """Validate the arguments. For a stage count, the balance is only a valid placeholder."""
        layer_count = len(self.layers)
        if isinstance(stages, int):
            validate_stage_count(stages, layer_count)
            stages = [1] * (stages - 1) + [layer_count - stages + 1]
        split = Split.load(
            {
                "balance": stages,
                "micro_batches": self.micro_batches,
                "schedule": schedule,
                "recompute": recompute,
            }
        )
        split.check_compatibility(layer_count)
        return split

    def _reduce_field(self, field: str, reduction: np.ufunc = np.add) -> CostMatrix:
        return build_cost_matrix([getattr(layer, field) for layer in self.layers], reduction)

    def _build_time_costs(self, split: Split) -> CostMatrix:
        forward_count = self.micro_batches + split.count_recomputed()
        forward_s = forward_count * self._reduce_field("forward_s")
        backward_s = self.micro_batches * self._reduce_field("backward_s")
        return forward_s + backward_s + self._reduce_field("update_s")

    @functools.cached_property
    def _static_memory_costs(self) -> CostMatrix:
        """The memory that does not depend on the schedule."""
        costs = self._reduce_field("state_bytes") + self._reduce_field("scratch_bytes", np.maximum)
        for first_layer, second_layer, shared_bytes in self.tied_weights:
            costs[: first_layer + 1, second_layer:] -= shared_bytes
        # Each micro-batch has receive buffers for the stage's input and its output's gradient.
        boundary_bytes = np.array([0, *(layer.output_bytes for layer in self.layers[:-1]), 0])
        return costs + self.micro_batches * (boundary_bytes[:-1, None] + boundary_bytes[None, 1:])

    def _build_memory_costs(self, split: Split, stage_index: int) -> CostMatrix:
        stored_count = count_stored_micro_batches(split, stage_index)
        return self._static_memory_costs + stored_count * self._reduce_field("activation_bytes")

    def _predict_costs(
        self, split: Split, time_costs: CostMatrix, memory_costs: Sequence[CostMatrix]
    ) -> Plan:
        stage_layers = []
        stages = []
        for layer_range, stage_memory in zip(split.get_layer_ranges(), memory_costs, strict=True):
            layers = self.layers[layer_range.start : layer_range.stop]
            matrix_index = layer_range[0], layer_range[-1]
            stage_layers.append(layers)
            stages.append(
                StageCost(
                    layers=[layer.name for layer in layers],
                    busy_s=time_costs[matrix_index],
                    memory_bytes=int(stage_memory[matrix_index]),
                )
            )
        step_s = simulate_schedule(
            split,
            forward_s=[sum(layer.forward_s for layer in layers) for layers in stage_layers],
            backward_s=[sum(layer.backward_s for layer in layers) for layers in stage_layers],
            send_s=[layers[-1].send_s for layers in stage_layers],
            time_ratios=self.time_ratios,
        )
        # The optimizer steps start only after all stages have checked that the loss is finite.
        update_s = max(sum(layer.update_s for layer in layers) for layers in stage_layers)
        step_s += self.overhead_s + update_s
        busy_s = sum(stage.busy_s for stage in stages)
        utilization = busy_s / (len(stages) * step_s) if step_s else 1
        return Plan(
            **split.model_dump(), stages=stages, step_s=step_s, idle_share=max(1 - utilization, 0)
        )


def _broadcast_memory_caps(
    memory_cap_bytes: float | Sequence[float] | None, stage_count: int
) -> list[float]:
    caps = np.asarray(np.inf if memory_cap_bytes is None else memory_cap_bytes, dtype=float)
    if caps.shape not in ((), (stage_count,)):
        raise UserError(
            f"memory_cap_bytes must be a number or a list of {stage_count}, one per stage; "
            f"got {caps.size} values"
        )
    return np.broadcast_to(caps, stage_count).tolist()
