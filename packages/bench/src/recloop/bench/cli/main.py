"""The `recbench` command."""

import gc

import typer

from recloop.bench.cli import compare, demo, doctor, evaluate, export, predict, report, train
from recloop.bench.cli.run.app import app as run_app
from recloop.bench.shutdown import skip_final_collection

app = typer.Typer(
    help="Train recommendation models, and measure how fast.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train.train)
app.command("eval")(evaluate.evaluate)
app.command()(predict.predict)
app.command()(export.export)
app.command()(demo.demo)
app.add_typer(run_app, name="run")
app.command()(compare.compare)
app.command()(report.report)
app.command()(doctor.doctor)


def main() -> None:
    # Garbage collection during PyTorch's import, and again at exit, costs about a second.
    gc.set_threshold(200_000)
    try:
        app(prog_name="recbench")
    finally:
        skip_final_collection()
