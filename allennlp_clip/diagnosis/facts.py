"""The few facts about a curve on which every verdict rests."""

import math
from functools import cached_property
from statistics import median
from typing import List, Optional, Sequence, Tuple

from allennlp_clip.diagnosis import thresholds as limits
from allennlp_clip.diagnosis.curve import Curve, Point, Window

_BEND_TO_DEVIATION = 1.652  # The median second difference of standard normal draws.
_MEDIAN_ERROR = 1.253  # A median's standard error, over that of a mean.
_WINDOWS_TO_MEASURE_NOISE = 8
_MIN_NOISE = 0.002  # As a share of the level.
_MAX_LOG_NOISE = 1.5  # A loss that moves faster is exploding, and not noisy.


class Trend:
    """
    Where a curve began, was at its best and is now. All levels are costs, so lower is better.

    A difference counts only if it is beyond the curve's own noise, and is at least `least_change`
    of the level. The **gain** is the fall from the start to the best.
    """

    def __init__(self, curve: Curve, windows: Sequence[Window], least_change: float) -> None:
        self.curve = curve
        self.windows = windows
        self.least_change = least_change
        self.levels = [window.level for window in windows]
        self.noise, self.point_noise = _noise(windows, curve.is_positive)
        first = curve.first_points[0].cost
        # One point is noisy, but a window misses a fast fall or an instant blow-up.
        is_apart = (
            not -limits.SURE_Z_SCORE < self.z_score(first, self.levels[0], self.point_noise) < 1
        )
        self.start = first if is_apart else self.levels[0]
        self.now = self.levels[-1]
        self.best = min(self.start, *self.levels)
        self.best_index = self.levels.index(self.best) if self.best in self.levels else -1
        self.gain = self.start - self.best
        self._best_noise = self.noise if self.best_index >= 0 else self.point_noise
        self._third = max(1, len(windows) // 3)

    @classmethod
    def of(cls, curve: Optional[Curve], least_change: float) -> Optional["Trend"]:
        """Returns the trend of a whole curve, or `None` if it has no finite level."""
        if curve is None or all(window.level == math.inf for window in curve.windows):
            return None
        return cls(curve, curve.windows, least_change)

    def until(self, end: int) -> "Trend":
        """Returns the trend as it was before the window with this index."""
        return Trend(self.curve, self.windows[:end], self.least_change)

    def z_score(self, higher: float, lower: float, noise: Optional[float] = None) -> float:
        """Returns by how many standard errors a level is above another. One may be noisier."""
        if higher == lower:
            return 0.0
        gap = math.log(higher) - math.log(lower) if self.curve.is_positive else higher - lower
        return gap / math.hypot(self.noise, noise or self.noise)

    def above(self, level: float, deviations: float) -> float:
        """Returns the cost that is so many standard deviations of one point above a level."""
        margin = deviations * self.point_noise
        return level * math.exp(margin) if self.curve.is_positive else level + margin

    def index_of(self, step: int) -> int:
        """Returns the index of the window that a step is in."""
        return max(0, sum(window.first_step <= step for window in self.windows) - 1)

    def describe_rise(self) -> str:
        """Returns a sentence on its best and its present level, without the first word."""
        shown = self.curve.shown
        return f"{self.curve.name} had been {shown(self.best)}, and is {shown(self.now)}."

    # Has it improved?

    @cached_property
    def late(self) -> float:
        """The level over the last third, or the last level if that is surely better."""
        level = median(self.levels[-self._third :])
        return self.now if self.z_score(level, self.now) > limits.SURE_Z_SCORE else level

    @cached_property
    def has_improved(self) -> bool:
        """Whether it ends surely better than it began."""
        early = min(self.start, median(self.levels[: self._third]))
        z_score = max(
            self.z_score(min(self.start, self.levels[0]), self.late),
            self.z_score(early, self.late) * math.sqrt(self._third),
        )
        # A first point that stands apart may be only a hard batch, so it needs more.
        has_fallen_fast = (
            self.z_score(self.start, self.late, self.point_noise) > limits.RISE_Z_SCORE
        )
        is_enough = self.start - self.late > self.least_change * abs(self.start)
        return is_enough and (z_score > limits.SURE_Z_SCORE or has_fallen_fast)

    @property
    def has_a_large_gain(self) -> bool:
        """Whether it was once surely a quarter better than at its start."""
        is_sure = self.z_score(self.start, self.best) > limits.SURE_Z_SCORE
        return is_sure and self.gain > limits.LARGE_CHANGE * abs(self.start)

    @property
    def ends_near_its_start(self) -> bool:
        """Whether it ends less than a quarter better than it began."""
        return self.start - self.late < limits.LARGE_CHANGE * abs(self.start)

    def has_improved_since(self, index: int) -> bool:
        """Returns whether it has surely improved since the window with this index."""
        later = self.levels[index:]
        third = max(1, len(later) // 3)
        z_score = self.z_score(median(later[:third]), median(later[-third:])) * math.sqrt(third)
        return z_score > limits.SURE_Z_SCORE

    @property
    def has_stalled(self) -> bool:
        """Whether it has not surely improved after the first sixth of the run."""
        return not self.has_improved_since(self._third // 2)

    @property
    def is_flat(self) -> bool:
        """Whether it has not improved, and its noise could not hide more than a small gain."""
        early = median(self.levels[: self._third])
        late = self.late
        hidden = 2 * self.noise * math.sqrt(2 / self._third)
        hidden *= abs(late) if self.curve.is_positive else 1
        is_small = max(early - late, 0) + hidden <= limits.SMALL_CHANGE * abs(late)
        return is_small and not self.has_improved and len(self.levels) >= limits.LASTING_WINDOWS

    @property
    def is_recovering(self) -> bool:
        """Whether its last few windows are surely improving."""
        last = self.levels[-limits.LASTING_WINDOWS :]
        return max(last) < math.inf and self.z_score(last[0], last[-1]) > limits.SURE_Z_SCORE

    # Has it got worse?

    @property
    def ends_exploded(self) -> bool:
        """Whether it ends at many times its start, which no gain on validation outweighs."""
        is_far = self.curve.is_positive and self.now > limits.EXPLOSION * self.start
        return is_far or self.now == math.inf

    def is_surely_above_best(self, level: float) -> bool:
        """Returns whether a level is worse than the best by more than noise and `least_change`."""
        is_enough = level - self.best > self.least_change * abs(self.best)
        return is_enough and self.z_score(level, self.best, self._best_noise) > limits.RISE_Z_SCORE

    def has_lost(self, share: float, level: float) -> bool:
        """Returns whether a level has surely given back this share of the gain."""
        # After a huge first loss, any later one would be a small share of the gain.
        has_exploded = self.curve.is_positive and level > limits.EXPLOSION**4 * self.best
        is_lost = level - self.best > share * self.gain or has_exploded
        return is_lost and self.is_surely_above_best(level)

    def is_far_above_best(self, level: float) -> bool:
        """Returns whether a level is half as high again as the best, or has lost a large gain."""
        is_far = level - self.best > limits.HALF * abs(self.best)
        if self.has_lost(limits.LARGE_CHANGE, level) and is_far:
            return True
        return self.has_a_large_gain and self.has_lost(limits.MOST, level)

    @cached_property
    def setback(self) -> List[Window]:
        """The windows at the end that have all given back a quarter of the gain."""
        first = len(self.levels)
        while first and self.has_lost(limits.LARGE_CHANGE, self.levels[first - 1]):
            first -= 1
        return list(self.windows[first:])

    @cached_property
    def calm_index(self) -> int:
        """The index of the last window before any setback that was as good as the best, or -1."""
        for index in range(len(self.levels) - len(self.setback) - 1, self.best_index, -1):
            if self.z_score(self.levels[index], self.best) < limits.SURE_Z_SCORE:
                return index
        return self.best_index

    @property
    def early_points(self) -> List[Point]:
        """The first points, up to a third of all."""
        count = sum(window.size for window in self.windows)
        return self.curve.first_points[: max(limits.LASTING_WINDOWS, count // 3)]

    @cached_property
    def early_peak(self) -> Optional[float]:
        """The highest cost near the start, if that is surely above the first."""
        early = self.levels[: min(self._third, limits.LASTING_WINDOWS + 1)]
        peak = max(*early, *(point.cost for point in self.early_points))
        first = max(self.start, self.curve.first_points[0].cost)
        return peak if peak > self.above(first, limits.SURE_Z_SCORE) else None

    @property
    def may_begin_blown_up(self) -> bool:
        """Whether a loss whose first step is unknown comes down from far up, but not to near 0."""
        curve = self.curve
        if curve.name != "loss" or (curve.counts_steps and curve.first_points[0].step <= 1):
            return False
        has_sunk_at_once = self.has_stalled and self.start - self.late > limits.MOST * self.start
        has_leapt = (self.early_peak or 0) - self.start > limits.HALF * self.start
        has_come_down = self.start > limits.EXPLOSION * self.late or has_sunk_at_once or has_leapt
        return has_come_down and self.late > math.log(2)  # Below that, it has beaten any guess.

    # What kind of metric is it?

    @property
    def full_marks(self) -> float:
        """A score runs from 0 to this, as a share or in percent."""
        return 1.0 if -self.best <= 1 else 100.0

    @property
    def is_a_high_score(self) -> bool:
        """Whether it is a score that has had three quarters of full marks."""
        return self.curve.metric[0] == "+" and -self.best >= limits.MOST * self.full_marks

    @property
    def is_constant(self) -> bool:
        """Whether it has had several levels, which are all exactly the same."""
        return len(self.levels) >= limits.LASTING_WINDOWS and len(set(self.levels)) == 1

    @property
    def is_a_low_accuracy(self) -> bool:
        """Whether it is an accuracy that has never been high."""
        is_an_accuracy = "acc" in self.curve.name.lower() and self.curve.metric[0] == "+"
        return is_an_accuracy and -self.best < limits.LOW_ACCURACY * self.full_marks

    @property
    def stays_around_zero(self) -> bool:
        """Whether it began at 0 and has not fallen, or swings about 0, as a surrogate loss does."""
        if self.curve.is_positive:
            return False
        first, levels = self.curve.first_points[0].cost, self.levels
        began_at_zero = first == 0 or abs(self.start) <= limits.SURE_Z_SCORE * self.point_noise
        rises_through_zero = sum(earlier < 0 < later for earlier, later in zip(levels, levels[1:]))
        is_swinging = rises_through_zero > 1 and max(levels) > abs(self.start)
        return is_swinging or (began_at_zero and not self.has_improved)


def _noise(windows: Sequence[Window], is_positive: bool) -> Tuple[float, float]:
    """Returns the standard deviations of a window and of a point, as logarithms if positive."""
    finite = [window for window in windows if window.level < math.inf]
    best = min(window.level for window in finite)
    highest_sane = max(finite[0].level, best + abs(best))  # A blow-up's noise must not hide it.
    sane = [window for window in finite if window.level <= highest_sane]
    size = 1.0 if is_positive else median(abs(window.level) for window in sane) or 1e-12
    steady = sane if len(sane) >= limits.LASTING_WINDOWS else finite
    spreads = [w.log_spread if is_positive else w.spread for w in steady if w.size > 2]
    levels = [math.log(window.level) if is_positive else window.level for window in steady]
    gaps = [later - earlier for earlier, later in zip(levels, levels[1:])]
    if len(levels) >= _WINDOWS_TO_MEASURE_NOISE:
        bends = (abs(later - earlier) for earlier, later in zip(gaps, gaps[1:]))
        noise = median(bends) / _BEND_TO_DEVIATION
    elif spreads:
        noise = 0.0
    elif gaps and min(gaps) < 0 < max(gaps):
        noise = max(min(map(abs, gaps)) / math.sqrt(2), limits.NEGLIGIBLE_CHANGE * size)
    else:  # Few points that all go one way show no noise.
        noise = limits.NEGLIGIBLE_CHANGE * size / max(1, len(gaps))
    point_noise = median(spreads) if spreads else noise
    if spreads:  # Neighbouring points may be alike, so a window can be noisier than they suggest.
        own = point_noise * _MEDIAN_ERROR / math.sqrt(sane[0].size)
        noise = max(own, min(noise, point_noise))
    most = _MAX_LOG_NOISE if is_positive else math.inf
    noise = min(max(noise, _MIN_NOISE * size, 1e-300), most)
    return noise, min(max(point_noise, noise), most)
