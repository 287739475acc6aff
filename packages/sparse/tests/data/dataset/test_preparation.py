import collections
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recloop.core import UserError
from recloop.sparse import DataSettings, FeatureSpec, prepare

TOKENS = st.text("ab\u00e9\U0001f600", min_size=1, max_size=2)


def prepare_columns(directory, columns, **options):
    row_count = len(next(iter(columns.values())))
    path = directory / "log.parquet"
    pq.write_table(pa.table({**columns, "y": np.arange(row_count) % 2}), path)
    return prepare(path, directory / "prepared", DataSettings(label="y", **{"bins": 0} | options))


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(TOKENS, st.lists(TOKENS, max_size=4), st.lists(TOKENS, max_size=2)), min_size=2
    ),
    st.integers(1, 3),
)
def test_encoded_ids_match_python_reference(tmp_path_factory, rows, min_count):
    tokens, long_lists, short_lists = map(list, zip(*rows, strict=True))
    list_type = pa.list_(pa.string())
    columns = {
        "n": range(len(rows)),
        "a": tokens,
        "b": pa.array(long_lists, list_type),
        "c": pa.array(short_lists, list_type),
    }
    bags_by_column = {"a": [[token] for token in tokens], "b": long_lists, "c": short_lists}
    prepared = prepare_columns(tmp_path_factory.mktemp("rows"), columns, min_count=min_count)
    order = np.arange(len(rows))[::-1].copy()
    expected = []
    for feature in prepared.spec.ids:
        bags = bags_by_column[feature.name]
        counts = collections.Counter(token for bag in bags for token in bag)
        vocabulary = [token for token, count in counts.items() if count >= min_count]
        vocabulary.sort(key=lambda token: (-counts[token], token))
        assert feature.vocabulary.to_pylist() == vocabulary
        indices = {token: index for index, token in enumerate(vocabulary, 1)}
        expected += [[indices.get(token, 0) for token in bags[row]] for row in order]
    examples = prepared.train.take(order)
    lengths = np.diff(examples.offsets).tolist()
    actual = [bag.tolist() for bag in torch.from_numpy(examples.ids).split(lengths or 1)]
    assert actual[: len(expected)] == expected


def test_validation_rows_are_excluded_from_training_and_fitting(tmp_path):
    names = [f"n{index}" for index in range(1000)]
    columns = {"name": names, "x": np.arange(1000) / 4}
    prepared = prepare_columns(tmp_path, columns, valid_share=0.2, min_count=1)
    assert (len(prepared.train), len(prepared.valid)) == (800, 200)
    assert sorted(prepared.train.single[:, 0]) == list(range(1, 801))
    assert not prepared.valid.single.any()
    assert prepared.train.numbers.mean() == pytest.approx(0, abs=1e-6)
    validation_names = set(names) - set(prepared.spec.ids[0].vocabulary.to_pylist())
    assert 70 < sum(int(name[1:]) < 500 for name in validation_names) < 130


def test_prepare_reuses_output_until_data_or_settings_change(tmp_path):
    def prepare_and_get_mtime(values, **options):
        prepare_columns(tmp_path, {"x": values}, **options)
        return (tmp_path / "prepared" / "prepared.json").stat().st_mtime_ns

    initial_mtime = prepare_and_get_mtime([1, 2, 3])
    assert prepare_and_get_mtime([1, 2, 3]) == initial_mtime
    new_data_mtime = prepare_and_get_mtime([1, 2, 4])
    new_settings_mtime = prepare_and_get_mtime([1, 2, 4], min_count=1)
    assert len({initial_mtime, new_data_mtime, new_settings_mtime}) == 3
    (tmp_path / "prepared" / "train" / "labels.bin").write_bytes(b"1234")
    with pytest.raises(UserError, match="corrupt"):
        prepare_and_get_mtime([1, 2, 4], min_count=1)
    with pytest.raises(UserError, match="not a prepared directory"):
        prepare(tmp_path / "log.parquet", tmp_path, DataSettings(label="y"))


def test_loaded_spec_reproduces_training_encoding(tmp_path):
    columns = {"a": list("xyzx"), "b": list("pqpq"), "n": [1.5, None, -4, np.inf]}
    prepared = prepare_columns(tmp_path, columns, min_count=1, hash_rows={"a": 50})
    spec = FeatureSpec.load(tmp_path / "prepared" / "features")
    (chunk,) = spec.read_encoded_chunks(tmp_path / "log.parquet", None)
    assert [feature.num_embeddings for feature in prepared.spec.ids] == [50, 3]
    assert (chunk.single == prepared.train.single).all()
    assert (chunk.numbers == prepared.train.numbers).all()


def test_prepare_after_sigkill_leaves_no_partial_output(tmp_path):
    table = pa.table({"x": [1.5, 2, 3, 4], "y": [0, 1, 0, 1]})
    output_directory = tmp_path / "prepared"
    arguments = pickle.dumps((table, output_directory))
    code = """
import os, pickle, sys
from recloop.sparse import DataSettings, prepare
from recloop.sparse.data.dataset.store_writer import StoreWriter
StoreWriter.__exit__ = lambda *_: os.kill(os.getpid(), 9)
prepare(*pickle.load(sys.stdin.buffer), DataSettings(label="y"))
"""
    assert subprocess.run([sys.executable, "-c", code], input=arguments).returncode == -9
    assert not output_directory.exists()
    assert len(prepare(table, output_directory, DataSettings(label="y")).train) == 4
    assert list(tmp_path.iterdir()) == [output_directory]
