"""Interpreter shutdown for the processes that recbench owns."""

import gc
import sys

_FIRST_NANOBIND_TRITON = (3, 9)


def skip_final_collection() -> None:
    """Excludes all current objects from garbage collection at exit, where that is silent.

    nanobind reports every type and function that is still alive at exit as a leak. If Triton has
    loaded nanobind bindings, this undoes any earlier `gc.freeze()` instead.
    """
    version = getattr(sys.modules.get("triton"), "__version__", "0.0")
    if tuple(map(int, version.split(".")[:2])) >= _FIRST_NANOBIND_TRITON:
        gc.unfreeze()
    else:
        gc.freeze()
