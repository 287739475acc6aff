"""Stores, feature specs, log messages and errors must not depend on the thread count."""

import errno
import logging

import numpy as np
import pandas as pd
import pytest
import torch

from recloop import sparse
from recloop.core import RunError, UserError
from recloop.core.filesystem.atomic_write import fsync_path
from recloop.core.filesystem.checksums import compute_checksum
from recloop.sparse.data.dataset import background_writer
from recloop.sparse.data.sources import base, libsvm

THREAD_COUNTS = (1, 2, 16)
CHUNK_ROWS = 2048
ROW_COUNT = 10 * CHUNK_ROWS + 7


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(base, "_CELLS_PER_CHUNK", 1)
    monkeypatch.setattr(libsvm, "_BYTES_PER_CHUNK", 20_000)
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


def iterate_thread_counts():
    for thread_count in THREAD_COUNTS:
        torch.set_num_threads(thread_count)
        yield thread_count


def make_log():
    rng = np.random.default_rng(0)
    prices = rng.lognormal(2, 1, ROW_COUNT).round(2).astype(str)
    return pd.DataFrame(
        {
            "y": rng.integers(0, 2, ROW_COUNT).astype(str),
            "price": np.where(rng.random(ROW_COUNT) < 0.1, "NA", prices),
            "user": [f"u{index}" for index in rng.zipf(1.3, ROW_COUNT)],
            "item": rng.choice(["7", " 7", "7.0", "007", "", "é"], ROW_COUNT),
            "tags": rng.choice(["a|b", "b", "", "c|a|d"], ROW_COUNT),
            "date": [f"{day}/3/2024" for day in rng.integers(1, 29, ROW_COUNT)],
            "weight": rng.random(ROW_COUNT).round(3).astype(str),
            # Unique in the first chunk only, which decides why the column is excluded.
            "request": [f"r{index % 6000}" for index in range(ROW_COUNT)],
        }
    )


def write_log(log, directory, file_format):
    path = directory / f"log.{file_format}"
    if file_format == "csv":
        log.to_csv(path, index=False)
    elif file_format == "jsonl":
        log.to_json(path, orient="records", lines=True)
    elif file_format == "parquet":
        log.to_parquet(path, row_group_size=5000)
    elif file_format == "parts":
        path.mkdir()
        for start in range(0, len(log), 5000):
            log[start : start + 5000].to_csv(path / f"{start}.csv", index=False)
    else:
        return log
    return path


def assert_identical_output(data, directory, settings, caplog):
    caplog.set_level(logging.INFO, "recloop")
    outputs = []
    for thread_count in iterate_thread_counts():
        caplog.clear()
        output_directory = directory / f"prepared-{thread_count}"
        spec = sparse.prepare(data, output_directory, settings).spec
        paths = [path for path in output_directory.rglob("*") if path.is_file()]
        checksums = {path.relative_to(output_directory): compute_checksum(path) for path in paths}
        chunks = [
            [array.tobytes() for array in chunk.get_arrays().values()]
            for chunk in spec.read_encoded_chunks(data, spec.create_label_parsers())
        ]
        outputs.append((checksums, chunks, caplog.messages))
    assert len(outputs[0][1]) > 4
    assert all(output == outputs[0] for output in outputs)
    return spec


def assert_identical_error(data, directory, expected, **settings):
    messages = set()
    for _ in iterate_thread_counts():
        with pytest.raises(UserError, match=expected) as raised:
            sparse.prepare(data, directory / "prepared", sparse.DataSettings(label="y", **settings))
        messages.add(str(raised.value))
    assert len(messages) == 1


@pytest.mark.parametrize(
    ("file_format", "options"),
    [
        ("csv", {"valid_share": 0.1}),
        ("jsonl", {}),
        ("parquet", {"valid_share": 0.2, "valid_by": "date"}),
        ("parts", {"hash_rows": {"user": 100}}),
        ("table", {"valid_share": 0.1}),
    ],
)
def test_output_is_independent_of_thread_count(tmp_path, caplog, file_format, options):
    data = write_log(make_log(), tmp_path, file_format)
    settings = sparse.DataSettings(label="y", weight="weight", group="user", **options)
    spec = assert_identical_output(data, tmp_path, settings, caplog)
    assert spec.left_out == {"request": "a row id: no value repeats"}


def test_libsvm_output_is_independent_of_thread_count(tmp_path, caplog):
    path = tmp_path / "log.svm"
    path.write_text("".join(f"{n % 2} {n % 7}:1 {10 + n % 9}:1 30:{n / 8}\n" for n in range(9000)))
    assert_identical_output(path, tmp_path, sparse.DataSettings(format="libsvm"), caplog)


def test_decimal_mark_applies_from_the_first_unambiguous_chunk(tmp_path):
    cells = ["1"] * ROW_COUNT
    cells[3 * CHUNK_ROWS - 1], cells[3 * CHUNK_ROWS] = "1.250", "2,5"
    cells[4 * CHUNK_ROWS] = cells[-1] = "1.250"
    log = pd.DataFrame({"y": np.arange(ROW_COUNT) % 2, "x": cells})
    expected = log.assign(x=[1.0] * ROW_COUNT)
    expected.loc[[3 * CHUNK_ROWS - 1, 3 * CHUNK_ROWS], "x"] = 1.25, 2.5
    expected.loc[[4 * CHUNK_ROWS, ROW_COUNT - 1], "x"] = 1250
    settings = sparse.DataSettings(label="y", numeric=["x"])
    expected_features = sparse.prepare(expected, tmp_path / "expected", settings).train.numbers
    for thread_count in iterate_thread_counts():
        store = sparse.prepare(log, tmp_path / str(thread_count), settings).train
        np.testing.assert_array_equal(store.numbers, expected_features)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({(9000, "weight"): "-1", (11_000, "price"): "x"}, "line 9002, .*'weight'"),
        ({(9000, "weight"): "-1", (9001, "price"): "x"}, "line 9003, .*'price'"),
        ({(9000, "price"): "2,5", (20_000, "y"): ""}, "line 9002, .*with a decimal point"),
        ({(9000, "date"): "3/25/2024"}, "line 9002, .*not a date"),
    ],
)
def test_first_invalid_cell_is_reported(tmp_path, cells, expected):
    log = make_log()
    for location, value in cells.items():
        log.loc[location] = value
    assert_identical_error(write_log(log, tmp_path, "csv"), tmp_path, expected, weight="weight")


@pytest.mark.parametrize(("file_format", "line"), [("csv", 7002), ("parts", 2002)])
def test_label_state_spans_chunks_and_files(tmp_path, file_format, line):
    log = make_log().assign(y="1")
    log.loc[[4500, 7000], "y"] = "0", "-1"
    data = write_log(log, tmp_path, file_format)
    assert_identical_error(data, tmp_path, f"line {line}, .*with '-1', the labels are not")


def test_invalid_cell_is_reported_before_a_later_read_error(tmp_path):
    log = make_log()
    log.loc[ROW_COUNT - 1, "price"] = "x"
    path = write_log(log, tmp_path, "csv")
    path.write_text(path.read_text() + "1,2\n")
    assert_identical_error(path, tmp_path, f"line {ROW_COUNT + 1}, .*'x' is not a number")


def make_long_lines():
    """Over 24 MB, so that DuckDB's threads read separate 8 MB buffers."""
    return ["y,x,note\n", *(f"{n % 2},{n / 7},{'a' * 80}\n" for n in range(250_000))]


def test_chunk_boundaries_of_large_text_are_independent_of_thread_count(tmp_path, caplog):
    path = tmp_path / "log.csv"
    path.write_text("".join(make_long_lines()))
    assert_identical_output(path, tmp_path, sparse.DataSettings(label="y"), caplog)


def test_first_of_many_malformed_lines_is_reported(tmp_path):
    path = tmp_path / "log.csv"
    lines = make_long_lines()
    path.write_text("".join([*lines[:70_000], *(f"1,{line}" for line in lines[70_000:])]))
    assert_identical_error(path, tmp_path, "line 70001: too many columns")


def test_invalid_cell_is_reported_before_a_failed_read_ahead(tmp_path):
    path = tmp_path / "log.csv"
    lines = make_long_lines()
    lines[70_000] = "1,x,a\n"
    lines[-9] = "1,2,a\r\n"
    path.write_text("".join(lines), newline="")
    assert_identical_error(path, tmp_path, "line 70001, .*'x' is not a number")


def test_background_sync_error_fails_preparation(tmp_path, monkeypatch):
    failed_paths = []

    def fail_once(path):
        if path.name == "single.bin" and not failed_paths:
            failed_paths.append(path)
            raise OSError(errno.EIO, "Input/output error")
        fsync_path(path)

    monkeypatch.setattr(background_writer, "_SYNC_INTERVAL_BYTES", 1)
    monkeypatch.setattr(background_writer, "fsync_path", fail_once)
    with pytest.raises(RunError, match="Input/output error"):
        sparse.prepare(make_log(), tmp_path / "prepared", sparse.DataSettings(label="y"))
    assert list(tmp_path.iterdir()) == []
