import logging

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recloop import sparse
from recloop.core import UserError

LOG = pd.DataFrame({"item": [3, 1, 2, 9, 1, 3] * 10, "kind": list("ab") * 30, "y": [0, 1, 1] * 20})
ITEMS = pd.DataFrame({"id": [1, 2, 3, 4], "price": [5, 7.5, 1, 2], "kind": list("xyzx")})
ITEM_JOIN = {"key": "item", "file_key": "id"}


def prepare_store(output_directory, log, *tables, joins=(ITEM_JOIN,)):
    data_settings = sparse.DataSettings(label="y", join=joins[: len(tables)], min_count=1)
    return sparse.prepare(
        sparse.Inputs.from_files(log, (), tables), output_directory, data_settings
    ).train


@settings(max_examples=15)
@given(st.lists(st.integers(0, 9), max_size=40), st.permutations(range(10)), st.integers(1, 10))
def test_chained_joins_match_pandas_left_merge(tmp_path_factory, items, keys, key_count):
    directory = tmp_path_factory.mktemp("join")
    items = [keys[0], keys[1], *items]
    log = pd.DataFrame({"item": items, "y": np.arange(len(items)) % 2})
    keys = keys[:key_count]
    table = pd.DataFrame({"id": keys, "maker": [f"m{key % 3}" for key in keys]})
    makers = pd.DataFrame({"maker": ["m1", "m0", "m2"], "age": [1.0, 20.0, 300.0]})
    merged = log.merge(table.rename(columns={"id": "item"}), "left").merge(makers, "left")
    duplicated = pd.concat([table, table]).astype({"id": str})
    joins = (ITEM_JOIN, {"key": "maker"})
    actual = prepare_store(directory / "actual", log, duplicated, makers, joins=joins)
    expected = prepare_store(directory / "expected", merged)
    np.testing.assert_equal(vars(actual), vars(expected))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.concat([ITEMS, ITEMS.assign(price=0)]), "conflicting rows for id '1'"),
        (ITEMS.assign(id=ITEMS["id"] + 100), "no 'item' of the table is in .* like '101'"),
        (ITEMS.rename(columns={"id": "key"}), "no column 'id'"),
        (ITEMS[["id"]], "no attributes"),
    ],
)
def test_join_with_invalid_table_raises(tmp_path, table, message):
    with pytest.raises(UserError, match=message):
        prepare_store(tmp_path / "prepared", LOG, table)


def test_run_stores_joined_attributes_and_accepts_updated_table(tmp_path, caplog):
    path = tmp_path / "items.csv"
    ITEMS.to_csv(path, sep=";", decimal=",", index=False)
    run = tmp_path / "run"
    options = {"label": "y", "epochs": 3}
    with caplog.at_level(logging.INFO, "recloop"):
        sparse.train(LOG, run, data={"join": [ITEM_JOIN | {"file": path}]}, **options)
    assert "10 of 60 rows have no match for 'item' in the joined table" in caplog.text
    assert sparse.SavedRun.open(run).spec.roles.categorical == ("item", "item.kind", "kind")

    moved_path = path.rename(tmp_path / "moved.csv")
    result = sparse.train(LOG, run, data={"join": [ITEM_JOIN | {"file": moved_path}]}, **options)
    assert result.resumed_from

    moved_path.unlink()
    scores = sparse.predict(run, LOG)
    updated_items = pd.concat([ITEMS, pd.DataFrame({"id": [9], "price": [6], "kind": ["y"]})])
    updated_scores = sparse.predict(run, LOG, reading={"join": {"item": updated_items}})
    assert ((updated_scores != scores) == (LOG["item"] == 9)).all()
    with pytest.raises(UserError, match="join 1"):
        sparse.train(LOG, run, join={"item": updated_items}, data={"join": [ITEM_JOIN]}, **options)
