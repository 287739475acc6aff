"""`recbench run train` and `recbench run lifecycle`."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from recloop.bench.cli.console import CommandResult, exit_with_error, require_module
from recloop.bench.cli.run.options import ScratchDirectory, Suite, suite_command

_TRAIN_CASES = ("file", "store", "predict")
_LIFECYCLE_CASES = ("evaluation", "resume", "warm-start", "export", "start")
_TEMPLATES_BY_KEY = {
    "cpu_auc": "file to model: {seconds:.1f} s, AUC {auc:.4f}; "
    "on the CPU: {cpu_seconds:.1f} s, AUC {cpu_auc:.4f}",
    "torchrec_steps_s": "file to model: {seconds:.1f} s, AUC {auc:.4f}; "
    "TorchRec's kaggle steps for as many rows: {torchrec_steps_s:.1f} s",
    "store_share": "from the store: {store_rows_per_s:,.0f} rows/s, "
    "{store_share:.1%} of the speed from memory",
    "store_over_step": "from the store: {store_rows_per_s:,.0f} rows/s, "
    "{store_over_step:.1%} of the speed of the step alone",
    "predict_rows_per_s": "predict: {predict_rows_per_s:,.0f} rows/s, "
    "{predict_over_train:.2f}x training from the file, {predict_over_steps:.2f}x its steps alone",
}
_CASES_HELP = "By default all. Separate several by commas."
_LogFile = Annotated[
    Path | None, Option(exists=True, dir_okay=False, help="A file in Criteo's format.")
]


def _parse_cases(flag: str | None, valid_names: Sequence[str], device: str = "cpu") -> list[str]:
    names = list(dict.fromkeys(flag.split(",") if flag else valid_names))
    for name in names:
        if name not in valid_names:
            exit_with_error(f"unknown case {name!r}; --case accepts {', '.join(valid_names)}")
    if device == "cpu" and {"file", "evaluation", "start"} & {*names}:
        require_module("torchrec", "recloop-sparse[torchrec]")
    if "export" in names:
        require_module("onnxscript", "recloop-sparse[export]")
    return names


def _format_train_result(result: CommandResult) -> str:
    return "\n".join(
        template.format_map(result) for key, template in _TEMPLATES_BY_KEY.items() if key in result
    )


@suite_command(needs={"recloop.sparse": "recloop-sparse"})
def train(
    case: Annotated[str | None, Option(metavar="|".join(_TRAIN_CASES), help=_CASES_HELP)] = None,
    rows: Annotated[int, Option(min=3000, help="Rows of Criteo-layout text.")] = 1_000_000,
    log: _LogFile = None,
    test: _LogFile = None,
    device: Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to train.")] = "cpu",
    folder: ScratchDirectory = None,
) -> Iterator[Suite]:
    """End to end: training from a raw file, the encoded dataset, and prediction."""
    from recloop.bench.suites.end_to_end import CriteoFiles, create_benchmark, summarize_cases
    from recloop.core import choose_device

    device = choose_device(device).type
    names = _parse_cases(case, _TRAIN_CASES, device)
    if (log is None) != (test is None):
        exit_with_error("--log and --test must be passed together")
    with tempfile.TemporaryDirectory(prefix="recloop-", dir=folder) as scratch:
        directory = Path(scratch)
        if log and test:
            logs = CriteoFiles(log, test, directory, device)
        else:
            logs = CriteoFiles.generate_synthetic(rows, directory, device)
        yield Suite(
            [create_benchmark(name, logs) for name in names], summarize_cases, _format_train_result
        )


@suite_command(needs={"recloop.sparse": "recloop-sparse"})
def lifecycle(
    case: Annotated[
        str | None, Option(metavar="|".join(_LIFECYCLE_CASES), help=_CASES_HELP)
    ] = None,
    max_rows: Annotated[int, Option(min=1, help="The maximum rows per table.")] = 1_000_000,
    folder: ScratchDirectory = None,
) -> Iterator[Suite]:
    """CPU evaluation, loading, export and startup, against TorchRec or eager PyTorch."""
    from recloop.bench.suites.lifecycle import create_benchmark, summarize_cases
    from recloop.bench.suites.sparse.workloads import WORKLOADS

    names = _parse_cases(case, _LIFECYCLE_CASES)
    workload = WORKLOADS["kaggle"].limit_rows(max_rows)
    with tempfile.TemporaryDirectory(prefix="recloop-", dir=folder) as scratch:
        yield Suite(
            [create_benchmark(name, workload, Path(scratch)) for name in names], summarize_cases
        )
