"""TorchRec's staged train pipeline: host-to-device copy, input distribution, then the step."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, Protocol, Self, cast

import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed.train_pipeline import SparseDataDistUtil, StagedTrainPipeline

from recloop.core.errors import UserError
from recloop.sparse.batch.ranking_batch import Batch
from recloop.sparse.sharded import compatibility
from recloop.sparse.sharded.compatibility import PipelineStage
from recloop.sparse.sharded.tables import KeyedBags, ShardedTables
from recloop.sparse.sharded.warning_filters import suppress_torchrec_logs

type LoaderState = Mapping[str, object]


class _ResumableLoader(Protocol):
    def load_state_dict(self, state: LoaderState, /) -> None: ...


@dataclasses.dataclass
class _PipelineItem:
    batch: Batch
    bags: KeyedBags
    loader_state: LoaderState | None
    """The state of the loader immediately after it produced `batch`."""

    @property
    def features(self) -> KeyedJaggedTensor:
        """The pipeline reads from an item the attribute that the model reads from its input."""
        return self.bags.features

    def record_stream(self, stream: torch.Stream) -> None:
        if self.batch.labels.is_cuda:
            for tensor in (self.bags.features, *self.batch.get_tensors().values()):
                tensor.record_stream(stream)


class StagedBatches:
    """A loader that overlaps the copy and input distribution of later batches with the step.

    Each batch must be looked up exactly once, in order. On CUDA each stage has its own stream; on
    the CPU the stages run sequentially. `state_dict()` excludes the prefetched batches. Use it as
    a context manager, which detaches the pipeline from the tables.

    Args:
        loader: The training batches. `set_epoch`, `state_dict`, `load_state_dict` and `len` are
            delegated to it.
        tables: The tables that look up the batches.
    """

    def __init__(self, loader: Iterable[Batch], tables: ShardedTables) -> None:
        self._loader = loader
        self._tables = tables
        self.suits_any_worker_count = getattr(loader, "suits_any_worker_count", False)
        self._consumed_state: LoaderState | None = None
        self._input_dist: SparseDataDistUtil | None = None

    def __len__(self) -> int:
        return len(cast(Sized, self._loader))

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(epoch)

    def state_dict(self) -> LoaderState | None:
        return self._consumed_state

    def load_state_dict(self, state: LoaderState) -> None:
        cast(_ResumableLoader, self._loader).load_state_dict(state)

    def __iter__(self) -> Iterator[Batch]:
        self._detach_pipeline(drain=True)
        batches = iter(self._loader)
        self._consumed_state = self._get_loader_state()
        return self._run_pipeline(map(self._create_item, batches))

    def _get_loader_state(self) -> LoaderState | None:
        return self._loader.state_dict() if hasattr(self._loader, "state_dict") else None

    def _create_item(self, batch: Batch) -> _PipelineItem:
        bags = self._tables.to_keyed_bags(batch.bags, batch.total)
        return _PipelineItem(batch, bags, self._get_loader_state())

    def _copy_to_device(self, item: _PipelineItem) -> _PipelineItem:
        device = self._tables.device
        if device.type == "cuda":
            item.bags.features = item.bags.features.pin_memory().to(device, non_blocking=True)
            device_tensors: dict[str, Any] = {
                name: tensor.pin_memory().to(device, non_blocking=True)
                for name, tensor in item.batch.get_tensors().items()
            }
            item.batch = dataclasses.replace(item.batch, **device_tensors)
        return item

    def _create_pipeline(self) -> StagedTrainPipeline:
        device = self._tables.device
        stream_class = torch.cuda.Stream if device.type == "cuda" else torch.Stream
        input_dist = SparseDataDistUtil(self._tables.parallel_module, stream_class(device=device))
        self._input_dist = input_dist
        stages = [
            PipelineStage("copy", self._copy_to_device, stream_class(device=device)),
            input_dist.start_sparse_data_dist_stage(),
        ]
        if device.type == "cuda":
            return StagedTrainPipeline(stages)
        pipeline = StagedTrainPipeline(stages, compute_stream=stream_class(device=device))
        compatibility.disable_streams(pipeline, input_dist)
        return pipeline

    def _run_pipeline(self, items: Iterator[_PipelineItem]) -> Iterator[Batch]:
        with suppress_torchrec_logs():
            pipeline = self._create_pipeline()
            item = pipeline.progress(items)
        while item is not None:
            self._consumed_state = item.loader_state
            item.bags.is_in_pipeline = True
            yield dataclasses.replace(item.batch, bags=item.bags)
            if item.bags.is_in_pipeline:
                raise UserError(
                    "each pipelined batch must be looked up before the next one is requested"
                )
            item = pipeline.progress(items)
        self._detach_pipeline(drain=True)

    def _detach_pipeline(self, *, drain: bool) -> None:
        input_dist = self._input_dist
        if input_dist is None:
            return
        self._input_dist = None
        if drain and input_dist.initialized:
            compatibility.drain_input_dist(input_dist)
        input_dist.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # After an error, draining could wait forever for a rank that has failed.
        self._detach_pipeline(drain=error_type is None)
