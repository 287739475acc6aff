"""Splitting nested batches."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recloop.core import UserError
from recloop.engines.step.batches import infer_batch_size, split_batch
from recloop.engines.step.micro_batches import MicroBatchSplitter

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    ids: torch.Tensor
    payload: object


@given(st.integers(2, 40), st.integers(1, 50))
def test_split_batch_keeps_fields_of_an_example_together(batch_size, micro_batch_count):
    ids = torch.arange(batch_size)
    batch = {
        "shared": torch.zeros(41),
        "record": Record(ids, Pair(np.arange(batch_size), [ids[:, None], torch.tensor(7)])),
        "text": collections.UserDict(names=list(map(str, range(batch_size))), source="log"),
        "ragged": [torch.zeros(100 + index) for index in range(batch_size)],
    }
    micro_batches = split_batch(batch, micro_batch_count)
    sizes = [len(micro_batch["record"].ids) for micro_batch in micro_batches]
    assert infer_batch_size(batch) == batch_size
    assert len(micro_batches) == min(micro_batch_count, batch_size)
    assert max(sizes) - min(sizes) <= 1
    assert torch.cat([micro_batch["record"].ids for micro_batch in micro_batches]).equal(ids)
    for micro_batch in micro_batches:
        expected_ids = micro_batch["record"].ids.tolist()
        left, right = micro_batch["record"].payload
        assert left.tolist() == right[0][:, 0].tolist() == expected_ids
        assert right[1] == 7
        assert list(map(int, micro_batch["text"]["names"])) == expected_ids
        assert len(micro_batch["shared"]) == 41
        assert [len(sequence) - 100 for sequence in micro_batch["ragged"]] == expected_ids
    assert len(batch["record"].ids) == len(batch["text"]["names"]) == batch_size


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ([torch.zeros(2, 3), torch.zeros(2)], 2),
        ((torch.zeros(5), (28, 28), (3, 3)), 5),
        (["one", "two", "three"], 3),
        (torch.zeros(0, 4), 0),
        (None, 1),
    ],
)
def test_infer_batch_size_returns_example_count(batch, expected):
    assert infer_batch_size(batch) == expected


def test_split_batch_with_ambiguous_size_raises_user_error():
    with pytest.raises(UserError, match=r"lengths \[9, 4\].*split function"):
        split_batch({"values": torch.zeros(9), "offsets": torch.zeros(4)}, 2)


@pytest.mark.parametrize(("offload", "expected_device"), [(False, "meta"), (True, "cpu")])
def test_splitter_with_offload_defers_device_transfer(offload, expected_device):
    batch = Record(torch.zeros(4), None)
    device = torch.device("meta")
    splitter = MicroBatchSplitter(batch, split_batch, infer_batch_size, device, offload)
    [(micro_batch, _)] = splitter.split_batch(1)
    assert micro_batch.ids.device.type == expected_device
    assert splitter.move_to_device(micro_batch).ids.is_meta
    assert batch.ids.is_cpu
