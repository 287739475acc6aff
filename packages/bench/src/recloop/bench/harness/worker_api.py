"""The job-side API, which reports to the harness over a Unix socket."""

import gc
import json
import os
import pickle
import resource
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from recloop.bench.errors import get_exit_code
from recloop.bench.shutdown import skip_final_collection

SOCKET_VARIABLE = "RECBENCH_SOCKET"
_MessageKind = Literal["pause", "record", "return", "error"]


class _Payload(TypedDict, total=False):
    interval_s: float | None
    """With `pause`: the duration of the completed interval, or None for a warm-up."""
    values: dict[str, object]
    """With `record` and `return`."""
    call_s: float
    """With `return`: the duration of the function call."""
    text: str
    """With `error`."""
    exit_code: int
    """With `error`."""


class Message(_Payload):
    """One JSON line from a job's process to the harness."""

    kind: _MessageKind
    pid: int
    rank: int
    world_size: int
    peaks: dict[str, int]


def turns(count: int = 1, *, warm_up: int = 0) -> Iterator[int]:
    """Make each iteration of the calling loop a timed interval.

    Between intervals the job is suspended while the other candidates run theirs. With several
    workers, all must run the loop, and an interval's time is that of the slowest. Outside the
    harness this is equivalent to `range(warm_up + count)`.

    Args:
        count: The number of timed intervals.
        warm_up: The number of untimed intervals that precede them.

    Yields:
        The index of the interval, counting warm-up intervals.
    """
    synchronize_gpus()
    _send_message("pause")
    for index in range(warm_up + count):
        start_time = time.perf_counter()
        yield index
        synchronize_gpus()
        elapsed_s = time.perf_counter() - start_time
        _send_message("pause", interval_s=elapsed_s if index >= warm_up else None)


def record(**values: object) -> None:
    """Add values and this worker's peak memory to the run. Outside the harness, do nothing.

    Args:
        values: JSON values, arrays or tensors. The harness interprets `loss`, `examples` (over all
            workers and timed intervals), `train_time_s` (which overrides its timing) and
            `peak_bytes` (additional peaks by name).

    Raises:
        TypeError: If a value is not JSON serializable.
    """
    _send_message("record", values=values)


def get_peak_bytes() -> dict[str, int]:
    """Return this process's peak RSS as `host`, and its peak allocation on each GPU it has used."""
    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "linux":
        # ru_maxrss includes the parent's size, so use it only on kernels without VmHWM (gVisor).
        fields = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()
        peak_rss = 1024 * (int(fields[0]) if fields else peak_rss)
    peaks = {"host": peak_rss}
    for index in _list_used_gpus():
        peaks[f"cuda:{index}"] = sys.modules["torch"].cuda.max_memory_allocated(index)
    return peaks


def _list_used_gpus() -> list[int]:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return []
    return [
        index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(index)
    ]


def synchronize_gpus() -> None:
    for index in _list_used_gpus():
        sys.modules["torch"].cuda.synchronize(index)


def _get_rank_and_world_size() -> tuple[int, int]:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _encode_array(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"cannot record a {type(value).__name__}: it is not JSON serializable")
    return value.tolist()


def _send_message(kind: _MessageKind, **payload: Unpack[_Payload]) -> None:
    """Send a message and block until the harness closes the connection."""
    if SOCKET_VARIABLE not in os.environ:
        return
    rank, world_size = _get_rank_and_world_size()
    message = Message(
        kind=kind,
        pid=os.getpid(),
        rank=rank,
        world_size=world_size,
        peaks=get_peak_bytes(),
        **payload,
    )
    line = json.dumps(message, default=_encode_array).encode() + b"\n"
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[SOCKET_VARIABLE])
        connection.sendall(line)
        connection.recv(1)


def main(job_path: str) -> None:
    """Call the function that the harness pickled to `job_path`, and report its result."""
    try:
        gc.disable()  # garbage collection during PyTorch's import costs a second
        with Path(job_path).open("rb") as file:
            sys.path[:] = pickle.load(file)
            function = pickle.load(file)
        gc.freeze()
        gc.enable()
        start_time = time.perf_counter()
        values = function()
        synchronize_gpus()
        call_s = time.perf_counter() - start_time
        _send_message(
            "return", call_s=call_s, values=dict(values) if isinstance(values, Mapping) else {}
        )
    except Exception as error:
        exit_code = get_exit_code(error)
        if exit_code is None or isinstance(error, OSError):
            raise
        _send_message("error", text=str(error), exit_code=exit_code)
        sys.exit(exit_code)
    finally:
        skip_final_collection()


if __name__ == "__main__":
    main(sys.argv[1])
