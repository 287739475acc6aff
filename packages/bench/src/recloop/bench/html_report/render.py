"""Renders a report as one HTML file, without scripts or external resources."""

from pathlib import Path

import jinja2

from recloop.bench.errors import UsageError
from recloop.bench.harness.results import Result, write_file_atomically
from recloop.bench.html_report.benchmark import build_benchmark_page
from recloop.bench.html_report.charts import format_number
from recloop.bench.html_report.training import build_training_page


def write_report(
    source: str | Path, out: str | Path, *, logs_only: bool = False, model: str | None = None
) -> None:
    """Write an HTML report of a training run or a benchmark result.

    Args:
        source: A run directory or a result file.
        out: The output path, which must end in `.html` or `.htm`.
        logs_only: Do not load the model, and omit the calibration curve.
        model: The run's custom model as `MODULE:CLASS`, which allows it to be imported.

    Raises:
        UsageError: If `source` is not a valid run or result, or `out` cannot be written.
    """
    source, out = Path(source), Path(out)
    if out.suffix.lower() not in (".html", ".htm"):  # prevents overwriting `source`
        raise UsageError(f"--out must be an .html or .htm file, got {out}")
    if source.is_dir():
        page = build_training_page(source, logs_only, model)
    else:
        page = build_benchmark_page(Result.read_json(source))
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {
        "number": format_number,
        "type_name": lambda element: type(element).__name__,
    }
    write_file_atomically(
        out, templates.get_template("page.html").render(page=page).encode(errors="replace")
    )
