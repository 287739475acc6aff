"""`recbench run loop`, `checkpoint`, `prepare` and `scorer`."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from recloop.bench.cli.console import CommandResult, format_table
from recloop.bench.cli.run.options import ScratchDirectory, Suite, suite_command


def _format_loop_result(result: CommandResult) -> str:
    return f"  fit adds {result['overhead']:.1%} to a step of {result['step_ms']['by hand']:.3f} ms"


@suite_command(needs={"recloop.core": "recloop-core"})
def loop(
    rounds: Annotated[int, Option(min=1, help="Timed epochs in each run.")] = 10,
) -> Suite:
    """The training loop on a small MLP, against a manual PyTorch loop."""
    from recloop.bench.suites import loop

    return Suite([loop.create_benchmark(rounds)], loop.summarize_cases, _format_loop_result)


def _format_checkpoint_result(result: CommandResult) -> str:
    rows = [
        ["torch.save and fsync", result["torch_save_s"]],
        ["stall, first save", result["first_stall_s"]],
        ["stall, later saves", result["stall_s"]],
        ["training time lost for each save", result["time_lost_s"]],
    ]
    lines = [
        [name, f"{seconds:.3f}", f"{seconds / result['torch_save_s']:.1%}"]
        for name, seconds in rows
    ]
    memory = f"  extra memory: {result['extra_copies']:.2f} copies of {result['state_gb']:.2f} GB"
    return f"{format_table(['', 'seconds', 'of torch.save'], lines)}\n{memory}"


@suite_command(needs={"recloop.sparse": "recloop-sparse"})
def checkpoint(
    gigabytes: Annotated[float, Option(min=0.01, help="The size of the tables.")] = 2.0,
    saves: Annotated[int, Option(min=1, help="Timed saves in each run, after the first.")] = 3,
    folder: ScratchDirectory = None,
) -> Iterator[Suite]:
    """The training stall of an asynchronous checkpoint, against torch.save and fsync."""
    from recloop.bench.suites.checkpoint import create_benchmark, summarize_cases

    with tempfile.TemporaryDirectory(prefix="recloop-", dir=folder) as directory:
        yield Suite(
            [create_benchmark(gigabytes, saves, Path(directory))],
            summarize_cases,
            _format_checkpoint_result,
        )


@suite_command(needs={"recloop.sparse": "recloop-sparse"})
def prepare(
    rows: Annotated[int, Option(min=3000, help="Rows of Criteo-layout text.")] = 4_000_000,
    folder: ScratchDirectory = None,
) -> Iterator[Suite]:
    """Preprocessing of a text file: rows per second and peak memory."""
    from recloop.bench.suites.preprocessing import create_benchmark, summarize_cases

    template = "  {rows_per_s:,.0f} rows/s, peak memory {peak_gb:.2f} GB"
    with tempfile.TemporaryDirectory(prefix="recloop-", dir=folder) as directory:
        yield Suite([create_benchmark(rows, Path(directory))], summarize_cases, template.format_map)


@suite_command(needs={"recloop.sparse": "recloop-sparse", "onnxruntime": "recloop-sparse[export]"})
def scorer(
    records: Annotated[int, Option(min=1, max=100_000, help="Records to time.")] = 3000,
) -> Iterator[Suite]:
    """The latency of an exported model on one raw record."""
    from recloop.bench.suites.serving import create_benchmark, summarize_cases

    template = (
        "  one record: median {median_ms:.2f} ms, 99th percentile {p99_ms:.2f} ms, within "
        "{largest_difference:.0e} of predict\n  a file: {rows_per_s:,.0f} rows/s"
    )
    with tempfile.TemporaryDirectory(prefix="recloop-") as directory:
        yield Suite(
            [create_benchmark(records, Path(directory))], summarize_cases, template.format_map
        )
