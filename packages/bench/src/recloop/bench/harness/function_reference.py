"""A reference to a function that only the job's process imports."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path

from recloop.bench.errors import UsageError


def _import_function(reference: str) -> Callable[[], object]:
    location, _, attribute = reference.rpartition(":")
    if not (location and attribute):
        raise UsageError(f"a function must be MODULE:NAME or FILE.py:NAME, got {reference!r}")
    directory = Path()
    module_name = location
    if location.endswith(".py"):
        path = Path(location)
        directory = path.parent
        module_name = path.stem
        if not path.is_file():
            raise UsageError(f"{location} does not exist")
        if module_name in sys.modules:
            raise UsageError(f"{location} conflicts with the module {module_name}; rename the file")
    sys.path.insert(0, str(directory.resolve()))
    try:
        function = getattr(importlib.import_module(module_name), attribute, None)
    except ModuleNotFoundError as error:
        raise UsageError(f"cannot import {location}: {error}") from None
    if not callable(function):
        raise UsageError(f"{location} has no function {attribute}")
    return function


class FunctionReference:
    """Unpickles as the function `MODULE:NAME` or `FILE.py:NAME`, so its imports are not timed."""

    def __init__(self, reference: str) -> None:
        self._reference = reference

    def __reduce__(self) -> tuple[Callable[[str], object], tuple[str]]:
        return _import_function, (self._reference,)

    def __call__(self) -> object:
        return _import_function(self._reference)()
