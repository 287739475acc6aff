"""`recbench demo`."""

import dataclasses
import sys
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from recloop.bench.cli.console import (
    CommandResult,
    JsonFlag,
    execute_command,
    format_scores,
    require_module,
)
from recloop.bench.cli.train import format_training_result

_TEST_ROW_COUNT = 20_000


def _run_demo(directory: Path, row_count: int) -> CommandResult:
    import pyarrow.csv
    import torch

    from recloop import sparse
    from recloop.bench.datasets.synthetic_clicks import write_click_log

    train_path = directory / "train.csv"
    test_path = directory / "test.csv"
    run_directory = directory / "run"
    message = f"generating {row_count:,} impressions; a first run also compiles kernels"
    print(message, file=sys.stderr)
    write_click_log(train_path, row_count, seed=0)
    true_probabilities = write_click_log(test_path, _TEST_ROW_COUNT, seed=1)
    result = sparse.train(train_path, run_directory, label="clicked")
    labels = pyarrow.csv.read_csv(test_path)["clicked"].to_numpy()
    oracle_metrics = sparse.ClickMetrics()
    oracle_metrics.update(torch.tensor(true_probabilities).logit(), torch.tensor(labels))
    test_metrics = sparse.evaluate(run_directory, test_path)
    oracle_auc = oracle_metrics.compute()["auc"]
    return dataclasses.asdict(result) | test_metrics | {"auc_of_true_probabilities": oracle_auc}


def _format_result(result: CommandResult) -> str:
    return (
        f"{format_training_result(result)}\ntest: {format_scores(result)}\n"
        f"The true click probabilities reach AUC {result['auc_of_true_probabilities']:.4f}.\n"
        "Next: recbench train YOUR_FILE.csv --label COLUMN --out runs/first"
    )


def demo(
    rows: Annotated[int, Option(min=1000, max=10_000_000, help="Rows to generate.")] = 200_000,
    as_json: JsonFlag = False,
) -> None:
    """Generate a click log, train on it and report."""
    require_module("recloop.sparse", "recloop-sparse")
    with tempfile.TemporaryDirectory(prefix="recloop-demo-") as directory:
        execute_command(lambda: _run_demo(Path(directory), rows), _format_result, as_json)
