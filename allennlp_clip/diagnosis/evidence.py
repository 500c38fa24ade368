"""
Tells a run that broke from one whose task moved.

A loss also rises when an adversary learns, the returns grow, the data changes or a term is switched
on. So a rise alone proves nothing, and each function here looks for a second sign.
"""

from typing import List, Optional

from allennlp_clip.diagnosis import criteria
from allennlp_clip.diagnosis.trend import ORDER_OF_MAGNITUDE, Trend
from allennlp_clip.storage.schema import Window

RATE_CHANGE_FACTOR = 1.5
"""A rate that is so many times another is no longer the same."""
RUINOUS_UPDATE = 0.1
MOST_OF_A_CHANGE = 0.75
"""Of a gain or a rise."""
MIN_WINDOWS_OF_EVIDENCE = 4
"""Windows."""


def cause_of_a_rise(trend: Trend) -> Optional[str]:
    """Returns what the optimizer did that it had not done while the run was well."""
    split = max(0, trend.last_calm_index)
    calm, since = trend.windows[: trend.last_calm_index + 1], trend.windows[split:]
    was, now = (
        max((window.rate for window in part), default=0) for part in (calm[:-1] or calm, since)
    )
    if now > RATE_CHANGE_FACTOR * was > 0:
        return f"The learning rate had risen from {was:.3g} to {now:.3g}."
    longest = max(window.update_ratio for window in since[bool(calm) :] or since)
    if longest > RUINOUS_UPDATE:
        return f"A typical step moved the weights by {longest:.0%} of their size."
    has_halved = trend.is_positive and trend.best < trend.first / 2
    if (
        has_halved
        and calm
        and _steepness(since[-1]) > ORDER_OF_MAGNITUDE * max(map(_steepness, calm)) > 0
    ):
        return f"The gradient's norm has grown far faster, to {since[-1].norm:.3g}."
    return None


def is_abrupt(trend: Trend) -> bool:
    """
    Returns whether the metric leapt far from a level that it had kept for a while, and not just
    because the loss as a whole was scaled up.
    """
    calm, since = trend.last_calm_index, trend.windows[trend.last_calm_index + 1 :]
    has_leapt = (
        max(window.level for window in since[:2]) - trend.best > MOST_OF_A_CHANGE * trend.rise
    )
    if calm < MIN_WINDOWS_OF_EVIDENCE or not has_leapt or trend.rise < abs(trend.best):
        return False
    before, now = trend.windows[calm], since[-1]
    has_grown_alike = trend.is_positive and _steepness(now) > _steepness(before) / 2 > 0
    return not (has_grown_alike and now.level > 2 * trend.first)


def is_stuck(trend: Trend) -> bool:
    """Returns whether the metric has shown no sign of a fall since just after it rose."""
    since = trend.levels[trend.last_calm_index + 1 :].clip(max=1e300)
    if len(since) <= MIN_WINDOWS_OF_EVIDENCE:
        return False
    return trend.errors(since[1:3].mean(), since[-2:].mean()) < criteria.SIGNIFICANT_Z_SCORE / 2


def cause_of_death(trend: Trend, opening: Window) -> Optional[str]:
    """For a loss that is still high, returns any evidence that the model can no longer learn."""
    now, everything = trend.windows[-1], [opening, *trend.windows]
    if not trend.is_positive or trend.now < trend.first / ORDER_OF_MAGNITUDE:
        return None
    if 0 < now.share * ORDER_OF_MAGNITUDE**2 < max(window.share for window in everything):
        return "The gradient has vanished from most of the model, which now ignores its input."
    if trend.errors(trend.opening, trend.now, trend.point_noise) > 1:
        return None
    if 0 < now.norm * ORDER_OF_MAGNITUDE**2 < max(window.norm for window in everything[:2]):
        return "The gradient has all but vanished."
    return _wrecked_at_once(trend, trend.windows[:2])


def _wrecked_at_once(trend: Trend, early: List[Window]) -> Optional[str]:
    longest, peak = (max(column) for column in zip(*((w.update_ratio, w.level) for w in early)))
    if longest > RUINOUS_UPDATE and peak > trend.above(trend.opening, criteria.SIGNIFICANT_Z_SCORE):
        return f"Its first steps moved the weights by {longest:.0%} of their size."
    return None


def _steepness(window: Window) -> float:
    return window.norm / window.level
