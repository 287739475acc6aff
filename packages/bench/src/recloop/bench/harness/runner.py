"""Runs benchmarks in new processes, in rotating order, and applies the gates."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from recloop.bench.errors import UsageError
from recloop.bench.harness import MAX_RATIO, gates, system_info
from recloop.bench.harness.benchmark import Benchmark
from recloop.bench.harness.confidence_intervals import Ratio
from recloop.bench.harness.process import JobProcess
from recloop.bench.harness.results import Case, Result, Runs, Sample
from recloop.bench.harness.sample_collector import JobFailedError

_MAX_RUNS = 200


def measure(
    *benchmarks: Benchmark,
    suite: str | None = None,
    runs: int | None = None,
    max_ratio: float = MAX_RATIO,
    golden: str | Path | None = None,
    timeout_s: float = 3600,
    out: str | Path | None = None,
    headline: Callable[[list[Case]], Mapping[str, object]] | None = None,
) -> Result:
    """Run each benchmark and apply its gates.

    Args:
        benchmarks: The benchmarks, which run in order.
        suite: The name of the result. By default, the names of the benchmarks.
        runs: The exact number of runs, which overrides each benchmark's stopping rule.
        max_ratio: The limit on a gated candidate's time ratio to its baseline; `inf` disables it.
        golden: An earlier result file to check throughput, memory and loss against.
        timeout_s: The timeout for one run of one candidate.
        out: The result file, which is rewritten after each benchmark.
        headline: Computes summary metrics from the cases.

    Returns:
        The result. A crash, timeout or failed gate does not raise: check `Result.passed`.

    Raises:
        UsageError: If an argument, benchmark or job is invalid, or `golden` is not comparable.
    """
    if not (max_ratio > 0 and 0 < timeout_s < 1e9 and (runs is None or runs > 0)):
        raise UsageError(
            "runs, max_ratio and timeout_s must be positive, and timeout_s below 1e9; "
            f"got runs={runs}, max_ratio={max_ratio}, timeout_s={timeout_s}"
        )
    cases = [benchmark.create_case() for benchmark in benchmarks]
    name = suite or ", ".join(case.name for case in cases)
    result = Result(
        suite=name, cases=cases, failure="it did not finish", **system_info.get_system_info()
    )
    golden_result = None if golden is None else gates.read_golden(Path(golden), result, out)

    def save_result() -> None:
        if out is not None:
            result.write_json(Path(out))

    save_result()  # replaces any stale result, in case this process is killed
    try:
        for benchmark, case in zip(benchmarks, cases, strict=True):
            _collect_samples(case, benchmark, runs, timeout_s)
            result.gates += list(gates.check_case(case, max_ratio, benchmark.check))
            save_result()  # an interruption keeps the completed cases
        if golden_result:
            result.gates += gates.check_against_golden(result, golden_result)
        if headline:
            result.headline = dict(headline(cases))
        result.failure = None
    except JobFailedError as error:
        result.failure = str(error)
    save_result()
    return result


def _collect_samples(case: Case, benchmark: Benchmark, runs: int | None, timeout_s: float) -> None:
    for run_index in range(benchmark.warm_up_runs):
        _run_candidates(benchmark, run_index, timeout_s)
    deadline = time.monotonic() + benchmark.time_budget_s
    for run_count in itertools.count(1):
        samples = _run_candidates(benchmark, run_count - 1, timeout_s)
        _append_samples(case, samples)
        if benchmark.baseline and benchmark.other_baselines:
            baselines = benchmark.baseline, *benchmark.other_baselines
            case.baseline = max(baselines, key=lambda name: case[name].throughput.median)
        times = ", ".join(f"{name} {sample.train_time_s:.3f} s" for name, sample in samples.items())
        print(f"{case.name}, run {run_count}: {times}", file=sys.stderr)
        if run_count < (runs or benchmark.runs):
            continue
        if runs or run_count >= _MAX_RUNS or time.monotonic() >= deadline:
            return
        # Stop on interval width only: stopping on significance would inflate false positives.
        if all(_estimate_ratio(case, name).is_within(benchmark.precision) for name in case.gated):
            return


def _append_samples(case: Case, samples: Mapping[str, Sample]) -> None:
    first_samples = [runs.samples[0] for runs in case.contenders.values()]
    if len({sample.examples is None for sample in (*first_samples, *samples.values())}) > 1:
        raise JobFailedError(f"{case.name}: only some runs reported `examples`")
    for name, sample in samples.items():
        runs = case.contenders.setdefault(name, Runs.model_construct(samples=[]))
        runs.samples.append(sample)


def _estimate_ratio(case: Case, name: str) -> Ratio:
    """Return the time ratio to the baseline, or the absolute time if there is no baseline."""
    times = case[name].example_times_s
    baseline_times = case[case.baseline].example_times_s if case.baseline else [1.0] * len(times)
    return Ratio.from_paired(times, baseline_times)


def _run_candidates(benchmark: Benchmark, run_index: int, timeout_s: float) -> dict[str, Sample]:
    """Run all candidates once, round-robin by interval, rotating which one starts each round.

    A job that does not call `turns` completes in the first round.
    """
    with contextlib.ExitStack() as stack:
        processes = {
            name: JobProcess(stack, job, timeout_s) for name, job in benchmark.contenders.items()
        }
        if benchmark.concurrent_setup:
            for process in processes.values():
                process.start()
        for round_index in itertools.count():
            running_names = [name for name, process in processes.items() if process.sample is None]
            if not running_names:
                break
            offset = (run_index + round_index) % len(running_names)
            for name in running_names[offset:] + running_names[:offset]:
                process = processes[name]
                try:
                    process.run_interval()
                    while not (benchmark.in_turns or process.sample):
                        process.run_interval()
                except JobFailedError as error:
                    raise JobFailedError(f"{benchmark.name}: {name} {error}") from None
                if benchmark.concurrent_setup and round_index == 0 and process.sample:
                    raise UsageError(
                        f"{benchmark.name} has concurrent_setup=True, but {name} does not call "
                        "turns(), so it was timed while other contenders ran"
                    )
    return {name: process.sample for name, process in processes.items() if process.sample}
