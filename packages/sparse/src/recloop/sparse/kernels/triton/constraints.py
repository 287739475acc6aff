"""The devices and table shapes that the Triton kernels support."""

import importlib.util
from collections.abc import Sequence

import torch

from recloop.core.errors import UserError

MAX_IDS_PER_BATCH = 2**30  # positions are int32
MAX_EMBEDDING_DIM = 1024  # a program holds 16 rows in registers
MIN_COMPUTE_CAPABILITY = (8, 0)  # bf16 and TF32 tensor cores


def validate_id_count(id_count: int) -> None:
    if id_count > MAX_IDS_PER_BATCH:
        raise UserError(
            f"the Triton kernels support up to {MAX_IDS_PER_BATCH:,} ids or bags in a batch, "
            f"got {id_count:,}; lower batch_size"
        )


def get_unsupported_reason(embedding_dims: Sequence[int], device: torch.device) -> str | None:
    """Return why the kernels cannot run these tables on `device`, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "the Triton kernels need the package triton, which is not installed"
    if max(embedding_dims, default=0) > MAX_EMBEDDING_DIM:
        return (
            f"the Triton kernels support embedding dimensions up to {MAX_EMBEDDING_DIM}, "
            f"got {max(embedding_dims)}"
        )
    if device.type == "cpu":
        import triton

        if not triton.knobs.runtime.interpret:
            return "the Triton kernels need device cuda, or TRITON_INTERPRET=1 on the CPU"
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        if capability < MIN_COMPUTE_CAPABILITY:
            return "the Triton kernels need compute capability {}.{} or later, got {}.{}".format(
                *MIN_COMPUTE_CAPABILITY, *capability
            )
    return None
