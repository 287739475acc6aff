"""Host-side collectives over `torch.distributed`. Without a process group, all are local."""

import contextlib
import datetime
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

# One rank may preprocess data for hours. A dead rank is detected by its closed connection.
_PROCESS_GROUP_TIMEOUT = datetime.timedelta(days=30)


def get_world_size() -> int:
    """Return the number of ranks, or 1 without a process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    """Return this process's rank, or 0 without a process group."""
    return dist.get_rank() if get_world_size() > 1 else 0


def get_local_world_size() -> int:
    """Return the number of ranks on this machine."""
    world_size = get_world_size()
    return min(int(os.environ.get("LOCAL_WORLD_SIZE", world_size)), world_size)


def share(size: int) -> slice:
    """Return this rank's slice of `size` items. Lower ranks receive the remainder."""
    rank = get_rank()
    items_per_rank, remainder = divmod(size, get_world_size())
    start = rank * items_per_rank + min(rank, remainder)
    return slice(start, start + items_per_rank + (rank < remainder))


@functools.lru_cache(maxsize=8)
def _create_gloo_group(world: dist.ProcessGroup, purpose: str) -> dist.ProcessGroup:
    """Create one group for each cache key. `world` invalidates those of a destroyed world."""
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_PROCESS_GROUP_TIMEOUT))


def get_host_group(purpose: str = "default") -> Any:
    """Return a Gloo group, whose collectives never synchronize a device, or None on one rank.

    Args:
        purpose: Identifies the group. Threads that communicate concurrently need distinct groups.
    """
    return _create_gloo_group(dist.group.WORLD, purpose) if get_world_size() > 1 else None


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum a CPU tensor over all ranks in place, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(values, group=get_host_group())
    return values


def all_reduce_floats(values: Sequence[float]) -> Sequence[float]:
    """Return the elementwise float64 sum of `values` over all ranks."""
    if get_world_size() == 1:
        return values
    return all_reduce_sum(torch.tensor(values, dtype=torch.float64)).tolist()


def barrier() -> None:
    """Block until every rank has called this function."""
    all_reduce_floats([0])


def gather[T](value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """All-gather a picklable value.

    Args:
        value: This rank's value.
        group: A group of all ranks. Defaults to `get_host_group()`.

    Returns:
        Every rank's value, in rank order.
    """
    values = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=group or get_host_group())
    return values


def run_on_rank[T](
    rank: int, function: Callable[[], T], group: dist.ProcessGroup | None = None
) -> T:
    """Call `function` on `rank` only. Every rank returns its result or raises its exception."""
    if get_world_size() == 1:
        return function()
    payload: list[object] = [None]
    group = group or get_host_group()
    if get_rank() == rank:
        try:
            payload = [function()]
        except Exception as error:
            payload = [error]
    dist.broadcast_object_list(payload, rank, group=group)
    if isinstance(payload[0], Exception):
        raise payload[0]
    return cast(T, payload[0])


def run_on_rank_zero[T](function: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Call `function` on rank 0 only. Every rank returns its result or raises its exception."""
    return run_on_rank(0, function, group)


def broadcast_items[T](items: Iterable[T]) -> Iterator[T]:
    """Iterate over `items` on rank 0, and yield each item on every rank. None ends iteration."""
    iterator = iter(items if get_rank() == 0 else ())
    while (item := run_on_rank_zero(lambda: next(iterator, None))) is not None:
        yield item


@contextlib.contextmanager
def use_threads(thread_count: int) -> Iterator[None]:
    """Set PyTorch's intra-op thread count, and restore it on exit."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def use_all_local_threads() -> contextlib.AbstractContextManager[None]:
    """Use the thread budget of all ranks on this machine, while the others are blocked."""
    rank_thread_count = torch.get_num_threads()
    local_thread_count = min(rank_thread_count * get_local_world_size(), os.cpu_count() or 1)
    return use_threads(max(local_thread_count, rank_thread_count))
