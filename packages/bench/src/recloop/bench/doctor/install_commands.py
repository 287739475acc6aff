"""Shell commands that modify the current Python environment."""

import importlib.metadata
import json
import shlex
import sys

_DISTRIBUTION = "recloop-bench"


def _format_pip_command(subcommand: str, *arguments: str) -> str:
    installer = importlib.metadata.distribution(_DISTRIBUTION).read_text("INSTALLER") or ""
    if installer.strip() == "uv":  # uv environments have no pip
        return shlex.join(["uv", "pip", subcommand, "--python", sys.executable, *arguments])
    flags = ["-y"] if subcommand == "uninstall" else []
    return shlex.join([sys.executable, "-m", "pip", subcommand, *flags, *arguments])


def _find_packages_url() -> str | None:
    """Return the URL of the `packages` directory that recloop-bench was installed from."""
    direct_url = importlib.metadata.distribution(_DISTRIBUTION).read_text("direct_url.json")
    origin = json.loads(direct_url or "{}")
    url = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}#subdirectory={origin.get('subdirectory')}"
    return url.removesuffix("/bench") if url.endswith("packages/bench") else None


def format_install_command(*arguments: str) -> str:
    """Return a `pip install` command.

    recloop is not on PyPI, so its packages get a URL or path to prevent dependency confusion.
    """
    requirements = {
        argument.partition("[")[0]: argument
        for argument in arguments
        if argument.startswith("recloop-")
    }
    if not requirements:
        return _format_pip_command("install", *arguments)
    # pip needs the location of the dependency recloop-core too.
    requirements = {"recloop-core": "recloop-core"} | requirements
    packages_url = _find_packages_url()
    specifiers = []
    for name, requirement in requirements.items():
        directory = name.removeprefix("recloop-")
        if packages_url:
            specifiers.append(f"{requirement} @ {packages_url}/{directory}")
        else:
            specifiers.append(f"./packages/{directory}{requirement.removeprefix(name)}")
    command = _format_pip_command("install", *specifiers)
    return command if packages_url else f"{command}  # in a clone of recloop"


def format_uninstall_command(*distributions: str) -> str:
    return _format_pip_command("uninstall", *distributions)
