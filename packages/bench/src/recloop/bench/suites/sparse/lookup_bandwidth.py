"""The memory bandwidth of the pooled lookup, relative to that of a large copy."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from recloop.core.optim.cuda_graph import create_graph_runner
from recloop.sparse import Bags, EmbeddingTables
from recloop.sparse.batch.bags import ValidatedBags

_COPY_FLOATS = 1 << 26  # several times larger than any cache
_REPEATS = 5


def _measure_median_time_s(function: Callable[[], Tensor], device: torch.device) -> float:
    """On a GPU, replay a CUDA graph, because launch overhead would dominate a short kernel."""
    graph_runner = create_graph_runner(device)
    graph_runner.warm_up(function)
    replay = graph_runner.capture(function)
    synchronize = torch.get_device_module(device).synchronize
    times_s = []
    for _ in range(_REPEATS):
        synchronize()
        start_time = time.perf_counter()
        replay()
        synchronize()
        times_s.append(time.perf_counter() - start_time)
    return statistics.median(times_s)


def _count_min_bytes(tables: EmbeddingTables, bags: ValidatedBags) -> int:
    """Count each distinct row once, because repeated reads may hit a cache."""
    ids_by_feature = bags.ids.tensor_split(bags.edges[1:-1])
    row_floats = sum(
        len(ids.unique()) * embedding_dim
        for ids, embedding_dim in zip(ids_by_feature, tables.widths, strict=True)
    )
    output_floats = (len(bags.offsets) - 1) // len(tables.widths) * tables.width
    return 4 * (row_floats + output_floats) + bags.ids.nbytes + bags.offsets.nbytes


def measure_lookup_bandwidth(tables: EmbeddingTables, batches: Sequence[Bags]) -> dict[str, float]:
    """Return the lookup's GB/s, and its fraction of a copy's read-plus-write bandwidth."""
    device_batches = list(map(tables.move_bags_to_device, batches))
    device = tables.flat_weights.device
    source, target = torch.ones(2, _COPY_FLOATS, device=device)

    def run_lookups() -> Tensor:
        return [tables(bags) for bags in device_batches][-1]

    lookup_bytes_per_s = sum(
        _count_min_bytes(tables, bags) for bags in device_batches
    ) / _measure_median_time_s(run_lookups, device)
    copy_bytes_per_s = (
        2 * source.nbytes / _measure_median_time_s(lambda: target.copy_(source), device)
    )
    return {
        "lookup_gb_per_s": lookup_bytes_per_s / 1e9,
        "lookup_bandwidth_share": lookup_bytes_per_s / copy_bytes_per_s,
    }
