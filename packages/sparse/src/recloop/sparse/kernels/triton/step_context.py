"""The state of the Triton training step in progress, which layers and tables dispatch on."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

_active_step: contextvars.ContextVar["StepContext | None"] = contextvars.ContextVar(
    "active_step", default=None
)


class SideStream(enum.Enum):
    """Work that is off the critical path of a step. In a CUDA graph, each becomes a branch."""

    ID_SORT = enum.auto()
    DENSE_UPDATE = enum.auto()


@functools.cache
def _get_stream(device: torch.device, name: SideStream) -> torch.cuda.Stream:
    """Cached, since the allocator keeps separate memory for each stream."""
    return torch.cuda.Stream(device)


@dataclasses.dataclass
class StepContext:
    device: torch.device
    compute_dtype: torch.dtype
    """The type of activations and of the operands of matrix products."""
    pooled_dtype: torch.dtype
    input_precision: str
    """How `tl.dot` multiplies float32 operands."""
    overlaps_loss: bool
    """Whether the loss value is first read after the backward pass."""
    _forked: set[torch.cuda.Stream] = dataclasses.field(default_factory=set)
    _retained: list[Tensor | None] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        token = _active_step.set(self)
        try:
            yield
        finally:
            _active_step.reset(token)
            self.join_streams()

    @contextlib.contextmanager
    def fork_stream(self, name: SideStream, *inputs: Tensor | None) -> Iterator[None]:
        """Run the block concurrently with later work. Its results are valid after `join_streams`.

        Args:
            inputs: The tensors that the block reads. They are retained until the join, since the
                allocator would otherwise reuse their memory on the main stream.
        """
        self._retained += inputs
        if self.device.type != "cuda":
            yield
            return
        stream = _get_stream(self.device, name)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        self._forked.add(stream)
        with torch.cuda.stream(stream):
            yield

    def join_streams(self) -> None:
        while self._forked:
            torch.cuda.current_stream(self.device).wait_stream(self._forked.pop())
        self._retained.clear()


def get_active_step() -> StepContext | None:
    """Return None outside a Triton training step, and so for any model of the user's."""
    return None if torch.compiler.is_compiling() else _active_step.get()


def fork_active_step(
    name: SideStream, *inputs: Tensor | None
) -> contextlib.AbstractContextManager[None]:
    """Return `fork_stream` of the active step. Without one, the block runs in order."""
    step = get_active_step()
    return contextlib.nullcontext() if step is None else step.fork_stream(name, *inputs)
