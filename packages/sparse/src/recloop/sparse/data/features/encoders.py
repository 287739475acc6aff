"""Encoders that map one parsed column to dense features and embedding indices."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recloop.sparse.data.arrow_strings import get_string_buffers
from recloop.sparse.kernels.cpu.numeric_transform import (
    MISSING_ROW,
    bucketize_values,
    standardize_values,
)
from recloop.sparse.kernels.cpu.string_hash import build_index, find_rows, hash_text

OOV_INDEX = 0
"""The embedding index of out-of-vocabulary values."""
_MAX_SAMPLE_SIZE = 100_000
_MIN_BUCKET_SIZE = 10


class _Cycle(NamedTuple):
    step_seconds: int
    step_count: int


_CYCLES = {"hour": _Cycle(3600, 24), "weekday": _Cycle(86_400, 7)}


class Lookup(NamedTuple):
    """One sparse feature: a bag of indices per example, and the embedding table that it reads."""

    column: str
    table: str
    rows: int
    """The number of embeddings in the table."""
    is_list: bool = False
    """False if every bag has exactly one index."""


def _compute_bucket_edges(sample: NDArray[np.float64], bucket_count: int) -> tuple[float, ...]:
    """Return quantile edges. A value more frequent than the bucket size gets exactly one bucket."""
    distinct, counts = np.unique(sample, return_counts=True)
    bucket_size = float(counts.sum() / bucket_count)
    for _ in range(20):  # fixed-point iteration: clipping the counts reduces the bucket size
        bucket_size = max(np.minimum(counts, bucket_size).sum() / bucket_count, _MIN_BUCKET_SIZE)
    fractions = np.minimum(counts, bucket_size) / bucket_size
    buckets = np.floor(fractions.cumsum() - fractions / 2)
    return tuple(distinct[1:][np.diff(buckets) > 0].tolist())


def _encode_cycle(seconds: NDArray[np.float64], cycle: str) -> NDArray[np.int32]:
    step_seconds, step_count = _CYCLES[cycle]
    indices = seconds // step_seconds % step_count + 1
    return np.where(np.isnan(seconds), MISSING_ROW, indices).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class NumberFeature:
    """Encodes a numeric or time column as `(clip(t, low, high) - mean) / deviation`.

    Here `t = sign(x) * log(1 + |x|)`. A missing value encodes as 0. The column may also index
    embedding tables, by quantile bucket, hour of day and day of week.

    The field names are the keys in spec.json.
    """

    name: str
    low: float
    """The minimum of `t` in the training data."""
    high: float
    """The maximum of `t` in the training data."""
    mean: float
    deviation: float
    """The standard deviation of `t`."""
    has_missing: bool
    """Whether the training data had missing values, which adds a missing-value indicator."""
    edges: tuple[float, ...] = ()
    """The bucket boundaries, in units of `x`."""
    is_time: bool = False
    cycles: tuple[str, ...] = ()
    """Those of `hour` and `weekday` that vary in the training data."""

    @classmethod
    def fit(
        cls, name: str, chunks: Iterable[NDArray[np.float64]], bins: int = 0, is_time: bool = False
    ) -> "NumberFeature":
        """Compute the statistics, and the edges of about `bins` buckets, in one pass."""
        count = 0
        mean = 0.0
        squared_deviations = 0.0
        low = np.inf
        high = -np.inf
        has_missing = False
        # The sample is every `stride`-th value, independent of chunk boundaries.
        sample = np.zeros(0)
        stride = 1
        for chunk in chunks:
            has_missing |= bool(np.isnan(chunk).any())
            finite = chunk[np.isfinite(chunk)]
            if len(finite) == 0:
                continue
            sample = np.append(sample, finite[-count % stride :: stride])
            while len(sample) > _MAX_SAMPLE_SIZE:
                sample = sample[::2]
                stride *= 2
            values = np.copysign(np.log1p(np.abs(finite)), finite)
            # Chan's parallel variance update, which is stable for a large mean.
            size = len(values)
            new_count = count + size
            delta = values.mean() - mean
            squared_deviations += values.var() * size + delta**2 * count * size / new_count
            mean += delta * size / new_count
            count = new_count
            low = min(low, values.min())
            high = max(high, values.max())
        if not low < high:
            return cls(
                name,
                low=0.0,
                high=0.0,
                mean=0.0,
                deviation=1.0,
                has_missing=has_missing and count > 0,
                is_time=is_time,
            )
        cycles = [cycle for cycle in _CYCLES if is_time and np.ptp(_encode_cycle(sample, cycle))]
        return cls(
            name,
            low=float(low),
            high=float(high),
            mean=float(mean),
            deviation=float(np.sqrt(squared_deviations / count)) or 1.0,
            has_missing=has_missing,
            edges=_compute_bucket_edges(sample, bins) if bins else (),
            is_time=is_time,
            cycles=tuple(cycles),
        )

    @property
    def dense_dim(self) -> int:
        """The number of dense features: the value, and the missing-value indicator if any."""
        return 1 + self.has_missing

    @property
    def is_constant(self) -> bool:
        return not (self.low < self.high or self.has_missing)

    @property
    def lookups(self) -> list[Lookup]:
        """The derived sparse features. Each table has one extra embedding for missing values."""
        table_sizes = {"range": len(self.edges) + 2} if self.edges else {}
        for cycle in self.cycles:
            table_sizes[cycle] = _CYCLES[cycle].step_count + 1
        return [
            Lookup(self.name, f"{self.name}:{suffix}", num_embeddings)
            for suffix, num_embeddings in table_sizes.items()
        ]

    @functools.cached_property
    def _edge_array(self) -> NDArray[np.float64]:
        return np.array(self.edges, np.float64)

    def encode(
        self, values: NDArray[np.float64], out: NDArray[np.float32]
    ) -> list[NDArray[np.int32]]:
        """Encode `values`, of shape [N], into `out`, of shape [N, dense_dim].

        Returns:
            Embedding indices of shape [N] for each of `lookups`.
        """
        standardize_values(values, (self.low, self.high, self.mean, self.deviation), out)
        indices = [bucketize_values(values, self._edge_array)] if self.edges else []
        return indices + [_encode_cycle(values, cycle) for cycle in self.cycles]


@dataclasses.dataclass(frozen=True, eq=False)
class IdFeature:
    """Encodes a categorical or list column as embedding indices, by vocabulary or by hashing."""

    name: str
    vocabulary: pa.StringArray = None
    """`vocabulary[i]` has index `i + 1`, and any other value `OOV_INDEX`. None if hashed."""
    hash_rows: int | None = None
    """The number of hash buckets."""
    is_list: bool = False
    separator: str | None = None
    shared_table: str | None = None
    """The feature whose embedding table and vocabulary this one uses."""

    @property
    def num_embeddings(self) -> int:
        return self.hash_rows or len(self.vocabulary) + 1

    @property
    def lookup_table(self) -> str:
        """The name of the embedding table."""
        return self.shared_table or self.name

    @property
    def lookup(self) -> Lookup:
        return Lookup(self.name, self.lookup_table, self.num_embeddings, self.is_list)

    @functools.cached_property
    def _hash_index(self) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.uint8]]:
        """An open-addressing hash table over the vocabulary, and the vocabulary's buffers."""
        slots = np.zeros(1 << (3 * self.num_embeddings).bit_length(), np.int32)
        offsets, data = get_string_buffers(self.vocabulary)
        build_index(hash_text(offsets, data), slots)
        return slots, offsets, data

    def build_index(self) -> None:
        """Build the hash index and load the kernels, which concurrent threads would each repeat."""
        self.encode_strings([""])

    def _encode_buffers(
        self, offsets: NDArray[np.int32], data: NDArray[np.uint8]
    ) -> NDArray[np.int32]:
        hashes = hash_text(offsets, data)
        if self.hash_rows:
            return (hashes % np.uint64(self.hash_rows)).astype(np.int32)
        return find_rows(hashes, offsets, data, *self._hash_index)

    def encode(self, ids: pa.StringArray | pa.DictionaryArray) -> NDArray[np.int32]:
        """Return the embedding index of each id."""
        if isinstance(ids, pa.DictionaryArray):
            return self.encode(ids.dictionary).take(ids.indices.to_numpy())
        return self._encode_buffers(*get_string_buffers(ids))

    def encode_strings(self, ids: Sequence[str]) -> NDArray[np.int32]:
        """Like `encode`, without the overhead of creating an Arrow array."""
        utf8_ids = [value.encode() for value in ids]
        offsets = np.array([0, *itertools.accumulate(map(len, utf8_ids))], np.int32)
        return self._encode_buffers(offsets, np.frombuffer(b"".join(utf8_ids), np.uint8))
