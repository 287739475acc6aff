"""The model shapes to benchmark, and their synthetic batches."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recloop.bench.datasets.criteo_schema import CARDINALITIES, DENSE_FEATURE_COUNT

NUMBER_INPUTS = DENSE_FEATURE_COUNT
# The bag sizes and table sizes of MLPerf's DLRM-DCNv2.
_MLPERF_BAG_SIZES = (
    3,
    2,
    1,
    2,
    6,
    1,
    1,
    1,
    1,
    7,
    3,
    8,
    1,
    6,
    9,
    5,
    1,
    1,
    1,
    12,
    100,
    27,
    10,
    3,
    1,
    1,
)
_MLPERF_ROWS = (
    40_000_000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40_000_000, 3067956, 405282, 10,
    2209, 11938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590152, 12973, 108, 36,
)  # fmt: skip


class RawBatch(NamedTuple):
    """The input of every candidate's step, for B examples and F sparse features."""

    numbers: Tensor
    """Dense features of shape [B, 13]."""
    ids: Tensor
    """The concatenated bags, feature-major."""
    lengths: Tensor
    """Bag lengths of shape [F * B]."""
    labels: Tensor
    """Binary labels of shape [B]."""

    def pin_memory(self) -> "RawBatch":
        return RawBatch(*(tensor.pin_memory() for tensor in self))

    def to(self, device: torch.device) -> "RawBatch":
        return RawBatch(*(tensor.to(device) for tensor in self))


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model, optimizer and input distribution. The field names are keys of stored results."""

    name: str
    batch_size: int
    """The global batch size."""
    width: int
    """The embedding dimension."""
    bottom: tuple[int, ...]
    """The hidden sizes of the bottom MLP, whose output size is `width`."""
    top: tuple[int, ...]
    """The hidden sizes of the top MLP, whose output size is 1."""
    bag_sizes: tuple[int, ...] = (1,) * 26
    """The pooling factor of each feature."""
    rows: tuple[int, ...] = tuple(min(count, 1_000_000) for count in CARDINALITIES)
    """The number of embeddings in each table."""
    cross_layers: int = 0
    """The number of DCNv2 cross layers."""
    rank: int = 0
    """The low-rank dimension of DCNv2's cross layers or MaskNet's masks."""
    learning_rate: float = 0.02
    model: str = "dlrm"
    table_optimizer: str = "rowwise_adagrad"
    dense_optimizer: str = "adagrad"
    uniform_ids: bool = False
    """Whether ids are uniformly distributed instead of Zipf-distributed."""
    ragged: bool = False
    """Whether bag lengths are uniform in [0, 2 * bag size] instead of constant."""
    bf16: bool = False
    """Whether the forward pass runs under bfloat16 autocast."""

    def limit_rows(self, max_rows: int) -> "Workload":
        """Return a copy with at most `max_rows` embeddings per table."""
        return dataclasses.replace(self, rows=tuple(min(count, max_rows) for count in self.rows))

    def fit_to_memory(self, memory_bytes: float) -> "Workload":
        """Halve the largest tables until all float32 tables fit in `memory_bytes`."""
        if 4 * self.width * sum(self.rows) <= memory_bytes or max(self.rows) == 1:
            return self
        return self.limit_rows(max(self.rows) // 2).fit_to_memory(memory_bytes)

    def generate_batches(self, count: int, seed: int = 0, worker_rank: int = 0) -> list[RawBatch]:
        """Generate batches whose ids are Zipf-distributed over a random permutation of each table.

        Each `worker_rank` gets different examples from the same distribution.
        """
        rng = np.random.default_rng(seed)
        permutations = [rng.permutation(num_embeddings) for num_embeddings in self.rows]
        if worker_rank:
            rng = rng.spawn(worker_rank)[-1]
        mean_lengths = np.array(self.bag_sizes, np.int32).repeat(self.batch_size)

        def generate_batch() -> RawBatch:
            lengths = mean_lengths
            if self.ragged:
                lengths = rng.integers(2 * mean_lengths + 1, dtype=np.int32)
            id_counts = lengths.reshape(-1, self.batch_size).sum(axis=1)
            ids = []
            for permutation, id_count in zip(permutations, id_counts, strict=True):
                draws = rng.random(id_count)
                if self.uniform_ids:
                    frequency_ranks = 1 + len(permutation) * draws
                else:
                    frequency_ranks = (len(permutation) + 1) ** draws
                ids.append(permutation[frequency_ranks.astype(np.int64) - 1])
            dense_features = rng.random((self.batch_size, DENSE_FEATURE_COUNT), np.float32)
            labels = rng.random(self.batch_size) < 0.25
            return RawBatch(
                torch.from_numpy(dense_features),
                torch.from_numpy(np.concatenate(ids)),
                torch.from_numpy(lengths),
                torch.from_numpy(labels).long(),
            )

        return [generate_batch() for _ in range(count)]

    def make_batch_pool(self, distinct_count: int, worker_rank: int = 0) -> list[RawBatch]:
        """Return `distinct_count` batches, then the same inputs with independent labels.

        A model memorizes a pool that is cycled. The conflicting labels bound its loss below by
        about 0.26, so a relative tolerance on the final loss stays well conditioned.
        """
        batches = self.generate_batches(distinct_count, worker_rank=worker_rank)
        return batches + [batch._replace(labels=batch.labels.roll(1)) for batch in batches]


def cycle_shuffled[T](pool: Sequence[T]) -> Iterator[T]:
    """Cycle through `pool` in a new seeded order on each pass.

    In a fixed order, a model's weights oscillate with the pass and predict which labels come next.
    """
    rng = np.random.default_rng(0)
    while True:
        yield from map(pool.__getitem__, rng.permutation(len(pool)).tolist())


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("multi-hot", 2048, 64, (256,), (256, 128), _MLPERF_BAG_SIZES),
        Workload("small-batch", 128, 16, (512, 256, 64), (512, 256)),
        Workload("kaggle", 2048, 16, (512, 256, 64), (512, 256)),
    )
}
MLPERF = Workload(
    "mlperf", 8192, 128, (512, 256), (1024, 1024, 512, 256), _MLPERF_BAG_SIZES, _MLPERF_ROWS,
    cross_layers=3, rank=512, learning_rate=0.001, model="dcnv2",
)  # fmt: skip
"""The shape of MLPerf's DLRM-DCNv2. A step takes a CPU many seconds."""
NVIDIA_DLRM = Workload(
    "nvidia-dlrm", 65536, 128, (512, 256), (1024, 1024, 512, 256), rows=_MLPERF_ROWS,
    learning_rate=0.001,
)  # fmt: skip
"""The shape of NVIDIA's DLRM on Criteo Terabyte."""
LARGE_WORKLOADS = {workload.name: workload for workload in (MLPERF, NVIDIA_DLRM)}
"""Their tables are fitted to the device's memory."""

_KAGGLE = WORKLOADS["kaggle"].limit_rows(100_000)
_VARIANT_OVERRIDES: dict[str, dict[str, Any]] = {
    "deepfm": {"model": "deepfm"},
    "dcnv2": {"model": "dcnv2", "cross_layers": 2, "rank": 64},
    "masknet": {"model": "masknet", "rank": 64},
    **{f"tables-{name}": {"table_optimizer": name} for name in ("sgd", "adagrad", "adam")},
    **{f"dense-{name}": {"dense_optimizer": name} for name in ("sgd", "adam")},
    **{f"width-{width}": {"width": width} for width in (8, 24, 128)},
    **{
        f"features-{count}": {"rows": (_KAGGLE.rows * 8)[:count], "bag_sizes": (1,) * count}
        for count in (5, 200)
    },
    "uniform": {"uniform_ids": True, "rows": WORKLOADS["kaggle"].rows},
    "ragged": {"ragged": True, "bag_sizes": _MLPERF_BAG_SIZES},
    "bf16": {"bf16": True},
}
VARIANTS = {
    name: dataclasses.replace(_KAGGLE, name=name, learning_rate=0.001, **overrides)
    for name, overrides in _VARIANT_OVERRIDES.items()
}
"""`kaggle` with smaller tables, a learning rate that all optimizers accept, and one override."""
