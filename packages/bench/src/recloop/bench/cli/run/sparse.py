"""`recbench run sparse`."""

from typing import Annotated

from typer import Option

from recloop.bench.cli.console import CommandResult, exit_with_error, format_table, require_module
from recloop.bench.cli.run.options import Suite, suite_command

_BASELINE_LABELS = {"torchrec": "TorchRec", "pytorch": "PyTorch"}
_SETUP_TEMPLATE = "on {device}, in {precision}, with kernels={kernels}"
_GPU_SETUP_TEMPLATE = (
    "{workload}: {speedup:.2f}x the fastest baseline, {baseline}; " + _SETUP_TEMPLATE
)


def _format_row(summary: CommandResult, baselines: list[str]) -> list[str]:
    step_ms = summary["step_ms"]
    digits = 3 if summary["device"] == "cuda" else 2
    times = [
        f"{step_ms[name]:.{digits}f}" if name in step_ms else "" for name in ("recloop", *baselines)
    ]
    speedups = [
        f"{step_ms[name] / step_ms['recloop']:.2f}x" if name in step_ms else ""
        for name in baselines
    ]
    return [summary["workload"], *times, *speedups, f"{summary['examples_per_s']:,.0f}"]


def _format_result(result: CommandResult) -> str:
    summaries = result.get("workloads", [result])
    names = dict.fromkeys(name for summary in summaries for name in summary["step_ms"])
    baselines = [name for name in names if name != "recloop"]
    labels = [_BASELINE_LABELS.get(name, name.replace("-", " ")) for name in baselines]
    header = ["ms per step", "recloop", *labels, *(f"vs {label}" for label in labels), "examples/s"]
    lines = [format_table(header, [_format_row(summary, baselines) for summary in summaries])]
    if summaries[0]["device"] == "cuda":
        lines += [_GPU_SETUP_TEMPLATE.format_map(summary) for summary in summaries]
    else:
        lines.append(_SETUP_TEMPLATE.format_map(summaries[0]))
    lines += [
        f"{summary['workload']}: the lookup moves {summary['lookup_gb_per_s']:,.0f} GB/s, "
        f"{summary['lookup_bandwidth_share']:.0%} of the copy bandwidth"
        for summary in summaries
        if "lookup_gb_per_s" in summary
    ]
    return "\n".join(lines)


@suite_command(needs={"recloop.sparse": "recloop-sparse"})
def sparse(
    workload: Annotated[
        str | None,
        Option(
            metavar="multi-hot|small-batch|kaggle|mlperf|nvidia-dlrm|variants",
            help="By default the first three, and on a GPU five. `variants` is kaggle with each "
            "other model, optimizer and shape, which can also be named. Commas separate several.",
        ),
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, max=1000, help="Timed steps per run. By default 4 intervals.")
    ] = None,
    workers: Annotated[int, Option(min=1, help="With several, the only baseline is TorchRec.")] = 1,
    device: Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to train.")] = "auto",
    kernels: Annotated[
        str | None,
        Option(metavar="recloop|triton|fbgemm|pytorch", help="By default recloop, as in train."),
    ] = None,
    precision: Annotated[
        str | None,
        Option(
            metavar="fp32|tf32|bf16",
            help="For all candidates. By default as in train; on a GPU, compiled PyTorch runs in "
            "tf32 and in bf16, and mlperf and nvidia-dlrm run in bf16.",
        ),
    ] = None,
    max_rows: Annotated[int | None, Option(min=1, help="The maximum rows per table.")] = None,
) -> Suite:
    """A training step, against stock TorchRec and eager or compiled PyTorch."""
    from recloop.bench.suites.sparse.suite import create_benchmark, summarize_cases
    from recloop.bench.suites.sparse.workloads import LARGE_WORKLOADS, VARIANTS, WORKLOADS
    from recloop.core import choose_device

    workloads_by_name = WORKLOADS | LARGE_WORKLOADS | VARIANTS
    on_gpu = choose_device(device, workers).type == "cuda"
    names = workload.replace("variants", ",".join(VARIANTS)).split(",") if workload else []
    for name in names:
        if name not in workloads_by_name:
            valid_names = ", ".join(workloads_by_name)
            exit_with_error(f"unknown workload {name!r}; --workload accepts {valid_names}")
    if workers > 1 or not on_gpu:
        require_module("torchrec", "recloop-sparse[torchrec]")
    default_workloads = WORKLOADS | LARGE_WORKLOADS if on_gpu else WORKLOADS
    workloads = [workloads_by_name[name] for name in dict.fromkeys(names or default_workloads)]
    if max_rows:
        workloads = [shape.limit_rows(max_rows) for shape in workloads]
    benchmarks = [
        create_benchmark(shape, steps, workers, device, kernels, precision) for shape in workloads
    ]
    return Suite(benchmarks, summarize_cases, _format_result)
