"""Backward compatibility with each released format. Never regenerate the files in `stored`."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

import engine_jobs
from engine_resume_jobs import resume_training
from recloop import bench, sparse


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_run_predicts_resumes_and_warm_starts(tmp_path, version, monkeypatch):
    directory = shutil.copytree(Path(__file__).parent / "stored" / version, tmp_path / version)
    monkeypatch.chdir(directory)
    run = directory / "run"
    log = directory / "log.csv"
    expected = np.loadtxt(directory / "scores.csv", skiprows=1, delimiter=",")
    expected = expected if version == "v1" else expected[:, 1:]
    assert sparse.predict(run, log) == pytest.approx(expected, abs=1e-6)
    if version != "v1":
        assert sparse.Scorer(directory / "export").score(log) == pytest.approx(expected, abs=1e-5)
    assert sparse.evaluate(run)["rows"] == 24
    settings = tomllib.loads((run / "settings.toml").read_text())
    result = sparse.train(log, run, **settings | {"steps": 9})
    assert (result.resumed_from, result.steps) == (6, 9)
    warm_start = {"source": run, "optimizer": True}
    assert sparse.train(log, tmp_path / "next", **settings | {"warm_start": warm_start}).steps == 6


def test_first_release_run_with_original_options_resumes(tmp_path):
    directory = shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "v1")
    shutil.rmtree(directory / "run/prepared")
    data = {"lists": {"topics": "|"}, "min_count": 2, "hash_rows": {"user_id": 11}}
    options = {"label": "clicked", "data": data, "model": {"bottom": [4], "top": [4]}}
    options |= {"embeddings": {"width": 4}, "schedule": {"warmup_steps": 2}}
    assert (
        sparse.train(directory / "log.csv", directory / "run", steps=9, **options).resumed_from == 6
    )
    warm_start = {"source": directory / "run"}
    for _ in range(2):
        sparse.train(
            directory / "log.csv", directory / "next", steps=2, warm_start=warm_start, **options
        )
    old, new = (sparse.SavedRun.open(directory / run) for run in ("run", "next"))
    assert old.load_model()[0].state_dict().keys() == new.load_model()[0].state_dict().keys()
    # The warm start has the current defaults wherever shapes and encoding allow it.
    assert (old.settings.regularisation.prior, new.settings.regularisation.prior) == (0, 12)
    assert (old.settings.data.bins, new.settings.data.bins) == (0, 0)


def test_stored_engines_after_resume_match_pytorch_reference():
    final, history = engine_jobs.train_reference()
    actual = resume_training(1, Path(__file__).parent / "stored" / "engines-v1")
    engine_jobs.assert_same(actual, (final, history[3:]))


def test_write_report_renders_stored_benchmark_result(tmp_path):
    bench.write_report(Path(__file__).parent / "stored" / "benchmark-v1.json", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "sleep 0.05" in page
    assert "faster" in page
