import html.parser
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve

from bench_jobs import get_json_result, get_usage_error, run_recbench
from recloop import sparse
from recloop.bench.datasets.synthetic_clicks import write_click_log
from recloop.bench.html_report.calibration import bin_scores, compute_calibration_curves
from recloop.bench.html_report.charts import Axis
from recloop.bench.html_report.run_log import RunLog

STORED = Path(__file__).parents[4] / "tests/stored"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def render_report_text(source, *flags):
    """Return the report's text, and assert that it has no scripts or external resources."""
    get_json_result("report", source, "--out", "page.html", *flags)
    text = []

    class TextExtractor(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag not in ("script", "link", "img", "iframe")
            assert not {"src", "href", "onerror"} & dict(attributes).keys()

        def handle_data(self, data):
            text.append(data)

    TextExtractor().feed(Path("page.html").read_text())
    return " ".join(text)


def test_benchmark_report_escapes_user_text():
    name, job = '"><script>{{ 7*7 }}</script>', """echo '{"train_time_s": %s}' # <img src=x>"""
    jobs = job % 2, "--name", name, "--baseline", job % 1
    run_recbench("run", "command", *jobs, "--runs", 3, "--out", "r.json")
    text = render_report_text("r.json")
    for expected_text in (name, "<img src=x>", "2.000x [2, 2]\nslower", "Peak memory", "FAILED"):
        assert expected_text in text
    run_recbench("run", "command", "exit 3", "--out", "r.json")
    assert "exited with 3" in render_report_text("r.json")
    assert ".html" in get_usage_error("report", "r.json", "--out", "r.json")
    assert "no run.json" in get_usage_error("report", ".", "--out", "page.html")


def test_training_report_matches_log_and_sklearn_calibration(tmp_path):
    write_click_log(tmp_path / "log.csv", 2000, seed=0)
    settings = {"steps": 40, "batch_size": 64, "log": {"every_steps": 7}, "eval_every_steps": 20}
    sparse.train("log.csv", "run", label="clicked", valid="log.csv", **settings)
    log = RunLog.from_directory(tmp_path / "run")
    phase_times_s = log.compute_phase_times_s()
    assert sum(phase_times_s.values()) == pytest.approx(log.get_last_value("train_time_s"))
    for name in ("forward pass", "backward pass", "updating tables", "evaluation and logging"):
        assert phase_times_s[name] > 0 and name in render_report_text("run", "--logs-only")
    clicks = np.genfromtxt("log.csv", delimiter=",", names=True, usecols=["clicked"])["clicked"]
    scores = sparse.predict("run", "log.csv")
    observed, predicted = calibration_curve(clicks, scores, n_bins=10, strategy="quantile")
    curve = compute_calibration_curves(tmp_path / "run", None)[0]["clicked"]
    np.testing.assert_allclose(curve, np.column_stack([predicted, observed]), atol=1e-6)
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 41, "lo')  # a partial line of a run in progress
    shutil.rmtree("run/prepared")
    assert "has no stored validation rows" in render_report_text("run")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_training_report_of_stored_run_has_all_charts(version):
    text = render_report_text(shutil.copytree(STORED / version / "run", "run"))
    for expected_text in ("auc", "Observed rate", "waiting for data", "computing the step"):
        assert expected_text in text


def test_training_report_long_or_empty_log_has_bounded_size():
    Path("run").mkdir()
    Path("run/run.json").write_text('{"format": "recloop-run", "version": 1, "status": "running"}')
    assert "No step is logged" in render_report_text("run")
    lines = (
        json.dumps({"step": step, "loss": 1 / step if step % 9 else None})
        for step in range(1, 20_000)
    )
    Path("run/metrics.jsonl").write_text("\n".join(lines) + "\n")
    assert "19,999" in render_report_text("run") and Path("page.html").stat().st_size < 30_000
    Path("run/metrics.jsonl").write_text("oops\n")
    assert "corrupt at line 1" in get_usage_error("report", "run", "--out", "page.html")


def test_bin_scores_ties_form_one_weighted_bin():
    assert bin_scores(np.full(100, 0.5), np.arange(100) % 2, 1 + 2 * (np.arange(100) % 2)) == [
        (0.5, 0.75)
    ]


@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1))
def test_axis_covers_values_with_at_most_eight_ticks(values):
    ticks = Axis.from_values(values).ticks
    tolerance = (ticks[-1] - ticks[0]) * 1e-9
    assert (
        2 <= len(ticks) <= 8
        and ticks[0] - tolerance <= min(values) <= max(values) <= ticks[-1] + tolerance
    )
