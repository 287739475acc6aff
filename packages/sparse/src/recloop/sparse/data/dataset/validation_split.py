"""Selection of the validation rows. Both strategies return sorted row indices."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from recloop.core.errors import UserError
from recloop.sparse.kernels.cpu.counter_rng import get_permuted_range
from recloop.sparse.kernels.seeds import derive_rng_key


def select_random_rows(count: int, row_count: int, seed: int) -> NDArray[np.int64]:
    """Sample `count` of `row_count` rows without replacement."""
    return np.sort(get_permuted_range(0, count, row_count, derive_rng_key(seed, "split")))


def select_latest_rows(
    count: int, column_name: str, read_times: Callable[[], Iterable[NDArray[np.float64]]]
) -> NDArray[np.int64]:
    """Select about `count` rows with the latest times. Ties are not split, and NaN is not selected.

    Args:
        count: The target number of rows.
        column_name: The time column, for error messages.
        read_times: Returns the column in chunks. It is called once for each of three passes.

    Raises:
        UserError: If the column has fewer than two distinct values.
    """
    latest_times = np.zeros(0)
    min_time = np.inf
    for times in read_times():
        latest_times = np.append(latest_times, times[~np.isnan(times)])
        min_time = min(min_time, latest_times.min(initial=np.inf))
        if len(latest_times) > count:
            latest_times = np.partition(latest_times, -count)[-count:]
    if len(latest_times) == 0 or latest_times.max() == min_time:
        raise UserError(
            f"cannot split by data.valid_by={column_name!r}: it has fewer than two distinct values"
        )

    # Exclude the ties at the cutoff if that is closer to `count`, or no training row would remain.
    cutoff = latest_times.min()
    later_times = latest_times[latest_times > cutoff]
    tie_count = sum(int((times == cutoff).sum()) for times in read_times())
    shortfall = count - len(later_times)
    excess = tie_count - shortfall
    if len(later_times) and (cutoff == min_time or shortfall < excess):
        cutoff = later_times.min()

    rows = []
    offset = 0
    for times in read_times():
        rows.append(offset + np.flatnonzero(times >= cutoff))
        offset += len(times)
    return np.concatenate(rows)
