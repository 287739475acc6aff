import pytest
import torch

from recloop.core import (
    to_device,
)


@pytest.mark.gpu
def test_to_device_busy_gpu_preserves_values():
    host_tensor = torch.zeros(1 << 22)
    sums = []
    device = torch.device("cuda")
    for value in range(40):
        torch.cuda._sleep(5_000_000)
        batch = to_device(
            {"x": host_tensor.fill_(value), "strided": host_tensor[::2], "name": "a"}, device
        )
        sums.append(batch["x"].mean() + batch["strided"].mean())
    assert torch.stack(sums).tolist() == pytest.approx([2 * value for value in range(40)])
