import pytest
import torch

from recloop.core import (
    UserError,
    choose_device,
    group_of_one,
)


def test_choose_device_auto_requires_one_gpu_per_worker(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="no usable GPU"):
        choose_device("cuda")
    with group_of_one():  # a Gloo-only group
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        assert choose_device("auto").type == "cpu"
    assert [choose_device("auto", worker_count).type for worker_count in (1, 2, 3)] == [
        "cuda",
        "cuda",
        "cpu",
    ]
    assert choose_device("cpu").type == "cpu"
