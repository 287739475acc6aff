"""Pass/fail checks of a result against its baseline or a golden result."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from recloop.bench.errors import UsageError
from recloop.bench.harness.results import Case, Gate, Result, Runs

JOBS_SETTING = "jobs"
"""The key in `Case.settings` that holds the definitions of user-defined jobs."""
_MAX_STANDARD_DEVIATIONS = 3
_MAX_MEMORY_RATIO = 1.1
_MIN_GOLDEN_RUNS = 3


def check_case(
    case: Case, max_ratio: float, custom_check: Callable[[Case], str | None] | None
) -> Iterator[Gate]:
    """Yield the time and loss gates against the baseline, then the custom gate."""
    for name, ratio in case.ratios.items():
        assert case.baseline is not None
        if name in case.gated and math.isfinite(max_ratio):
            text = (
                f"{name} takes {ratio.value:.3f}x the time of {case.baseline}; "
                f"the limit is {max_ratio:g}x"
            )
            yield Gate(case=case.name, kind="ratio", passed=ratio.value <= max_ratio, text=text)
        yield from check_loss(case, name, case.baseline, case[case.baseline])
    if custom_check is not None:
        error_message = custom_check(case)
        text = error_message or "the custom check passed"
        yield Gate(case=case.name, kind="check", passed=error_message is None, text=text)


def check_loss(case: Case, name: str, reference_name: str, reference: Runs) -> Iterator[Gate]:
    """Yield the loss gate, if it applies. A single run outside the tolerance fails it."""
    expected = reference.loss
    if case.loss_tolerance is None or expected is None:
        return
    losses = [sample.loss for sample in case[name].samples if sample.loss is not None]
    if len(losses) < len(case[name].samples):
        text = f"{name} reported no loss, but {reference_name} did"
        yield Gate(case=case.name, kind="loss", passed=False, text=text)
        return
    worst_loss = max(losses, key=lambda loss: abs(loss - expected))
    passed = abs(worst_loss - expected) <= case.loss_tolerance * abs(expected)
    text = (
        f"{name} ends at loss {worst_loss:.6g} and {reference_name} at {expected:.6g}; "
        f"the tolerance is {case.loss_tolerance * 100:g}%"
    )
    yield Gate(case=case.name, kind="loss", passed=passed, text=text)


def diff_values(
    old: Mapping[str, object], new: Mapping[str, object], ignored_key: str | None = None
) -> list[str]:
    """Describe each key whose value differs."""
    keys = [key for key in {**old, **new} if key != ignored_key and old.get(key) != new.get(key)]
    return [f"{key} was {old.get(key)!r}, is now {new.get(key)!r}" for key in keys]


def diff_results(old: Result, new: Result, ignored_key: str | None = None) -> list[str]:
    """Describe the differences in hardware and settings. `old` may have additional cases."""
    if old.suite != new.suite:
        return diff_values({"the suite": old.suite}, {"the suite": new.suite})
    differences = diff_values(old.hardware, new.hardware)
    differences += diff_values(old.environment, new.environment)
    old_settings = {case.name: case.settings for case in old.cases}
    for case in new.cases:
        if case.name in old_settings:
            differences += diff_values(old_settings[case.name], case.settings, ignored_key)
        else:
            differences.append(f"{case.name} is new")
    return list(dict.fromkeys(differences))


def read_golden(path: Path, planned: Result, output_path: str | Path | None) -> Result:
    """Read a golden result and validate, before any run, that `planned` is comparable with it."""
    golden = Result.read_json(path)
    if output_path is not None and Path(output_path).exists() and path.samefile(output_path):
        raise UsageError(f"--out would replace the golden result {path}")
    if not golden.passed:
        raise UsageError(f"the golden result {path} has passed=false; it must have passed")
    if differences := diff_results(golden, planned):
        raise UsageError(f"{path} has different hardware or settings: {'; '.join(differences)}")
    golden_cases = {case.name: case for case in golden.cases}
    for case in planned.cases:
        for name in case.gated:
            runs = golden_cases[case.name].contenders.get(name)
            run_count = 0 if runs is None else len(runs.samples)
            if run_count < _MIN_GOLDEN_RUNS:
                raise UsageError(
                    f"the golden result {path} requires at least {_MIN_GOLDEN_RUNS} runs "
                    f"of {name}, got {run_count}"
                )
    return golden


def check_against_golden(result: Result, golden: Result) -> Iterator[Gate]:
    """Yield the throughput, memory and loss gates of each gated candidate."""
    golden_cases = {case.name: case for case in golden.cases}
    for case in result.cases:
        for name in case.gated:
            golden_runs = golden_cases[case.name][name]
            if case[name].counts_examples != golden_runs.counts_examples:
                text = f"only one of the two results reports `examples` for {name}"
                yield Gate(case=case.name, kind="throughput", passed=False, text=text)
                continue
            yield _check_throughput(case, name, golden_runs)
            yield from _check_memory(case, name, golden_runs)
            yield from check_loss(case, name, "the golden result", golden_runs)


def _check_throughput(case: Case, name: str, golden_runs: Runs) -> Gate:
    expected = golden_runs.throughput
    minimum = expected.mean - _MAX_STANDARD_DEVIATIONS * (expected.deviation or 0)
    throughput = case[name].throughput.mean
    unit = "examples" if case[name].counts_examples else "runs"
    text = f"{name} reaches {throughput:,.6g} {unit}/s; the minimum is {minimum:,.6g}"
    return Gate(case=case.name, kind="throughput", passed=throughput > minimum, text=text)


def _check_memory(case: Case, name: str, golden_runs: Runs) -> Iterator[Gate]:
    peaks, golden_peaks = case[name].peak_bytes, golden_runs.peak_bytes
    for label in golden_peaks | peaks:
        if label in golden_peaks and label in peaks:
            peak = peaks[label]
            limit = _MAX_MEMORY_RATIO * golden_peaks[label]
            passed = peak <= limit
            text = (
                f"{name}, {label}, peaks at {peak / 1e6:,.1f} MB; the limit is {limit / 1e6:,.1f}"
            )
        else:
            passed = False
            text = f"only one of {name}'s two results has a peak for {label}"
        yield Gate(case=case.name, kind="memory", passed=passed, text=text)
