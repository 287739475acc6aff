"""User-facing errors and their exit codes. This module does not require recloop-core."""

import sys

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_SIGNAL_BASE = 128


class UsageError(ValueError):
    """An invalid flag, argument or input file. Commands exit with code 2."""


def get_exit_code(error: BaseException) -> int | None:
    """Return the exit code for `error`, or None if it is unexpected and needs a traceback."""
    # A recloop-core error can exist only if its module is already imported.
    if core_errors := sys.modules.get("recloop.core.errors"):
        if isinstance(error, core_errors.StoppedBySignal):
            return EXIT_SIGNAL_BASE + error.signal_number
        if isinstance(error, core_errors.UserError):
            return EXIT_USAGE
        if isinstance(error, core_errors.RunError):
            return EXIT_FAILURE
    if isinstance(error, UsageError):
        return EXIT_USAGE
    if isinstance(error, OSError):
        return EXIT_FAILURE
    return None
