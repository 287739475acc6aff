"""Initialization of a new run from another run's weights."""

import dataclasses
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from recloop.core.checkpoint.dcp_io import StoredTensor, load_tensors_into, read_all_tensors
from recloop.core.checkpoint.run_directory import CheckpointChoice, PathLike, locate_run
from recloop.core.distributed.sharded_tensor import (
    Shards,
    TensorLike,
    get_local_shards,
    get_shard_slices,
    is_tensor,
)
from recloop.core.errors import UserError
from recloop.core.observability.console import log_info, log_warning
from recloop.core.state_types import StateDict
from recloop.core.tasks.base import Task

RowMap = tuple[Tensor, Tensor]
"""The source and target indices of the rows to copy, both of shape [N]."""
RowMaps = Mapping[str, RowMap | None]


@dataclasses.dataclass
class WarmStartReport:
    """What a warm start loaded."""

    step: int
    """The step of the source checkpoint."""
    loaded: list[str] = dataclasses.field(default_factory=list)
    """The names of the loaded weights."""
    rows_kept: dict[str, int] = dataclasses.field(default_factory=dict)
    """The number of copied rows of each weight that has a row map."""
    not_loaded: dict[str, str] = dataclasses.field(default_factory=dict)
    """The reason for each weight or optimizer that was skipped."""
    optimizer_state: list[str] = dataclasses.field(default_factory=list)
    """The names of the weights whose optimizer state was loaded."""


@dataclasses.dataclass
class WarmStart:
    """Loads weights by name and shape into a task at step 0. Learning rates are never loaded.

    Args:
        source: A run directory, or one of its step checkpoints.
        checkpoint: Selects the run's checkpoint, as in `RunFolder.reading`.
        optimizer: Whether to load the per-parameter optimizer state too.
        row_maps: Returns, by weight name, the source and target indices of the rows to copy, both
            of shape [N]. None instead of a pair skips that weight.
    """

    source: PathLike
    checkpoint: CheckpointChoice = None
    optimizer: bool = False
    row_maps: Callable[[], RowMaps] = dict
    report: WarmStartReport | None = dataclasses.field(default=None, init=False)
    """The result of the last `apply`."""

    def apply(self, task: Task) -> WarmStartReport:
        """Load the weights into `task`. Collective.

        Raises:
            UserError: If the checkpoint does not exist, or none of its weights matches the model.
        """
        run, choice = locate_run(self.source, self.checkpoint)
        target_state = task.state_dict()
        row_maps = self.row_maps()
        with run.open_checkpoint_on_all_ranks(choice) as checkpoint:
            report = WarmStartReport(checkpoint.step)
            self.report = report
            saved_weights = checkpoint.load_lazy("task", "model")
            _load_weights(saved_weights, target_state["model"], row_maps, report)
            if self.optimizer:
                saved_optimizers = checkpoint.load_lazy("task", "optimizers")
                _load_optimizers(saved_optimizers, target_state, row_maps, report)
        if not report.loaded:
            raise UserError(
                f"Cannot warm start: no weight in {self.source} matches the model: "
                f"{_format_skipped(report)}"
            )
        task.load_state_dict(target_state)
        self._log_report(report)
        return report

    def _log_report(self, report: WarmStartReport) -> None:
        message = (
            f"warm start from step {report.step} of {self.source}: "
            f"loaded {len(report.loaded)} weights"
        )
        if report.rows_kept:
            message += f", keeping {sum(report.rows_kept.values()):,} rows"
        if self.optimizer:
            message += f", and optimizer state for {len(report.optimizer_state)} of them"
        else:
            message += ", and no optimizer state"
        log_info(message)
        if report.not_loaded:
            log_warning(f"not loaded: {_format_skipped(report)}")


def _format_skipped(report: WarmStartReport) -> str:
    return ", ".join(f"{name} ({reason})" for name, reason in report.not_loaded.items())


def _try_load_tensor(source: StoredTensor, target: TensorLike, row_map: RowMap | None) -> bool:
    """Load `source` into the local shards of `target`. Return False for incompatible shapes."""
    if row_map is None:
        if source.shape != target.shape:
            return False
        load_tensors_into([(source, target)])
        return True
    if source.shape[1:] != target.shape[1:]:
        return False
    row_count = source.shape[0]
    is_prefix = row_count <= target.shape[0] and all(
        indices.equal(torch.arange(row_count)) for indices in row_map
    )
    if is_prefix:
        prefix_shards = {
            offsets: shard[: max(row_count - offsets[0], 0)]
            for offsets, shard in get_local_shards(target).items()
        }
        load_tensors_into([(source, Shards(source.shape, target.dtype, prefix_shards))])
    else:
        _load_remapped_rows(source, target, row_map)
    return True


def _load_remapped_rows(source: StoredTensor, target: TensorLike, row_map: RowMap) -> None:
    """Read one block at a time, so that no rank holds a full table."""
    shards = get_local_shards(target)
    if not shards:
        return
    all_source_rows, all_target_rows = row_map
    for first_row, block in source.iterate_blocks():
        is_in_block = (all_source_rows >= first_row) & (all_source_rows < first_row + len(block))
        source_rows = all_source_rows[is_in_block]
        target_rows = all_target_rows[is_in_block]
        for offsets, shard in shards.items():
            is_in_shard = (target_rows >= offsets[0]) & (target_rows < offsets[0] + len(shard))
            columns = block[(slice(None), *get_shard_slices(offsets, shard)[1:])]
            values = columns[source_rows[is_in_shard] - first_row]
            shard[target_rows[is_in_shard] - offsets[0]] = values.to(shard)


def _load_weights(
    saved_weights: StateDict, target_weights: StateDict, row_maps: RowMaps, report: WarmStartReport
) -> None:
    for name in saved_weights:
        if name not in target_weights:
            report.not_loaded[name] = "no longer in the model"
    for name, target in target_weights.items():
        if name not in saved_weights:
            report.not_loaded[name] = "new"
            continue
        source = saved_weights[name]
        row_map = row_maps.get(name)
        if name in row_maps and row_map is None:
            report.not_loaded[name] = "its vocabulary is incompatible"
        elif not (is_tensor(target) and isinstance(source, StoredTensor)):
            target_weights[name] = read_all_tensors(source)
        elif _try_load_tensor(source, target, row_map):
            report.loaded.append(name)
            if row_map:
                report.rows_kept[name] = len(row_map[0])
        else:
            report.not_loaded[name] = f"was {list(source.shape)}, is {list(target.shape)}"


def _load_optimizers(
    saved_optimizers: StateDict, target_state: StateDict, row_maps: RowMaps, report: WarmStartReport
) -> None:
    for optimizer_name, target_optimizer in target_state["optimizers"].items():
        saved_optimizer = saved_optimizers.get(optimizer_name, {})
        if any(saved_optimizer.get(key) != target_optimizer.get(key) for key in ("type", "rule")):
            report.not_loaded[f"optimizer {optimizer_name}"] = "of another kind"
            continue
        for name in target_optimizer["parameters"]:
            if name not in report.loaded or name not in saved_optimizer["state"]:
                continue
            parameter_state = target_optimizer["state"].setdefault(name, {})
            row_map = row_maps.get(name)
            for key, source in saved_optimizer["state"][name].items():
                if not isinstance(source, StoredTensor) or not source.shape:
                    parameter_state[key] = read_all_tensors(source)
                    continue
                if key not in parameter_state:  # most optimizers allocate state at their first step
                    row_count = (target_state["model"][name] if row_map else source).shape[0]
                    shape = (row_count, *source.shape[1:])
                    parameter_state[key] = torch.zeros(shape, dtype=source.dtype)
                _try_load_tensor(source, parameter_state[key], row_map)
            report.optimizer_state.append(name)
