"""Synthetic text in the format of Criteo's raw log, with learnable labels."""

import collections
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from recloop.bench.datasets.criteo_schema import CARDINALITIES, DENSE_FEATURE_COUNT
from recloop.bench.harness import system_info

_CHUNK_ROWS = 100_000
_ID_EFFECT_STD = 0.22
_DENSE_WEIGHT_STD = 0.1
_LOGIT_BIAS = -1.4
_MISSING_FRACTION = 0.1


def _format_hex_ids(ids: NDArray[np.int64]) -> pa.Array:
    digits = (ids * 2654435761 % 2**32).astype(">u4").tobytes().hex().encode()
    return pa.array(np.frombuffer(digits, "S8")).cast(pa.string())


def write_criteo_log(path: Path, row_count: int, seed: int = 0) -> None:
    """Write a TSV file with Criteo Kaggle's cardinalities and Zipf-distributed ids.

    Labels follow a logistic model whose parameters are the same for every seed. Random numbers are
    drawn in order on the calling thread, so the bytes do not depend on the core count.
    """
    parameter_rng = np.random.default_rng(0)
    id_effects = parameter_rng.normal(0, _ID_EFFECT_STD, 1 << 20)
    dense_weights = parameter_rng.normal(0, _DENSE_WEIGHT_STD, DENSE_FEATURE_COUNT)
    id_offsets = np.cumsum(CARDINALITIES)
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")

    def format_chunk(
        log_values: NDArray[np.float64],
        missing_draws: NDArray[np.float64],
        id_draws: NDArray[np.float64],
        label_noise: NDArray[np.float64],
    ) -> pa.Buffer:
        logits = _LOGIT_BIAS + dense_weights @ log_values
        dense_features = np.exp(1.5 + 1.5 * log_values).astype(np.int64)
        columns = []
        for values, draws in zip(dense_features, missing_draws, strict=True):
            columns.append(pa.array(values, mask=draws < _MISSING_FRACTION))
        for cardinality, offset, draws in zip(CARDINALITIES, id_offsets, id_draws, strict=True):
            ids = np.power(cardinality + 1, draws).astype(np.int64)
            logits += id_effects.take(offset + ids, mode="wrap")
            columns.append(_format_hex_ids(ids))
        columns.insert(0, pa.array((label_noise < logits).astype(np.int8)))
        names = list(map(str, range(len(columns))))
        output = pa.BufferOutputStream()
        pyarrow.csv.write_csv(pa.table(columns, names), output, options)
        return output.getvalue()

    rng = np.random.default_rng([1, seed])
    thread_count = system_info.get_cpu_count()
    pending: collections.deque[Future[pa.Buffer]] = collections.deque()
    with path.open("wb") as file, ThreadPoolExecutor(thread_count) as pool:
        for start in range(0, row_count, _CHUNK_ROWS):
            chunk_size = min(_CHUNK_ROWS, row_count - start)
            log_values = rng.normal(0, 1, (DENSE_FEATURE_COUNT, chunk_size))
            missing_draws = rng.random((DENSE_FEATURE_COUNT, chunk_size))
            id_draws = rng.random((len(CARDINALITIES), chunk_size))
            label_noise = rng.logistic(size=chunk_size)
            pending.append(
                pool.submit(format_chunk, log_values, missing_draws, id_draws, label_noise)
            )
            if len(pending) > thread_count:
                file.write(pending.popleft().result())
        file.writelines(chunk.result() for chunk in pending)
