import tomllib

import numpy as np
import pandas as pd
import pytest

from recloop import sparse
from recloop.core import UserError


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    row_count = 6000
    y = rng.random(row_count) < 0.3

    def generate_lists(separator, tokens):
        return [separator.join(rng.choice(tokens, rng.integers(1, 5))) for _ in range(row_count)]

    popularity = rng.lognormal(0, 1.5, 400)
    return pd.DataFrame(
        {
            "n": rng.permutation(row_count) + 1,
            "uuid": [f"{n:x}-a" for n in range(row_count)],
            "same": "x",
            "c14": rng.choice(400, row_count, p=popularity / popularity.sum()),
            "count": rng.geometric(0.005, row_count),
            "year": rng.choice([*range(1950, 2000), "unknown"], row_count),
            "user": rng.integers(50, size=row_count),
            "region": rng.choice(["Austin, TX", "Paris, TX", "New York, NY", "Lyon"], row_count),
            "genres": generate_lists("|", ["Drama", "Film Noir", "Sci-Fi"]),
            "history": generate_lists(" ", np.arange(500).astype(str)),
            "words": generate_lists("; ", list("abcdefgh")),
            "created_at": 1_700_000_000 + np.sort(rng.integers(10**6, size=row_count)) // 500 * 500,
            "day": pd.to_datetime(rng.integers(19_000, 19_100, row_count), unit="D").strftime(
                "%m/%d/%Y"
            ),
            "dwell": np.where(y, rng.random(row_count) * 60, np.nan),
            "y": y,
        }
    )


def test_inferred_roles_are_logged_saved_and_editable(log, tmp_path, caplog):
    run = tmp_path / "run"
    options = {"steps": 2, "log": {"progress": False}}
    with caplog.at_level("INFO", "recloop"):
        sparse.train(log, run, label="y", **options)
    saved = tomllib.loads((run / "roles.toml").read_text())
    assert saved["data"] == {
        "label": "y",
        "numeric": ["count", "dwell"],
        "times": ["created_at", "day"],
        "categorical": ["c14", "region", "user", "year"],
        "lists": {"genres": "|", "history": " ", "words": ";"},
        "ignore": ["n", "same", "uuid"],
    }
    assert "uuid        excluded  a row id" in caplog.text
    (leak,) = (line for line in caplog.messages if "alone predicts" in line)
    assert "'dwell' alone predicts 'y'" in leak
    assert sparse.train(log, run, **saved, **options).resumed_from == 2
    saved["data"]["ignore"].append(saved["data"]["numeric"].pop())
    sparse.train(log, tmp_path / "edited", **saved, **options)
    assert sparse.SavedRun.open(tmp_path / "edited").spec.roles.numeric == ("count",)
    ambiguous = log[:1].assign(day="03/04/2022")
    assert sparse.predict(run, ambiguous) == sparse.predict(run, ambiguous.assign(day="2022-03-04"))


@pytest.mark.parametrize("column", ["created_at", "day", "count"])
def test_valid_by_selects_latest_rows(log, tmp_path, column):
    times = pd.to_datetime(log["day"]) if column == "day" else log[column]
    data = sparse.DataSettings(label="y", valid_by=column, valid_share=0.2, weight="n")
    prepared = sparse.prepare(log, tmp_path / "p", data)
    # The unique weights identify each store's rows.
    row_ids = (
        store.weights * prepared.spec.mean_weight for store in (prepared.train, prepared.valid)
    )
    train_times, valid_times = (times[log["n"].isin(ids.round())] for ids in row_ids)
    assert train_times.max() < valid_times.min()
    assert len(train_times) + len(valid_times) == 6000
    assert 1100 < len(valid_times) < 1300
    with pytest.raises(UserError, match="fewer than two distinct values"):
        sparse.prepare(log.assign(**{column: 5}), tmp_path / "q", data)
