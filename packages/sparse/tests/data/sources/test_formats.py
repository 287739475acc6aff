"""Every format, and any number of files, encodes to the same rows as one CSV file."""

import gzip
import json
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from recloop.core import UserError
from recloop.sparse import DataSettings, prepare
from recloop.sparse.data.sources.discovery import resolve_inputs

LARGE_ID = 2**70
RECORDS = [
    {
        "user": LARGE_ID + n % 5,
        "item": n % 7,
        'it\'s "a/b~": --': n % 3 * 1.5 if n % 4 else None,
        "tags": [f"t{k}" for k in range(n % 4)] + ["a, b"] * (n % 5 == 0),
        "y": n % 3 == 0,
    }
    for n in range(30)
]
FRAME = pd.DataFrame(RECORDS)
STRING_ID_RECORDS = [record | {"user": str(record["user"])} for record in RECORDS]


def prepare_data(directory, data, **settings):
    return prepare(
        data, directory / "prepared", DataSettings.load({"label": "y", "min_count": 3}, settings)
    )


def get_contents(prepared):
    vocabularies = {feature.name: feature.vocabulary.to_pylist() for feature in prepared.spec.ids}
    arrays = {name: array.tolist() for name, array in prepared.train.get_arrays().items()}
    return vocabularies | arrays


def write_text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content.encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    directory = tmp_path_factory.mktemp("csv")
    frame = FRAME.assign(tags=FRAME["tags"].map("|".join))
    result = get_contents(
        prepare_data(directory, write_text(directory / "log.csv", frame.to_csv(index=False)))
    )
    assert result["user"] == [str(LARGE_ID + n) for n in range(5)]
    assert result["tags"] == ["t0", "t1", "t2", "a, b"]
    return result


def vary_record(index, record):
    """Reverse the keys and omit nulls. In odd rows, also uppercase keys and stringify ids."""
    record = {key: value for key, value in reversed(record.items()) if value not in (None, [])}
    if index % 2 == 0:
        return record
    return {
        key.upper(): str(value) if key in ("user", "item") else value
        for key, value in record.items()
    }


def write_mixed_directory(directory):
    write_text(directory / "logs/day_1.csv", FRAME[:9].to_csv(index=False))
    write_text(directory / "logs/day_2.jsonl.gz", format_json_lines(RECORDS[9:20]))
    pq.write_table(
        pa.Table.from_pylist(STRING_ID_RECORDS[20:])[::1], directory / "logs/day_10.parquet"
    )
    for name in ("README.md", "_SUCCESS", ".day_1.csv.crc"):
        write_text(directory / "logs" / name, "not data")
    return directory / "logs"


INPUT_FACTORIES = {
    "json lines": lambda directory: write_text(directory / "log.jsonl", format_json_lines(RECORDS)),
    "irregular json": lambda directory: write_text(
        directory / "log.json",
        "\n" + format_json_lines(map(vary_record, range(30), RECORDS)).replace("\n", "\r\n\r\n"),
    ),
    "json with a byte order mark": lambda directory: write_text(
        directory / "log.jsonl", "\ufeff" + format_json_lines(RECORDS)
    ),
    "lists as pandas saves them": lambda directory: write_text(
        directory / "log.csv.gz", FRAME.to_csv()
    ),
    "pandas": lambda directory: FRAME,
    "pandas with an index": lambda directory: FRAME.astype({"item": "category"}).set_index("item"),
    "pandas of mixed types": lambda directory: FRAME.assign(
        item=[i if i % 2 else str(i) for i in FRAME["item"]]
    ),
    "polars": lambda directory: pl.DataFrame(STRING_ID_RECORDS).with_columns(
        pl.col("user").cast(pl.Categorical)
    ),
    "arrow": lambda directory: pa.Table.from_pylist(STRING_ID_RECORDS).to_batches(max_chunksize=7),
    "directory": write_mixed_directory,
    "glob": lambda directory: f"{write_mixed_directory(directory)}/*",
}


@pytest.mark.parametrize("input_format", INPUT_FACTORIES)
def test_input_format_encodes_like_csv(tmp_path, expected, input_format):
    assert get_contents(prepare_data(tmp_path, INPUT_FACTORIES[input_format](tmp_path))) == expected


def test_hive_partition_keys_become_columns(tmp_path):
    table = pa.Table.from_pylist(STRING_ID_RECORDS).sort_by("item")
    pq.write_to_dataset(table, tmp_path / "logs", partition_cols=["item"])
    assert get_contents(prepare_data(tmp_path / "a", tmp_path / "logs")) == get_contents(
        prepare_data(tmp_path / "b", table)
    )


def test_table_checksum_is_independent_of_chunking():
    table = pa.Table.from_pylist(STRING_ID_RECORDS)
    rechunked = pa.concat_tables([table[:11], table[11:]])
    checksums = [
        resolve_inputs(data)[0].compute_checksum() for data in (table, rechunked, table[1:])
    ]
    assert checksums[0] == checksums[1] != checksums[2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            '{"x": 1, "y": 0}\n\n{"x": 2, "y": 1\n{"x": 2, "y": 1}\n',
            "a.jsonl, line 3: invalid JSON",
        ),
        ("a.jsonl", '{"x": 1, "y": 0}\n[1, 2]\n', "line 2: not a JSON object"),
        ("a.jsonl", '{"x": 1, "y": 0}\n\n{"x": 2}\n', "line 3, column 'y': the label is blank"),
        ("a.json", '[{"x": 1, "y": 0}]', "is a JSON array"),
        (
            "a.svm",
            "1 3:1\n0 4:1\n# note\n0 4:1 5\n1 3:1\n",
            "a.svm, line 4: expected `label index:value",
        ),
        ("a.svm", "1 3:1\n\n7 4:1\n", "line 3, column 'y': with '7', the labels"),
        ("a.csv", 'Title\nx,y\n"a\nb",1\n\n,\nc,maybe\n', "a.csv, line 7, row 3, column 'y'"),
    ],
)
def test_malformed_row_raises_with_line_number(tmp_path, name, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        prepare_data(tmp_path, write_text(tmp_path / name, content))


def test_missing_data_or_column_raises(tmp_path):
    for data, message in (
        (tmp_path, "no data files"),
        (tmp_path / "*.x", "matches no file"),
        ({}, "got dict"),
    ):
        with pytest.raises(UserError, match=message):
            prepare_data(tmp_path, data)
    files = [
        write_text(tmp_path / "a.csv", "x,z,y\n1,1,0\n2,2,1"),
        write_text(tmp_path / "b.csv", "x,y\n1,1"),
    ]
    with pytest.raises(UserError, match=r"b\.csv has no column 'z'"):
        prepare_data(tmp_path, files)


def test_libfm_columns_match_sklearn(tmp_path):
    rng = np.random.default_rng(0)
    matrix = np.zeros((400, 40))
    for low, high in ((0, 20), (20, 37)):
        matrix[np.arange(400), rng.integers(low, high, 400)] = 1
    matrix[:, 38] = rng.integers(0, 9, 400) / 2
    path = str(tmp_path / "log.libfm")
    labels = rng.choice([-1, 1], 400)
    dump_svmlight_file(matrix, labels, path, comment="made here", query_id=np.arange(400) // 50)
    prepared = prepare(path, tmp_path / "p", DataSettings(format="libsvm", bins=0, group="qid"))
    spec = prepared.spec
    examples = prepared.train.take(np.arange(400))
    assert (spec.roles.numeric, [*spec.roles.lists]) == (("x38",), ["ids_0_19", "ids_20_up"])
    expected_matrix, expected_labels = load_svmlight_file(path)
    decoded = np.zeros((400, 40))
    for feature, offsets in zip(
        spec.ids[1:], examples.offsets[400:-1].reshape(2, 400), strict=True
    ):
        indices = feature.vocabulary.cast(pa.int64()).to_numpy()
        decoded[np.arange(400), indices[examples.ids[offsets] - 1]] = 1
    assert (decoded[:, :37] == expected_matrix.toarray()[:, :37]).all()
    assert (examples.labels == (expected_labels > 0)).all()
    assert len(set(examples.groups)) == 8
    assert np.corrcoef(examples.numbers[:, 0], np.log1p(matrix[:, 38]))[0, 1] > 0.9999
    (chunk,) = spec.read_encoded_chunks(
        write_text(tmp_path / "later.svm", "0 qid:0 3:1 99:1\n"), None
    )
    assert chunk.list_ends.tolist() == [0, 1, 2]


def test_libsvm_with_many_real_valued_indices_uses_levels(tmp_path):
    lines = [f"{n % 2} {n % 300}:{0.1 * 4 ** (n % 2)}\n" for n in range(1200)]
    spec = prepare_data(tmp_path, write_text(tmp_path / "log.svm", "".join(lines))).spec
    assert {feature.name: feature.num_embeddings for feature in spec.ids} == {
        "ids_0_up": 301,
        "levels": 301,
    }
