"""Named tensors in `torch.distributed.checkpoint` (DCP) format, read with restricted unpickling."""

import contextlib
import dataclasses
import pickle
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import ReadItem, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from recloop.core import compat
from recloop.core.distributed.sharded_tensor import (
    Shards,
    TensorLike,
    copy_into,
    get_local_shards,
    is_sharded,
)
from recloop.core.errors import UserError
from recloop.core.state_types import StateDict

_METADATA_CLASS_NAMES = (
    "ChunkStorageMetadata",
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "TensorProperties",
    "TensorStorageMetadata",
)
_ALLOWED_GLOBALS = {
    *((Metadata.__module__, name) for name in _METADATA_CLASS_NAMES),
    *compat.PRIVATE_METADATA_GLOBALS,
    ("torch", "Size"),
}
_MIN_IN_PLACE_READ_BYTES = 1 << 20


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in _ALLOWED_GLOBALS:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed in checkpoint metadata")


class _PortableWriter(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Omit the directory's path, whose pickled class depends on the Python version."""


class _RestrictedReader(dcp.FileSystemReader):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        try:
            with (directory / ".metadata").open("rb") as file:
                self.metadata = _MetadataUnpickler(file).load()
        except pickle.UnpicklingError as error:
            raise UserError(f"Cannot load {directory}: {error}") from None
        for storage_info in self.metadata.storage_data.values():
            file_name = storage_info.relative_path
            if PurePosixPath(file_name).name != file_name:
                raise UserError(
                    f"Cannot load {directory}: its metadata refers to {file_name!r}, "
                    "which is outside the checkpoint directory."
                )
            storage_info.transform_descriptors = None  # they name classes to instantiate

    def read_metadata(self, *args: object, **kwargs: object) -> Metadata:
        return self.metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        remaining = [item for item in plan.items if not self._try_read_in_place(item, planner)]
        return super().read_data(dataclasses.replace(plan, items=remaining), planner)

    def _try_read_in_place(self, item: ReadItem, planner: dcp.LoadPlanner) -> bool:
        """Read a chunk directly into its target, if both have the same memory layout."""
        target = planner.resolve_tensor(item)
        storage_info = self.storage_data[item.storage_index]
        if not (
            target.is_cpu and target.is_contiguous() and target.nbytes >= _MIN_IN_PLACE_READ_BYTES
        ):
            return False
        with Path(self.path, storage_info.relative_path).open("rb") as file:
            archive = compat.open_file_slice(self, file, storage_info)
            saved = torch.load(archive, "meta", weights_only=True)
            data_offset = compat.get_storage_file_offset(saved)
            has_same_layout = (
                (saved.shape, saved.dtype) == (target.shape, target.dtype)
                and saved.is_contiguous()
                and not saved.storage_offset()
            )
            if data_offset is None or not has_same_layout:
                return False
            file.seek(storage_info.offset + data_offset)
            return file.readinto(target.view(-1).view(torch.uint8).numpy().data) == target.nbytes


@contextlib.contextmanager
def _unwrap_checkpoint_errors() -> Iterator[None]:
    """Raise the underlying error instead of DCP's `CheckpointException`."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled", UserWarning)
    try:
        yield
    except dcp.CheckpointException as wrapper:
        error = next(iter(wrapper.failures.values()))[0]
        # `torch.save` converts a failed write into a RuntimeError about archive offsets.
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        raise cause or error from None


class _ChunkedTensor:
    """Presents a rank's local shards as DCP chunks, which DCP can reshard."""

    def __init__(self, tensor: TensorLike) -> None:
        self._shape = torch.Size(tensor.shape)
        self._shards = get_local_shards(tensor)
        if self._shape.numel() == 0:  # DCP would omit a tensor that has no chunk
            self._shards = {(0,) * len(self._shape): torch.empty(self._shape, dtype=tensor.dtype)}

    def get_chunks(self) -> list[ChunkStorageMetadata]:
        return [
            ChunkStorageMetadata(torch.Size(offsets), shard.shape)
            for offsets, shard in self._shards.items()
        ]

    def get_shard(self, index: MetadataIndex) -> Tensor:
        assert index.offset is not None
        return self._shards[tuple(index.offset)]

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(shard.dtype), self._shape),
            )
            for chunk, shard in zip(self.get_chunks(), self._shards.values(), strict=True)
        ]


class _SavePlanner(dcp.DefaultSavePlanner):
    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].get_shard(index)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def set_up_planner(
        self, state_dict: StateDict, metadata: Metadata | None = None, *_: object, **__: object
    ) -> None:
        assert metadata is not None
        self.state_dict = state_dict
        self._entries = cast(dict[str, TensorStorageMetadata], metadata.state_dict_metadata)

    def create_local_plan(self) -> dcp.LoadPlan:
        items = []
        for name, tensor in self.state_dict.items():
            chunks = tensor.get_chunks()
            items += create_read_items_for_chunk_list(name, self._entries[name], chunks)
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].get_shard(index)


def write_tensors(
    directory: Path, tensors: Mapping[str, TensorLike], group: dist.ProcessGroup | None = None
) -> None:
    """Write `tensors` without flushing. With a `group`, each rank writes its shards to one file."""
    writer = _PortableWriter(directory, sync_files=False, per_thread_copy_ahead=0)
    chunked_tensors = {name: _ChunkedTensor(tensor) for name, tensor in tensors.items()}
    with _unwrap_checkpoint_errors():
        dcp.save(
            chunked_tensors,
            storage_writer=writer,
            planner=_SavePlanner(),
            process_group=group,
            no_dist=group is None,
        )


def _read_into(reader: _RestrictedReader, targets: Mapping[str, TensorLike]) -> None:
    chunked_tensors = {name: _ChunkedTensor(tensor) for name, tensor in targets.items()}
    with _unwrap_checkpoint_errors():
        dcp.load(chunked_tensors, storage_reader=reader, planner=_LoadPlanner(), no_dist=True)


def read_tensors(
    directory: Path, prefix: str, targets: Mapping[str, TensorLike]
) -> dict[str, TensorLike]:
    """Read the tensors whose names start with `prefix`.

    Args:
        directory: The checkpoint directory.
        prefix: Selects the tensors to read.
        targets: Tensors to fill in place if name, shape and dtype match. Others are allocated.

    Raises:
        UserError: If a sharded target has a different shape or dtype than the saved tensor.
    """
    reader = _RestrictedReader(directory)
    tensors: dict[str, TensorLike] = {}
    for name, entry in reader.metadata.state_dict_metadata.items():
        if not name.startswith(prefix):
            continue
        target = targets.get(name)
        dtype = entry.properties.dtype
        if target is not None and (target.shape, target.dtype) == (entry.size, dtype):
            tensors[name] = target
        elif target is not None and is_sharded(target):
            raise UserError(
                f"{name} in {directory} has shape {list(entry.size)} and dtype {dtype}, "
                f"expected shape {list(target.shape)} and dtype {target.dtype}."
            )
        else:
            tensors[name] = torch.empty(entry.size, dtype=dtype)
    _read_into(reader, tensors)
    return tensors


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A lazy reference to a saved tensor."""

    _reader: _RestrictedReader
    _name: str
    shape: torch.Size
    dtype: torch.dtype

    def iterate_blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Yield `(first_row, block)` for each saved range of rows, reading one at a time."""
        chunks = self._reader.metadata.state_dict_metadata[self._name].chunks
        first_rows = sorted({chunk.offsets[0] for chunk in chunks})
        for start, stop in zip(first_rows, [*first_rows[1:], self.shape[0]], strict=True):
            block = torch.empty(stop - start, *self.shape[1:], dtype=self.dtype)
            offsets = (start,) + (0,) * (block.dim() - 1)
            _read_into(self._reader, {self._name: Shards(self.shape, self.dtype, {offsets: block})})
            yield start, block

    def read(self) -> Tensor:
        """Read the full tensor into host memory."""
        full_tensor = torch.empty(self.shape, dtype=self.dtype)
        _read_into(self._reader, {self._name: full_tensor})
        return full_tensor


def open_stored_tensors(directory: Path) -> dict[str, StoredTensor]:
    """Read only the metadata, and return a lazy reference to each tensor."""
    reader = _RestrictedReader(directory)
    return {
        name: StoredTensor(reader, name, entry.size, entry.properties.dtype)
        for name, entry in reader.metadata.state_dict_metadata.items()
    }


def read_all_tensors[StateT](lazy_state: StateT) -> StateT:
    """Return nested state with each `StoredTensor` replaced by its full tensor."""
    return compat.pytree.tree_map_only(StoredTensor, StoredTensor.read, lazy_state)


def load_tensors_into(pairs: Iterable[tuple[StoredTensor | TensorLike, TensorLike]]) -> None:
    """Copy each `(source, target)` pair. Only the target's local shards are read from disk."""
    targets_by_reader: dict[_RestrictedReader, dict[str, TensorLike]] = {}
    for source, target in pairs:
        if isinstance(source, StoredTensor):
            targets_by_reader.setdefault(source._reader, {})[source._name] = target
        else:
            copy_into(target, source)
    for reader, targets in targets_by_reader.items():
        _read_into(reader, targets)
