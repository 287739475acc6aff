"""The parent process of a candidate's command.

It imports little, because a child's `ru_maxrss` starts at its parent's resident size. It kills the
command's processes, even suspended ones, when the harness closes its standard input or dies.
"""

import _thread
import os
import signal
import sys
import time

_exit_lock = _thread.allocate_lock()


def _kill_on_stdin_close() -> None:
    os.read(0, 1)
    _exit_lock.acquire()
    import contextlib

    import psutil

    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()
    os.killpg(0, signal.SIGKILL)


def main(report_fd: str, *command: str) -> None:
    """Run `command`, then write its exit code, elapsed time and peak RSS to `report_fd`."""
    os.set_inheritable(int(report_fd), False)
    start_time = time.perf_counter()
    child_pid = os.posix_spawnp(
        command[0],
        command,
        os.environ,
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # which Python ignores
    )
    _thread.start_new_thread(_kill_on_stdin_close, ())
    _, status, usage = os.wait4(child_pid, 0)
    elapsed_s = time.perf_counter() - start_time
    peak_rss = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    _exit_lock.acquire()
    os.write(int(report_fd), f"{os.waitstatus_to_exitcode(status)} {elapsed_s} {peak_rss}".encode())
    os.killpg(0, signal.SIGKILL)  # leftover descendants would slow the next job


if __name__ == "__main__":
    main(*sys.argv[1:])
