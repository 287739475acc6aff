"""The report of a benchmark result."""

from recloop.bench.harness.confidence_intervals import Ratio, SampleStatistics
from recloop.bench.harness.results import Case, Result
from recloop.bench.html_report.charts import (
    Bar,
    BarChart,
    Element,
    LineChart,
    Page,
    Section,
    Table,
    flatten_settings,
    format_number,
)


def _format_statistics(statistics: SampleStatistics) -> str:
    deviation = "" if statistics.deviation is None else f" ± {statistics.deviation:.2g}"
    return format_number(statistics.mean) + deviation


def _build_summary_table(case: Case) -> Table:
    header = ["Contender", "Runs", "Training, s", "Median", "Total, s", "Examples/s", "Loss"]
    rows = [
        [
            name,
            str(len(runs.samples)),
            _format_statistics(runs.train_time_s),
            format_number(runs.train_time_s.median),
            _format_statistics(runs.total_time_s),
            format_number(runs.throughput.mean) if runs.counts_examples else "",
            format_number(runs.loss),
        ]
        for name, runs in case.contenders.items()
    ]
    return Table(header, rows, is_numeric=True)


def _build_ratio_bar(name: str, ratio: Ratio, color_index: int) -> Bar:
    span = (ratio.low, ratio.high) if ratio.low and ratio.high else None
    interval = f" [{span[0]:.3g}, {span[1]:.3g}]" if span else ""
    text = f"{ratio.value:.3f}x{interval}\n{ratio.verdict}"
    return Bar(name, text, color_index, span, [ratio.value])


def _build_case_section(case: Case) -> Section:
    ratios = case.ratios
    ratio_bars, time_bars, memory_bars = [], [], []
    time_series = {}
    for color_index, (name, runs) in enumerate(case.contenders.items()):
        if name in ratios:
            ratio_bars.append(_build_ratio_bar(name, ratios[name], color_index))
        times_s = [sample.train_time_s for sample in runs.samples]
        time_bars.append(
            Bar(name, _format_statistics(runs.train_time_s), color_index, dots=times_s)
        )
        time_series[name] = list(enumerate(times_s, 1))
        for label, peak in runs.peak_bytes.items():
            peak_mb = peak / 1e6
            memory_bars.append(
                Bar(f"{name}, {label}", format_number(peak_mb), color_index, (0, peak_mb))
            )

    elements: list[Element] = [_build_summary_table(case)]
    if ratios:
        title = f"Training time relative to {case.baseline}, with a 99% confidence interval"
        max_value = 2 * max(1, *(ratio.value for ratio in ratios.values()))
        elements.append(BarChart(title, ratio_bars, reference_value=1, max_value=max_value))
    elements.append(BarChart("Training time per run, s", time_bars))
    elements.append(BarChart("Peak memory, MB", memory_bars))
    if any(len(points) > 1 for points in time_series.values()):
        elements.append(LineChart("Training time in run order, s", "run", time_series))
    return Section(case.name, elements)


def build_benchmark_page(result: Result) -> Page:
    sections = [Section("Failure", [result.failure])] if result.failure else []
    sections += [_build_case_section(case) for case in result.cases if case.contenders]
    if result.gates:
        rows = [
            ["passed" if gate.passed else "FAILED", gate.case, gate.kind, gate.text]
            for gate in result.gates
        ]
        table = Table(["Outcome", "Case", "Gate", "Details"], rows)
        sections.insert(len(sections) if result.passed else 0, Section("Gates", [table]))
    system = result.model_dump(include={"hardware", "environment", "versions", "recloop_commit"})
    settings = {case.name: case.settings for case in result.cases}
    table = Table(["Setting", "Value"], flatten_settings(settings) + flatten_settings(system))
    sections.append(Section("Settings, hardware and versions", [table], is_collapsed=True))
    commit = result.commit or "none"
    summary = {
        "started": f"{result.started:%Y-%m-%d %H:%M} UTC",
        "cores": str(result.hardware.get("cores")),
        "commit": commit[:10] + ("+" if commit.endswith("dirty") else ""),
    }
    status = "passed" if result.passed else "failed"
    return Page(f"Benchmark: {result.suite}", status, not result.passed, summary, sections)
