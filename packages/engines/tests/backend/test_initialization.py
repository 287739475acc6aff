"""DeepSpeed startup and cleanup."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch import nn

from engine_jobs import build_gan


def test_engine_without_launcher_or_compiler_trains_silently(tmp_path):
    script = (
        "import sys, engine_jobs; engine_jobs.run_steps(unclosed := engine_jobs.build_gan(3));"
        "assert not {'mpi4py', 'recloop.sparse', 'recloop.pipe'} & set(sys.modules)"
    )
    environment = {
        "PATH": str(tmp_path),
        "HOME": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", script]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
    assert not list(tmp_path.rglob("*.so"))


def test_close_last_engine_restores_process_state():
    with build_gan():
        with build_gan(3):
            pass
        assert dist.is_initialized()
    assert not dist.is_initialized()
    assert nn.functional.linear is torch._C._nn.linear
