"""The private PyTorch and torchmetrics names that this package uses.

`tests/test_compat.py` checks each one, and `pyproject.toml` bounds both libraries' versions.
"""

from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

if TYPE_CHECKING:  # both libraries are slow to import
    from torch.distributed.checkpoint import FileSystemReader
    from torch.distributed.checkpoint.filesystem import _StorageInfo
    from torchmetrics import Metric

__all__ = [
    "PRIVATE_METADATA_GLOBALS",
    "compute_l1_norms",
    "get_compiled_source_module",
    "get_metric_state_names",
    "get_sampler_iterator",
    "get_sparse_values",
    "get_storage_file_offset",
    "open_file_slice",
    "pytree",
    "set_found_inf",
    "supports_found_inf",
]

PRIVATE_METADATA_GLOBALS = frozenset(
    {
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
        ("torch.serialization", "_get_layout"),
    }
)
"""The private `(module, name)` pairs that a checkpoint's `.metadata` pickle refers to."""


def compute_l1_norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Return each tensor's L1 norm, computed by multi-tensor kernels."""
    return torch._foreach_norm(tensors, 1)


def get_sparse_values(tensor: Tensor) -> Tensor:
    """Return a sparse COO tensor's values as a view that may be modified in place."""
    return tensor._values()


def get_compiled_source_module(module: nn.Module) -> nn.Module | None:
    """Return the module that `torch.compile` wrapped, or None if `module` is not compiled."""
    return getattr(module, "_orig_mod", None)


def supports_found_inf(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` is a fused PyTorch optimizer that reads `found_inf`."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def set_found_inf(optimizer: Optimizer, flag: Tensor) -> None:
    """Make `optimizer` skip its update while the scalar `flag` is 1, as `GradScaler` does."""
    optimizer.found_inf = flag  # type: ignore[attr-defined]


def get_sampler_iterator(loader_iterator: Iterator[object]) -> Iterator[object]:
    """Return a DataLoader iterator's index iterator, or the argument if it has none."""
    return getattr(loader_iterator, "_sampler_iter", loader_iterator)


def open_file_slice(
    reader: "FileSystemReader", file: IO[bytes], storage_info: "_StorageInfo"
) -> IO[bytes]:
    """Return a view of the byte range of `file` that holds one saved chunk."""
    return reader._slice_file(file, storage_info)


def get_storage_file_offset(meta_tensor: Tensor) -> int | None:
    """Return the archive offset of the data of a tensor that was loaded onto the meta device."""
    return getattr(meta_tensor.untyped_storage(), "_checkpoint_offset", None)


def get_metric_state_names(metric: "Metric") -> list[str]:
    """Return the attribute names that `metric` registered with `add_state`."""
    return list(metric._defaults)
