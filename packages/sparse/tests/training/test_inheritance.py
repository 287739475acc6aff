"""A warm start whose data lacks columns that the source's table settings name."""

import shutil

import numpy as np
import pandas as pd

from recloop import sparse


def test_warm_start_drops_inherited_settings_of_removed_columns(tmp_path):
    rng = np.random.default_rng(0)
    names = "user", "shop", "item", "last_item"
    log = pd.DataFrame({name: rng.choice(list("abcde"), 200) for name in names})
    log["clicked"] = rng.integers(2, size=200)
    options = {"label": "clicked", "device": "cpu", "log": {"progress": False}}
    data = {"hash_rows": {"user": 7, "shop": 9}, "shared": {"last_item": "item"}}
    sparse.train(log, tmp_path / "0", data=data, steps=1, **options)

    log = log.drop(columns=["shop", "item"])
    for day in (1, 2):
        run = tmp_path / str(day)
        sparse.train(log, run, warm_start={"source": tmp_path / str(day - 1)}, steps=1, **options)
        lookups = sparse.SavedRun.open(run).spec.lookups
        assert {lookup.table: lookup.rows for lookup in lookups} == {"user": 7, "last_item": 6}
        shutil.rmtree(run / "prepared")
        assert sparse.train(log, run, steps=2, **options).resumed_from == 1
