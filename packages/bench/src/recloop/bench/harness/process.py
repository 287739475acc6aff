"""One run of one candidate, in new processes that are suspended between timed intervals."""

import contextlib
import json
import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import cloudpickle
import psutil

from recloop.bench.errors import UsageError
from recloop.bench.harness import worker_api
from recloop.bench.harness.results import Sample
from recloop.bench.harness.sample_collector import JobFailedError, SampleCollector

Job = Callable[[], object] | str | Sequence[str]
"""A function without arguments, a shell command, or a program and its arguments."""

_TAIL_BYTES = 1 << 20
_TAIL_LINES = 20
_MAX_LINE_LENGTH = 400


def _build_command(job: Job, directory: Path) -> list[str]:
    if isinstance(job, str):
        return ["/bin/sh", "-c", job]
    if not callable(job):
        if shutil.which(job[0]) is None:
            raise UsageError(f"program {job[0]!r} was not found")
        return list(map(str, job))
    try:
        (directory / "job").write_bytes(pickle.dumps(sys.path) + cloudpickle.dumps(job))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(f"cannot pickle the job {job}: {error}") from None
    return [sys.executable, "-P", "-m", worker_api.__name__, str(directory / "job")]


def _read_tail(path: Path) -> list[str]:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace").strip().splitlines()[-_TAIL_LINES:]


class JobProcess:
    """A job's process tree, which is killed when `stack` closes."""

    def __init__(self, stack: contextlib.ExitStack, job: Job, timeout_s: float) -> None:
        self._stack = stack
        self._timeout_s = timeout_s
        self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="recbench-")))
        self._command = _build_command(job, self._directory)
        self._is_function = callable(job)
        self._address = str(self._directory / "socket")
        self._listener = socket.create_server(self._address, family=socket.AF_UNIX, backlog=1024)
        stack.enter_context(self._listener)
        self._collector = SampleCollector()
        self._blocked_connections: list[socket.socket] = []
        self._suspended: list[psutil.Process] = []
        self._running_s = 0.0
        self._paused_s = 0.0
        self._started_at: float | None = None
        self._paused_at: float | None = None
        self.sample: Sample | None = None
        """Set when the job has exited successfully."""

    def start(self) -> None:
        """Spawn the job without waiting for it. The first `run_interval` does this if needed."""
        self._started_at = time.perf_counter()
        read_fd, write_fd = os.pipe()
        self._exit_pipe = self._stack.enter_context(os.fdopen(read_fd, "rb"))
        supervisor = Path(__file__).with_name("supervisor.py")
        with (
            (self._directory / "out").open("wb") as stdout,
            (self._directory / "err").open("wb") as stderr,
        ):
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", supervisor, str(write_fd), *self._command],
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | {worker_api.SOCKET_VARIABLE: self._address},
                pass_fds=[write_fd],
                start_new_session=True,
            )
        os.close(write_fd)
        self._stack.callback(self._unblock_workers)
        self._stack.enter_context(self._supervisor)

    def _unblock_workers(self) -> None:
        while self._blocked_connections:
            self._blocked_connections.pop().close()

    def _signal_suspended(self, signal_number: int) -> None:
        for process in self._suspended:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal_number)

    def run_interval(self) -> None:
        """Resume the job until all its workers wait for the next interval, or it exits."""
        start_time = time.perf_counter()
        if self._started_at is None:
            self.start()
        elif self._paused_at is None:
            start_time = self._started_at
        else:
            self._paused_s += start_time - self._paused_at
            self._signal_suspended(signal.SIGCONT)
            self._unblock_workers()
        deadline = start_time + self._timeout_s - self._running_s
        while not self._handle_event(deadline):
            pass
        self._paused_at = time.perf_counter()
        self._running_s += self._paused_at - start_time
        if self.sample is None:
            # Spinning or background threads must not use another candidate's time.
            self._suspended = psutil.Process(self._supervisor.pid).children(recursive=True)
            self._signal_suspended(signal.SIGSTOP)

    def _handle_event(self, deadline: float) -> bool:
        """Process one message or the job's exit. Return whether the interval has ended."""
        remaining_s = max(deadline - time.perf_counter(), 0)
        ready = select.select(
            [self._listener.fileno(), self._exit_pipe.fileno()], [], [], remaining_s
        )[0]
        if not ready:
            raise self._build_error(f"timed out after {self._timeout_s:g} s")
        if self._exit_pipe.fileno() in ready:
            self._handle_exit(self._exit_pipe.read().split())
            return True
        connection = self._listener.accept()[0]
        self._blocked_connections.append(connection)
        with connection.makefile("rb") as lines:
            line = lines.readline()
        if line.endswith(b"\n"):  # an incomplete line means that the sender was killed
            message: worker_api.Message = json.loads(line)
            self._collector.add_message(message)
            if message["kind"] == "pause":
                return len(self._blocked_connections) == message["world_size"]
        self._blocked_connections.pop().close()
        return False

    def _handle_exit(self, exit_report: list[bytes]) -> None:
        """`exit_report` has the exit code, elapsed time and peak RSS, or is empty after a kill."""
        exit_code = int(exit_report[0]) if exit_report else self._supervisor.wait()
        if exit_code < 0:
            description = signal.strsignal(-exit_code)
            raise self._build_error(f"was killed by {description} (signal {-exit_code})")
        if exit_code:
            self._collector.raise_reported_error()
            raise self._build_error(f"exited with {exit_code}")
        if self._is_function and not self._collector.has_returned:
            raise self._build_error("exited without returning")
        total_time_s = float(exit_report[1]) - self._paused_s
        last_line = "".join(_read_tail(self._directory / "out")[-1:])
        self.sample = self._collector.build_sample(total_time_s, int(exit_report[2]), last_line)

    def _build_error(self, reason: str) -> JobFailedError:
        lines = _read_tail(self._directory / "err") or _read_tail(self._directory / "out")
        return JobFailedError("\n  ".join([reason, *(line[:_MAX_LINE_LENGTH] for line in lines)]))
