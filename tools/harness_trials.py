"""Estimate the harness's error rates on this machine: `python tools/harness_trials.py [TRIALS]`.

Each trial compares a busy loop with itself and with 20% more iterations, using default settings.
"""

import collections
import sys
import tempfile
from pathlib import Path

from recloop.bench import Benchmark, compare, measure

ITERATIONS = 3_000_000
DEFAULT_TRIAL_COUNT = 20


def make_loop_command(iterations):
    return f"awk 'BEGIN {{ for (n = 0; n < {iterations}; n++) sum += n }}'"


def run_trial(directory):
    """Yield a description of each outcome."""
    for name, iterations in {"itself": ITERATIONS, "20% more": ITERATIONS * 6 // 5}.items():
        jobs = {
            "baseline": make_loop_command(ITERATIONS),
            "candidate": make_loop_command(iterations),
        }
        result = measure(Benchmark("loop", jobs, baseline="baseline"), out=directory / name)
        yield f"run, {name}: {result.cases[0].ratios['candidate'].verdict}"
        yield f"gate, {name}: {'passed' if result.passed else 'failed'}"
    result_paths = directory / "itself", directory / "20% more"
    baseline_change, candidate_change = compare(*result_paths, absolute=True).changes
    yield f"compare --absolute, itself: {baseline_change.ratio.verdict}"
    yield f"compare --absolute, 20% more: {candidate_change.ratio.verdict}"
    yield f"compare, 20% more: {compare(*result_paths).changes[1].ratio.verdict}"


def main():
    trial_count = int(sys.argv[1]) if sys.argv[1:] else DEFAULT_TRIAL_COUNT
    outcome_counts = collections.Counter()
    with tempfile.TemporaryDirectory() as directory:
        for trial in range(1, trial_count + 1):
            outcome_counts.update(run_trial(Path(directory)))
            print(f"after {trial}:", *sorted(outcome_counts.items()), sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
