import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from recloop.core.distributed.sharded_tensor import Shards, gather_full_tensor, split_flat_range


@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_split_flat_range_shards_cover_range_exactly(shape, data):
    full_tensor = torch.arange(1, math.prod(shape) + 1)
    start = data.draw(st.integers(0, len(full_tensor)))
    stop = data.draw(st.integers(start, len(full_tensor)))
    shards = split_flat_range(full_tensor[start:stop], start, shape)
    expected = full_tensor * ((full_tensor > start) & (full_tensor <= stop))
    assert (
        gather_full_tensor(Shards(torch.Size(shape), full_tensor.dtype, shards))
        .flatten()
        .equal(expected)
    )
    assert sum(shard.numel() for shard in shards.values()) == stop - start
