"""Process-wide settings for a job: environment variables and the multiprocessing start method."""

import contextlib
import multiprocessing
import os
import socket
import sys
from collections.abc import Iterator, Mapping


def get_loopback_environment() -> dict[str, str]:
    """Return the variables that bind Gloo and NCCL to the loopback interface."""
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


@contextlib.contextmanager
def set_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and restore their previous values on exit."""
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            del os.environ[name]
            if value is not None:
                os.environ[name] = value


@contextlib.contextmanager
def default_to_fork() -> Iterator[None]:
    """Use the `fork` start method on Linux, unless the process already has a start method.

    A child of `forkserver`, the default since Python 3.14, imports its Dataset's class by name. It
    cannot find one that cloudpickle sent by value, and it runs an unguarded script again.
    """
    if sys.platform != "linux" or multiprocessing.get_start_method(allow_none=True) is not None:
        yield
        return
    multiprocessing.set_start_method("fork")
    try:
        yield
    finally:
        multiprocessing.set_start_method(None, force=True)
