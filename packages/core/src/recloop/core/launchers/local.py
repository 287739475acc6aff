"""The local launcher, which starts workers through `torch.distributed.elastic`.

The workers use a file rendezvous and the loopback interface, so no port is externally reachable.
"""

import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import cast

import torch
from torch.distributed.elastic.multiprocessing import (
    DefaultLogsSpecs,
    SubprocessContext,
    start_processes,
)

from recloop.core.distributed.signals import StopSignalHandler
from recloop.core.errors import RunError, StoppedBySignal
from recloop.core.launchers.environment import get_loopback_environment
from recloop.core.launchers.job import Job, Outcome, find_first_error, require_gpus

_SHUTDOWN_TIMEOUT_S = 8.0
"""After a worker fails, the time that the others have to detect it and close the run."""
_POLL_INTERVAL_S = 0.02
_SIGNALS_HANDLED_BY_TORCH = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

_Processes = list[subprocess.Popen[bytes]]


def run_locally[T](job: Job[T], world_size: int, device: torch.device) -> T:
    """Run `job` in `world_size` subprocesses. Return rank 0's result or raise the first error."""
    if device.type == "cuda":
        require_gpus(world_size)
    with tempfile.TemporaryDirectory(prefix="recloop-") as directory_name:
        job_directory = Path(directory_name)
        (job_directory / "job").write_bytes(pickle.dumps(job))
        processes = _start_workers(job_directory, world_size, job.thread_count, device)
        try:
            with StopSignalHandler(lambda number: _send_signal(processes, number)) as stop_handler:
                exit_codes = _wait_for_workers(processes)
        finally:
            _send_signal(processes, signal.SIGKILL, include_children=True)
            for process in processes:
                process.wait()
        outcomes = [
            _read_outcome(job_directory, rank, exit_code) for rank, exit_code in exit_codes.items()
        ]
    if error := find_first_error(outcomes):
        if stop_handler.signal_number and not isinstance(error, StoppedBySignal):
            signal.raise_signal(stop_handler.signal_number)  # it arrived outside the training loop
        raise error
    return pickle.loads(outcomes[0].result)


def _start_workers(
    job_directory: Path, world_size: int, thread_count: int, device: torch.device
) -> _Processes:
    output_stream = "stderr" if sys.stdout is sys.stderr else "stdout"
    module_name = f"{__package__}.worker_main"
    arguments = ("-P", "-m", module_name, job_directory, device.type, os.getpid(), output_stream)
    common_environment = get_loopback_environment() | {
        "OMP_NUM_THREADS": str(thread_count),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
    }
    environments = {
        rank: common_environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        for rank in range(world_size)
    }
    previous_handlers = {number: signal.getsignal(number) for number in _SIGNALS_HANDLED_BY_TORCH}
    context = start_processes(
        "recloop",
        sys.executable,
        dict.fromkeys(range(world_size), arguments),
        environments,
        DefaultLogsSpecs(str(job_directory)),
    )
    for signal_number, handler in previous_handlers.items():
        if signal.getsignal(signal_number) != handler:
            signal.signal(signal_number, handler)
    subprocess_handlers = cast(SubprocessContext, context).subprocess_handlers
    return [subprocess_handlers[rank].proc for rank in range(world_size)]


def _send_signal(
    processes: _Processes, signal_number: int, *, include_children: bool = False
) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if include_children:  # each worker leads a POSIX process group
                os.killpg(process.pid, signal_number)
            else:
                process.send_signal(signal_number)


def _wait_for_workers(processes: _Processes) -> dict[int, int]:
    """Return exit codes by rank, without the workers that exceed the shutdown timeout."""
    deadline_s = math.inf
    while True:
        exit_codes = {
            rank: process.returncode
            for rank, process in enumerate(processes)
            if process.poll() is not None
        }
        if len(exit_codes) == len(processes) or time.monotonic() > deadline_s:
            return exit_codes
        if any(exit_codes.values()):
            deadline_s = min(deadline_s, time.monotonic() + _SHUTDOWN_TIMEOUT_S)
        time.sleep(_POLL_INTERVAL_S)


def _read_outcome(job_directory: Path, rank: int, exit_code: int) -> Outcome:
    outcome_path = job_directory / f"outcome-{rank}"
    if outcome_path.exists():
        return pickle.loads(outcome_path.read_bytes())
    if exit_code < 0:
        message = f"worker {rank} was killed by {signal.Signals(-exit_code).name}"
    else:
        message = f"worker {rank} exited with status {exit_code}"
    if exit_code == -signal.SIGKILL:
        message += ", possibly by the out-of-memory killer"
    return Outcome(rank, error=RunError(message), time_s=0)  # sorts before all other errors
