"""The hardware, libraries and commit that a result was measured with."""

import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import TypedDict

import psutil

_ENVIRONMENT_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMBA_CPU_NAME",
)
_LIBRARIES = (
    "recloop-bench", "recloop-core", "recloop-sparse", "recloop-engines", "recloop-pipe", "torch",
    "torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu", "torchmetrics", "triton", "numba", "numpy",
    "duckdb", "pyarrow", "onnxruntime", "deepspeed", "fairscale", "ray",
)  # fmt: skip


class Hardware(TypedDict):
    cpu: str
    cores: int
    memory_gb: int
    gpus: list[str]


class SystemInfo(TypedDict):
    hardware: dict[str, object]
    environment: dict[str, str]
    versions: dict[str, str]
    commit: str | None
    recloop_commit: str | None


def _read_output(*command: str | Path) -> str:
    """Return the command's standard output, or "" if it is missing or fails."""
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return ""


def get_cpu_count() -> int:
    """Return the number of logical CPUs that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def query_gpus(field: str = "name") -> list[str]:
    """Return `field` of each GPU that nvidia-smi lists."""
    return _read_output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader").splitlines()


def get_hardware() -> Hardware:
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        first_processor = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", first_processor, re.MULTILINE))
        if "model name" in fields:  # VMs report one model name for several CPU generations
            generation = f"family {fields.get('cpu family')}, model {fields.get('model')}"
            cpu = f"{fields['model name']} ({generation})"
    memory_gb = round(psutil.virtual_memory().total / 2**30)
    return {"cpu": cpu, "cores": get_cpu_count(), "memory_gb": memory_gb, "gpus": query_gpus()}


def get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "system": platform.platform()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _get_commit(directory: Path) -> str | None:
    """Return the commit hash, with the suffix `-dirty` if tracked files are modified."""
    flags = "--always", "--dirty", "--abbrev=40", "--exclude=*"
    return _read_output("git", "-C", directory, "describe", *flags).strip() or None


def get_system_info() -> SystemInfo:
    """Return the fields of `Result` that describe the machine and the software."""
    source_directory = Path(__file__).parent
    return {
        "hardware": dict(get_hardware()),
        "environment": {
            name: os.environ[name] for name in _ENVIRONMENT_VARIABLES if name in os.environ
        },
        "versions": get_versions(),
        "commit": _get_commit(Path.cwd()),
        "recloop_commit": None
        if "site-packages" in source_directory.parts
        else _get_commit(source_directory),
    }
