"""The workloads in stock TorchRec and eager PyTorch, with the interface of `RecloopStep`."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from recloop.bench.suites.sparse.recloop_step import (
    CPU,
    EPS,
    get_adagrad_sums,
    get_autocast_context,
)
from recloop.bench.suites.sparse.torch_models import MODELS
from recloop.bench.suites.sparse.workloads import NUMBER_INPUTS, RawBatch, Workload
from recloop.core import workers
from recloop.core.launchers.dispatch import group_of_one
from recloop.sparse.training.ranking_task import create_fused_optimizer

if TYPE_CHECKING:
    from torchrec.datasets.utils import Batch as TorchRecBatch

_TorchRecOutput = tuple[Tensor, tuple[Tensor, Tensor, Tensor]]

_SPARSE_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adagrad": functools.partial(torch.optim.Adagrad, eps=EPS),
    "adam": torch.optim.SparseAdam,
}


def _create_dense_optimizer(workload: Workload, weights: Sequence[Tensor]) -> torch.optim.Optimizer:
    name = workload.dense_optimizer
    options = {"lr": workload.learning_rate, "weight_decay": 0}
    if name != "sgd":
        options["eps"] = EPS
    return create_fused_optimizer(name, weights, **options)


def is_supported_by_torchrec(workload: Workload) -> bool:
    """TorchRec's DeepFM has a different architecture, and FBGEMM has no CPU Adam."""
    return workload.model in ("dlrm", "dcnv2") and workload.table_optimizer != "adam"


@contextlib.contextmanager
def set_up_torchrec() -> Iterator[None]:
    """Ensure that a process group exists, and suppress the TorchRec planner's warnings."""
    from recloop.sparse.sharded.warning_filters import suppress_torchrec_logs

    with group_of_one(), suppress_torchrec_logs():
        yield


class StockTorchRec:
    """TorchRec's documented setup: sharded tables, with FBGEMM's update fused into backward.

    Several workers use TorchRec's planner and DDP. `losses` uses `TrainPipelineSparseDist`.
    """

    def __init__(self, workload: Workload, device: torch.device = CPU) -> None:
        import torchrec
        from fbgemm_gpu.split_embedding_configs import EmbOptimType
        from torchrec.datasets.utils import Batch as TorchRecBatch
        from torchrec.distributed import DistributedModelParallel
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
        from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain
        from torchrec.optim.optimizers import in_backward_optimizer_filter

        class TableWiseSharder(EmbeddingBagCollectionSharder):
            def sharding_types(self, compute_device_type: str) -> list[str]:
                return ["table_wise"]

        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device())
        self._workload = workload
        self._device = device
        self._keys = [f"c{index}" for index in range(len(workload.rows))]
        configs = [
            torchrec.EmbeddingBagConfig(
                num_embeddings, workload.width, name=key, feature_names=[key]
            )
            for key, num_embeddings in zip(self._keys, workload.rows, strict=True)
        ]
        tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        layer_sizes = [*workload.bottom, workload.width], [*workload.top, 1]
        crosses = workload.cross_layers, workload.rank
        self._dlrm = (
            DLRM_DCN(tables, NUMBER_INPUTS, *layer_sizes, *crosses, device)
            if workload.cross_layers
            else DLRM(tables, NUMBER_INPUTS, *layer_sizes, device)
        )
        self._dlrm.inter_arch.to(device)
        optimizer_type = EmbOptimType[f"EXACT_{workload.table_optimizer.upper()}"]
        fused_params = {"optimizer": optimizer_type, "learning_rate": workload.learning_rate}
        is_distributed = workers.get_world_size() > 1
        self._model = DistributedModelParallel(
            DLRMTrain(self._dlrm),
            device=device,
            sharders=[
                EmbeddingBagCollectionSharder(fused_params)
                if is_distributed
                else TableWiseSharder(fused_params)
            ],
            init_data_parallel=is_distributed,
        )
        # The planner may replicate small tables, which the dense optimizer then trains.
        dense = [
            parameter
            for _, parameter in in_backward_optimizer_filter(self._model.named_parameters())
        ]
        self.optimizer = _create_dense_optimizer(workload, dense)
        self._batch_class = TorchRecBatch
        self._jagged_tensor_class = torchrec.KeyedJaggedTensor

    def weights(self) -> list[Tensor]:
        """With several workers, the tables are `ShardedTensor`s."""
        state = self._model.state_dict()
        prefix = "model.sparse_arch.embedding_bag_collection.embedding_bags"
        tables = [state[f"{prefix}.{key}.weight"] for key in self._keys]
        if workers.get_world_size() == 1:
            tables = [table.local_tensor() for table in tables]
        crosses = [
            self._dlrm.get_parameter(f"inter_arch.crossnet.{name}.{layer}")
            for layer in range(self._workload.cross_layers)
            for name in ("V_kernels", "W_kernels", "bias")
        ]
        bottom, top = self._dlrm.dense_arch.parameters(), self._dlrm.over_arch.parameters()
        return [*tables, *bottom, *crosses, *top]

    def get_accumulators(self) -> list[Tensor]:
        states = self._model.fused_optimizer.state.values()
        tables = [value.local_tensor() for state in states for value in state.values()]
        return [*tables, *get_adagrad_sums(self.optimizer)]

    def forward(self, batch: RawBatch) -> _TorchRecOutput:
        """Return the loss, and the detached loss, logits and labels."""
        return self._model(self._convert_batch(batch).to(self._device))

    def step(self, batch: RawBatch) -> Tensor:
        self.optimizer.zero_grad()
        with get_autocast_context(self._workload, self._device):
            loss, _ = self.forward(batch)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def _convert_batch(self, batch: RawBatch) -> "TorchRecBatch":
        # Without `length_per_key`, KeyedJaggedTensor would synchronize with the GPU to compute it.
        id_counts = [size * len(batch.labels) for size in self._workload.bag_sizes]
        cached_fields = {"length_per_key": id_counts} if self._device.type == "cuda" else {}
        ids = self._jagged_tensor_class(
            self._keys, batch.ids, lengths=batch.lengths, **cached_fields
        )
        return self._batch_class(batch.numbers, ids, batch.labels)

    def pack_batch(self, batch: RawBatch) -> RawBatch:
        """Several workers get pinned batches, as recloop's do: the pipeline overlaps the copies."""
        return batch.to(self._device) if workers.get_world_size() == 1 else batch.pin_memory()

    def train_on_batches(self, batches: Iterable[RawBatch]) -> Iterator[Tensor]:
        from torchrec.distributed import TrainPipelineSparseDist

        def run_forward(batch: "TorchRecBatch") -> _TorchRecOutput:
            with get_autocast_context(self._workload, self._device):
                return self._model(batch)

        pipeline = TrainPipelineSparseDist(
            self._model, self.optimizer, self._device, custom_model_fwd=run_forward
        )
        batch_iterator = map(self._convert_batch, batches)
        with contextlib.suppress(StopIteration):
            while True:
                yield pipeline.progress(batch_iterator)[0]


class EagerModel(nn.Module):
    """All tables in one `nn.EmbeddingBag` with sparse gradients."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        weight = torch.empty(sum(workload.rows), workload.width)
        self.tables = nn.EmbeddingBag.from_pretrained(weight, False, mode="sum", sparse=True)
        self.dense = MODELS[workload.model](workload)
        self._feature_count = len(workload.rows)

    def forward(self, dense_features: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        pooled = self.tables(indices, offsets).unflatten(0, (self._feature_count, -1))
        return self.dense(dense_features, pooled.transpose(0, 1)).squeeze(1)


class EagerPyTorch:
    """Eager PyTorch with sparse gradients for the tables."""

    def __init__(self, workload: Workload, device: torch.device = CPU) -> None:
        self._workload = workload
        self._device = device
        self._learning_rate = workload.learning_rate
        with device:
            self._table_offsets = torch.tensor([0, *itertools.accumulate(workload.rows[:-1])])
            self.model = EagerModel(workload)
            self._table_accumulator = torch.zeros(sum(workload.rows))
        self._tables = self.model.tables
        self._dense_parameters = list(self.model.dense.parameters())
        self.optimizer = _create_dense_optimizer(workload, self._dense_parameters)
        self._sparse_optimizer = None  # PyTorch has no row-wise Adagrad
        if optimizer_class := _SPARSE_OPTIMIZERS.get(workload.table_optimizer):
            self._sparse_optimizer = optimizer_class([self._tables.weight], lr=self._learning_rate)

    def weights(self) -> list[Tensor]:
        return [
            *self._tables.weight.detach().split(list(self._workload.rows)),
            *self._dense_parameters,
        ]

    def get_accumulators(self) -> list[Tensor]:
        return [self._table_accumulator, *get_adagrad_sums(self.optimizer)]

    def build_inputs(self, batch: RawBatch) -> tuple[Tensor, Tensor, Tensor]:
        lengths = batch.lengths
        id_counts = lengths.view(len(self._table_offsets), -1).sum(1)
        indices = batch.ids + self._table_offsets.repeat_interleave(
            id_counts, output_size=len(batch.ids)
        )
        return batch.numbers, indices, lengths.cumsum(0) - lengths

    def pack_batch(self, batch: RawBatch) -> RawBatch:
        return batch.to(self._device)

    def step(self, batch: RawBatch) -> Tensor:
        batch = batch.to(self._device)
        with get_autocast_context(self._workload, self._device):
            logits = self.model(*self.build_inputs(batch))
            loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels.float())
        self.model.zero_grad()
        loss.backward()
        self.optimizer.step()
        if self._sparse_optimizer:
            self._sparse_optimizer.step()
        else:
            self._apply_rowwise_adagrad()
        return loss.detach()

    def train_on_batches(self, batches: Iterable[RawBatch]) -> Iterator[Tensor]:
        return map(self.step, batches)

    @torch.no_grad()
    def _apply_rowwise_adagrad(self) -> None:
        weight = self._tables.weight
        assert weight.grad is not None
        merged = weight.grad.coalesce()
        indices, grad = merged.indices()[0], merged.values()
        self._table_accumulator.index_add_(0, indices, grad.square().mean(dim=1))
        grad /= self._table_accumulator[indices].sqrt_().add_(EPS)[:, None]
        weight.index_add_(0, indices, grad, alpha=-self._learning_rate)
