"""Filters for the TorchRec warnings on which a user cannot act."""

import contextlib
import logging
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def suppress_torchrec_logs() -> Iterator[None]:
    """Suppress Python warnings, and log records up to level WARNING."""
    previous_disable_level = logging.root.manager.disable
    previous_handlers = list(logging.root.handlers)
    logging.disable(max(previous_disable_level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_disable_level)
        # TorchRec calls `logging.info`, which installs a root handler.
        logging.root.handlers[:] = previous_handlers


def ignore_torchrec_deprecations() -> None:
    """Ignore the deprecation warnings of PyTorch functions that TorchRec calls in every step."""
    for message in (
        r"`torch\.distributed\.(reduce_scatter_tensor|all_gather_into_tensor)` is deprecated",
        "Please use DTensor instead",
    ):
        warnings.filterwarnings("ignore", message, FutureWarning)
