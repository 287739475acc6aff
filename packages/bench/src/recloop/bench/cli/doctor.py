"""`recbench doctor`."""

import typer

from recloop.bench.cli.console import CommandResult, JsonFlag, execute_command


def _format_devices(result: CommandResult) -> list[str]:
    hardware = result["hardware"]
    torch = result["torch"]
    lines = [f"CPU: {hardware['cpu']}, {hardware['cores']} cores, {hardware['memory_gb']} GB"]
    lines.append(f"GPUs: {', '.join(hardware['gpus']) or 'none'}")
    if torch:
        build = f"for CUDA {torch['cuda']}" if torch["cuda"] else "for the CPU"
        resources = f"{torch['threads']} thread(s) and {len(torch['gpus'])} GPU(s)"
        lines.append(f"PyTorch is built {build}, and can use {resources}")
        if torch["cuda"] and hardware["gpus"] and not torch["gpus"]:
            lines.append(f"  the driver must support CUDA {torch['cuda']}: see nvidia-smi")
    lines += [f"the {name} backend matches the CPU" for name in result["verified_backends"]]
    return lines


def _format_library(library: CommandResult) -> str:
    if library["version"] is None:
        return f"{library['name']} is not installed. To add it:\n    {library['install']}"
    state = "loads" if library["loads"] else f"DOES NOT LOAD: {library['error']}"
    return f"{library['name']} {library['version']} {state}"


def _format_diagnosis(result: CommandResult) -> str:
    versions = [f"{name} {version}" for name, version in result["versions"].items()]
    libraries = [_format_library(library) for library in result["libraries"]]
    problems = [
        f"problem: {problem['what']}\n    {problem['mend']}" for problem in result["problems"]
    ]
    sections = versions, _format_devices(result), libraries, problems or ["no problems found"]
    return "\n\n".join("\n".join(lines) for lines in sections)


def doctor(as_json: JsonFlag = False) -> None:
    """Show versions and devices, import each library, and print a fix for each problem."""
    from recloop.bench.doctor.checks import diagnose_installation

    if not execute_command(diagnose_installation, _format_diagnosis, as_json)["ok"]:
        raise typer.Exit(1)
