"""Sums up one metric of a run in bounded memory. The guard and the report build the same curve."""

import math
import sys
from dataclasses import dataclass, field
from statistics import median, median_low
from typing import List, NamedTuple, Optional, Sequence

from allennlp_clip.diagnosis.thresholds import LEAP_WINDOWS, WINDOW_STEPS
from allennlp_clip.results import NONFINITE_GRADIENT, NONFINITE_LOSS

_MAX_WINDOWS = 400
_FIRST_POINTS = 2 * WINDOW_STEPS
_WINDOWS_WITH_POINTS = LEAP_WINDOWS + 3  # A leap, and the windows around its start.
_GAP_TO_DEVIATION = 0.954  # The median gap between two draws of a standard normal variable.

OVERFLOW = "scaled gradient"
"""The fault of a step on which only the gradient was not finite, under a loss scaler."""

ZERO_GRADIENT = "the gradient has been exactly 0"
ZERO_RATE = "the learning rate has been 0"
ALL_SKIPPED = "every step has been skipped"
WHAT_TO_LOOK_AT = {
    ZERO_GRADIENT: "Look for frozen weights, labels that are all masked, or a detached loss.",
    ZERO_RATE: "Look at the rate and at its scheduler.",
    ALL_SKIPPED: "Look at the labels, the loss and the block.",
}


class Step(NamedTuple):
    """What is known of one step. An unknown number is `None` or NaN."""

    number: int
    loss: Optional[float]
    rate: Optional[float]
    """The learning rate in force."""
    norm: Optional[float]
    median_norm: Optional[float]
    update_ratio: Optional[float]
    skipped: bool
    reason: Optional[str]
    is_scaled: bool


class Point(NamedTuple):
    """One value of the metric, and what is known of its step. There, 0 stands for unknown."""

    step: int
    cost: float
    """The value, negated if higher is better. It is infinite if the value was not finite."""
    rate: float = 0.0
    update_ratio: float = 0.0
    norm: float = 0.0
    share: float = 0.0
    """A typical parameter's share of the norm."""


class Window(NamedTuple):
    """A summary of some consecutive points."""

    first_step: int
    last_step: int
    size: int
    level: float
    """The median cost."""
    spread: float
    """The standard deviation of one cost, going by the gaps between neighbours."""
    log_spread: float
    """The standard deviation of one cost's logarithm."""
    rate: float = 0.0
    """The highest learning rate."""
    update_ratio: float = 0.0
    norm: float = 0.0
    share: float = 0.0
    """The medians of the points' `update_ratio`, `norm` and `share`."""


class Streak(NamedTuple):
    """The latest steps in a row that had the same fault."""

    since: int
    steps: int
    fault: str


@dataclass
class Curve:
    """A loss or another metric, as windows, with its first and its latest points."""

    metric: str = "-loss"
    """The metric's name, after + if higher is better and - if lower is."""
    window_size: int = WINDOW_STEPS
    counts_steps: bool = True
    """Whether its points are numbered by the optimizer's steps, and not by epochs or lines."""
    windows: List[Window] = field(default_factory=list)
    first_points: List[Point] = field(default_factory=list)
    points: List[Point] = field(default_factory=list)
    open_points: int = 0
    """How many of `points` are not in a window yet."""
    is_positive: bool = True
    nonfinite: Optional[Streak] = None
    """The streak of steps that were not finite, if the last one was not."""
    idle: Optional[Streak] = None
    """The streak of steps that could not change the weights, if the last one could not."""
    has_moved: bool = False
    """Whether any step could."""

    @property
    def name(self) -> str:
        """The metric's name."""
        return self.metric[1:]

    def cost_of(self, value: float) -> float:
        """Turns a value of the metric into one for which lower is better."""
        if not math.isfinite(value):
            return math.inf
        return -value if self.metric[0] == "+" else value

    def shown(self, cost: float) -> str:
        """Formats a cost as the metric's own value."""
        return f"{self.cost_of(cost) + 0:.3g}" if cost < math.inf else "not finite"

    def note_step(self, step: int, nonfinite: Optional[str], idle: Optional[str]) -> None:
        """Notes what was not finite on a step, and why it could not learn, if either is so."""
        self.nonfinite = _extended(self.nonfinite, step, nonfinite)
        self.idle = _extended(self.idle, step, idle)
        self.has_moved = self.has_moved or idle is None

    def add(self, point: Point) -> None:
        """Adds the next point, and closes a window if that is full."""
        if len(self.points) == len(self.first_points) == 1 and not self.windows:
            # A metric that comes less often than every step is a mean already.
            spacing = point.step - self.points[0].step
            self.window_size = max(1, round(self.window_size / max(1, spacing)))
            if self.window_size == 1:
                self.close_window()
        self.append(point)
        if self.open_points >= self.window_size:
            self.close_window()
            del self.points[: -_WINDOWS_WITH_POINTS * self.window_size]

    def append(self, point: Point) -> None:
        """Adds the next point to the window that is open."""
        if point.cost < math.inf and len(self.first_points) < _FIRST_POINTS:
            self.first_points.append(point)
        self.points.append(point)
        self.open_points += 1

    def close_window(self) -> None:
        """Sums up the open points. Past a limit, every other one of the older windows goes."""
        points, self.open_points = self.points[-self.open_points :], 0
        self.is_positive = self.is_positive and all(point.cost > 0 for point in points)
        self.windows.append(_window_of(points, self.is_positive))
        if len(self.windows) > _MAX_WINDOWS:
            del self.windows[1 : _MAX_WINDOWS // 2 : 2]

    def go_back_to(self, step: int) -> None:
        """Forgets the steps after `step`, which have been rolled back."""
        self.windows = [window for window in self.windows if window.last_step <= step]
        earlier = [point for point in self.first_points if point.step <= step]
        # The first value was of the first weights, and so still holds. What its step did does not.
        self.first_points = earlier or [Point(*first[:2]) for first in self.first_points[:1]]
        self.points = []
        self.open_points = 0
        self.nonfinite = None
        self.idle = None


def add_step(curve: Curve, step: Step, value: Optional[float]) -> bool:
    """Adds a step, and its value of the metric if it has one. Returns whether a window closed."""
    curve.note_step(step.number, _what_is_not_finite(step), _why_it_is_idle(step))
    # A batch that was skipped for its loss says nothing of the weights.
    if value is None or (curve.name == "loss" and step.reason == NONFINITE_LOSS):
        return False
    curve.add(point_of(step, curve.cost_of(value)))
    return not curve.open_points


def point_of(step: Step, cost: float) -> Point:
    """Returns a step's point on a curve."""
    norm = _known(step.norm)
    share = 0.0
    if norm and step.median_norm is not None and step.median_norm >= 0:
        share = max(step.median_norm / norm, sys.float_info.min)  # 0 would stand for unknown.
    return Point(step.number, cost, _known(step.rate), _known(step.update_ratio), norm, share)


def _known(value: Optional[float]) -> float:
    return value if value is not None and value < math.inf else 0.0


def _what_is_not_finite(step: Step) -> Optional[str]:
    if step.reason == NONFINITE_GRADIENT:
        return OVERFLOW if step.is_scaled else "gradient"
    return "loss" if step.reason == NONFINITE_LOSS else None


def _why_it_is_idle(step: Step) -> Optional[str]:
    if step.skipped:
        return ALL_SKIPPED
    if step.rate == 0:
        return ZERO_RATE
    return ZERO_GRADIENT if step.norm == 0 else None


def _extended(streak: Optional[Streak], step: int, fault: Optional[str]) -> Optional[Streak]:
    if fault is None:
        return None
    return Streak(streak.since, streak.steps + 1, fault) if streak else Streak(step, 1, fault)


def _window_of(points: Sequence[Point], is_positive: bool) -> Window:
    steps, costs, rates, *signs = zip(*points)
    finite = [cost for cost in costs if cost < math.inf]
    spreads = _spread(finite), _spread(list(map(math.log, finite))) if is_positive else 0.0
    usual = (median_low([value for value in values if value] or [0.0]) for values in signs)
    return Window(steps[0], steps[-1], len(costs), median_low(costs), *spreads, max(rates), *usual)


def _spread(values: Sequence[float]) -> float:
    # A value that is only repeated, as a progress bar does, is no sign of calm.
    gaps = [abs(later - earlier) for earlier, later in zip(values, values[1:]) if later != earlier]
    return median(gaps) / _GAP_TO_DEVIATION if gaps else 0.0
