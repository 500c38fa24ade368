"""Follows one metric through a run, and measures each change against the metric's own noise."""

import math
from statistics import median, median_low
from typing import Any, List, Optional, Sequence

import numpy as np

from allennlp_clip.storage.schema import Window

ORDER_OF_MAGNITUDE = 10
"""A level so many times another differs from it, however wildly an explosion swings."""

_GAP_TO_DEVIATION = 0.954  # The median gap between two draws of a normal variable.
_BEND_TO_DEVIATION = 1.652  # The same for a second difference, which a steady trend leaves alone.
_MEDIAN_ERROR = 1.253  # A median's standard error, over that of a mean.
_MIN_NOISE, _UNKNOWN_NOISE = 0.002, 0.02  # As shares of the metric.
_MAX_NOISE = 1.5  # In logarithms. A metric that moves faster is exploding, and not noisy.
_NEAR_BEST = 0.15  # However noisy, a level that has given back more of the gain is not calm.
_FEW_WINDOWS = 7
_CALM = 2.5  # A level within this many standard errors of another is no different.


def window_of(points: Sequence[Sequence[float]], is_positive: bool) -> Window:
    """Sums up some consecutive points as one `Window`."""
    steps, costs, rates, *evidence = zip(*points)
    finite = [cost for cost in costs if cost < math.inf]
    logarithms = list(map(math.log, finite)) if is_positive else []
    spreads = spread(finite), spread(logarithms)
    usual = (median_low([value for value in values if value] or [0.0]) for values in evidence)
    first, last = int(steps[0]), int(steps[-1])
    return Window(first, last, len(costs), median_low(costs), *spreads, max(rates), *usual)


class Trend:
    """Where a metric began, was at its best and is now, and how sure the differences are."""

    def __init__(self, windows: Sequence[Window], opening: float, is_positive: bool) -> None:
        self.windows, self.opening, self.is_positive = list(windows), opening, is_positive
        self.levels = np.array([window.level for window in self.windows])
        self._find_noise()
        self.best_index = int(self.levels.argmin())
        self.best, self._best_noise = float(self.levels[self.best_index]), self.noise
        is_far_above = self.is_positive and self.best > ORDER_OF_MAGNITUDE * opening
        is_far_above = is_far_above and self.levels.max() > ORDER_OF_MAGNITUDE**2 * opening
        if is_far_above or self.errors(self.best, opening, self.point_noise) > 2 * _CALM:
            # It blew up at once.
            self.best_index, self.best, self._best_noise = -1, opening, self.point_noise
        # One value is noisy, but a window's median misses a fast start or a fast end.
        is_apart = not -1 < self.errors(self.levels[0], opening, self.point_noise) < _CALM
        self.first = max(self.best, opening if is_apart else float(self.levels[0]))
        self.now = float(self.levels[-1])
        self.gain, self.rise = self.first - self.best, self.now - self.best
        self.rise_errors = self.errors(self.now, self.best, self._best_noise)

    def errors(self, higher: float, lower: float, noise: Optional[float] = None) -> float:
        """
        Returns by how many standard errors one level is above another. `noise` is the second one's.
        """
        if self.is_positive:
            difference = math.log(higher) - math.log(lower)
        else:
            difference = float(higher) - float(lower)
        return difference / math.hypot(self.noise, self.noise if noise is None else noise)

    def above(self, level: float, deviations: float) -> float:
        """Returns the value that is so many deviations of one value above `level`."""
        margin = deviations * self.point_noise
        return level * math.exp(min(margin, 700)) if self.is_positive else level + margin

    @property
    def last_calm_index(self) -> int:
        """The index of the last window that was as good as the best. Any slide began after it."""
        later = range(len(self.levels) - 1, self.best_index, -1)
        near = self.best + _NEAR_BEST * max(self.gain, abs(self.best))
        calm = (
            i
            for i in later
            if self.levels[i] <= near and self.errors(self.levels[i], self.best) <= _CALM
        )
        return next(calm, self.best_index)

    @property
    def late(self) -> float:
        """The level over the last third."""
        return float(np.median(self.levels[-self._third :]))

    @property
    def fall_errors(self) -> float:
        """By how many standard errors the series has fallen over the run."""
        early = float(np.median(self.levels[: self._third]))
        if self.late == math.inf or early == math.inf:
            return 0.0
        # Coming down from a spike is no progress.
        has_spiked = self.errors(early, self.first, self.point_noise) > 2 * _CALM
        by_thirds = 0.0 if has_spiked else self.errors(early, self.late) * math.sqrt(self._third)
        by_opening = self.errors(self.opening, self.late, self.point_noise)
        return max(by_thirds, by_opening, self.errors(self.levels[0], self.late))

    @property
    def late_fall_errors(self) -> float:
        """The same, leaving out the start."""
        earlier = float(np.median(self.levels[self._third // 2 :][: self._third]))
        if self.late == math.inf or earlier == math.inf:
            return 0.0
        return self.errors(earlier, self.late) * math.sqrt(self._third)

    @property
    def _third(self) -> int:
        return max(1, len(self.levels) // 3)

    def _find_noise(self) -> None:
        """Estimates the noise of one value and of one window, in logarithms if all are positive."""
        finite = [window for window in self.windows if window.level < math.inf]
        best, first = min(window.level for window in finite), finite[0].level
        # Noise that came with a blow-up must not hide it.
        sane = [window for window in finite if window.level <= max(first, best + abs(best))]
        size = 1.0 if self.is_positive else median(abs(window.level) for window in sane) or 1e-12
        most = _MAX_NOISE if self.is_positive else math.inf
        spreads, every = (
            [w.log_spread if self.is_positive else w.spread for w in windows if w.size > 2]
            for windows in (sane, finite)
        )
        between = self._bends(sane if spreads or len(sane) > _FEW_WINDOWS else finite)
        if spreads:
            within = min(median(spreads), most, median(every) if len(spreads) < 3 else most)
            own = within * _MEDIAN_ERROR / math.sqrt(max(window.size for window in sane))
            noise = max(own, min(between, within))  # Neighbouring values may be alike.
        else:
            noise = within = min(between, most) or _UNKNOWN_NOISE * size
        self.noise = max(noise, _MIN_NOISE * size, 1e-300)
        self.point_noise = max(within, self.noise)

    def _bends(self, windows: List[Window]) -> float:
        """
        Returns the deviation of a level from those beside it, or 0 if there are too few to tell.
        """
        if len(windows) <= _FEW_WINDOWS:
            return 0.0
        levels = np.array([window.level for window in windows]).clip(-1e300, 1e300)
        bends = np.abs(np.diff(np.log(levels) if self.is_positive else levels, 2))
        return float(np.median(bends)) / _BEND_TO_DEVIATION


def spread(values: Any) -> float:
    """
    Returns the deviation of one value, from the gaps between neighbours, so that a trend adds
    little.
    """
    gaps = [abs(b - a) for a, b in zip(values, values[1:])]
    return median(gaps) / _GAP_TO_DEVIATION if gaps else 0.0
