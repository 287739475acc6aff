"""Measuring and releasing GPU memory."""

import contextlib
import gc
import math
from collections.abc import Iterator

import torch

from recloop.core.errors import RunError


def get_free_bytes(device: torch.device) -> float:
    """Return a GPU's free memory, including PyTorch's cache. Other devices have no limit."""
    if device.type != "cuda":
        return math.inf
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


@contextlib.contextmanager
def release_memory_on_exit() -> Iterator[None]:
    """Release cached GPU memory on exit, and convert an out-of-memory error to `RunError`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        cause = ". ".join(str(error).split(". ")[:2])
        raise RunError(f"{cause}. Try a smaller batch or model, or --device cpu") from error
    finally:
        if torch.cuda.is_initialized():
            gc.collect()  # optimizers and sharded modules contain reference cycles
            torch.cuda.empty_cache()
