"""The choice of an embedding backend."""

from collections.abc import Sequence
from typing import Literal

import torch

from recloop.core.errors import UserError
from recloop.core.observability.console import log_info
from recloop.sparse.embeddings.backends.base import BackendName
from recloop.sparse.embeddings.backends.triton_backend import TritonBackend

KernelSetting = Literal["recloop", "fbgemm", "triton", "pytorch"]


def select_backend(
    kernels: KernelSetting, device: torch.device, embedding_dims: Sequence[int], *, sharded: bool
) -> BackendName:
    """Return the name of the backend that runs a model's tables.

    Args:
        kernels: The value of `sharding.kernels`.
        device: The device of the tables.
        embedding_dims: The embedding dimension of each feature.
        sharded: Whether TorchRec shards the tables over the current process group.

    Raises:
        UserError: If `kernels` is "triton" and the Triton kernels do not support the tables.
    """
    if sharded:
        return "sharded"
    if kernels == "pytorch":
        return "pytorch"
    if kernels != "triton" and device.type == "cpu":
        return "numba"
    unsupported_reason = TritonBackend.get_unsupported_reason(embedding_dims, device)
    if unsupported_reason is None:
        return "triton"
    if kernels == "triton":
        raise UserError(unsupported_reason)
    log_info(f"falling back to the PyTorch reference kernels: {unsupported_reason}")
    return "pytorch"
