"""`recbench run launch`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from recloop.bench.cli.console import CommandResult, exit_with_error, require_module
from recloop.bench.cli.run.options import Suite, suite_command

_QUICK_IMAGE_COUNT = 19_200
_REQUIREMENTS = {"ray": ("ray", "recloop-core[ray]"), "tutorial": ("PIL", "pillow")}


def _format_result(result: CommandResult) -> str:
    accuracies = [f"{name} {accuracy:.2%}" for name, accuracy in result["accuracy"].items()]
    return "  test accuracy: " + ", ".join(accuracies)


@suite_command(needs={"recloop.core": "recloop-core"})
def launch(
    epochs: Annotated[int, Option(min=1, help="Passes over the images in each run.")] = 1,
    workers: Annotated[int | None, Option(min=1, help="By default, up to 4 that fit.")] = None,
    cpus_per_worker: Annotated[
        int | None, Option(min=1, help="By default, the cores are divided evenly.")
    ] = None,
    use_gpu: Annotated[bool, Option("--use-gpu", help="A GPU for each worker.")] = False,
    batch_size: Annotated[int, Option(min=1, help="The global batch size.")] = 64,
    quick: Annotated[bool, Option("--quick", help="One run, on a third of the images.")] = False,
    address: Annotated[
        str | None, Option(help="An existing Ray cluster. By default, a private local one.")
    ] = None,
    data: Annotated[
        Path | None, Option(help="The four idx files. By default the system's, or a download.")
    ] = None,
    download: Annotated[bool, Option("--download", help="Download missing files.")] = False,
    mirror: Annotated[str | None, Option(metavar="URL", help="Where to download from.")] = None,
    torch_layers: Annotated[
        bool, Option("--torch-layers", help="nn.Linear instead of recloop's fused layers.")
    ] = False,
    skip: Annotated[
        list[str] | None, Option(metavar="ray|tutorial", help="A candidate to exclude.")
    ] = None,
) -> Suite:
    """Fashion-MNIST under Ray Train, DistributedDataParallel and PyTorch's tutorial loop."""
    if unknown_names := set(skip or ()) - _REQUIREMENTS.keys():
        exit_with_error(f"--skip must be ray or tutorial, got {min(unknown_names)!r}")
    for name, requirement in _REQUIREMENTS.items():
        if name not in (skip or ()) or (address and name == "ray"):
            require_module(*requirement)
    if not torch_layers:
        require_module("recloop.sparse", "recloop-sparse")
    from recloop.bench.datasets import fashion_mnist
    from recloop.bench.suites.launch import suite
    from recloop.bench.suites.launch.jobs import LaunchWorkload

    directory = fashion_mnist.fetch_dataset(
        data, mirror or (fashion_mnist.DEFAULT_MIRROR if download else None)
    )
    train = fashion_mnist.read_split(directory, "train").take_first(
        _QUICK_IMAGE_COUNT if quick else None
    )
    test = fashion_mnist.read_split(directory, "t10k")
    workload = LaunchWorkload(
        train, test, epochs, batch_size, use_gpu, bool(address), not torch_layers
    )
    launch_settings = suite.resolve_launch_settings(workload, workers, cpus_per_worker, address)
    benchmark = suite.create_benchmark(
        workload, launch_settings, skip or (), runs=1 if quick else 3
    )
    return Suite([benchmark], suite.summarize_cases, _format_result)
