"""Device selection."""

from typing import Literal

import torch
import torch.distributed as dist

from recloop.core.errors import UserError

DeviceName = Literal["auto", "cpu", "cuda"]


def choose_device(name: str, workers: int = 1) -> torch.device:
    """Return the CPU or this rank's current CUDA device.

    Args:
        name: `cpu`, `cuda` or `auto`. `auto` selects CUDA if this machine has a GPU per worker
            and the process group, if there is one, has an NCCL backend.
        workers: The number of workers on this machine.

    Raises:
        UserError: If `name` is invalid, or is `cuda` while CUDA is unavailable.
    """
    if name not in ("auto", "cpu", "cuda"):
        raise UserError(f"Invalid device={name!r}: expected 'auto', 'cpu' or 'cuda'.")
    if name == "cpu":
        return torch.device("cpu")
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("Cannot use device='cuda': PyTorch finds no usable GPU.")
    is_gloo_only = dist.is_initialized() and "nccl" not in dist.get_backend_config()
    has_enough_gpus = torch.cuda.is_available() and torch.cuda.device_count() >= workers
    use_cuda = name == "cuda" or (has_enough_gpus and not is_gloo_only)
    return torch.device("cuda" if use_cuda else "cpu")
