import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from recloop import sparse


def run_recbench(*arguments):
    command = [sys.executable, "-m", "recloop.bench", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def test_cli_on_criteo_reaches_expected_auc(real_data, tmp_path):
    lines = (real_data / "criteo" / "train_10k.tsv").read_text().splitlines(keepends=True)
    train, test, unlabelled, run = (
        tmp_path / name for name in ("train", "test", "unlabelled", "run")
    )
    train.write_text("".join(lines[:8000]))
    test.write_text("".join(lines[8000:]))
    unlabelled.write_text("".join(line[2:] for line in lines[8000:]))
    run_recbench("train", train, "--format", "criteo", "--out", run)
    result = run_recbench("eval", run, test)
    run_recbench("predict", run, unlabelled, "--out", tmp_path / "scores.csv")
    scores = np.loadtxt(tmp_path / "scores.csv", skiprows=1)
    assert result["rows"] == 2000
    assert result["auc"] >= 0.73
    labels = [int(line[0]) for line in lines[8000:]]
    assert result["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)


def test_train_on_unmodified_adult_reaches_expected_auc(real_data, tmp_path):
    data = {"columns": [*"abcdefghijklmn", "income"], "positive": [">50K"]}
    sparse.train(real_data / "adult" / "adult.data", tmp_path, label="income", data=data)
    result = sparse.evaluate(tmp_path, real_data / "adult" / "adult.test", positive=[">50K."])
    assert result["rows"] == 16281
    assert result["auc"] > 0.92


def test_train_on_movielens_with_join_reaches_expected_auc(real_data, tmp_path):
    ratings = pd.read_csv(real_data / "movielens/ratings.csv")
    is_test = ratings.index % 10 == 9
    movies = {"movieId": real_data / "movielens/movies.csv"}
    sparse.train(ratings[~is_test], tmp_path, label="rating", data={"threshold": 4}, join=movies)
    roles = sparse.SavedRun.open(tmp_path).spec.roles
    assert (roles.times, roles.lists) == (("timestamp",), {"genres": "|"})
    assert sparse.evaluate(tmp_path, ratings[is_test])["auc"] > 0.79


def test_train_on_rare_clicks_with_small_batches_is_calibrated(real_data, tmp_path):
    log = real_data / "open-bandit/bts_men.csv"
    sparse.train(log, tmp_path, label="click", batch_size=32, data={"group": "user_feature_0"})
    values = sparse.evaluate(tmp_path, log)
    scores = sparse.predict(tmp_path, log)
    clicks = pd.read_csv(log)["click"]
    assert values["auc"] == pytest.approx(roc_auc_score(clicks, scores), abs=1e-12)
    assert values["logloss"] == pytest.approx(log_loss(clicks, scores), abs=1e-7)
    assert values["normalised_entropy"] < 1
    assert 0.6 < values["calibration"] < 1.5
