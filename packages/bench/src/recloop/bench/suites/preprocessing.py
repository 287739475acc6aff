"""Preprocessing of a text file into an encoded dataset."""

import functools
import os
import tempfile
from pathlib import Path

from recloop import sparse
from recloop.bench import Benchmark, Case, turns
from recloop.core.observability.console import log_info

_DATA_SETTINGS = {"format": "criteo", "valid_share": 0.1}
_WARM_UP_ROW_COUNT = 2000


def _time_prepare(warm_up_path: Path, path: Path, row_count: int) -> dict[str, object]:
    """Time everything from the input's checksum to the final flush. The warm-up loads kernels."""
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        os.sync()
        for index in turns(1, warm_up=1):
            settings = sparse.DataSettings.load(_DATA_SETTINGS)
            sparse.prepare(path if index else warm_up_path, f"{directory}/{index}", settings)
    return {"examples": row_count}


def create_benchmark(row_count: int, directory: Path) -> Benchmark:
    # Imported here to keep it out of the job's process, whose peak memory is measured.
    from recloop.bench.datasets.synthetic_criteo import write_criteo_log

    log_info(f"writing {row_count:,} rows")
    warm_up_path = directory / f"{_WARM_UP_ROW_COUNT}.tsv"
    path = directory / f"{row_count}.tsv"
    write_criteo_log(warm_up_path, _WARM_UP_ROW_COUNT)
    write_criteo_log(path, row_count)
    job = functools.partial(_time_prepare, warm_up_path, path, row_count)
    return Benchmark(
        "prepare",
        {"recloop": job},
        settings={"rows": row_count},
        runs=3,
        time_budget_s=0,
        warm_up_runs=0,
    )


def summarize_cases(cases: list[Case]) -> dict[str, float]:
    runs = cases[0]["recloop"]
    return {
        "rows": cases[0].settings["rows"],
        "seconds": runs.train_time_s.median,
        "rows_per_s": runs.throughput.median,
        "peak_gb": max(runs.peak_bytes.values()) / 1e9,
    }
