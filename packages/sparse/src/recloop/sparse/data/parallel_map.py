"""Ordered parallel map on threads. Arrow, NumPy, DuckDB and the kernels all release the GIL."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from recloop.sparse.kernels.cpu.compilation import get_thread_count

_MAX_WORKERS = 32  # every worker holds a chunk in memory and contends for the GIL


def get_worker_count() -> int:
    """Return the number of threads that data preparation uses."""
    return min(get_thread_count(), _MAX_WORKERS)


def ordered_map[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    worker_count: int | None = None,
    *,
    max_pending: int | None = None,
) -> Iterator[R]:
    """Apply `function` to `items` on a thread pool, and yield the results in input order.

    As with `map`, an exception from `items` is raised after the results of all earlier items.

    Args:
        function: Must be thread-safe.
        items: Consumed lazily on the calling thread.
        worker_count: Defaults to `get_worker_count()`.
        max_pending: The read-ahead limit, in items. Defaults to 1.5 times `worker_count`.
    """
    worker_count = worker_count or get_worker_count()
    # The surplus keeps the workers busy behind one slow item.
    max_pending = max_pending or worker_count + worker_count // 2
    pending: collections.deque[Future[R]] = collections.deque()
    pool = ThreadPoolExecutor(worker_count)

    def submit_items() -> Iterator[Future[R]]:
        try:
            for item in items:
                yield pool.submit(function, item)
        except Exception as error:
            failed: Future[R] = Future()
            failed.set_exception(error)
            yield failed

    try:
        for future in submit_items():
            pending.append(future)
            while pending and (len(pending) > max_pending or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
