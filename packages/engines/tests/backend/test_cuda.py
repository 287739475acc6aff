"""CUDA training. It runs in a subprocess, because DeepSpeed selects its accelerator once."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from engine_jobs import build_gan, gather_weights, train_reference
from recloop import core


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_cuda_training_matches_reference_and_loads_on_cpu(tmp_path):
    script = "import engine_jobs; engine_jobs.check_all_stages('cuda')"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    with build_gan(seed=5) as engines:
        engines.load(tmp_path / "stage-3")
        expected = train_reference()[0]
        torch.testing.assert_close(gather_weights(engines), expected, rtol=0, atol=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is available")
def test_cuda_device_without_gpu_raises_user_error():
    with pytest.raises(core.UserError, match="no usable GPU"):
        build_gan(device="cuda")
