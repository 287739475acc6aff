"""The job that a launcher sends to each worker, and the outcome that the worker returns."""

import contextlib
import dataclasses
import os
import pickle
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from recloop.core.errors import RunError, UserError
from recloop.core.launchers.environment import default_to_fork
from recloop.core.observability.console import logger

_LOST_PEER_PATTERN = re.compile(r"(closed|reset) by peer|Broken pipe|Connection refused|Read error")


class LostWorkerError(RunError):
    """A secondary error, caused by the failure of another worker."""

    def __str__(self) -> str:
        default_message = "Lost the connection to another worker. See that worker's output."
        return super().__str__() or default_message


def to_lost_worker_error(error: BaseException) -> LostWorkerError | None:
    """Convert a collective's connection error. Return None for any other error."""
    if type(error).__module__.startswith("recloop") or not isinstance(error, RuntimeError):
        return None
    return LostWorkerError() if _LOST_PEER_PATTERN.search(str(error)) else None


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The result or error of a job on one rank."""

    rank: int
    result: bytes = b""
    """The pickled return value. Ranks other than 0 return None."""
    error: Exception | None = None
    is_fatal: bool = False
    """Whether the job itself raised the error deliberately, so that a restart would repeat it."""
    time_s: float = dataclasses.field(default_factory=time.time)


def find_first_error(outcomes: Iterable[Outcome]) -> Exception | None:
    """Return the earliest error, preferring root causes to `LostWorkerError`."""
    failed = [outcome for outcome in outcomes if outcome.error is not None]
    failed.sort(key=lambda outcome: (isinstance(outcome.error, LostWorkerError), outcome.time_s))
    return failed[0].error if failed else None


def get_backend(device: torch.device) -> str:
    """Return the process group backend. CUDA jobs also need Gloo, for CPU tensors."""
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def join_process_group(device: torch.device, **rendezvous_options: Any) -> None:
    """Select `device` and call `init_process_group` with `rendezvous_options`."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(get_backend(device), **rendezvous_options)


def require_gpus(worker_count: int) -> None:
    """Raise `UserError` unless this machine has a GPU for each of `worker_count` workers."""
    gpu_count = torch.cuda.device_count()
    if worker_count > gpu_count:
        raise UserError(
            f"{worker_count} workers on this machine need one GPU each, but it has {gpu_count}."
        )


@dataclasses.dataclass(frozen=True)
class Job[ResultT]:
    """A pickled function, with the process state that a worker needs to run it."""

    pickled_function: bytes
    thread_count: int
    working_directory: Path = dataclasses.field(default_factory=Path.cwd)
    import_path: list[str] = dataclasses.field(default_factory=lambda: list(sys.path))
    log_level: int = dataclasses.field(default_factory=lambda: logger.level)

    @classmethod
    def from_function(cls, function: Callable[[], ResultT], thread_count: int) -> "Job[ResultT]":
        """Create a job. Raises `UserError` if `function` cannot be pickled."""
        try:
            return cls(cloudpickle.dumps(function), thread_count)
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(f"Cannot pickle the job for its workers: {error}") from None

    def run(self, rank: int, init_process_group: Callable[[], None]) -> Outcome:
        """Run the function in this process. Errors are returned in the outcome, not raised."""
        try:
            with contextlib.suppress(FileNotFoundError):  # a cluster node may lack the directory
                os.chdir(self.working_directory)
            sys.path[:] = dict.fromkeys([*self.import_path, *sys.path])
            logger.setLevel(self.log_level)
            torch.set_num_threads(self.thread_count)
            init_process_group()
            with default_to_fork():
                result = pickle.loads(self.pickled_function)()
            return Outcome(rank, cloudpickle.dumps(result if rank == 0 else None))
        except (UserError, RunError) as error:
            return Outcome(rank, error=error, is_fatal=not isinstance(error, LostWorkerError))
        except BaseException as error:
            run_error = RunError(f"worker {rank} failed:\n{traceback.format_exc().rstrip()}")
            return Outcome(rank, error=to_lost_worker_error(error) or run_error)
