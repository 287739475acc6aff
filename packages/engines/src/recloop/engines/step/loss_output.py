"""Validating the loss and the statistics that the user's loss function (`feeder`) returns."""

from collections.abc import Iterator, Mapping
from typing import Any, SupportsFloat

from torch import Tensor

from recloop.core.errors import UserError
from recloop.core.settings import flatten_settings

type LossOutput = Tensor | tuple[Tensor | None, Mapping[str, Any]] | None

_MAX_STATISTIC_COUNT = 1000  # a StepStatus must fit in a socket buffer
_RESERVED_STATISTICS = {"loss", "lr", "gradient_norm", "time_s", "step", "pieces", "loss_scale"}


def parse_loss_output(
    output: LossOutput,
) -> tuple[Tensor | None, Iterator[tuple[str, SupportsFloat]]]:
    """Return the loss, and a lazy iterator over the named statistics, including the loss.

    Raises:
        UserError: If the loss or a statistic is not a scalar, or a statistic's name is reserved.
    """
    loss, user_statistics = (
        output if isinstance(output, tuple) and len(output) == 2 else (output, {})
    )
    has_mapping = isinstance(user_statistics, Mapping)
    if not has_mapping or not (loss is None or (isinstance(loss, Tensor) and loss.numel() == 1)):
        actual = _describe_value(loss)
        if not has_mapping:
            actual += f" and {_describe_value(user_statistics)}"
        raise UserError(
            "feeder must return a scalar loss, a (loss, statistics dict) pair, or None; "
            f"got {actual}"
        )
    statistics = flatten_settings(user_statistics) if user_statistics else {}
    if len(statistics) > _MAX_STATISTIC_COUNT:
        raise UserError(
            f"feeder returned {len(statistics)} statistics; the maximum is {_MAX_STATISTIC_COUNT}"
        )
    if collisions := _RESERVED_STATISTICS.intersection(statistics):
        raise UserError(
            f"the statistic name {collisions.pop()!r} is reserved; use a name other than "
            f"{sorted(_RESERVED_STATISTICS)}"
        )
    if loss is not None:
        statistics = {"loss": loss, **statistics}
    return loss, ((name, _validate_scalar(name, value)) for name, value in statistics.items())


def _describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"


def _validate_scalar(name: str, value: SupportsFloat) -> SupportsFloat:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach()
    if isinstance(value, Tensor) or not hasattr(value, "__float__"):
        raise UserError(f"the statistic {name} must be a scalar, got {_describe_value(value)}")
    return value
