"""What a trend must show to count as learning, as a setback or as a failure."""

import math
from typing import Optional

import numpy as np

from allennlp_clip.diagnosis.trend import ORDER_OF_MAGNITUDE, Trend
from allennlp_clip.storage.schema import Window

SIGNIFICANT_Z_SCORE = 3.0
"""Standard errors that make a difference between two chosen levels real."""

NEGLIGIBLE_CHANGE, MEANINGFUL_CHANGE, LARGE_CHANGE = 0.003, 0.05, 0.25
"""Changes in a metric, as shares of it. Fine-tuning may gain hardly more than the first."""

_Z_SCORE_OF_A_RISE = 4.0  # More, since the best level is the luckiest of many.
_NEAR_ZERO = 1e-3


def has_learnt(trend: Trend) -> bool:
    """Returns whether the series has fallen by more than its noise explains."""
    return trend.fall_errors > SIGNIFICANT_Z_SCORE


def has_a_setback(trend: Trend) -> bool:
    """Returns whether the series is surely above its best, by enough to matter."""
    matters = trend.rise > max(0.1 * trend.gain, MEANINGFUL_CHANGE * abs(trend.best))
    return trend.rise_errors > _Z_SCORE_OF_A_RISE and matters


def has_diverged(trend: Trend) -> bool:
    """
    Returns whether the series has given back half of its gain, or a quarter if that has doubled it.
    """
    gain, size = trend.gain, abs(trend.best)
    is_lost = trend.rise > min(max(gain / 2, size / 4), max(gain / 4, size))
    # A huge first loss makes any later one look like a small share of the gain.
    has_exploded = trend.is_positive and trend.now > ORDER_OF_MAGNITUDE**4 * trend.best
    return has_exploded or (has_a_setback(trend) and is_lost)


def never_came_back(trend: Trend) -> bool:
    """Returns whether the series lost all that it had gained, and has won back only a part."""
    if trend.best_index < 0 and trend.is_positive and trend.now > ORDER_OF_MAGNITUDE * trend.best:
        return True
    peak = float(trend.levels[max(0, trend.best_index) :].max())
    was_lost = peak > trend.first and trend.errors(peak, trend.best) > _Z_SCORE_OF_A_RISE
    is_behind = trend.rise > max(trend.gain, abs(trend.best)) / 4
    return was_lost and is_behind and trend.rise_errors > SIGNIFICANT_Z_SCORE / 2


def is_near(late: float, first: float) -> bool:
    """Returns whether a loss has hardly fallen."""
    return first > 0 and late > (1 - LARGE_CHANGE) * first


def has_stalled(trend: Trend) -> bool:
    """Returns whether the series fell a little at the start, and no further."""
    return trend.late_fall_errors < SIGNIFICANT_Z_SCORE and is_near(trend.late, trend.first)


def chance_level(trend: Trend) -> Optional[int]:
    """
    Returns the number of classes, where a loss has stayed at that of guessing among two or three.
    """
    for classes in (2, 3):
        guess = math.log(classes)
        if (
            abs(trend.first / guess - 1) < MEANINGFUL_CHANGE
            and abs(trend.late / guess - 1) < MEANINGFUL_CHANGE
        ):
            return classes
    return None


def says_nothing(trend: Trend) -> bool:
    """
    Returns whether a loss is of a kind that does not measure progress.

    The loss of a policy gradient or a KL penalty starts at about 0, and that of an adversary or of
    a lengthening episode drifts up without ever having fallen. Neither measures progress.
    """
    finite = trend.levels[trend.levels < math.inf]
    if trend.now == math.inf:
        return False
    is_about_zero = (
        not trend.is_positive and abs(trend.first) <= SIGNIFICANT_Z_SCORE * trend.point_noise
    )
    if is_about_zero or abs(trend.opening) < _NEAR_ZERO <= abs(finite).max():
        return not has_learnt(trend)
    never_fell = trend.errors(trend.first, trend.best) < SIGNIFICANT_Z_SCORE
    halfway = trend.best + trend.rise / 2
    rising = (finite > trend.best + trend.rise / 10) & (finite < halfway + trend.rise / 4)
    return never_fell and has_a_setback(trend) and rising.mean() > 0.25


def worst_spike(trend: Trend) -> Optional[Window]:
    """
    Returns the window that stood highest above the best before it, if that gave back half the gain.
    """
    earlier = np.minimum.accumulate(trend.levels)
    with np.errstate(invalid="ignore"):
        rises = np.nan_to_num(trend.levels - earlier)
    i = int(rises.argmax())
    is_large = rises[i] > max((trend.first - earlier[i]) / 2, abs(earlier[i]) / 2)
    is_sure = is_large and trend.errors(trend.levels[i], earlier[i]) > 2 * SIGNIFICANT_Z_SCORE
    has_recovered = trend.now < earlier[i] + rises[i] / 2
    return trend.windows[i] if is_sure and has_recovered else None
