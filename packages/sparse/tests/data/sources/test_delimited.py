"""Every dialect of a table encodes to the same rows, and malformed input raises with its cause."""

import csv
import gzip
import io
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recloop.core import UserError
from recloop.sparse import DataSettings, prepare
from recloop.sparse.data.dataset.preparation import write_store

HEADER = ["user_id", "city", "price", "tags", "day", "clicked"]
ROWS = [
    [
        str(n % 7),
        ["Oslo", 'Say "hi", twice', "São Paulo", "", "two\nlines"][n % 5],
        "" if n % 11 == 3 else f"{n * 61.25 - 200:.2f}",
        "|".join("abc"[: n % 4]),
        f"2024-03-{n % 28 + 1:02d}",
        str(n % 3 // 2),
    ]
    for n in range(40)
]
BASE_SETTINGS = {"label": "clicked", "lists": {"tags": "|"}, "min_count": 1}


def format_csv(rows=ROWS, header=HEADER, **options):
    buffer = io.StringIO()
    writer = csv.writer(buffer, **{"lineterminator": "\n", **options})
    if header:
        writer.writerow(header)
    writer.writerows(rows)
    return buffer.getvalue()


def transform_column(column, transform):
    index = HEADER.index(column)
    rows = [list(row) for row in ROWS]
    for row in rows:
        if row[index]:
            row[index] = transform(row[index])
    return rows


def prepare_content(directory, content, name="log.csv", **settings):
    directory.mkdir(exist_ok=True)
    path = directory / name
    if isinstance(content, pa.Table):
        pq.write_table(content, path, row_group_size=7)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return prepare(path, directory / "prepared", DataSettings.load(BASE_SETTINGS, settings))


def get_contents(store):
    return {name: array.tolist() for name, array in store.get_arrays().items()}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return prepare_content(tmp_path_factory.mktemp("reference"), format_csv())


def create_typed_table():
    user, city, price, tags, day, clicked = zip(*ROWS, strict=True)
    columns = [
        pa.array(map(float, user)),
        pa.array([name or None for name in city]).dictionary_encode(),
        pa.array([float(value) if value else None for value in price]),
        pa.array([value.split("|") if value else None for value in tags]),
        pa.array(day).cast(pa.date32()),
        pa.array([value == "1" for value in clicked]),
    ]
    return pa.table(columns, HEADER)


def format_grouped(value, thousands, decimal):
    return f"{float(value):,.2f}".translate({ord(","): thousands, ord("."): decimal})


VARIANTS = {
    "tabs": format_csv(delimiter="\t"),
    "semicolons": format_csv(delimiter=";"),
    "pipes": format_csv(delimiter="|"),
    "spaces": format_csv(delimiter=" "),
    "double colons": format_csv(delimiter="\x01").replace("\x01", "::"),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "windows": "\ufeff" + format_csv(lineterminator="\r\n"),
    "no last line end": format_csv().rstrip(),
    "title": "Who clicked\nexported today, by me\n\n" + format_csv(),
    "title of two lines": '"Clicks\nin March",,,,,\n' + format_csv(),
    "old mac": format_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "title with a quote": 'A 5" report\n' + format_csv(),
    "padded title": "Report,,,,,\n,,,,,\n" + format_csv(),
    "windows title": "\ufeffReport\r\n\r\n" + format_csv(lineterminator="\r\n"),
    "blank lines first": "\n\n" + format_csv(),
    "empty rows": format_csv([*ROWS[:9], [], [""] * 6, ["  "], *ROWS[9:], [""] * 6, [""] * 3, []]),
    "header case": format_csv(header=[f" {name.upper()} " for name in HEADER]),
    "header words": format_csv(header=["User ID", *HEADER[1:]]),
    "no-break spaces": format_csv(transform_column("city", lambda v: v.replace(" ", "\xa0"))),
    "reordered": format_csv([row[::-1] for row in ROWS], HEADER[::-1]),
    "padded cells": format_csv([[f" {cell} " for cell in row] for row in ROWS]),
    "index column": format_csv([[n, *row] for n, row in enumerate(ROWS)], ["", *HEADER]),
    "trailing separators": format_csv([[*row, "", ""] for row in ROWS], [*HEADER, "", ""]),
    "decimal commas": format_csv(
        transform_column("price", lambda v: v.replace(".", ",")), delimiter=";"
    ),
    "english groups": format_csv(transform_column("price", lambda v: format_grouped(v, ",", "."))),
    "german groups": format_csv(transform_column("price", lambda v: format_grouped(v, ".", ","))),
    "french groups": format_csv(
        transform_column("price", lambda v: format_grouped(v, "\u202f", ","))
    ),
    "missing words": format_csv([[*row[:2], row[2] or "N/A", *row[3:]] for row in ROWS]),
    "float ids": format_csv(transform_column("user_id", lambda v: f"{v}.0")),
    "other dates": format_csv(transform_column("day", lambda v: f"{v[8:]} Mar 2024 0:00")),
    "american dates": format_csv(transform_column("day", lambda v: f"3/{int(v[8:])}/24")),
    "british dates": format_csv(transform_column("day", lambda v: f"{v[8:]}/03/2024")),
    "german dates": format_csv(transform_column("day", lambda v: f"{v[8:]}.03.2024")),
    "spreadsheet days": format_csv(transform_column("day", lambda v: str(45351 + int(v[8:])))),
    "compact dates": format_csv(transform_column("day", lambda v: v.replace("-", ""))),
    "yes and no": format_csv(transform_column("clicked", {"0": "No", "1": "YES"}.get)),
    "signs": format_csv(transform_column("clicked", {"0": "-1", "1": "1.00"}.get)),
    "parquet": create_typed_table(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_format_variant_encodes_like_reference(tmp_path, reference, name):
    variant = prepare_content(tmp_path, VARIANTS[name])
    assert get_contents(variant.train) == get_contents(reference.train)
    scored = write_store(
        tmp_path / "scored", reference.spec.read_encoded_chunks(tmp_path / "log.csv", labels=None)
    )
    assert get_contents(scored) | {"labels": 0} == get_contents(reference.train) | {"labels": 0}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (gzip.compress(format_csv().encode()), {"name": "log.csv.gz"}),
        (format_csv(), {"name": "it's [a] *.csv"}),
        (format_csv(header=None), {"columns": HEADER}),
        ("|1x3 junk\n" + format_csv(header=None), {"columns": HEADER}),
        (format_csv(), {"columns": HEADER}),
        (format_csv(delimiter="^"), {"separator": "^"}),
        (
            format_csv(transform_column("clicked", {"0": "view", "1": "Buy"}.get)),
            {"positive": ["buy"]},
        ),
        (format_csv(transform_column("clicked", {"0": "3.5", "1": "4"}.get)), {"threshold": 4}),
    ],
)
def test_format_variant_with_settings_encodes_like_reference(tmp_path, reference, content, options):
    assert get_contents(prepare_content(tmp_path, content, **options).train) == get_contents(
        reference.train
    )


def format_csv_with_cell(row_index, column, value):
    rows = [list(row) for row in ROWS]
    rows[row_index][HEADER.index(column)] = value
    return format_csv(rows)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        (" \n,,\n", {}, "is empty"),
        (format_csv([]), {}, "has no rows"),
        (create_typed_table()[:0], {}, "has no rows"),
        (b"PAR1 truncated", {}, "as Parquet"),
        (format_csv().encode("utf-16"), {}, "UTF-8"),
        (format_csv(), {"label": "click"}, "no column 'click'; did you mean 'clicked'"),
        (format_csv(), {"label": "Oslo"}, "no column 'oslo'"),
        (format_csv(), {"ignore": ["zzz"]}, "no column 'zzz'; its columns are 'user_id', 'city'"),
        (format_csv(), {"hash_rows": {"price": 9}}, "names 'price'"),
        (
            format_csv(header=[*HEADER[:4], "City", "clicked"]),
            {},
            "more than one column named 'city'",
        ),
        (format_csv([ROWS[0], ROWS[1][:4], *ROWS]), {}, "line 3: missing columns"),
        (format_csv([ROWS[0], [*ROWS[1], "x"], *ROWS]), {}, "line 3: too many columns"),
        (format_csv([[9, *row] for row in ROWS]), {}, "line 2: too many columns"),
        (format_csv([ROWS[0][:4], *ROWS], None), {"columns": HEADER}, "line 1: missing columns"),
        (format_csv(header=None), {"columns": HEADER[2:]}, "6 fields in a row, not 4"),
        (format_csv() + '1,"open,2,a,2024-03-01,1\n', {}, "line"),
        (
            format_csv_with_cell(30, "price", "12 EUR"),
            {},
            "'price' is mostly numeric, but contains '12 EUR'",
        ),
        (
            format_csv_with_cell(30, "price", "?!"),
            {"numeric": ["price"]},
            "row 31, column 'price': '?!' is",
        ),
        (
            format_csv_with_cell(30, "price", "1,5"),
            {},
            "row 31, column 'price': '1,5' is not a number with",
        ),
        (
            format_csv(transform_column("price", lambda v: f"1,{len(v)}00")),
            {},
            "has an ambiguous decimal mark",
        ),
        (
            format_csv(transform_column("price", lambda v: f"${v}")),
            {},
            "is mostly numeric, but contains '$-200.00'",
        ),
        (format_csv() + format_csv(header=None, lineterminator="\r\n"), {}, "mixed line endings"),
        (format_csv(lineterminator="\r\n") + format_csv(header=None), {}, "mixed line endings"),
        ('"Big" news\n' + format_csv(), {}, "cannot skip the lines above the table"),
        ('tags,clicked\na,0\nb,1\n"c,0\nd,1\n', {}, "line 4: an unescaped or unclosed quote"),
        (
            format_csv(transform_column("day", lambda v: f"1/{v[9]}/2024")),
            {},
            "ambiguous order of day and month",
        ),
        (format_csv_with_cell(5, "clicked", ""), {}, "row 6, column 'clicked': the label is blank"),
        (format_csv_with_cell(5, "clicked", "2"), {}, "with '2', the labels are not 0/1"),
        (format_csv_with_cell(5, "clicked", "-1"), {}, "with '-1', the labels are not 0/1"),
        (format_csv(), {"positive": ["click"]}, "'clicked' is negative in every training row"),
        ("tags,a,clicked\n,x,1\n,x,0\n", {}, "no column is usable as a feature"),
    ],
)
def test_invalid_input_raises_and_writes_nothing(tmp_path, content, options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        prepare_content(tmp_path, content, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


@pytest.mark.parametrize(("decimal", "thousands"), [".,", ",."])
def test_ambiguous_decimal_mark_is_inferred_from_other_column(tmp_path, decimal, thousands):
    lines = "tags;a;b;clicked\na;1{0}5;2{1}094;0\na;2;30;1\na;3;1{1}500;1\n"
    expected = prepare_content(tmp_path / "expected", lines.format(".", ""))
    assert get_contents(
        prepare_content(tmp_path, lines.format(decimal, thousands)).train
    ) == get_contents(expected.train)


def test_roles_are_inferred_from_names_and_values(tmp_path):
    n = np.arange(50)
    columns = {
        "movieId": n % 5,
        "paid": n,
        "code": [f"{i % 3:03d}" for i in n],
        "wide": n % 2 + 2**60,
        "same": n * 0,
        "blank": [""] * 50,
        "when": [f"1/{i % 19 + 1}/2024" for i in n],
        "x'); DROP TABLE cells; --\"": n % 2 == 0,
        "tags": ["a"] * 50,
        "clicked": n % 2,
    }
    spec = prepare_content(
        tmp_path, format_csv(list(zip(*columns.values(), strict=True)), list(columns))
    ).spec
    assert spec.roles.numeric == ("paid", "x');_drop_table_cells;_--\"")
    assert spec.roles.categorical == ("code", "movieid", "wide")
    assert set(spec.left_out) == {"same", "blank"}
    assert spec.roles.times == ("when",)
    assert spec.ids[0].vocabulary.to_pylist() == ["000", "001", "002"]
    assert spec.ids[2].vocabulary.to_pylist() == [str(2**60), str(2**60 + 1)]


def test_values_after_inference_sample_are_not_coerced(tmp_path):
    lines = "tags,n,user,clicked\n" + "a,1,7,0\na,2,7,1\n" * 70_000 + 'a,3.7,007,0\na,"4","7",1\n'
    prepared = prepare_content(tmp_path, lines)
    assert prepared.spec.ids[0].vocabulary.to_pylist() == ["7", "007"]
    assert prepared.train.single[-3:, -1].tolist() == [1, 2, 1]
    assert np.diff(prepared.train.numbers[-3:, 0]).min() > 0
    assert prepared.train.list_ends.tolist() == list(range(140_003))


def test_empty_row_without_label_column_is_retained(tmp_path, reference):
    (tmp_path / "new.csv").write_text("user_id,city,price,tags,day\n1,Oslo,2,a,\n,,,,\n\n")
    assert sum(map(len, reference.spec.read_encoded_chunks(tmp_path / "new.csv", labels=None))) == 2
