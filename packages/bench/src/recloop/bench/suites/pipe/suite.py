"""A language model in balanced stages, against an even split, fairscale and no partitioning."""

import functools
import math
from typing import Any

import torch

from recloop import core, pipe
from recloop.bench import Benchmark, Case
from recloop.bench.harness.process import Job
from recloop.bench.harness.results import Runs
from recloop.bench.suites.pipe import jobs
from recloop.bench.suites.pipe.settings import PipeSettings
from recloop.core.device.selection import choose_device
from recloop.core.workers import use_threads
from recloop.pipe.runtime.malloc_tuning import MAX_RETAINED_BYTES

_GENERATED_TOKENS = 200_000
_DEFAULT_BATCHES = 5
_DEFAULT_EVAL_BATCHES = 1
_MAX_INTERLEAVED_BYTES = 4e9


def load_corpus(settings: PipeSettings) -> pipe.Corpus:
    if settings.data:
        return pipe.Corpus.read(settings.data, settings.test, most_words=settings.most_words)
    if settings.test:
        raise core.UserError("--test requires --data, from which the vocabulary is built")
    token_count = max(_GENERATED_TOKENS, 20 * settings.batch_size * settings.model.length)
    return pipe.Corpus.generate(settings.vocabulary, token_count, settings.seed)


def resolve_settings(settings: PipeSettings, corpus: pipe.Corpus) -> PipeSettings:
    """Replace each default by its effective value, and validate the partitioning."""
    balance = settings.balance
    stages = len(balance) if isinstance(balance, list) else settings.stages or 2
    if settings.stages not in (None, stages):
        raise core.UserError(f"balance={balance} has {stages} stages, but stages={settings.stages}")
    sequence_count = len(jobs.create_loaders(settings, corpus)[0].rows)
    micro_batches = min(settings.micro_batches, settings.batch_size, sequence_count)
    device = choose_device(settings.device).type
    logit_bytes_per_sequence = 4 * settings.model.length * len(corpus.words)
    max_micro_batch_size = max(MAX_RETAINED_BYTES // logit_bytes_per_sequence, 1)
    accumulation_steps = math.ceil(settings.batch_size / max_micro_batch_size)
    is_short = not (settings.epochs or settings.keep_in)
    overrides: dict[str, object] = {
        "stages": stages,
        "micro_batches": micro_batches,
        "schedule": settings.schedule or ("1f1b" if micro_batches >= stages else "gpipe"),
        "unsplit_pieces": settings.unsplit_pieces or (accumulation_steps if device == "cpu" else 1),
        "device": device,
        "threads_per_stage": settings.threads_per_stage
        or max(torch.get_num_threads() // stages, 1),
        "batches": settings.batches or (None if settings.epochs else _DEFAULT_BATCHES),
        "eval_batches": settings.eval_batches or (_DEFAULT_EVAL_BATCHES if is_short else None),
    }
    if settings.keep_in and "contenders" not in settings.model_fields_set:
        overrides["contenders"] = ["pipeline"]
    settings = settings.replace(overrides)
    layers = [
        pipe.LayerCost(name) for name, _ in _build_meta_model(settings, corpus).named_children()
    ]
    jobs.plan_from_profile(pipe.Profile(layers, micro_batches), settings)
    return settings


def _build_meta_model(settings: PipeSettings, corpus: pipe.Corpus) -> torch.nn.Module:
    with torch.device("meta"):
        return pipe.language_model(len(corpus.words), settings.model)


def _count_parameters(settings: PipeSettings, corpus: pipe.Corpus) -> int:
    return sum(parameter.numel() for parameter in _build_meta_model(settings, corpus).parameters())


def _create_job(name: str, settings: PipeSettings, corpus: pipe.Corpus) -> Job:
    assert settings.stages and settings.threads_per_stage
    total_threads = settings.stages * settings.threads_per_stage
    layouts: dict[str, tuple[jobs.Runner, int, int]] = {
        "pipeline": ("stages", settings.stages, settings.threads_per_stage),
        "even": ("stages", settings.stages, settings.threads_per_stage),
        "fairscale": ("fairscale", 1, total_threads),
        "one-thread": ("unsplit", 1, 1),
        "all-cores": ("unsplit", 1, total_threads),
    }
    runner, world_size, thread_count = layouts[name]
    overrides: dict[str, object] = {"keep_in": settings.keep_in and settings.keep_in / name}
    if name == "even":
        overrides["balance"] = "count"
    elif name == "fairscale":
        overrides |= {"schedule": "gpipe", "memory_cap_gb": None}
    job = functools.partial(jobs.run_job, runner, settings.replace(overrides), corpus)
    launch_settings = core.LaunchSettings(
        workers=world_size, threads_per_worker=thread_count, device=settings.device
    )
    return functools.partial(core.launch, job, launch_settings)


def create_benchmark(settings: PipeSettings, corpus: pipe.Corpus) -> Benchmark:
    names = settings.contenders
    excluded_fields = {"data", "test", "keep_in", "contenders"}
    # Weights, gradients and Adam's two moments, for each candidate.
    in_turns = 16 * _count_parameters(settings, corpus) * len(names) < _MAX_INTERLEAVED_BYTES
    # Concurrent set-up would distort the profile that balances several stages.
    is_single_gpu_stage = settings.device == "cuda" and settings.stages == 1
    return Benchmark(
        "pipe",
        {name: _create_job(name, settings, corpus) for name in names},
        baseline="one-thread" if "one-thread" in names else None,
        gated=["pipeline"] if "pipeline" in names else [],
        settings=settings.model_dump(exclude=excluded_fields)
        | {"text": corpus.compute_fingerprint()},
        runs=1 if settings.epochs or settings.keep_in else 3,
        time_budget_s=0,
        warm_up_runs=0,
        in_turns=in_turns,
        concurrent_setup=in_turns and is_single_gpu_stage and not settings.keep_in,
        loss_tolerance=0.03,  # the unsplit model draws other dropout masks
    )


def _describe_workload(settings: PipeSettings, corpus: pipe.Corpus) -> dict[str, object]:
    sequences = jobs.create_loaders(settings, corpus)[1].rows
    targets = sequences[: settings.eval_batches and settings.eval_batches * settings.batch_size, 1:]
    return {
        "parameters": _count_parameters(settings, corpus),
        "vocabulary": len(corpus.words),
        "train_words": len(corpus.train),
        "evaluated_words": targets.numel(),
        "unigram_perplexity": corpus.compute_unigram_perplexity(targets),
    }


def summarize_dry_run(
    settings: PipeSettings, corpus: pipe.Corpus, _: list[Case]
) -> dict[str, object]:
    """Profile the model and plan the partitioning in this process, without training."""
    with use_threads(settings.threads_per_stage or 1):
        plan = jobs.profile_and_plan(
            settings, corpus, *jobs.build_model_and_optimizer(settings, corpus)
        )
    partitioning = {"stages": settings.stages, "micro_batches": settings.micro_batches}
    return (
        _describe_workload(settings, corpus)
        | partitioning
        | {"plan": plan.model_dump(), "dry_run": True}
    )


def _summarize_runs(runs: Runs) -> dict[str, Any]:
    """Summarize the run with the median speed."""
    samples = sorted(runs.samples, key=lambda sample: sample.time_per_example_s)
    sample = samples[len(samples) // 2]
    summary = {key: value for key, value in sample.values.items() if key != "peaks"}
    summary |= {"eval_loss": sample.loss, "words_per_s": None, "step_s": None}
    if sample.examples:  # resuming a completed run times no steps
        summary["words_per_s"] = 1 / sample.time_per_example_s
        summary["step_s"] = sample.train_time_s / len(sample.turns_s)
    if "plan" in summary:
        summary["balance"] = summary["plan"]["balance"]
    values_by_rank = sample.worker_values or [sample.values]
    summary["peak_memory_bytes"] = [peak for values in values_by_rank for peak in values["peaks"]]
    return summary


def summarize_cases(
    settings: PipeSettings, corpus: pipe.Corpus, cases: list[Case]
) -> dict[str, object]:
    (case,) = cases
    summaries = {name: _summarize_runs(runs) for name, runs in case.contenders.items()}
    for name in {"pipeline", "even"} & summaries.keys():
        summaries[name]["predicted_step_s"] = summaries[name]["plan"]["step_s"]
    primary_name = "pipeline" if "pipeline" in summaries else next(iter(summaries))
    other_names = [
        name for name in summaries if name != primary_name and summaries[name]["words_per_s"]
    ]
    return {
        **_describe_workload(settings, corpus),
        **summaries[primary_name],
        "baseline_words_per_s": summaries.get("one-thread", {}).get("words_per_s"),
        "speedup_over": {name: case.ratio(name, primary_name).value for name in other_names},
        "by_contender": summaries,
    }
