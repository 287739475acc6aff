"""Standardization and bucketization of one numeric column."""

import numpy as np

from recloop.sparse.kernels.cpu.compilation import get_readonly_type, jit_kernel
from recloop.sparse.kernels.cpu.kernel_types import Float32Array, Float64Array, Int32Array

MISSING_ROW = 0
_MAX_Z_SCORE = 10.0
_BLOCK_SIZE = 1024  # values that stay in the L1 cache across the passes over the boundaries


@jit_kernel(f"{get_readonly_type('f8')}, UniTuple(f8, 4), f4[:, :]")
def standardize_values(
    values: Float64Array, statistics: tuple[float, float, float, float], out: Float32Array
) -> None:
    """Write the z-score of `sign(x) * log1p(|x|)` to `out[:, 0]`, or 0 where `x` is NaN.

    Args:
        values: The column, of shape [N].
        statistics: (low, high, mean, standard deviation) of the log-transformed values, which
            are clamped to [low, high].
        out: Shape [N, 1], or [N, 2] to receive a missing-value indicator as well.
    """
    low, high, mean, std = statistics
    for row in range(len(values)):
        is_missing = np.isnan(values[row])
        log_value = min(max(np.copysign(np.log1p(abs(values[row])), values[row]), low), high)
        z_score = min(max((log_value - mean) / std, -_MAX_Z_SCORE), _MAX_Z_SCORE)
        out[row, 0] = 0.0 if is_missing else z_score
        if out.shape[1] > 1:
            out[row, 1] = is_missing


@jit_kernel(f"{get_readonly_type('f8')}, {get_readonly_type('f8')}")
def bucketize_values(values: Float64Array, boundaries: Float64Array) -> Int32Array:
    """Return 1 plus the number of `boundaries` at or below each value, or MISSING_ROW for NaN.

    Counting vectorizes, and is faster than a binary search.
    """
    buckets = np.empty(len(values), np.int32)
    for start in range(0, len(values), _BLOCK_SIZE):
        block = values[start : start + _BLOCK_SIZE]
        counts = buckets[start : start + _BLOCK_SIZE]
        for i in range(len(block)):
            counts[i] = MISSING_ROW if np.isnan(block[i]) else 1
        for boundary in boundaries:
            for i in range(len(block)):
                counts[i] += np.int32(boundary <= block[i])
    return buckets
