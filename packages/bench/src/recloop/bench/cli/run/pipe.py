"""`recbench run pipe`."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Option

from recloop.bench.cli import options
from recloop.bench.cli.console import CommandResult, exit_with_error, format_table
from recloop.bench.cli.run.options import Suite, suite_command


def _format_row(name: str, metrics: CommandResult) -> list[str]:
    def format_ms(key: str) -> str:
        return f"{metrics[key] * 1e3:,.0f}" if metrics.get(key) else ""

    return [
        name,
        f"{metrics['words_per_s']:,.0f}" if metrics["words_per_s"] else "",
        format_ms("step_s"),
        format_ms("predicted_step_s"),
        f"{metrics['train_loss']:.4f}",
        f"{metrics['perplexity']:,.1f}",
        "+".join(f"{size / 1e6:,.0f}" for size in metrics["peak_memory_bytes"]),
    ]


def _format_result(result: CommandResult) -> str:
    from recloop.pipe import Plan

    lines = [
        f"{result['parameters']:,} parameters, {result['vocabulary']:,} vocabulary entries; "
        f"a unigram model's perplexity is {result['unigram_perplexity']:,.1f} on the "
        f"{result['evaluated_words']:,} words evaluated"
    ]
    if "plan" in result:
        lines.append(str(Plan(**result["plan"])))
    if metrics_by_name := result.get("by_contender"):
        header = ["", "words/s", "step ms", "predicted", "loss", "perplexity", "peak MB"]
        lines.append(
            format_table(
                header, [_format_row(name, metrics) for name, metrics in metrics_by_name.items()]
            )
        )
        lines += [
            f"  {name}: {metrics.get('balance', 'unsplit')} on {', '.join(metrics['devices'])}, "
            f"{metrics['micro_batches']} micro-batch(es), "
            f"{metrics['threads']} thread(s) in each process"
            for name, metrics in metrics_by_name.items()
        ]
    return "\n".join(lines)


def _parse_balance(flag: str | None) -> list[int] | str | None:
    counts = (flag or "").split(",")
    return list(map(int, counts)) if all(map(str.isdecimal, counts)) else flag


@suite_command(needs={"recloop.pipe": "recloop-pipe"})
def pipe(
    data: Annotated[
        Path | None,
        Option(help="A text file, or a WikiText directory. By default, generated tokens."),
    ] = None,
    test: Annotated[
        Path | None, Option(help="Text to evaluate. By default, the last tenth of a file.")
    ] = None,
    size: Annotated[
        str, Option(metavar="small|fairscale", help="For two cores, or fairscale's published one.")
    ] = "small",
    stages: Annotated[int | None, Option(help="By default 2.")] = None,
    balance: Annotated[
        str | None, Option(metavar="time|memory|count|N,N", help="By default, time.")
    ] = None,
    micro_batches: Annotated[int | None, Option(help="Micro-batches per batch.")] = None,
    schedule: Annotated[
        str | None, Option(metavar="gpipe|1f1b", help="By default 1f1b, where it can run.")
    ] = None,
    recompute: Annotated[str | None, Option(metavar="never|except_last|always")] = None,
    batch_size: Annotated[int | None, Option(help="Rows in each batch.")] = None,
    batches: Annotated[
        int | None,
        Option("--batches", "--steps", help="The maximum training batches. By default 5."),
    ] = None,
    epochs: Annotated[
        int | None, Option(help="Passes over the text, instead of 5 batches.")
    ] = None,
    contenders: Annotated[
        str | None,
        Option(metavar="A,B", help="Of pipeline, even, fairscale, one-thread, all-cores."),
    ] = None,
    keep_in: Annotated[
        Path | None, Option(help="A directory for checkpoints and logs. Rerun to resume.")
    ] = None,
    device: options.Device = None,
    assignments: options.Assignments = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the plan, and train nothing.")
    ] = False,
) -> Suite:
    """A Transformer language model in pipeline stages, against other partitionings."""
    from recloop.bench.suites.pipe import suite
    from recloop.bench.suites.pipe.settings import SIZES, PipeSettings
    from recloop.core.settings import parse_assignment

    if size not in SIZES:
        exit_with_error(f"unknown size {size!r}; --size accepts {', '.join(SIZES)}")
    flags = options.omit_unset(
        data=data,
        test=test,
        stages=stages,
        balance=_parse_balance(balance),
        micro_batches=micro_batches,
        schedule=schedule,
        recompute=recompute,
        batch_size=batch_size,
        batches=batches,
        epochs=epochs,
        contenders=options.split_names(contenders),
        keep_in=keep_in,
        device=device,
    )
    settings = PipeSettings.load(SIZES[size], flags, *map(parse_assignment, assignments or ()))
    corpus = suite.load_corpus(settings)
    settings = suite.resolve_settings(settings, corpus)
    benchmarks = [] if dry_run else [suite.create_benchmark(settings, corpus)]
    summarize = suite.summarize_dry_run if dry_run else suite.summarize_cases
    return Suite(benchmarks, functools.partial(summarize, settings, corpus), _format_result)
