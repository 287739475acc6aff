"""glibc malloc settings that avoid page faults between micro-batches."""

import ctypes
import platform

import torch

MAX_RETAINED_BYTES = 32 << 20
# mallopt parameters from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def retain_freed_memory(device: torch.device) -> None:
    """Trim the heap once, then keep freed blocks for reuse for the rest of the process.

    By default, glibc returns each micro-batch's activations to the OS and faults them in again,
    which intermittently doubles the step time. Blocks above `MAX_RETAINED_BYTES` are still
    unmapped when freed. This does nothing unless `device` is the CPU.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, MAX_RETAINED_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # -1 disables trimming
