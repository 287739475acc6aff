import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from recloop.bench.harness.confidence_intervals import Ratio


@given(st.integers(0, 1000), st.integers(2, 30), st.integers(2, 30))
def test_ratio_interval_matches_scipy_t_test(seed, size, other_size):
    rng = np.random.default_rng(seed)
    logs, paired_logs, unpaired_logs = (
        rng.normal(0.1, 0.1, count) for count in (size, size, other_size)
    )
    pairs = [
        (Ratio.from_paired(np.exp(logs), np.exp(paired_logs)), stats.ttest_rel(logs, paired_logs)),
        (
            Ratio.from_unpaired(np.exp(logs), np.exp(unpaired_logs)),
            stats.ttest_ind(logs, unpaired_logs, equal_var=False),
        ),
    ]
    for ratio, t_test in pairs:
        assert np.log([ratio.low, ratio.high]) == pytest.approx(t_test.confidence_interval(0.99))
        assert (ratio.verdict == "not distinguishable") == (t_test.pvalue > 0.01)


def test_paired_ratio_ignores_noise_and_detects_slowdown():
    rng = np.random.default_rng(0)

    def simulate_verdict(slowdown):
        shared_noise = rng.lognormal(0, 0.3, 10)  # affects both runs of a pair equally
        times, baseline_times = shared_noise * rng.lognormal(0, 0.05, (2, 10))
        return Ratio.from_paired(slowdown * times, baseline_times).verdict

    assert sum(simulate_verdict(1) != "not distinguishable" for _ in range(1000)) <= 20
    assert sum(simulate_verdict(1.2) == "slower" for _ in range(1000)) >= 990
    assert simulate_verdict(0.5) == "faster"


def test_ratio_single_run_has_no_interval():
    assert Ratio.from_paired([2], [1]) == Ratio(value=2)
    assert Ratio(value=2).verdict == "not distinguishable"
