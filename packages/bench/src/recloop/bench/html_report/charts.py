"""The elements of a report and the geometry of its charts. `page.html` renders them."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence

Point = tuple[float, float]
_MAX_POINTS = 400
_TARGET_TICK_COUNT = 5


def format_number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


@dataclasses.dataclass(frozen=True)
class Axis:
    ticks: list[float]

    @classmethod
    def from_values(cls, values: Sequence[float], min_step: float = 0) -> "Axis":
        """Cover `values` with ticks whose step is 1, 2 or 5 times a power of ten."""
        low, high = min(values), max(values)
        if high - low <= abs(high) * 1e-3:
            low -= abs(low) * 0.01 or 1
            high += abs(high) * 0.01 or 1
        raw_step = max(high / _TARGET_TICK_COUNT - low / _TARGET_TICK_COUNT, min_step, 1e-300)
        power = 10.0 ** math.floor(math.log10(raw_step))
        step = next(
            factor * power for factor in (1, 2, 5, 10) if factor * power >= raw_step * 0.999
        )
        indices = range(math.floor(low / step), math.ceil(high / step) + 1)
        return cls([index * step for index in indices])

    def to_percent(self, value: float) -> float:
        """Return the position of `value` along the axis, clamped to [0, 100]."""
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(100 * min(max(fraction, 0), 1), 2)


@dataclasses.dataclass(frozen=True)
class LineChart:
    title: str
    x_label: str
    series: Mapping[str, Sequence[Point]]
    reference_line: list[Point] = dataclasses.field(default_factory=list)
    """A dashed line that marks the ideal values."""

    def compute_axes(self) -> tuple[Axis, Axis]:
        points = [point for points in self.series.values() for point in points]
        xs, ys = zip(*self.reference_line, *points, strict=True)
        min_x_step = 1 if all(isinstance(x, int) for x in xs) else 0
        return Axis.from_values(xs, min_x_step), Axis.from_values(ys)


def downsample_points(points: list[Point]) -> list[Point]:
    """Average consecutive points, to bound the page size for a long run."""
    group_size = math.ceil(len(points) / _MAX_POINTS)
    if group_size <= 1:
        return points
    groups = (points[start : start + group_size] for start in range(0, len(points), group_size))
    return [(group[-1][0], statistics.fmean(y for _, y in group)) for group in groups]


@dataclasses.dataclass(frozen=True)
class Bar:
    """One row of a `BarChart`. With `dots`, `span` is drawn as an interval."""

    label: str
    text: str
    color_index: int = 0
    span: tuple[float, float] | None = None
    dots: Sequence[float] = ()


@dataclasses.dataclass(frozen=True)
class BarChart:
    """Bars, intervals or samples along a horizontal axis that includes `reference_value`."""

    title: str
    bars: list[Bar]
    reference_value: float = 0
    max_value: float = math.inf

    def compute_axis(self) -> Axis:
        values = [value for bar in self.bars for value in (*(bar.span or ()), *bar.dots)]
        clamped_values = [min(value, self.max_value) for value in values]
        return Axis.from_values([self.reference_value, *clamped_values])


@dataclasses.dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    is_numeric: bool = False


def flatten_settings(settings: Mapping[str, object], prefix: str = "") -> list[list[str]]:
    """Return a table row with a dotted key for each value that is set."""
    rows = []
    for key, value in settings.items():
        if isinstance(value, Mapping):
            rows += flatten_settings(value, f"{prefix}{key}.")
        elif value not in (None, []):
            rows.append([f"{prefix}{key}", str(value)])
    return rows


Element = LineChart | BarChart | Table | str


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    elements: Sequence[Element]
    is_collapsed: bool = False


@dataclasses.dataclass(frozen=True)
class Page:
    title: str
    status: str
    has_failed: bool
    summary: dict[str, str]
    sections: list[Section]
