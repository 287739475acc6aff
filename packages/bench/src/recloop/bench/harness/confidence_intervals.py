"""Sample statistics, and time ratios with 99% confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, computed_field

CONFIDENCE = 0.99
_MAX_EXPONENT = 700  # math.exp overflows above 709


class SampleStatistics(BaseModel):
    """Summary statistics of one quantity over runs."""

    mean: float
    """The arithmetic mean."""
    deviation: float | None
    """The sample standard deviation. None for a single value."""
    median: float
    """The median."""

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Self:
        deviation = statistics.stdev(values) if len(values) > 1 else None
        median = statistics.median(values)
        return cls(mean=statistics.fmean(values), deviation=deviation, median=median)


class Ratio(BaseModel):
    """A ratio of times, with a t-interval computed on their logarithms."""

    value: float
    """The ratio of the geometric means."""
    low: float | None = None
    """The lower confidence bound. None with fewer than two runs."""
    high: float | None = None
    """The upper confidence bound. None with fewer than two runs."""

    @classmethod
    def from_paired(cls, times: Sequence[float], baseline_times: Sequence[float]) -> Self:
        """Estimate from interleaved runs, in which noise that affects both jobs cancels."""
        log_ratios = [
            math.log(time / baseline) for time, baseline in zip(times, baseline_times, strict=True)
        ]
        return cls._from_log_samples(statistics.fmean(log_ratios), log_ratios)

    @classmethod
    def from_unpaired(cls, times: Sequence[float], baseline_times: Sequence[float]) -> Self:
        """Estimate from independent runs."""
        logs = [math.log(time) for time in times]
        baseline_logs = [math.log(time) for time in baseline_times]
        log_ratio = statistics.fmean(logs) - statistics.fmean(baseline_logs)
        return cls._from_log_samples(log_ratio, logs, baseline_logs)

    @classmethod
    def _from_log_samples(cls, log_ratio: float, *groups: Sequence[float]) -> Self:
        """Use Welch's degrees of freedom, which reduce to Student's for one group."""
        from scipy.special import stdtrit

        if any(len(group) < 2 for group in groups):
            return cls(value=math.exp(log_ratio))
        mean_variances = [statistics.variance(group) / len(group) for group in groups]
        total_variance = sum(mean_variances)
        margin = 0.0
        if total_variance:
            degrees_of_freedom = 1 / sum(
                (variance / total_variance) ** 2 / (len(group) - 1)
                for variance, group in zip(mean_variances, groups, strict=True)
            )
            margin = stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2) * math.sqrt(total_variance)
        low = math.exp(min(log_ratio - margin, _MAX_EXPONENT))
        high = math.exp(min(log_ratio + margin, _MAX_EXPONENT))
        return cls(value=math.exp(log_ratio), low=low, high=high)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Literal["faster", "slower", "not distinguishable"]:
        """The direction of the difference, if the interval excludes 1."""
        if self.low is None or self.high is None or self.low <= 1 <= self.high:
            return "not distinguishable"
        return "slower" if self.low > 1 else "faster"

    def widen_interval(self, estimate: float, margin: float) -> "Ratio":
        """Extend the interval to include `estimate`, then by the relative `margin` on each side."""
        if self.low is None or self.high is None:
            return self
        low = min(self.low, estimate) / (1 + margin)
        high = max(self.high, estimate) * (1 + margin)
        return Ratio(value=self.value, low=low, high=high)

    def is_within(self, precision: float) -> bool:
        """Return whether the interval's relative half-width is at most `precision`."""
        return self.high is not None and self.high <= self.value * (1 + precision)
