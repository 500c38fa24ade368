"""A metric as a log has it, and its curve."""

import math
from typing import Any, Callable, Dict, NamedTuple, Sequence

import numpy as np

from allennlp_clip.diagnosis.curve import ZERO_GRADIENT, ZERO_RATE, Curve, Point
from allennlp_clip.diagnosis.thresholds import LASTING_WINDOWS, WINDOW_STEPS

_FEWEST_WINDOWS, _MOST_WINDOWS = 30, 100


class Series(NamedTuple):
    """One metric by step, in the order of the log. A value that was not finite is infinite."""

    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, by_step: Dict[int, float]) -> "Series":
        """Builds a series from a dict of values by step."""
        steps = sorted(by_step)
        return cls(np.array(steps, dtype=np.int64), np.array([by_step[s] for s in steps], float))

    def __bool__(self) -> bool:
        return len(self.steps) > 0

    def between(self, first: float, last: float = math.inf) -> "Series":
        """Returns the part from step `first` to step `last`, both included."""
        own = slice(self.steps.searchsorted(first), self.steps.searchsorted(last, "right"))
        return Series(self.steps[own], self.values[own])

    def where(self, is_kept: np.ndarray) -> "Series":
        """Returns the values that a mask keeps."""
        return Series(self.steps[is_kept], self.values[is_kept])

    def at(self, steps: np.ndarray) -> np.ndarray:
        """Returns the latest value up to each of these steps, or NaN where there is none yet."""
        return np.append(math.nan, self.values)[self.steps.searchsorted(steps, "right")]


EMPTY_SERIES = Series.of({})


class LazyPoints(Sequence[Point]):
    """All the points of a long log, each of which is made only when it is asked for."""

    def __init__(self, count: int, point_at: Callable[[int], Point]) -> None:
        self._indices = range(count)
        self._point_at = point_at

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._point_at(self._indices[index])


def training_curve(
    metric: str, series: Series, rate: Series, norm: Series, counts_steps: bool
) -> Curve:
    """Returns the curve of another tool's training metric, in windows that suit its length."""
    count = len(series.steps)
    size = 1
    if count > 2 * WINDOW_STEPS:
        size = min(max(count // _FEWEST_WINDOWS, LASTING_WINDOWS), 2 * WINDOW_STEPS)
    return _curve(
        Curve(metric, max(size, count // _MOST_WINDOWS), counts_steps), series, rate, norm
    )


def validation_curve(metric: str, series: Series) -> Curve:
    """Returns the curve of a validation metric, each of whose values is a mean already."""
    size = max(1, len(series.steps) // _MOST_WINDOWS)
    return _curve(Curve(metric, size), series, EMPTY_SERIES, EMPTY_SERIES)


def lower_median(values: np.ndarray) -> float:
    """Returns the median, or the lower of the two middle values."""
    return float(np.partition(values, (len(values) - 1) // 2)[(len(values) - 1) // 2])


def _curve(curve: Curve, series: Series, rate: Series, norm: Series) -> Curve:
    is_finite = series.values < math.inf
    finite = series.where(is_finite)
    rates, norms = (np.nan_to_num(s.at(finite.steps), posinf=0).clip(min=0) for s in (rate, norm))

    def point_at(index: int) -> Point:
        step = int(finite.steps[index])
        cost = curve.cost_of(float(finite.values[index]))
        return Point(step, cost, rate=float(rates[index]), norm=float(norms[index]))

    points = LazyPoints(len(finite.steps), point_at)
    for indices in np.array_split(np.arange(len(points)), max(1, len(points) // curve.window_size)):
        for index in indices:
            curve.append(points[index])
        if len(indices):
            curve.close_window()
        curve.points.clear()
    curve.points = points  # type: ignore[assignment]

    idle = None
    for values, fault in ((norm, ZERO_GRADIENT), (rate, ZERO_RATE)):
        idle = fault if values and not values.values.any() else idle
    last_finite = int(np.flatnonzero(is_finite)[-1]) if finite else -1
    for index in range(0 if idle else last_finite + 1, len(series.steps)):
        # A line stands for the steps since the one before.
        step = int(series.steps[index - 1]) + 1 if index else min(1, int(series.steps[0]))
        curve.note_step(step, curve.name if index > last_finite else None, idle)
    return curve
