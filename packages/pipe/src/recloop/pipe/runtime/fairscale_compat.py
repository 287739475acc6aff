"""The only module that uses fairscale's private names. `pyproject.toml` pins the version."""

import threading
import warnings
import weakref
from collections.abc import Sequence

import torch
from fairscale.nn.pipe import Pipe
from fairscale.nn.pipe.pipeline import Pipeline
from fairscale.nn.pipe.worker import join_workers, worker
from torch import nn

from recloop.pipe.split import Split


def create_pipe(
    partitions: Sequence[nn.Module], devices: Sequence[torch.device], split: Split, owner: object
) -> Pipe:
    """Create a `Pipe` whose worker threads are joined when `owner` is collected, or at exit."""
    existing_threads = set(threading.enumerate())
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pipe = Pipe(
            nn.Sequential(*partitions),
            [1] * len(partitions),
            devices=devices,
            chunks=split.micro_batches,
            checkpoint=split.recompute,
        )
    new_threads = set(threading.enumerate()) - existing_threads
    threads = [thread for thread in new_threads if getattr(thread, "_target", None) is worker]
    weakref.finalize(owner, _join_worker_threads, pipe.pipeline, threads)
    return pipe


def _join_worker_threads(pipeline: Pipeline, threads: Sequence[threading.Thread]) -> None:
    join_workers(pipeline.in_queues, pipeline.out_queues)
    # Pipeline.__del__ waits on these queues, which would deadlock during interpreter shutdown.
    pipeline.in_queues = []
    pipeline.out_queues = []
    # A thread that is still freeing tensors at interpreter exit aborts the process.
    for thread in threads:
        thread.join()
