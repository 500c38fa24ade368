"""
Compares where a loss ended with where it began, value by value.

The judge's windows blur the first steps, in which too high a rate does its harm. And a loss that
falls need not be learning: it may only be coming down from a blow-up.
"""

import math
from typing import NamedTuple, Optional

import numpy as np

from allennlp_clip.diagnosis import criteria, evidence
from allennlp_clip.diagnosis.trend import ORDER_OF_MAGNITUDE, Trend, spread
from allennlp_clip.storage.log.outcome import Series

EXPLOSION = 3
"""Times the first loss."""

# The cross-entropy of guessing between two classes, and among the largest vocabulary.
_BEST_GUESS, _WORST_GUESS = math.log(2), math.log(2**18)


class BlowUp(NamedTuple):
    """A leap of the loss far above where it began."""

    step: int
    """The last that was logged before it."""
    peak: float
    has_recovered: Optional[bool]
    """`None` where the loss cannot tell."""


def find_blow_up(series: Series, trend: Trend) -> Optional[BlowUp]:
    """
    Finds where the loss leapt above its start: to several times that, or early and for a while.
    """
    steps, values = (column[series.values < math.inf] for column in series)
    if not trend.is_positive or len(values) <= evidence.MIN_WINDOWS_OF_EVIDENCE:
        return None
    start, third = min(trend.first, trend.opening), len(values) // 3
    noise = math.exp(
        min(criteria.SIGNIFICANT_Z_SCORE * spread(np.log(values)), math.log(ORDER_OF_MAGNITUDE**3))
    )
    lasting = np.minimum(values[1:-1], values[2:])  # One bad batch is no blow-up.
    best = np.minimum.accumulate(np.append(start, np.maximum(values[:-3], values[1:-2])))
    # A loss that swings by design goes as high later on.
    usual = max(start, lasting[-third:].max() * (1 + criteria.LARGE_CHANGE))
    is_hump = (lasting > usual) & (lasting > best * max(noise, 1 + criteria.LARGE_CHANGE))
    is_hump[third:] = False
    found = np.flatnonzero(is_hump | (lasting > start * max(noise, EXPLOSION)))
    if not len(found):
        return None
    i, peak, end = int(found[0]), float(lasting[found].max()), trend.now
    calm = [window.level for window in trend.windows if window.last_step <= steps[i]]
    has_recovered: Optional[bool] = None
    if not criteria.is_near(end, start) and end * noise < start:
        # A first line that stands for several steps may have the blow-up in it.
        is_start_healthy = steps[0] <= 1 or best[i] < start or end < _BEST_GUESS
        has_recovered = True if is_start_healthy else None
    elif len(calm) >= evidence.MIN_WINDOWS_OF_EVIDENCE:
        # A fine-tune gains little, so being back is enough.
        has_recovered = trend.errors(end, min(calm)) < criteria.SIGNIFICANT_Z_SCORE
    elif end > best[i] or peak > EXPLOSION * start:
        has_recovered = False
    return BlowUp(int(steps[i]), peak, has_recovered)


def may_begin_blown_up(series: Series, trend: Trend) -> bool:
    """
    Returns whether a log that lacks the untrained loss looks as if that was lower than its first
    line: it falls far to a level that is not low, or it ends worse than any guess.
    """
    if series.steps[0] <= 1 or not _BEST_GUESS < trend.now < math.inf:
        return False
    return trend.opening > ORDER_OF_MAGNITUDE * trend.late or trend.now > _WORST_GUESS


def most_gained(series: Series, trend: Trend) -> Optional[float]:
    """
    Returns the largest fall that a series' noise could hide, as a share of its level, or `None` if
    the series does show a fall.
    """
    values = series.values[series.values < math.inf]
    third, size = max(1, len(values) // 3), max(abs(trend.late), 1e-300)
    fall = float(values[:third].mean() - values[-third:].mean())
    margin = 2 * spread(values) * math.sqrt(2 / third)
    has_fallen = fall > max(margin, criteria.NEGLIGIBLE_CHANGE * size) or criteria.has_learnt(trend)
    return None if has_fallen else (max(fall, 0) + margin) / size
