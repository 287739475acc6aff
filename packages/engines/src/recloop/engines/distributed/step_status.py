"""The status that ranks exchange in a step, so that none enters a collective that a peer skips."""

import contextlib
import enum
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from recloop.engines.distributed.status_transport import StatusTransport


class StatusKind(enum.Enum):
    """What a rank did. The values appear in error messages."""

    TRAINING_LOSS = "returned a loss"
    FROZEN_LOSS = "returned a loss for a frozen engine"
    SKIPPED = "skipped"
    ZERO3_FORWARD = "called a ZeRO 3 model"
    OUT_OF_MEMORY = "ran out of memory"
    FAILED = "failed"


FAILURE_KINDS = (StatusKind.FAILED, StatusKind.OUT_OF_MEMORY)


class StepStatus(NamedTuple):
    kind: StatusKind
    detail: str = ""
    """The path of the called module, or the error message."""
    batch_size: int = 0
    """The size of the rank's local batch."""
    statistic_sums: dict[str, tuple[float, int]] = {}  # noqa: RUF012
    """The sum over examples and the example count, for the loss and each statistic."""
    can_continue: bool = False
    """The rank has more micro-batches or, after running out of memory, can split them further."""


class PeerStatusMismatch(BaseException):
    """Aborts the user's loss function. `except Exception` in that function does not catch it."""

    def __init__(self, statuses: list[StepStatus]) -> None:
        self.statuses = statuses


class Zero3ForwardGuard:
    """Checks that all ranks call the same ZeRO 3 module, before it all-gathers its parameters."""

    def __init__(self, transport: StatusTransport) -> None:
        self._transport = transport
        self._call_depth = 0
        self._is_enabled = False

    def register_hooks(
        self, engine_name: str, model: nn.Module, exit_stack: contextlib.ExitStack
    ) -> None:
        for path, module in model.named_modules(prefix=engine_name):
            status = StepStatus(StatusKind.ZERO3_FORWARD, path)
            pre_hook = module.register_forward_pre_hook(
                lambda *_, status=status: self._before_forward(status), prepend=True
            )
            exit_stack.callback(pre_hook.remove)
            post_hook = module.register_forward_hook(self._after_forward, always_call=True)
            exit_stack.callback(post_hook.remove)

    @contextlib.contextmanager
    def enable_checks(self) -> Iterator[None]:
        self._call_depth = 0
        self._is_enabled = True
        try:
            yield
        finally:
            self._is_enabled = False

    def _before_forward(self, status: StepStatus) -> None:
        self._call_depth += 1
        if self._is_enabled and self._call_depth == 1:
            statuses = self._transport.all_gather(status)
            if any(peer_status != status for peer_status in statuses):
                raise PeerStatusMismatch(statuses)

    def _after_forward(self, *_: object) -> None:
        self._call_depth -= 1
