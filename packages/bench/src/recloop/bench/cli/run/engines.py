"""`recbench run engines`."""

from typing import Annotated

from typer import Option

from recloop.bench.cli.console import exit_with_error
from recloop.bench.cli.run.options import Suite, suite_command


@suite_command(needs={"recloop.engines": "recloop-engines"})
def engines(
    zero: Annotated[
        list[int] | None, Option(min=0, max=3, help="A ZeRO stage; repeatable. By default, all.")
    ] = None,
    workers: Annotated[int, Option(min=1)] = 1,
    width: Annotated[int, Option(min=1, help="The hidden size of both MLPs.")] = 512,
    batch_size: Annotated[int, Option(min=1, help="The global batch size.")] = 256,
    steps: Annotated[int, Option(min=1, help="Timed steps in each run.")] = 60,
    precision: Annotated[str, Option(metavar="fp32|bf16")] = "fp32",
    device: Annotated[str, Option(metavar="auto|cpu|cuda")] = "auto",
    with_fit: Annotated[bool, Option("--fit", help="Also time the step inside fit.")] = False,
) -> Suite:
    """A GAN training step, against a manual loop over the same DeepSpeed engines."""
    from recloop.bench.suites.engines import GanWorkload, create_benchmark, summarize_cases
    from recloop.core.device.selection import choose_device
    from recloop.engines import EngineSettings

    if batch_size % workers:
        exit_with_error(f"--batch-size {batch_size} must be divisible by --workers {workers}")
    common_settings = {"precision": precision, "device": choose_device(device).type}
    stage_settings = [
        EngineSettings.load(common_settings, {"zero_stage": stage})
        for stage in sorted({*(zero or range(4))})
    ]
    workloads = [GanWorkload(settings, width, batch_size, steps) for settings in stage_settings]
    format_result = "  the largest overhead is {overhead:+.1%}".format_map
    return Suite(
        [create_benchmark(workload, workers, with_fit) for workload in workloads],
        summarize_cases,
        format_result,
    )
