"""The global RNG state of Python, NumPy and PyTorch."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from recloop.core.state_types import StateDict


def get_rng_state() -> StateDict:
    """Return the state of all global generators, including the current CUDA device's."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),  # noqa: NPY002
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_rng_state(state: StateDict) -> None:
    """Restore a state that `get_rng_state` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])  # noqa: NPY002
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


@contextlib.contextmanager
def isolate_rng(seed: int) -> Iterator[None]:
    """Seed all global generators with `seed`, and restore their previous state on exit."""
    previous_state = get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    try:
        yield
    finally:
        set_rng_state(previous_state)
