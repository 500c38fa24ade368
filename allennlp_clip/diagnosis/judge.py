"""The one judge of a run's health. The guard feeds it live, and the report replays a log to it."""

import math
import sys
from typing import NamedTuple, Optional, Sequence

import numpy as np

from allennlp_clip.diagnosis import criteria, evidence
from allennlp_clip.diagnosis.norms import start_of_ending
from allennlp_clip.diagnosis.trend import Trend, window_of
from allennlp_clip.results import NONFINITE_GRADIENT, NONFINITE_LOSS, StepRecord
from allennlp_clip.storage.schema import JudgeState, Window

NONFINITE_STEPS_TO_ALARM = 10
"""So many in a row are no longer bad luck."""

MAX_OVERFLOWS_OF_A_NEW_SCALER = 30
"""The same under a new scaler, which overflows about 16 times."""

_Z_SCORE_OF_AN_ALARM = 6.0  # Standard errors.
_USUAL_DEVIATIONS = 2.0  # Deviations of one value from its level.
_MIN_WINDOWS_OF_TROUBLE = 3  # Windows, for which trouble must last before anyone is told of it.
_WINDOWS_TO_A_NEW_NORMAL = 30  # Windows. A level that has lasted this long is the run's new normal.
_FROM_NO_GAIN = 5.0  # A loss that never fell must grow this many times over.
_MAX_WINDOWS = 400  # Past this, the older half is kept at half the resolution.


class Alarm(NamedTuple):
    """The judge's finding that a run has gone wrong."""

    code: str
    """`"nonfinite"`, `"diverged"` or `"dead"`."""
    since: int
    """The first step that was bad."""
    evidence: str
    is_sure: bool = True
    """Whether it has lasted, and has a second sign. Only then is anyone told."""
    blames_the_steps: bool = False
    is_abrupt: bool = False
    is_recovering: bool = False
    limit: float = math.inf
    """A loss above this is nearer to the trouble than to the healthy run."""
    level: float = math.inf


class Judge:
    """
    Follows a loss or a metric in bounded memory, and judges it whenever a window of steps is full.
    """

    def __init__(self, state: JudgeState) -> None:
        self.state, self.name = state, state.figure[1:]
        self._sign = -1 if state.figure[0] == "+" else 1
        self.alarm: Optional[Alarm] = None
        """What it found when it last looked."""
        self._has_had_a_finite_step = False

    def add(self, record: StepRecord, figure: Optional[float]) -> Optional[Alarm]:
        """Returns an alarm only on a step at which it has looked."""
        result, count, state = record.result, record.nonfinite_in_a_row, self.state
        self._has_had_a_finite_step |= not count
        is_overflow = record.is_scaled and result.reason == NONFINITE_GRADIENT
        is_searching = is_overflow and not self._has_had_a_finite_step
        if count >= (MAX_OVERFLOWS_OF_A_NEW_SCALER if is_searching else NONFINITE_STEPS_TO_ALARM):
            self.alarm = nonfinite(record)
            return self.alarm
        if not count and self.alarm is not None and self.alarm.code == "nonfinite":
            self.alarm = None
        if figure is None:
            return None
        if state.points and not state.is_sized:  # A rare metric is a mean already.
            state.window = max(1, round(state.window / (record.step - state.points[0][0])))
            state.is_sized = True
            if state.window == 1:
                self.end_window()
        cost = self._sign * figure if math.isfinite(figure) else math.inf
        state.points.append([record.step, cost, *_evidence(record)])
        state.filled += 1
        return self.end_window() if state.filled >= state.window else None

    def end_window(self) -> Optional[Alarm]:
        """Closes the window that is being filled, and judges the run so far."""
        state = self.state
        if not state.filled:
            return None
        points, state.filled = state.points[-state.filled :], 0
        del state.points[: -2 * _MIN_WINDOWS_OF_TROUBLE * state.window]
        state.opening = state.opening or next((p for p in points if p[1] < math.inf), None)
        state.is_positive = state.is_positive and all(cost > 0 for _, cost, *_ in points)
        windows = state.windows
        windows.append(window_of(points, state.is_positive))
        if len(windows) > _MAX_WINDOWS:
            half = _MAX_WINDOWS // 2
            pairs = zip(windows[1:half:2], windows[2 : half + 1 : 2])
            windows[1 : half + 1] = [min(pair, key=lambda window: window.level) for pair in pairs]
        self.alarm = self._look()
        if state.is_calm and len(windows) > 1:
            state.healthy_step = max(state.healthy_step, windows[-2].last_step)
        return self.alarm

    def trend(self) -> Optional[Trend]:
        """Returns the trend of the windows so far, or `None` until one has had a finite level."""
        state = self.state
        if state.opening is None or all(window.level == math.inf for window in state.windows):
            return None
        return Trend(state.windows, state.opening[1], state.is_positive)

    def rate_at(self, step: int) -> float:
        """Returns the last rate that was in force up to there and has proved healthy, or 0."""
        last = max(1, min(step + 1, self.state.healthy_step))
        earlier = [window for window in self.state.windows if window.first_step <= last]
        return earlier[-1].rate if earlier else 0.0

    def highest_usual_at(self, step: int) -> float:
        """Returns the highest cost that would have been no surprise at an earlier step."""
        trend = self.trend()
        if trend is None:
            return -math.inf
        earlier = [window.level for window in trend.windows if window.first_step <= step]
        return trend.above(earlier[-1] if earlier else trend.opening, _USUAL_DEVIATIONS)

    def last_healthy_step(self) -> int:
        """Returns the last step whose weights have had only usual metrics after them, as of now."""
        state = self.state
        if state.says_nothing:
            return int(state.points[-1][0]) - 1 if state.points else state.healthy_step
        last, highest = state.healthy_step, self.highest_usual_at(state.healthy_step)
        for step, cost, *_ in state.points:
            if step > last and cost > highest:
                break
            last = max(last, int(step) - 1)  # A metric is of the weights that the step before left.
        return last

    def go_back_to(self, step: int) -> None:
        """Forgets the steps after `step`, which have been rolled back."""
        state = self.state
        state.windows = [window for window in state.windows if window.last_step <= step]
        state.points, state.filled, state.is_calm, self.alarm = [], 0, True, None
        state.healthy_step = min(state.healthy_step, step)

    def start_again(self, step: int) -> None:
        """Forgets the values so far, because the task has changed and they no longer compare."""
        self.state.opening, self.state.is_positive, self.state.windows = None, True, []
        self.state.healthy_step = step
        self.go_back_to(step)

    def shown(self, cost: float) -> str:
        """
        Formats a cost as the metric's own value. A cost is the value, negated if higher is better.
        """
        return f"{self._sign * cost + 0:.3g}"

    def _look(self) -> Optional[Alarm]:
        state, trend = self.state, self.trend()
        if trend is None:
            return None
        state.says_nothing = self.name == "loss" and criteria.says_nothing(trend)
        if state.says_nothing:
            state.is_calm = True
            return None
        rise, death = self._rise(trend), self._death(trend) if self.name == "loss" else None
        if rise is None or (death is not None and death.is_sure and not rise.is_sure):
            rise = death._replace(limit=rise.limit) if rise and death else death
        lately = float(trend.levels[-_WINDOWS_TO_A_NEW_NORMAL:].min())
        is_level = trend.errors(trend.now, lately) < criteria.SIGNIFICANT_Z_SCORE
        is_level = is_level or trend.now - lately < trend.gain / 20
        state.is_calm = is_level and not (rise and (rise.is_sure or rise.blames_the_steps))
        return rise

    def _rise(self, trend: Trend) -> Optional[Alarm]:
        if not criteria.has_a_setback(trend) or trend.rise_errors < _Z_SCORE_OF_AN_ALARM:
            return None
        has_gained = trend.errors(trend.first, trend.best) > criteria.SIGNIFICANT_Z_SCORE
        # Many a loss drifts up by design. A metric that the user has chosen does not.
        least = _FROM_NO_GAIN - 1 if self.name == "loss" else 1 / 2
        cause = evidence.cause_of_a_rise(trend)
        is_large = criteria.has_diverged(trend) or (cause and trend.rise > abs(trend.best) / 2)
        if not is_large or (not has_gained and trend.rise < least * abs(trend.best)):
            return None
        last = (
            trend.levels[-_MIN_WINDOWS_OF_TROUBLE:]
            if trend.windows[-1].size > 1
            else trend.levels[-2:]
        )
        is_recovering = (
            last.max() < math.inf and trend.errors(last[0], last[-1]) > criteria.SIGNIFICANT_Z_SCORE
        )
        is_lost = (last - trend.best > evidence.MOST_OF_A_CHANGE * trend.gain).all()
        is_hopeless = trend.now > _FROM_NO_GAIN * abs(trend.first)
        is_abrupt = self.name != "loss" or evidence.is_abrupt(trend)
        has_a_sign = cause or self.name != "loss" or (is_abrupt and evidence.is_stuck(trend))
        is_sure = criteria.has_diverged(trend) and is_lost and (is_hopeless or not is_recovering)
        healthy = trend.levels[trend.last_calm_index] if trend.best_index >= 0 else trend.best
        limit = (healthy + min(trend.now, max(trend.first, 3 * abs(healthy)))) / 2
        steps, costs = np.array([point[:2] for point in self.state.points]).T
        course = f"had been {self.shown(trend.best)}, and went to {self.shown(trend.now)}"
        return Alarm(
            "diverged",
            onset(trend, steps, costs),
            f"The {self.name} {course}. {cause or ''}".rstrip(),
            is_sure=bool(is_sure and has_a_sign),
            blames_the_steps=cause is not None,
            is_abrupt=is_abrupt and trend.windows[-1].size > 1,
            is_recovering=bool(is_recovering),
            limit=float(max(limit, trend.above(healthy, _USUAL_DEVIATIONS)))
            if self.name == "loss"
            else math.inf,
            level=trend.now,
        )

    def _death(self, trend: Trend) -> Optional[Alarm]:
        """Returns an alarm for a loss that stays high, whether or not it has risen."""
        assert self.state.opening is not None
        opening = window_of([self.state.opening], False)
        cause = evidence.cause_of_death(trend, opening)
        if cause is None:
            return None
        earlier = trend.windows[: 1 - _MIN_WINDOWS_OF_TROUBLE]
        has_lasted = len(earlier) > 1 and evidence.cause_of_death(self._of(earlier), opening)
        is_flat = has_lasted and trend.errors(earlier[-1].level, trend.now) < 1
        # What was sure stays so as the log grows, until the loss surely falls.
        was_sure = self.alarm is not None and self.alarm.code == "dead" and self.alarm.is_sure
        is_flat = is_flat or (
            was_sure and trend.errors(earlier[-1].level, trend.now) < criteria.SIGNIFICANT_Z_SCORE
        )
        was_well = criteria.has_diverged(trend) and trend.best_index >= 0
        since = (
            trend.windows[trend.last_calm_index].last_step + 1 if was_well else opening.first_step
        )
        course = f"The loss began at {trend.opening:.3g}, and stays at {trend.now:.3g}."
        return Alarm("dead", max(1, since), f"{course} {cause}", bool(is_flat), True)

    def _of(self, windows: Sequence[Window]) -> Trend:
        assert self.state.opening is not None
        return Trend(windows, self.state.opening[1], self.state.is_positive)


def nonfinite(record: StepRecord) -> Alarm:
    """Returns the alarm for a run of steps that were not finite."""
    what = "loss" if record.result.reason == NONFINITE_LOSS else "gradient"
    count = record.nonfinite_in_a_row
    text = f"The {what} has not been finite for {count} steps."
    return Alarm("nonfinite", record.step - count + 1, text)


def onset(trend: Trend, steps: np.ndarray, costs: np.ndarray) -> int:
    """Returns the step at which the metric left its best for good, as far as these steps show."""
    calm = trend.windows[max(0, trend.last_calm_index)]
    following = trend.windows[min(trend.last_calm_index + 1, len(trend.windows) - 1)]
    near = (calm.first_step <= steps) & (steps <= following.last_step)
    is_bad = costs[near] > trend.above(trend.best, criteria.SIGNIFICANT_Z_SCORE)
    if len(is_bad) and (is_bad[-1] or following.size == 1):
        return int(steps[near][start_of_ending(is_bad)])
    return following.first_step


def _evidence(record: StepRecord) -> Sequence[float]:
    """
    Returns the rate, the update ratio, the norm and a typical parameter's share of it, or else 0.
    """
    result, least = record.result, sys.float_info.min
    rate = record.rate_in_force if record.is_measured else record.learning_rate
    norm = max(result.norm, least) if result.norm < math.inf else 0.0
    median = result.median_norm if norm > least else None
    share = max(median / norm, least) if median is not None and median >= 0 else 0.0
    return [
        value if value and value < math.inf else 0.0
        for value in (rate, result.update_ratio, norm, share)
    ]
