"""The latency and throughput of an exported model on raw records."""

import functools
import itertools
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from recloop import sparse
from recloop.bench import Benchmark, Case, turns

_DATA_SETTINGS = {"format": "criteo", "valid_share": 0.1}
_ROW_COUNT = 100_000
_SCORE_TOLERANCE = 1e-4


def _time_scorer(
    export_directory: Path, path: Path, expected_scores: NDArray[np.floating]
) -> dict[str, object]:
    scorer = sparse.Scorer(export_directory)
    with path.open() as file:
        lines = itertools.islice(file, len(expected_scores))
        rows = [line.rstrip("\n").split("\t") for line in lines]
    records = [dict(zip(scorer.spec.settings.columns, row, strict=True)) for row in rows]
    for _ in turns(1, warm_up=1):
        timestamps = [time.perf_counter()]
        scores = []
        for record in records:
            scores.append(scorer.score_record(record))
            timestamps.append(time.perf_counter())
    scorer.score(path)  # loads the batch kernels
    start_time = time.perf_counter()
    scorer.score(path)
    elapsed_s = time.perf_counter() - start_time
    latencies_s = np.diff(timestamps)
    return {
        "rows_per_s": _ROW_COUNT / elapsed_s,
        "examples": len(records),
        "median_ms": np.median(latencies_s) * 1e3,
        "p99_ms": np.quantile(latencies_s, 0.99) * 1e3,
        "largest_difference": np.abs(np.array(scores) - expected_scores).max(),
    }


def _check_scores(case: Case) -> str | None:
    for sample in case["recloop"].samples:
        difference = sample.values["largest_difference"]
        if not difference <= _SCORE_TOLERANCE:
            return (
                f"score_record differs from predict by {difference:g}; "
                f"the tolerance is {_SCORE_TOLERANCE:g}"
            )
    return None


def create_benchmark(record_count: int, directory: Path) -> Benchmark:
    """Score the default model on records of 39 string fields."""
    # Imported here to keep it out of the job's process, whose peak memory is measured.
    from recloop.bench.datasets.synthetic_criteo import write_criteo_log

    path = directory / "log.tsv"
    run_directory = directory / "run"
    export_directory = directory / "out"
    write_criteo_log(path, _ROW_COUNT)
    sparse.train(path, run_directory, data=_DATA_SETTINGS, steps=50)
    sparse.export(run_directory, export_directory)
    expected_scores = sparse.predict(run_directory, path)[:record_count]
    job = functools.partial(_time_scorer, export_directory, path, expected_scores)
    return Benchmark(
        "scorer",
        {"recloop": job},
        settings={"records": record_count},
        runs=3,
        time_budget_s=0,
        warm_up_runs=0,
        check=_check_scores,
    )


def summarize_cases(cases: list[Case]) -> dict[str, float]:
    keys = "median_ms", "p99_ms", "rows_per_s", "largest_difference"
    return {key: cases[0]["recloop"].median(key) for key in keys}
