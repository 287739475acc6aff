"""Comparison of two stored results of the same suite."""

import operator
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from recloop.bench.errors import UsageError
from recloop.bench.harness import DRIFT, MAX_RATIO, gates
from recloop.bench.harness.confidence_intervals import Ratio
from recloop.bench.harness.results import Case, Gate, Result


class Change(BaseModel):
    """The difference between one candidate's old and new runs."""

    case: str
    """The name of the case."""
    contender: str
    """The name of the candidate."""
    old_train_time_s: float
    """The mean training time in the old result."""
    new_train_time_s: float
    """The mean training time in the new result."""
    ratio: Ratio
    """New time divided by old time."""
    relative_to: str | None
    """The baseline by whose time each run was normalized, if any."""
    memory_ratio: float | None
    """The largest new/old ratio of a memory peak."""


class Comparison(BaseModel):
    """The result of `compare`."""

    changes: list[Change]
    """One entry for each candidate that both results contain."""
    notes: list[str]
    """Differences in hardware, settings, library versions and commit."""
    gates: list[Gate]
    """The time and loss gates, and the new result's failed correctness gates."""
    passed: bool
    """Whether all gates passed."""


def _read_completed_result(path: str | Path) -> Result:
    result = Result.read_json(path)
    if result.failure is not None:
        reason = result.failure.splitlines()[0]
        raise UsageError(f"{path} is the result of a failed benchmark: {reason}")
    return result


def _find_reference_candidate(old: Case, new: Case, name: str) -> str | None:
    """Return the baseline if it ran the same job in both cases, and so measures machine speed."""
    old_job, new_job = (
        case.settings.get(gates.JOBS_SETTING, {}).get(case.baseline) for case in (old, new)
    )
    return new.baseline if old.baseline == new.baseline != name and old_job == new_job else None


def _normalize_times(case: Case, name: str, reference: str) -> list[float]:
    return list(map(operator.truediv, case[name].example_times_s, case[reference].example_times_s))


def _compute_ratio(old: Case, new: Case, name: str, reference: str | None, drift: float) -> Ratio:
    if reference is not None:
        return Ratio.from_unpaired(
            _normalize_times(new, name, reference), _normalize_times(old, name, reference)
        )
    # Background load slows most runs of one result equally, which their variance does not show.
    # It rarely affects every run, so the interval must also include the ratio of the fastest runs.
    old_times = old[name].example_times_s
    new_times = new[name].example_times_s
    return Ratio.from_unpaired(new_times, old_times).widen_interval(
        min(new_times) / min(old_times), drift
    )


def _compute_change(old: Case, new: Case, name: str, drift: float, absolute: bool) -> Change:
    reference = None if absolute else _find_reference_candidate(old, new, name)
    old_runs, new_runs = old[name], new[name]
    if old_runs.counts_examples != new_runs.counts_examples:
        raise UsageError(f"only one of the two results reports `examples` for {name}")
    old_peaks = old_runs.peak_bytes
    memory_ratios = [
        peak / old_peaks[label]
        for label, peak in new_runs.peak_bytes.items()
        if old_peaks.get(label)
    ]
    return Change(
        case=new.name,
        contender=name,
        old_train_time_s=old_runs.train_time_s.mean,
        new_train_time_s=new_runs.train_time_s.mean,
        ratio=_compute_ratio(old, new, name, reference, drift),
        relative_to=reference,
        memory_ratio=max(memory_ratios, default=None),
    )


def _check_change(old: Case, new: Case, change: Change, max_ratio: float) -> Iterator[Gate]:
    name = change.contender
    if name not in new.gated:
        return
    ratio = change.ratio
    passed = ratio.verdict != "slower" or ratio.value <= max_ratio
    text = f"{name} takes {ratio.value:.3f}x its old time; the limit is {max_ratio:g}x"
    yield Gate(case=new.name, kind="ratio", passed=passed, text=text)
    yield from gates.check_loss(new, name, "the old result", old[name])


def compare(
    old: str | Path,
    new: str | Path,
    *,
    drift: float = DRIFT,
    max_ratio: float = MAX_RATIO,
    absolute: bool = False,
    force: bool = False,
) -> Comparison:
    """Compute each candidate's new/old time ratio, with Welch's 99% confidence interval.

    Args:
        old: A result file that `measure` wrote.
        new: A later result file of the same suite.
        drift: The relative margin added to an interval whose times are not normalized.
        max_ratio: A gated candidate fails if it is significantly slower and exceeds this ratio.
        absolute: Do not normalize each run's time by its baseline's.
        force: Compare even if the hardware or settings differ.

    Raises:
        UsageError: If an argument is out of range, or a result is unreadable, failed or not
            comparable with the other.
    """
    if not (0 <= drift < 100 and max_ratio > 0):
        raise UsageError(
            "drift must be in [0, 100) and max_ratio must be positive, "
            f"got drift={drift} and max_ratio={max_ratio}"
        )
    old_result = _read_completed_result(old)
    new_result = _read_completed_result(new)
    old_cases = {case.name: case for case in old_result.cases}
    new_result.cases = [case for case in new_result.cases if case.name in old_cases]
    differences = gates.diff_results(old_result, new_result, ignored_key=gates.JOBS_SETTING)
    if differences and not force:
        raise UsageError(f"{'; '.join(differences)}. Pass --force to compare them anyway")

    changes = []
    gate_results: list[Gate] = []
    for new_case in new_result.cases:
        old_case = old_cases[new_case.name]
        for name in new_case.contenders:
            if name in old_case.contenders:
                change = _compute_change(old_case, new_case, name, drift, absolute)
                changes.append(change)
                gate_results += _check_change(old_case, new_case, change, max_ratio)
    if not changes:
        raise UsageError(f"{old} and {new} have no contender in common")
    gate_results += [
        gate for gate in new_result.gates if gate.kind in ("loss", "check") and not gate.passed
    ]

    old_versions = old_result.versions | {"the commit": old_result.commit}
    new_versions = new_result.versions | {"the commit": new_result.commit}
    notes = gates.diff_results(old_result, new_result) + gates.diff_values(
        old_versions, new_versions
    )
    passed = all(gate.passed for gate in gate_results)
    return Comparison(changes=changes, notes=notes, gates=gate_results, passed=passed)
