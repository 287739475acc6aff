import pickle
from pathlib import Path

import pytest
import torch

from recloop.core import UserError
from recloop.core.checkpoint.dcp_io import read_tensors, write_tensors
from recloop.core.distributed.sharded_tensor import Shards


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_read_tensors_arbitrary_pickle_is_not_executed(tmp_path):
    directory = tmp_path / "tensors"
    marker_path = tmp_path / "ran"
    write_tensors(directory, {"w": torch.zeros(500)})
    torch.save(Payload(marker_path), directory / "__0_0.distcp")
    with pytest.raises((pickle.UnpicklingError, RuntimeError)):
        read_tensors(directory, "", {})
    (directory / ".metadata").write_bytes(pickle.dumps(Payload(marker_path)))
    with pytest.raises(UserError, match="not allowed in checkpoint metadata"):
        read_tensors(directory, "", {})
    assert not marker_path.exists()


def test_read_tensors_large_tensors_load_in_any_layout(tmp_path):
    full_tensor = torch.randn(1024, 1024)
    saved = {
        "contiguous": full_tensor,
        "transposed": full_tensor.t(),
        "half": full_tensor.bfloat16(),
        "rows": full_tensor[300:],
    }
    saved |= {"into_transposed": full_tensor, "into_shards": full_tensor}
    write_tensors(tmp_path, saved)
    targets = {
        name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in saved.items()
    }
    targets["into_transposed"], row_shards = (
        targets["into_transposed"].t(),
        targets["into_shards"].split(512),
    )
    shards = Shards(
        full_tensor.shape, full_tensor.dtype, {(0, 0): row_shards[0], (512, 0): row_shards[1]}
    )
    read_tensors(tmp_path, "", targets | {"into_shards": shards})
    torch.testing.assert_close(targets, saved, rtol=0, atol=0)
