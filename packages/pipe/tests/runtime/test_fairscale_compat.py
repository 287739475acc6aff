"""Contract tests for the shutdown of fairscale's worker threads."""

import subprocess
import sys
import threading

import torch
from torch import nn

from recloop import pipe


def test_program_with_live_task_exits_and_imports_only_core():
    program = """
import sys, torch
from recloop import pipe
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters())
task = pipe.FairscaleTask(model, optimizer, torch.nn.MSELoss(), pipe.Split(balance=[1, 1]))
task.train_step((torch.ones(4, 2), torch.ones(4, 2)))
assert not {"recloop.sparse", "recloop.engines", "recloop.bench"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_deleting_task_joins_worker_threads():
    for _ in range(20):
        existing_threads = set(threading.enumerate())
        model = nn.Sequential(nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters())
        split = pipe.Split(balance=[1])
        task = pipe.FairscaleTask(model, optimizer, nn.MSELoss(), split, devices=["cpu"])
        (thread,) = set(threading.enumerate()) - existing_threads
        task.train_step((torch.ones(4, 2), torch.ones(4, 2)))
        del task
        assert not thread.is_alive()
