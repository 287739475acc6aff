"""The report of a training run."""

import collections
import importlib.util
from pathlib import Path

from recloop.bench.errors import get_exit_code
from recloop.bench.html_report.charts import (
    Bar,
    BarChart,
    Element,
    LineChart,
    Page,
    Point,
    Section,
    Table,
    downsample_points,
    flatten_settings,
    format_number,
)
from recloop.bench.html_report.run_log import RunLog

_LOSS_KEYS = ("loss", "logloss")
_UNPLOTTED_KEYS = ("epoch", "rows", "parameters", "undefined")
_MAX_OTHER_CHARTS = 60
_SeriesByChart = dict[str, dict[str, list[Point]]]


def _group_series(log: RunLog) -> tuple[_SeriesByChart, _SeriesByChart]:
    """Return the evaluation metrics by name and partition, and all other logged series."""
    metrics: _SeriesByChart = collections.defaultdict(dict)
    other_series: _SeriesByChart = collections.defaultdict(dict)
    partition_prefixes = tuple(f"{partition}/" for partition in log.list_partitions())
    for key, points in log.series.items():
        prefix, _, name = key.rpartition("/")
        if name in _UNPLOTTED_KEYS or name.endswith(("_s", "_worker")) or key == "loss":
            continue
        if key.startswith(partition_prefixes):
            metrics["loss" if name in _LOSS_KEYS else name][prefix] = downsample_points(points)
        elif prefix == "lr":
            other_series["lr"][name] = downsample_points(points)
        else:
            other_series[key][name] = downsample_points(points)
    return metrics, other_series


def _build_step_charts(series_by_chart: _SeriesByChart) -> list[LineChart]:
    return [
        LineChart(name.replace("_", " "), "step", series)
        for name, series in series_by_chart.items()
        if series
    ]


def _build_calibration_chart(run_directory: Path, custom_model: str | None) -> LineChart | str:
    """Return the chart, or the reason why it is unavailable."""
    if importlib.util.find_spec("recloop.sparse") is None:
        return "The calibration curve requires recloop-sparse."
    from recloop.bench.html_report.calibration import compute_calibration_curves

    try:
        curves, caption = compute_calibration_curves(run_directory, custom_model)
    except Exception as error:
        if get_exit_code(error) is None:
            raise
        return f"The calibration curve is unavailable: {error}"
    max_rate = max((max(point) for points in curves.values() for point in points), default=1)
    diagonal: list[Point] = [(0, 0), (max_rate, max_rate)]
    return LineChart(f"Observed rate ({caption})", "predicted rate", curves, diagonal)


def _build_timing_charts(log: RunLog) -> list[Element]:
    phase_times_s = log.compute_phase_times_s()
    if not phase_times_s:
        return []
    step_count = log.series["loss"][-1][0]
    total_s = sum(phase_times_s.values())
    bars = []
    for label, time_s in phase_times_s.items():
        step_ms = 1e3 * time_s / max(step_count, 1)
        bars.append(Bar(label, f"{step_ms:.3g} ms, {time_s / total_s:.0%}", span=(0, step_ms)))
    throughput = {"training": downsample_points(log.series.get("examples_per_s", []))}
    return [
        BarChart("Time per step, ms", bars),
        LineChart("examples per second", "step", throughput),
    ]


def _build_summary(log: RunLog) -> dict[str, str]:
    summary = {
        "steps": f"{log.series['loss'][-1][0]:,}",
        "last loss": format_number(log.get_last_value("loss")),
    }
    partitions = log.list_partitions()
    if partitions and (points := log.series.get(f"{partitions[0]}/auc")):
        summary[f"best {partitions[0]} AUC"] = f"{max(value for _, value in points):.4f}"
    summary["training time, s"] = format_number(log.get_last_value("train_time_s"))
    summary["parameters"] = format_number(log.get_last_value("parameters"))
    return {name: value for name, value in summary.items() if value}


def build_training_page(run_directory: Path, logs_only: bool, custom_model: str | None) -> Page:
    log = RunLog.from_directory(run_directory)
    title = f"Run: {run_directory.resolve().name}"
    status = str(log.metadata.get("status"))
    if "loss" not in log.series:
        return Page(title, status, status == "failed", {}, [Section("Log", ["No step is logged."])])
    metrics, other_series = _group_series(log)
    resume_fingerprint = log.metadata.get("fixed") or {}
    losses = {"training": downsample_points(log.series["loss"])} | metrics.pop("loss", {})
    calibration_charts: list[Element] = []
    if "sparse" in resume_fingerprint and not logs_only:
        calibration_charts.append(_build_calibration_chart(run_directory, custom_model))
    if ratios := metrics.pop("calibration", None):
        steps = [step for points in ratios.values() for step, _ in points]
        reference_line = [(min(steps), 1.0), (max(steps), 1.0)]
        calibration_charts.append(
            LineChart("Predicted / observed positives", "step", ratios, reference_line)
        )
    settings = resume_fingerprint.get("sparse", {}).get("settings") or resume_fingerprint
    settings_table = Table(["Setting", "Value"], flatten_settings(settings))
    other_charts = _build_step_charts(other_series)[:_MAX_OTHER_CHARTS]
    sections = [
        Section("Loss and metrics", _build_step_charts({"loss": losses} | metrics)),
        Section("Calibration", calibration_charts),
        Section("Step time breakdown", _build_timing_charts(log)),
        Section("Learning rates and other values", other_charts, is_collapsed=True),
        Section("Settings", [settings_table], is_collapsed=True),
    ]
    sections = [section for section in sections if section.elements]
    return Page(title, status, status == "failed", _build_summary(log), sections)
