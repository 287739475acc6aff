import pytest
import torch

from recloop.core import (
    LaunchSettings,
    RunError,
    launch,
)


def test_launch_out_of_memory_raises_run_error():
    def raise_out_of_memory():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9 GiB. GPU 0 has...")

    with pytest.raises(RunError, match=r"allocate 9 GiB\. Try a smaller batch"):
        launch(raise_out_of_memory, LaunchSettings())
