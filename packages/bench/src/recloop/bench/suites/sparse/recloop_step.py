"""A workload's model in recloop.

As in the baselines, `step` trains on a batch and returns the loss, and `weights` returns the tables
and then the dense parameters in a common order, so that all candidates can be initialized equally.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from recloop.bench.suites.sparse.workloads import NUMBER_INPUTS, RawBatch, Workload
from recloop.core import workers
from recloop.sparse import Bags, Batch, ClickModel, ClickTask, Table, TaskSettings, staged
from recloop.sparse.batch.packed_batch import PackedBatch
from recloop.sparse.embeddings.sharding_settings import ShardingSettings
from recloop.sparse.models.ranking_model import Placement

EPS = 1e-8  # FBGEMM's default
CPU = torch.device("cpu")
INIT_SCALE = 0.05


def get_adagrad_sums(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [state["sum"] for state in optimizer.state.values()]


def get_autocast_context(
    workload: Workload, device: torch.device
) -> contextlib.AbstractContextManager[object]:
    if workload.bf16:
        return torch.autocast(device.type, torch.bfloat16)
    return contextlib.nullcontext()


def _build_task_settings(workload: Workload, precision: str, init_scale: float) -> TaskSettings:
    model = {"name": workload.model, "top": workload.top, "activation": "relu"}
    cross_sizes = {"cross_layers": workload.cross_layers or None, "rank": workload.rank or None}
    bottom = {"bottom": workload.bottom} if workload.model in ("dlrm", "dcnv2") else {}
    optimizer_options = {"lr": workload.learning_rate, "eps": EPS}
    tables = {"width": workload.width, "optimizer": workload.table_optimizer}
    return TaskSettings.load(
        {
            "model": model | cross_sizes | bottom,
            "embeddings": tables | optimizer_options | {"init_scale": init_scale},
            "optimizer": {"name": workload.dense_optimizer, "weight_decay": 0, **optimizer_options},
            "update": {"precision": "bf16" if workload.bf16 else precision},
        }
    )


class RecloopStep:
    """The task that `recbench train` runs."""

    def __init__(
        self,
        workload: Workload,
        device: torch.device = CPU,
        kernels: str = "recloop",
        precision: str = "fp32",
        init_scale: float = INIT_SCALE,
    ) -> None:
        settings = _build_task_settings(workload, precision, init_scale)
        sharding = ShardingSettings.load({"kernels": kernels})
        tables = [
            Table(f"c{index}", num_embeddings, workload.width)
            for index, num_embeddings in enumerate(workload.rows)
        ]
        sharded = sharding.is_sharded()
        placement = Placement(device, sharded, sharding, workload.batch_size, workload.bag_sizes)
        model = ClickModel(NUMBER_INPUTS, tables, settings, placement)
        for layer in range(workload.cross_layers):  # TorchRec's down-projections have no bias
            bias = model.get_parameter(f"dense.crosses.{layer}.layers.0.bias")
            bias.requires_grad_(False).zero_()
        self.task = ClickTask(model, settings)
        self.optimizer = self.task.updater.optimizers["dense"]

    def weights(self) -> list[Any]:
        """With sharding, the tables are `Shards` instead of tensors."""
        model = self.task.model
        assert model.tables is not None
        dense = [weight for weight in model.dense.parameters() if weight.requires_grad]
        return [*model.tables.weights().values(), *dense]

    def get_accumulators(self) -> list[Tensor]:
        assert self.task.table_optimizer is not None
        return [
            *self.task.table_optimizer.get_moments()["sum"].values(),
            *get_adagrad_sums(self.optimizer),
        ]

    def step(self, batch: RawBatch) -> Tensor:
        return self.task.train_step(self.convert_batch(batch)).loss

    def convert_batch(self, batch: RawBatch) -> Batch:
        bags = Bags.from_lengths(batch.ids, batch.lengths)
        global_batch_size = len(batch.labels) * workers.get_world_size()
        return Batch(batch.numbers, bags, batch.labels.float(), total=global_batch_size)

    def pack_batch(self, batch: RawBatch) -> Batch | PackedBatch:
        """Return a device-resident batch, or a pinned one if the backend has no graph."""
        on_gpu = self.task.updater.device.type == "cuda"
        return self.task.pack_batch(self.convert_batch(batch.pin_memory() if on_gpu else batch))

    def train_on_batches(
        self, batches: Iterable[RawBatch | Batch | PackedBatch]
    ) -> Iterator[Tensor]:
        """Train one step per batch and yield its loss. Sharded tables use the train pipeline."""
        converted = (
            self.convert_batch(batch) if isinstance(batch, RawBatch) else batch for batch in batches
        )
        with staged(converted, self.task.model) as data:
            for batch in data:
                yield self.task.train_step(batch).loss
        self.task.check()


@torch.no_grad()
def copy_weights(source: Sequence[Tensor], target: Sequence[Tensor]) -> None:
    for source_tensor, target_tensor in zip(source, target, strict=True):
        target_tensor.copy_(source_tensor)
