"""Checks that the installed libraries import, and that the GPU backends match the CPU."""

import concurrent.futures
import dataclasses
import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from packaging.version import Version

from recloop.bench.doctor.install_commands import format_install_command, format_uninstall_command
from recloop.bench.doctor.versions import (
    Problem,
    find_unmet_requirements,
    find_version_mismatches,
    format_torchrec_install_command,
    get_installed_versions,
)
from recloop.bench.harness import system_info


class _LibrarySpec(NamedTuple):
    distributions: list[str]
    probe_script: str
    provided_by: str | None
    """The recloop requirement that installs it. None for TorchRec and FBGEMM."""


class _ProbeResult(NamedTuple):
    succeeded: bool
    last_line: str
    """Of standard output on success, or of standard error on failure."""


_TORCH_PROBE = """
import json, torch
names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(json.dumps({"threads": torch.get_num_threads(), "cuda": torch.version.cuda, "gpus": names}))
"""
_BACKEND_PROBE = """
from recloop.sparse.training.backend_check import verify_default_model
print(verify_default_model({kernels!r}))
"""
_LIBRARIES = {
    "PyTorch": _LibrarySpec(["torch"], _TORCH_PROBE, "recloop-core"),
    "Numba": _LibrarySpec(["numba"], "import numba", "recloop-sparse"),
    "FBGEMM": _LibrarySpec(["fbgemm-gpu", "fbgemm-gpu-cpu"], "import fbgemm_gpu", None),
    "TorchRec": _LibrarySpec(["torchrec"], "import torchrec, torchrec.metrics.metric_module", None),
    "DeepSpeed": _LibrarySpec(["deepspeed"], "import deepspeed", "recloop-engines"),
    "fairscale": _LibrarySpec(["fairscale"], "import fairscale.nn", "recloop-pipe"),
    "Ray": _LibrarySpec(["ray"], "import ray.train", "recloop-core[ray]"),
}
_PROBE_TIMEOUT_S = 180


@dataclasses.dataclass
class LibraryStatus:
    """An entry of `libraries` in `doctor --json`."""

    name: str
    version: str | None
    loads: bool = False
    error: str | None = None
    install: str | None = None
    """The install command, if the library is missing."""


def _run_probe(script: str) -> _ProbeResult:
    """Run `script` in a subprocess, because an incompatible binary may crash on import."""
    command = [sys.executable, "-P", "-c", script]
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PROBE_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return _ProbeResult(False, f"timed out after {_PROBE_TIMEOUT_S} s")
    if process.returncode < 0:
        return _ProbeResult(False, f"crashed with signal {-process.returncode}")
    lines = (process.stderr if process.returncode else process.stdout).strip().splitlines()
    return _ProbeResult(process.returncode == 0, "".join(lines[-1:]))


def _probe_libraries(versions: Mapping[str, str]) -> dict[str, _ProbeResult]:
    """Import each installed library, in parallel."""
    scripts = {
        name: spec.probe_script
        for name, spec in _LIBRARIES.items()
        if versions.keys() & spec.distributions
    }
    with concurrent.futures.ThreadPoolExecutor(system_info.get_cpu_count()) as pool:
        return dict(zip(scripts, pool.map(_run_probe, scripts.values()), strict=True))


def check_gpu_backends(kernel_choices: Iterable[str]) -> tuple[list[str], list[Problem]]:
    """Check each value of `sharding.kernels` against the CPU, as its first use in training does.

    Returns the backends that match, and a problem for each that does not.
    """
    verified_backends = []
    problems = []
    for kernels in kernel_choices:
        probe = _run_probe(_BACKEND_PROBE.format(kernels=kernels))
        if probe.succeeded:
            verified_backends.append(probe.last_line)
        else:
            description = f"sharding.kernels={kernels} fails on this GPU: {probe.last_line}"
            problems.append(
                Problem(description, "recbench train ... --set sharding.kernels=pytorch")
            )
    return verified_backends, problems


def _format_reinstall_command(library: str, distributions: list[str], version: str) -> str:
    extras = "[train]" if library == "Ray" else ""
    flags = ["--no-deps"] if library == "TorchRec" else []
    requirement = f"{distributions[0]}{extras}=={Version(version).base_version}"
    uninstall_command = format_uninstall_command(*distributions)
    return f"{uninstall_command} && {format_install_command(*flags, requirement)}"


def _has_broken_dependency(
    library: str, probes: Mapping[str, _ProbeResult], has_version_mismatch: bool
) -> bool:
    has_torch = "PyTorch" in probes and probes["PyTorch"].succeeded
    if library not in ("PyTorch", "Numba", "Ray") and not has_torch:
        return True
    if library in ("FBGEMM", "TorchRec") and has_version_mismatch:
        return True
    return library == "TorchRec" and "FBGEMM" in probes and not probes["FBGEMM"].succeeded


def diagnose_installation() -> dict[str, object]:
    """Return the result of `recbench doctor`."""
    versions = get_installed_versions()
    hardware = system_info.get_hardware()
    probes = _probe_libraries(versions)
    working_libraries = {name for name, probe in probes.items() if probe.succeeded}
    torch_info = json.loads(probes["PyTorch"].last_line) if "PyTorch" in working_libraries else None
    has_gpu = bool(torch_info["gpus"] if torch_info else hardware["gpus"])

    mismatches = list(find_version_mismatches(versions, has_gpu))
    unmet_requirements = {
        name: list(find_unmet_requirements(name, versions))
        for name in versions
        if name.startswith("recloop") or name in ("torchrec", "deepspeed", "numba", "ray")
    }
    problems = mismatches + [problem for unmet in unmet_requirements.values() for problem in unmet]
    if torch_info and hardware["gpus"] and not torch_info["cuda"]:
        command = _format_reinstall_command("PyTorch", ["torch"], versions["torch"])
        problems.append(Problem("this machine has a GPU, but PyTorch is a CPU build", command))

    libraries = []
    for name, spec in _LIBRARIES.items():
        if name not in probes:
            if spec.provided_by:
                command = format_install_command(spec.provided_by)
            else:
                command = format_torchrec_install_command(has_gpu)
            libraries.append(LibraryStatus(name, None, install=command))
            continue
        distributions = [
            distribution for distribution in spec.distributions if distribution in versions
        ]
        version = versions[distributions[0]]
        succeeded, last_line = probes[name]
        libraries.append(LibraryStatus(name, version, succeeded, None if succeeded else last_line))
        # An import failure is a separate problem only if no other problem explains it.
        if succeeded or unmet_requirements.get(distributions[0]):
            continue
        if not _has_broken_dependency(name, probes, bool(mismatches)):
            command = _format_reinstall_command(name, distributions, version)
            problems.append(Problem(f"{name} does not load: {last_line}", command))

    verified_backends: list[str] = []
    if torch_info and torch_info["gpus"] and importlib.util.find_spec("recloop.sparse"):
        kernel_choices = ["recloop"]
        if "fbgemm-gpu" in versions and "TorchRec" in working_libraries:
            kernel_choices.append("fbgemm")
        verified_backends, backend_problems = check_gpu_backends(kernel_choices)
        problems += backend_problems
    return {
        "ok": not problems,
        "python": sys.executable,
        "versions": system_info.get_versions(),
        "hardware": hardware,
        "torch": torch_info,
        "verified_backends": verified_backends,
        "libraries": list(map(dataclasses.asdict, libraries)),
        "problems": list(map(dataclasses.asdict, dict.fromkeys(problems))),
    }
