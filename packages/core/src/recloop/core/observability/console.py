"""User-facing messages, logged through the `recloop` logger."""

import logging
import sys

from tqdm.std import TqdmDefaultWriteLock, tqdm

logger = logging.getLogger("recloop")


class ProgressBar(tqdm):
    """A tqdm that takes only tqdm's thread lock.

    Creating its default multiprocessing lock fixes the process's start method. Under `forkserver`
    it also starts a resource tracker, which warns of a leaked semaphore after `os._exit` or a kill.
    """


ProgressBar.set_lock(TqdmDefaultWriteLock.th_lock)


def log_info(message: str, level: int = logging.INFO) -> None:
    """Log a message on rank 0, or print it to standard error if logging is not configured."""
    distributed = sys.modules.get("torch.distributed")  # not imported here: the scorer has no torch
    if distributed and distributed.is_initialized() and distributed.get_rank() > 0:
        return
    if logger.hasHandlers():
        logger.log(level, message)
    elif level >= logger.level:
        ProgressBar.write(message, file=sys.stderr)


def log_warning(message: str) -> None:
    log_info(f"warning: {message}", logging.WARNING)
