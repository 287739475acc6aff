import datetime
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recloop import sparse
from recloop.core import UserError
from recloop.sparse.data.features.record_encoder import RecordEncoder

onnxruntime = pytest.importorskip("onnxruntime")
load_file = pytest.importorskip("safetensors.numpy").load_file

ITEMS = pd.DataFrame({"item": range(8), "genres": ["a|b", "b", "", "c|a|b"] * 2})


def create_click_log(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "User ID": rng.choice(["7", "007", "é", "a b", "", "1.5"], row_count),
            "item": rng.integers(10, size=row_count),
            "history": [rng.integers(12, size=rng.integers(4)).tolist() for _ in range(row_count)],
            "price": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count) * 9),
            "when": pd.to_datetime(rng.integers(1.7e9, 1.71e9, row_count), unit="s"),
            "a": rng.random(row_count) < 0.3,
            "b": rng.random(row_count) < 0.5,
        }
    )


SHARED_TABLE_SETTINGS = {"data": {"shared": {"history": "item"}, "hash_rows": {"user_id": 5}}}
OPTIONS_BY_MODEL = {
    "deepfm": {"join": {"item": ITEMS}},
    "dlrm": {"embeddings": {"widths": {"item": 3}, "pooling": "sum"}, **SHARED_TABLE_SETTINGS},
    "dcnv2": {"label": ["a", "b"], "data": {"ignore": ["price", "when"]}},
    "masknet": {"data": {"ignore": ["user_id", "item", "history"], "bins": 0, "times": []}},
    "own_models:Tower": {},
}


def train_and_export(directory, name):
    options = {"label": "a", "steps": 30, "model": {"name": name}} | OPTIONS_BY_MODEL[name]
    options["embeddings"] = {"init_scale": 0.3} | options.get("embeddings", {})
    log = create_click_log(600).drop(columns=[] if "b" in options["label"] else ["b"])
    sparse.train(log, directory / "run", **options)
    sparse.export(directory / "run", directory / "before move", model=name)
    return (directory / "before move").rename(directory / "export")


@pytest.fixture(scope="module")
def default_export(tmp_path_factory):
    return train_and_export(tmp_path_factory.mktemp("default"), "deepfm")


@pytest.mark.parametrize("name", OPTIONS_BY_MODEL)
def test_scorer_and_onnx_runtime_match_predict(tmp_path, default_export, name):
    directory = default_export if name == "deepfm" else train_and_export(tmp_path, name)
    test_data = create_click_log(700, seed=1)
    expected = sparse.predict(directory.parent / "run", test_data, model=name)
    scorer = sparse.Scorer(directory)
    assert expected.std() > 1e-3
    assert scorer.score(test_data) == pytest.approx(expected, abs=1e-5)
    record_scores = [scorer.score_record(record) for record in test_data[:40].to_dict("records")]
    assert np.array(record_scores) == pytest.approx(expected[:40], abs=1e-5)
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    (examples,) = next(scorer.spec.read_encoded_chunks(test_data, None)).iterate_batches(700)
    inputs = {"numbers": examples.numbers, "ids": examples.ids, "offsets": examples.offsets}
    assert session.run(["score"], inputs)[0] == pytest.approx(expected, abs=1e-5)
    model = sparse.SavedRun.open(directory.parent / "run", model=name).load_model()[0]
    np.testing.assert_equal(
        load_file(directory / "weights.safetensors"),
        {key: weight.numpy() for key, weight in model.state_dict().items()},
    )
    # The graph must not contain local paths.
    assert __file__.encode()[:8] not in (directory / "model.onnx").read_bytes()


def test_scorer_without_torch_matches_predict(default_export, tmp_path):
    create_click_log(5).to_csv(tmp_path / "new.csv")
    code = f"""
import json, sys
sys.modules["torch"] = None
from recloop.sparse import Scorer
scorer = Scorer({str(default_export)!r})
record = {{"user_id": 7, "item": "3", "history": [], "price": "1.5", "when": "2024-01-01"}}
scores = scorer.score({str(tmp_path / "new.csv")!r}).tolist()
print(json.dumps([*scores, scorer.score_record(record)]))
"""
    scores = json.loads(
        subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout
    )
    assert scores[:5] == pytest.approx(
        sparse.predict(default_export.parent / "run", create_click_log(5)), abs=1e-5
    )
    assert 0 < scores[5] < 1


TEXT = st.text("017.,- |abé\xa0\n", max_size=5) | st.sampled_from(
    ["7", "007", "7.0", " 3 ", "N/A", "1e3", "a|b"]
)
IDS = (
    st.none() | TEXT | st.integers(-1, 12) | st.sampled_from([7.0, 1.5, np.nan, True, np.int64(3)])
)
DATETIMES = st.datetimes(datetime.datetime(2023, 1, 1), datetime.datetime(2025, 1, 1))
RECORDS = st.fixed_dictionaries(
    {
        "user_id": IDS,
        "item": IDS,
        "history": st.none()
        | st.lists(st.integers(0, 14) | st.none())
        | st.lists(TEXT)
        | st.just("[1, '2']"),
        "price": st.none() | TEXT | st.floats() | st.integers(-(2**60), 2**60),
        "when": st.none()
        | TEXT
        | DATETIMES
        | DATETIMES.map(str)
        | st.integers(0, 2**60)
        | DATETIMES.map(lambda timestamp: timestamp.isoformat() + "-03:30")
        | DATETIMES.map(lambda timestamp: timestamp.strftime("%d.%m.%Y")),
    },
    optional={"genres": st.none() | TEXT | st.lists(TEXT)},
)


@settings(max_examples=300)
@given(RECORDS)
def test_record_encoder_matches_table_encoding(spec, record):
    def try_encode(encode):
        try:
            return encode()[:3]
        except UserError:
            return "rejected"

    table = pa.Table.from_pylist([record])
    table_encoding = try_encode(
        lambda: next(next(spec.read_encoded_chunks(table, None)).iterate_batches(1))
    )
    np.testing.assert_equal(try_encode(lambda: RecordEncoder(spec)(record)), table_encoding)


@pytest.fixture(scope="module")
def spec(default_export):
    return sparse.FeatureSpec.load(default_export / "features")


def test_score_record_with_missing_field_raises(default_export):
    with pytest.raises(UserError, match="no field 'price'"):
        sparse.Scorer(default_export).score_record(
            {"user_id": 1, "item": 1, "history": [], "when": None}
        )


def test_export_into_non_export_directory_raises(default_export):
    with pytest.raises(UserError, match="will not be overwritten"):
        sparse.export(default_export.parent / "run", default_export.parent / "run")


def test_scorer_with_corrupt_weights_raises(default_export, tmp_path):
    copy = shutil.copytree(default_export, tmp_path / "copy")
    (copy / "weights.safetensors").write_bytes(b"truncated")
    with pytest.raises(UserError, match="missing or corrupt"):
        sparse.Scorer(copy)
