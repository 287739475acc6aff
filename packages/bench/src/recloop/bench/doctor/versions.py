"""Version conflicts among the installed distributions."""

import dataclasses
import importlib.metadata
from collections.abc import Iterator, Mapping

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from recloop.bench.doctor.install_commands import format_install_command, format_uninstall_command

_TORCH_MINOR_OFFSET = 5  # TorchRec and FBGEMM 1.9 are built for torch 2.14, and 1.8 for 2.13
_TORCHREC_SERIES = "1.9"
_TORCHREC_REQUIREMENTS = "tensordict", "torchmetrics==1.0.3", "tqdm", "pyre-extensions"


@dataclasses.dataclass(frozen=True)
class Problem:
    """A problem with the installation. The field names are keys of `doctor --json`."""

    what: str
    """The description."""
    mend: str
    """The shell command that fixes it."""


def get_installed_versions() -> dict[str, str]:
    """Return versions by canonical name. Among duplicates, the first on `sys.path` is used."""
    distributions = reversed(list(importlib.metadata.distributions()))
    return {
        canonicalize_name(distribution.name): distribution.version
        for distribution in distributions
        if distribution.name
    }


def _get_series(version: str) -> str:
    """Return `MAJOR.MINOR`."""
    return "{}.{}".format(*Version(version).release, 0)


def _get_torch_series(torchrec_series: str) -> str:
    return f"2.{Version(torchrec_series).minor + _TORCH_MINOR_OFFSET}"


def _format_fbgemm_requirement(series: str, has_gpu: bool) -> str:
    return f"fbgemm-gpu{'' if has_gpu else '-cpu'}=={series}.*"


def format_torchrec_install_command(has_gpu: bool) -> str:
    """Use `--no-deps`, because TorchRec's metadata always requires FBGEMM's CUDA build."""
    torch = f"torch=={_get_torch_series(_TORCHREC_SERIES)}.*"
    fbgemm = _format_fbgemm_requirement(_TORCHREC_SERIES, has_gpu)
    commands = [
        format_install_command(torch, *_TORCHREC_REQUIREMENTS),
        format_install_command("--no-deps", f"torchrec=={_TORCHREC_SERIES}.*", fbgemm),
    ]
    return " && ".join(commands)


def find_version_mismatches(versions: Mapping[str, str], has_gpu: bool) -> Iterator[Problem]:
    """Yield conflicts among torch, TorchRec and FBGEMM, which their metadata does not declare."""
    builds = [name for name in ("fbgemm-gpu", "fbgemm-gpu-cpu") if name in versions]
    if not builds and "torchrec" not in versions:
        return
    series = _get_series(versions.get("torchrec") or versions[builds[0]])
    description = None
    if not builds:
        description = "TorchRec requires FBGEMM, which is not installed"
    elif len(builds) == 2:
        description = "FBGEMM's CPU and CUDA builds are both installed, in the same directory"
    elif builds == ["fbgemm-gpu"] and not has_gpu:
        description = "FBGEMM is the CUDA build, which does not load without a usable GPU"
    elif builds == ["fbgemm-gpu-cpu"] and has_gpu:
        description = "FBGEMM is the CPU build, so TorchRec cannot use the GPU"
    elif _get_series(versions[builds[0]]) != series:
        description = f"TorchRec {series} requires FBGEMM {series}, found {versions[builds[0]]}"
    if description:
        commands = [format_uninstall_command(*builds)] if builds else []
        fbgemm = _format_fbgemm_requirement(series, has_gpu)
        commands.append(format_install_command("--no-deps", fbgemm))
        yield Problem(description, " && ".join(commands))

    expected_torch = _get_torch_series(series)
    torch_version = versions.get("torch")
    if torch_version is None or _get_series(torch_version) != expected_torch:
        description = (
            f"TorchRec and FBGEMM {series} are built for torch {expected_torch}, "
            f"found {torch_version or 'none'}"
        )
        yield Problem(description, format_install_command(f"torch=={expected_torch}.*"))


def find_unmet_requirements(distribution: str, versions: Mapping[str, str]) -> Iterator[Problem]:
    """Check the declared requirements. recloop's optional ones are checked only if installed."""
    for requirement in map(Requirement, importlib.metadata.requires(distribution) or ()):
        name = canonicalize_name(requirement.name)
        version = versions.get(name)
        if name == "fbgemm-gpu":  # see find_version_mismatches
            continue
        is_optional = requirement.marker and not requirement.marker.evaluate({"extra": ""})
        if is_optional and not (version and distribution.startswith("recloop")):
            continue
        if version is not None and requirement.specifier.contains(version, prereleases=True):
            continue
        specifier = f"{requirement.name}{requirement.specifier}"
        if name.startswith("recloop"):
            command = format_install_command(name)
        elif name == "torchrec":
            command = format_install_command("--no-deps", specifier)
        else:
            command = format_install_command(specifier)
        yield Problem(f"{distribution} requires {specifier}, found {version or 'none'}", command)
