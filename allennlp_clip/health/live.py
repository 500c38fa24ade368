"""Follows a run while it trains. It asks for more evidence than the report, which sees the end."""

import math
from collections import deque
from typing import Any, Deque, Dict, List, NamedTuple, Optional

import numpy as np

from allennlp_clip.health import criteria
from allennlp_clip.health.judge import Judge, Trend
from allennlp_clip.health.norms import start_of_ending

_WINDOW = 10
_VERY_SURE = 6.0  # Standard errors.
_LOCAL = 30  # Windows. A level that has lasted this long is the run's new normal.
_NEW_RATE = 1.5  # Times the highest rate at which the run has been well.
_FROM_NO_GAIN = 5.0  # A figure that never fell must grow this many times over.
_MOSTLY_LOST = 0.75


class Alarm(NamedTuple):
    since: int
    """The first step whose figure was bad."""
    evidence: str
    limit: float = math.inf
    """A loss above this is nearer to the trouble than to the healthy run."""


class Watch:
    """`is_hasty` is for a caller that can undo a false alarm, and so need not wait to be sure."""

    def __init__(self, name: str, higher_is_better: bool, is_hasty: bool) -> None:
        self.name, self._sign, self._is_hasty = name, -1 if higher_is_better else 1, is_hasty
        self.judge = Judge(_WINDOW)
        self.is_calm, self.says_nothing = True, False
        self.healthy_step = 0
        """The last step that those after it have shown to be healthy."""
        self._highest_rate = self._healthy_rate = 0.0
        self._recent: Deque[List[float]] = deque(maxlen=10 * _WINDOW)

    def add(self, step: int, value: float, rate: float) -> Optional[Alarm]:
        if len(self._recent) == 1 and not self.judge.windows:  # A rare figure is a mean already.
            self.judge.window = max(1, round(_WINDOW / (step - self._recent[0][0])))
            if self.judge.window == 1:
                self.judge.end_window()
        cost = self._sign * value if math.isfinite(value) else math.inf
        self._recent.append([step, cost])
        self._highest_rate = max(self._highest_rate, rate)
        return self._look() if self.judge.add(step, cost) else None

    def go_back_to(self, step: int) -> None:
        self.judge.forget_after(step)
        self._recent.clear()
        self._highest_rate, self.is_calm = self._healthy_rate, True
        self.healthy_step = min(self.healthy_step, step)

    def highest_usual(self) -> float:
        """A value above this is unlike the run as it last was."""
        trend = self.judge.trend()
        if trend is None:
            return math.inf
        return float(max(trend.above(trend.now, 2), (trend.now + trend.first) / 2))

    def start_again(self) -> None:
        """The data has changed for good, so the figures so far no longer compare."""
        self.judge, self.is_calm = Judge(self.judge.window), True
        self._recent.clear()

    def save(self) -> Dict[str, Any]:
        return {**vars(self), "judge": self.judge.save(), "_recent": list(self._recent)}

    def load(self, saved: Dict[str, Any]) -> None:
        if (saved["name"], saved["_sign"]) == (self.name, self._sign):
            self.judge.load(saved["judge"])
            self._recent.extend(saved["_recent"])
            for key in (
                "is_calm",
                "says_nothing",
                "healthy_step",
                "_highest_rate",
                "_healthy_rate",
            ):
                setattr(self, key, saved[key])

    def _look(self) -> Optional[Alarm]:
        windows = self.judge.windows
        is_falling = len(windows) > 3 and windows[-1].level <= windows[-2].level < math.inf
        trend = None if is_falling and self.is_calm else self.judge.trend()  # It saves time.
        if trend is not None:
            self.says_nothing = self.name == "loss" and criteria.says_nothing(trend)
            self.is_calm = self.says_nothing or _is_calm(trend)
        if self.is_calm and len(windows) > 1:
            self.healthy_step = max(self.healthy_step, windows[-2].last_step)
        if trend is None or self.says_nothing or not self._is_alarming(trend):
            if trend is None or trend.rise_errors < 1:
                self._healthy_rate = self._highest_rate
            return None
        best, now = (f"{self._sign * each + 0:.3g}" for each in (trend.best, trend.now))
        healthy = trend.levels[trend.last_calm_index] if trend.best_index >= 0 else trend.best
        limit = (healthy + min(trend.now, max(trend.first, 3 * abs(healthy)))) / 2
        evidence = f"The {self.name} had been {best}, and went to {now}."
        return Alarm(self._onset(trend), evidence, float(max(limit, trend.above(healthy, 2))))

    def _is_alarming(self, trend: Trend) -> bool:
        if not criteria.has_a_setback(trend) or trend.rise_errors < _VERY_SURE:
            return False
        has_gained = trend.errors(trend.first, trend.best) > criteria.SURE
        # Many a loss drifts up by design. A metric that the user has chosen does not.
        least = _FROM_NO_GAIN - 1 if self.name == "loss" else 1 / 2
        if not has_gained and trend.rise < least * abs(trend.best):
            return False
        if self._is_hasty and trend.windows[-1].size > 1:
            has_new_rate = self._highest_rate > _NEW_RATE * self._healthy_rate > 0
            is_large = trend.rise > abs(trend.best) / 2
            return criteria.has_diverged(trend) or (has_new_rate and is_large)
        last = trend.levels[-3:] if trend.windows[-1].size > 1 else trend.levels[-2:]
        is_lost = (last - trend.best > _MOSTLY_LOST * trend.gain).all()
        is_finite = last.max() < math.inf
        is_recovering = is_finite and trend.errors(last[0], last[-1]) > criteria.SURE
        is_hopeless = trend.now > _FROM_NO_GAIN * abs(trend.first)
        return criteria.has_diverged(trend) and is_lost and (is_hopeless or not is_recovering)

    def _onset(self, trend: Trend) -> int:
        """No later than the end of the last calm window, which may hold the first bad steps."""
        calm = trend.windows[max(0, trend.last_calm_index)]
        following = trend.windows[min(trend.last_calm_index + 1, len(trend.windows) - 1)]
        near = [each for each in self._recent if calm.first_step <= each[0] <= following.last_step]
        is_bad = np.array([cost > trend.above(trend.best, criteria.SURE) for _, cost in near])
        if len(near) < 3 or not is_bad[-1]:
            return calm.last_step + 1 if trend.last_calm_index >= 0 else calm.first_step
        return int(near[start_of_ending(is_bad)][0])


def _is_calm(trend: Trend) -> bool:
    lately = float(trend.levels[-_LOCAL:].min())
    if trend.now == math.inf or criteria.has_diverged(trend):
        return False
    return trend.errors(trend.now, lately) < criteria.SURE or trend.now - lately < trend.gain / 20
