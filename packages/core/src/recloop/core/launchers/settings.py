"""Settings for the number and placement of workers."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from recloop.core.device.selection import DeviceName
from recloop.core.settings import Settings


class RaySettings(Settings):
    """Options of the Ray launcher."""

    address: str | None = None
    """Address of an existing cluster. Defaults to the process's current Ray connection, or else a
    private local instance."""
    restarts: NonNegativeInt = 3
    """Maximum number of restarts after a worker dies or raises an unexpected error."""
    nodes: tuple[str, ...] = ()
    """Ray node ID for each worker. By default, Ray selects the nodes."""


class LaunchSettings(Settings):
    """The number of workers, their devices and their launcher."""

    workers: PositiveInt | None = None
    """Number of worker processes (the world size). Defaults to 1, or to that of `torchrun`."""
    threads_per_worker: PositiveInt | None = None
    """Intra-op threads per worker. Defaults to this process's thread count divided by `workers`."""
    launcher: Literal["local", "ray"] = "local"
    """`local` starts subprocesses on this machine, and `ray` uses Ray Train."""
    ray: RaySettings = RaySettings()
    """Options of the Ray launcher."""
    device: DeviceName = "auto"
    """`cpu`, `cuda`, or `auto`, which selects CUDA if there is a GPU for each worker."""
