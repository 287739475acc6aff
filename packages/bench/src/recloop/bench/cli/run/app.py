"""The `recbench run` command group. Each function's name is the name of its command and suite."""

import typer

from recloop.bench.cli.run import (
    custom,
    end_to_end,
    engines,
    launch,
    micro_benchmarks,
    pipe,
    sparse,
)

app = typer.Typer(
    help="Benchmark recloop against baselines, or time custom jobs.", no_args_is_help=True
)
app.command()(custom.command)
app.command()(custom.function)
app.command()(launch.launch)
app.command()(sparse.sparse)
app.command()(end_to_end.train)
app.command()(end_to_end.lifecycle)
app.command()(pipe.pipe)
app.command()(engines.engines)
app.command()(micro_benchmarks.loop)
app.command()(micro_benchmarks.checkpoint)
app.command()(micro_benchmarks.prepare)
app.command()(micro_benchmarks.scorer)
