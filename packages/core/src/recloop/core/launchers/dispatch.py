"""Selection of the launcher that runs a function on every worker."""

import atexit
import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from recloop.core import workers
from recloop.core.device.memory import release_memory_on_exit
from recloop.core.device.selection import choose_device
from recloop.core.errors import UserError
from recloop.core.launchers.environment import (
    default_to_fork,
    get_loopback_environment,
    set_environment,
)
from recloop.core.launchers.job import (
    Job,
    get_backend,
    join_process_group,
    require_gpus,
    to_lost_worker_error,
)
from recloop.core.launchers.settings import LaunchSettings

_single_rank_groups: list[object] = []


def launch[T](call: Callable[[], T], settings: LaunchSettings) -> T:
    """Run a function on each worker, in a process group.

    Under `torchrun` or in an existing process group, this process is one of the workers. A single
    local worker runs in this process, without a group. If one worker fails, all are terminated.

    Args:
        call: The function. It is sent to other processes with cloudpickle.
        settings: The number of workers, their devices and their launcher.

    Returns:
        Rank 0's result, or this rank's result if this process is one of the workers.

    Raises:
        UserError: If the settings are inconsistent, or the first failed worker raised it.
        RunError: If a worker process died or raised any other error.
    """
    if is_externally_launched():
        return _run_as_external_worker(call, settings)
    world_size = settings.workers or 1
    thread_count = settings.threads_per_worker or max(torch.get_num_threads() // world_size, 1)
    if settings.launcher == "ray":
        if importlib.util.find_spec("ray") is None:
            raise UserError("launcher='ray' requires Ray. Install recloop-core[ray].")
        from recloop.core.launchers.ray_train import run_with_ray

        return run_with_ray(Job.from_function(call, thread_count), world_size, settings)
    if settings.ray.address is not None:
        raise UserError(f"ray.address={settings.ray.address!r} requires --launcher ray.")
    device = choose_device(settings.device, world_size)
    if world_size == 1:
        return _run_in_process(call, settings)
    from recloop.core.launchers.local import run_locally

    return run_locally(Job.from_function(call, thread_count), world_size, device)


def is_externally_launched() -> bool:
    """Return whether this process is already a worker, for example under `torchrun`."""
    if dist.is_initialized():
        return dist.group.WORLD not in _single_rank_groups
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


@contextlib.contextmanager
def group_of_one() -> Iterator[None]:
    """Create a single-rank process group, for libraries that need one, unless a group exists."""
    with contextlib.ExitStack() as stack:
        if not dist.is_initialized():
            backend = get_backend(choose_device("auto"))
            with set_environment(get_loopback_environment()):
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            _single_rank_groups.append(dist.group.WORLD)
            stack.callback(_single_rank_groups.clear)
            stack.callback(dist.destroy_process_group)
        yield


def _run_in_process[T](function: Callable[[], T], settings: LaunchSettings) -> T:
    thread_count = settings.threads_per_worker or torch.get_num_threads()
    with workers.use_threads(thread_count), release_memory_on_exit(), default_to_fork():
        return function()


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _run_as_external_worker[T](function: Callable[[], T], settings: LaunchSettings) -> T:
    if dist.is_initialized():
        world_size = workers.get_world_size()
    else:
        world_size = int(os.environ["WORLD_SIZE"])
    if settings.workers not in (None, world_size):
        raise UserError(
            f"workers={settings.workers} does not match the {world_size} running workers."
        )
    if settings.launcher == "ray":
        raise UserError("Cannot use --launcher ray: this process is already a distributed worker.")
    if not dist.is_initialized():
        device = choose_device(settings.device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if device.type == "cuda":
            require_gpus(local_rank + 1)
            device = torch.device("cuda", local_rank)
        join_process_group(device)
        # Later calls reuse the group, because torchrun's store cannot initialize a second one.
        atexit.register(_destroy_process_group)
    try:
        return _run_in_process(function, settings)
    except RuntimeError as error:
        if lost_worker_error := to_lost_worker_error(error):
            raise lost_worker_error from error
        raise
