"""The table layout as the embedding kernels read it. `kernels.lookup` defines it."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl

from recloop.sparse.kernels.cpu import embedding_forward

WEIGHT_OFFSET, EMBEDDING_DIM, OUTPUT_COLUMN, IS_MEAN_POOLED, FIRST_ROW = map(
    tl.constexpr,
    (
        embedding_forward.WEIGHT_OFFSET,
        embedding_forward.EMBEDDING_DIM,
        embedding_forward.OUTPUT_COLUMN,
        embedding_forward.IS_MEAN_POOLED,
        embedding_forward.FIRST_ROW,
    ),
)
ENTRY_SIZE = tl.constexpr(embedding_forward.FIRST_FEATURE + 1)


def get_row_shape(embedding_dims: Sequence[int]) -> dict[str, int]:
    """Return `block_dim`, which holds any row, and `vector_size`, which divides all offsets."""
    return {
        "block_dim": triton.next_power_of_2(max(embedding_dims)),
        "vector_size": math.gcd(8, *embedding_dims),
    }


@triton.jit
def assume_aligned(value: tl.tensor, vector_size: tl.constexpr) -> tl.tensor:
    """Return `value` in a form from which the compiler infers that it can vectorize."""
    return value // vector_size * vector_size
