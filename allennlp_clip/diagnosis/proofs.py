"""Dates a setback, and names its cause where the curve proves one."""

import math
from bisect import bisect_left
from statistics import mean
from typing import Iterator, NamedTuple, Optional, Sequence, Tuple

from allennlp_clip.diagnosis import thresholds as limits
from allennlp_clip.diagnosis.curve import Curve, Point
from allennlp_clip.diagnosis.facts import Trend

RATE, DATA = "learning_rate_too_high", "bad_data"


class Cause(NamedTuple):
    """Why a run went wrong."""

    code: str
    """`RATE` or `DATA`."""
    evidence: str
    healthy_rate: float = 0.0
    """The last rate at which the run was well, or 0 if it never was."""
    fatal_rate: float = 0.0


def first_bad_step(trend: Trend) -> int:
    """Returns the first step of a setback: the one that did the damage, where the points tell."""
    first = _first_bad_point(trend)
    if first is None:
        calm = trend.windows[trend.calm_index]
        return calm.last_step + 1 if trend.calm_index >= 0 else trend.windows[0].first_step
    points = trend.curve.points
    # A loss is measured on the weights that the step before left.
    while first and _did_damage(trend, first - 1):
        first -= 1
    # A point may be a mean over all the steps since the one before.
    return points[first - 1].step + 1 if first else points[0].step


def explosion_before(curve: Curve, step: int) -> Tuple[int, Optional[Cause]]:
    """Returns the first step and the cause of any explosion that ends in a NaN at `step`."""
    points, cause = curve.points, None
    for index in reversed(range(max(0, len(points) - limits.WINDOW_STEPS), len(points))):
        if points[index].step >= step:
            continue
        too_long = _too_long(points, index) if points[index].step == step - 1 else None
        if not (
            too_long or points[index].cost > limits.EXPLOSION * abs(curve.first_points[0].cost) > 0
        ):
            break
        step = points[index - 1].step + 1 if index else points[0].step
        cause = too_long or cause
    return step, cause


def too_high_a_rate(trend: Trend, last_good_step: int) -> Optional[Cause]:
    """Returns the proof that the rate did harm after this step: it rose, or steps were long."""
    before = [window for window in trend.windows if window.last_step <= last_good_step]
    first_bad = len(trend.windows) - len(trend.setback) if trend.setback else len(trend.windows)
    during = trend.windows[len(before) : max(len(before), first_bad) + limits.LASTING_WINDOWS]
    if not during:
        return None
    first_points = trend.curve.first_points
    healthy = max((window.rate for window in before), default=first_points[0].rate)
    fatal = max(window.rate for window in during)
    if fatal > limits.RATE_CHANGE_FACTOR * healthy > 0:
        evidence = f"The learning rate had risen from {healthy:.3g} to {fatal:.3g}."
        return Cause(RATE, evidence, healthy if before else 0.0, fatal)
    updates = [window.update_ratio for window in during]
    if not before:
        updates += [point.update_ratio for point in first_points]
    if max(updates) > limits.LONG_UPDATE:
        evidence = f"Steps moved the weights by {max(updates):.0%} of their size."
        return Cause(RATE, evidence, before[-1].rate if before else 0.0, fatal)
    return None


def too_high_from_the_start(trend: Trend) -> Optional[Cause]:
    """Returns the proof that the first steps harmed a run: the loss leapt, or they were long."""
    points = trend.early_points
    fatal = max(p.rate for p in points)
    longest = max(p.update_ratio for p in points)
    if longest > limits.LONG_UPDATE:
        evidence = f"Its first steps moved the weights by {longest:.0%} of their size."
    elif trend.early_peak is not None and trend.early_peak > limits.HALF * trend.now:
        evidence = f"Its first steps took the loss up, to {trend.curve.shown(trend.early_peak)}."
    else:
        return None
    return Cause(RATE, evidence, 0.0, fatal)


def is_a_leap(trend: Trend) -> bool:
    """Returns whether a setback has at once doubled a steady level, and lost half of the gain."""
    calm, levels = trend.calm_index, trend.levels
    if not trend.setback or calm + 1 < limits.LASTING_WINDOWS:
        return False
    before = max(levels[calm + 1 - limits.LASTING_WINDOWS : calm + 1])
    after = max(levels[calm + 1 : calm + 3])  # A leap within a window may show only in the next.
    has_doubled = after > 2 * before and trend.best >= 0
    return has_doubled and trend.has_lost(limits.HALF, after)


def has_a_new_scale(trend: Trend) -> bool:
    """Returns whether the loss and its gradient both outgrew the untrained model's by far."""
    before = max(window.norm for window in trend.windows[: trend.calm_index + 1])
    has_grown = trend.windows[-1].norm > limits.EXPLOSION * limits.HALF * before > 0
    return has_grown and trend.now > 2 * trend.start > 0


def bad_data(trend: Trend) -> Optional[Cause]:
    """
    Returns the proof that a leap came from the data.

    The weights barely change in one ordinary step at a steady rate. So if the loss leaps from one
    batch to the next, it is the batches that have changed.
    """
    first = _first_bad_point(trend)
    points = trend.curve.points
    if not first or not is_a_leap(trend) or has_a_new_scale(trend) or _did_damage(trend, first - 1):
        return None
    before, after = points[first - 1], points[first]
    is_next_step = trend.curve.counts_steps and after.step - before.step == 1
    is_steady = after.rate < limits.RATE_CHANGE_FACTOR * before.rate
    if not (is_next_step and is_steady and trend.has_lost(limits.MOST, after.cost)):
        return None
    costs = f"from {trend.curve.shown(before.cost)} to {trend.curve.shown(after.cost)}"
    return Cause(DATA, f"It leapt {costs} between two batches, after an ordinary step.")


def passed_setbacks(trend: Trend) -> Iterator[Trend]:
    """Yields the trend as it was at the end of each large setback that lasted, and has passed."""
    lowest, length = trend.start, 0
    for index, level in enumerate(trend.levels):
        if level - lowest > max(limits.MOST * (trend.start - lowest), limits.HALF * abs(lowest)):
            length += 1
            continue
        if length > 1 and (then := trend.until(index)).setback:
            yield then
        lowest = min(lowest, level)
        length = 0


def last_bad_step(trend: Trend) -> Optional[int]:
    """Returns the last step of a leap's high losses, or `None` if they have not ended."""
    high = [window for window in trend.setback if trend.has_lost(limits.MOST, window.level)]
    last = (high or trend.setback)[-1]
    indices = _points_between(trend, last.first_step, last.last_step + last.size)
    near = [trend.curve.points[index] for index in indices]
    if len(near) < 2 or near[-1].step <= last.last_step:
        return None
    costs = [point.cost for point in near]

    def separation(split: int) -> float:
        return (mean(costs[:split]) - mean(costs[split:])) * math.sqrt(split * (len(near) - split))

    return near[max(range(1, len(near)), key=separation) - 1].step


def _first_bad_point(trend: Trend) -> Optional[int]:
    """Returns the index of the point from which the curve stayed high. A slow slide has none."""
    if len(trend.windows) - len(trend.setback) > trend.calm_index + 2:
        return None
    calm = trend.windows[max(0, trend.calm_index)]
    following = trend.windows[trend.calm_index + 1]
    near = _points_between(trend, calm.first_step, following.last_step)
    usual = trend.above(trend.best, limits.SURE_Z_SCORE)
    # Where the rise is far beyond the noise, a point must be well on its way up.
    on_the_way = trend.best + min(following.level - trend.best, trend.gain) * limits.LARGE_CHANGE
    is_bad = [trend.curve.points[index].cost > max(usual, on_the_way) for index in near]
    if not any(is_bad):
        return near[-1] if following.size == 1 and near else None
    return near[_start_of_ending(is_bad)]


def _did_damage(trend: Trend, index: int) -> bool:
    """Returns whether the step of a point was unusual, and came just before the next point."""
    points = trend.curve.points
    usual_norm = trend.windows[max(0, trend.calm_index)].norm
    is_unusual = _too_long(points, index) or points[index].norm > limits.EXPLOSION * usual_norm > 0
    return bool(is_unusual) and points[index + 1].step == points[index].step + 1


def _too_long(points: Sequence[Point], index: int) -> Optional[Cause]:
    """Returns the proof that one step was too long: its rate leapt, or it moved the weights far."""
    point = points[index]
    healthy = points[max(0, index - 1)].rate
    if point.rate > limits.RATE_CHANGE_FACTOR * healthy > 0:
        evidence = f"The learning rate had risen from {healthy:.3g} to {point.rate:.3g}."
        return Cause(RATE, evidence, healthy, point.rate)
    if point.update_ratio > limits.LONG_UPDATE:
        evidence = f"A step moved the weights by {point.update_ratio:.0%} of their size."
        return Cause(RATE, evidence, healthy if index else 0.0, point.rate)
    return None


def _points_between(trend: Trend, first_step: int, last_step: int) -> range:
    points = trend.curve.points
    return range(bisect_left(points, (first_step,)), bisect_left(points, (last_step + 1,)))


def _start_of_ending(flags: Sequence[bool]) -> int:
    """Returns the index from which true values most outnumber false ones."""
    surplus = 0
    best = -math.inf
    start = len(flags) - 1
    for index in reversed(range(len(flags))):
        surplus += 1 if flags[index] else -1
        if surplus > best:
            best, start = surplus, index
    return start
