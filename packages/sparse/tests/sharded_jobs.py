"""Training runs that the tests repeat with several world sizes."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

from recloop import core, sparse
from recloop.core import RunFolder, UserError, workers

# The last batch has one row, so some ranks get an empty local batch.
ROW_COUNT = 1025
BATCH_SIZE = 64


def write_log(path, rows=ROW_COUNT, seed=0):
    """Write a synthetic click log of `rows` examples as CSV, and return `path`."""
    rng = np.random.default_rng(seed)
    user = rng.integers(40, size=rows)
    item = rng.zipf(1.5, rows) % 60
    price = rng.random(rows)
    tags = ["|".join(map(str, rng.integers(30, size=rng.integers(6)))) for _ in range(rows)]
    clicked = rng.random(rows) < 0.2 + 0.3 * (user % 2) + 0.3 * price * (item % 3 == 0)
    columns = {
        "user": user,
        "item": item,
        "price": price,
        "tags": tags,
        "device": user % 2 == 0,
        "worth": rng.choice([0, 0.5, 1, 4], rows),
        "clicked": clicked.astype(int),
    }
    pyarrow.csv.write_csv(pa.table(columns), path)
    return path


def train(log_path, output_directory, *overrides, valid=()):
    """Train on a log from `write_log`. Later `overrides` of the settings take precedence."""
    data = {
        "label": "clicked",
        "lists": {"tags": "|"},
        "categorical": ["device"],
        "weight": "worth",
    }
    defaults = {"data": data, "steps": 50, "batch_size": BATCH_SIZE, "log": {"progress": False}}
    settings = sparse.TrainSettings.load(defaults, *overrides)
    return sparse.train(log_path, output_directory, settings, valid=valid)


def train_runs(log_path, parent_directory, runs):
    """Return the result or the error message of each run, by name."""
    results = {}
    for name, overrides in runs.items():
        try:
            results[name] = train(log_path, parent_directory / name, *overrides)
        except (UserError, core.NonFiniteError) as error:
            results[name] = str(error)
    return results


def load_last_state(run_directory):
    with RunFolder(run_directory).reading("last") as checkpoint:
        task_state = checkpoint.load("task")
    optimizer_states = {name: saved["state"] for name, saved in task_state["optimizers"].items()}
    return {"step": checkpoint.step, "model": task_state["model"], **optimizer_states}


def assert_same(actual_run, expected_run, within=1e-4):
    """Compare the last checkpoints of two run directories, with absolute tolerance `within`."""
    actual = load_last_state(actual_run)
    expected = load_last_state(expected_run)
    torch.testing.assert_close(actual, expected, rtol=0, atol=within)


def configure_optimizer(optimizer_type, lr=0.05):
    return {"embeddings": {"optimizer": optimizer_type, "lr": lr, "eps": 1e-5}}


MIXED_SHARDING = {
    "sharding": {"kinds": {"tags": "row_wise", "device": "row_wise", "user": "table_wise"}}
}
COLUMN_WISE = {"sharding": {"kind": "column_wise"}}
FBGEMM = {"sharding": {"kernels": "fbgemm"}}
WARMUP = {"schedule": {"warmup_steps": 5}}
VALIDATION = {"data": {"valid_share": 0.2, "group": "user"}}
LOG_WEIGHTS = {"log": {"weights": ["tables.*"]}}
LARGE_TABLE = {"data": {"hash_rows": {"user": 100_000}}, "sharding": {"memory_gb": 0.024}}

SEED_RUNS = {
    f"seed {seed}": [{"seed": seed}, MIXED_SHARDING if seed % 2 else {}] for seed in range(10)
}
VARIANT_RUNS = {
    "row-wise": [{"sharding": {"kind": "row_wise"}}, LOG_WEIGHTS],
    "gradient accumulation": [{"update": {"accumulate": 4}}, MIXED_SHARDING],
    "sum pooling": [{"embeddings": {"pooling": "sum", "widths": {"user": 5}}}, MIXED_SHARDING],
    "sgd": [
        configure_optimizer("sgd", 1.0),
        MIXED_SHARDING,
        {"schedule": {"warmup_steps": 5, "decay": "cosine"}},
    ],
    "rowwise_adagrad": [configure_optimizer("rowwise_adagrad"), MIXED_SHARDING],
    "fbgemm rowwise_adagrad": [configure_optimizer("rowwise_adagrad"), MIXED_SHARDING, FBGEMM],
    "adam": [configure_optimizer("adam", 0.01), MIXED_SHARDING],
    "column-wise adagrad": [configure_optimizer("adagrad"), COLUMN_WISE, LOG_WEIGHTS],
    "shared table": [
        {"data": {"shared": {"tags": "item"}}},
        {"sharding": {"kinds": {"item": "row_wise"}}},
    ],
    "two labels": [{"data": {"label": ["clicked", "device"], "categorical": []}}, VALIDATION],
    "dlrm": [{"model": {"name": "dlrm"}}],
    "dcnv2": [{"model": {"name": "dcnv2"}}],
    "masknet": [{"model": {"name": "masknet"}}],
    "table exceeds one rank": [LARGE_TABLE],
    "gradient clipping": [{"update": {"clip_norm": 0.05}}],
    "fbgemm": [FBGEMM, MIXED_SHARDING, WARMUP],
    "one table": [{"data": {"ignore": ["user", "item"], "min_count": 300, "bins": 0}}],
    "periodic evaluation": [VALIDATION, {"eval_every_steps": 3}, MIXED_SHARDING],
    "final evaluation": [VALIDATION, {"eval_every_steps": 1000}, MIXED_SHARDING],
    "early stopping": [
        VALIDATION,
        {"steps": None, "eval_every_steps": 7, "stopping": {"patience": 2}},
    ],
}
RUNS = SEED_RUNS | VARIANT_RUNS
RESUMED_RUN_NAMES = ("seed 1", "adam", "column-wise adagrad", "fbgemm rowwise_adagrad")
# With one rank, the baselines use neither FBGEMM nor gradient accumulation.
SINGLE_RANK_RUNS = RUNS | {
    "fbgemm rowwise_adagrad": RUNS["rowwise_adagrad"],
    "fbgemm": [WARMUP],
    "gradient accumulation": [],
}
# Each name is a substring of the expected error message.
INVALID_RUNS = {
    "optimizer=rowwise_adagrad": [COLUMN_WISE, configure_optimizer("rowwise_adagrad")],
    "optimizer=adam on the CPU": [FBGEMM, configure_optimizer("adam")],
    "exceeds the memory budget": [{"sharding": {"memory_gb": 1e-6}}],
    "no sharding plan satisfies": [LARGE_TABLE, {"sharding": {"kind": "table_wise"}}],
    "no table": [{"sharding": {"kinds": {"price": "row_wise"}}}],
}
NON_FINITE_RUNS = {
    "diverged": [{"optimizer": {"lr": 1e30}, "checkpoint": {"every_steps": 1}}],
    "fp16": [
        {"update": {"precision": "fp16", "clip_norm": 5}, "batch_size": 2, "steps": 20},
        {"embeddings": {"init_scale": 3}},
    ],
}


def run_all_jobs(directory, world_size):
    """Run every job of one world size. World size 2 must be first: the others read its runs."""
    log_path = directory / "log.csv"
    output_directory = directory / str(world_size)
    partial_directory = directory / "partial"
    results = {}
    if world_size == 2:
        partial_runs = {name: [*RUNS[name], {"steps": 23}] for name in RESUMED_RUN_NAMES}
        train_runs(log_path, partial_directory, partial_runs)
        results |= train_runs(log_path, directory / "invalid", INVALID_RUNS)
        results |= train_runs(log_path, directory / "non-finite", NON_FINITE_RUNS)
    else:
        resumed_directory = directory / f"resumed on {world_size}"
        workers.run_on_rank_zero(lambda: shutil.copytree(partial_directory, resumed_directory))
        resumed_runs = {name: RUNS[name] for name in RESUMED_RUN_NAMES}
        results["resumed"] = train_runs(log_path, resumed_directory, resumed_runs)

    warm_start = {"warm_start": {"source": partial_directory / "adam", "optimizer": True}}
    warm_start_directory = output_directory / "warm start"
    train(directory / "a.csv", warm_start_directory, *RUNS["adam"], warm_start, {"steps": 5})
    results |= train_runs(log_path, output_directory, RUNS if world_size > 1 else SINGLE_RANK_RUNS)

    run_directory = directory / "2/seed 1"
    paths = [directory / "a.csv", directory / "b.csv"]
    one_row_path = directory / "one.csv"
    results["metrics"] = sparse.evaluate(run_directory, paths, **MIXED_SHARDING)
    results["one-row metrics"] = sparse.evaluate(run_directory, one_row_path, **MIXED_SHARDING)
    results["scores"] = sparse.predict(run_directory, [*paths, one_row_path], **MIXED_SHARDING)
    sparse.write_predictions(run_directory, paths, output_directory / "scores.csv")
    return results
