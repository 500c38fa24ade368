"""Keeps the update ratio to a `max_update` that the user has given, by lowering the rate."""

import math
from typing import TypedDict

from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.results import Update

_STEPS_IN_MEAN = 10
_LEVELS_TO_A_DOUBLING = 4  # A lowered rate takes few values, since each may cost a compilation.


class LimitState(TypedDict, total=False):
    """What `UpdateLimit` saves. Each key appears when its value is first known."""

    updates: int  # How many have been measured.
    last_step: int  # That of the last one.
    ratio: float  # The running mean of log(update ratio / rate).
    last_ratio: float  # The last update ratio / rate.
    reviewed: bool  # Whether the first step has been looked at.


class UpdateLimit:
    """Works out the factor on one step's rate, from a dict that is checkpointed."""

    def __init__(self, state: LimitState, limit: float, gradients: Gradients) -> None:
        self._state = state
        self._limit = limit
        self._gradients = gradients

    def factor(self) -> float:
        """Returns the factor. The first step is taken in full, and shortened afterwards."""
        state, gradients = self._state, self._gradients
        if gradients.last_update is not None:
            self._note(gradients.last_update)
        if "ratio" in state:
            return self._factor()
        if gradients.peak_learning_rate and gradients.norm() > 0 and not state.get("reviewed"):
            state["reviewed"] = True
            gradients.review_update(self._review)
        return 1.0

    def _review(self, update: Update) -> float:
        """Returns the share to keep of the first step."""
        self._note(update)
        if "ratio" not in self._state or not update.learning_rate:
            return 1.0
        return self._factor() * self._gradients.peak_learning_rate / update.learning_rate

    def _factor(self) -> float:
        """Limits the schedule's peak, so that the schedule keeps its decay."""
        state, peak = self._state, self._gradients.peak_learning_rate
        allowed = self._limit / max(math.exp(state["ratio"]), state["last_ratio"])
        if allowed >= peak:
            return 1.0
        level = math.floor(_LEVELS_TO_A_DOUBLING * math.log2(allowed))
        return 2 ** (level / _LEVELS_TO_A_DOUBLING) / peak

    def _note(self, update: Update) -> None:
        """Adds a new update to the mean. That is of logarithms, which one spike hardly moves."""
        state, rate = self._state, update.learning_rate
        if update.step == state.get("last_step") or not rate or not 0 < update.ratio < math.inf:
            return
        state["last_step"], state["last_ratio"] = update.step, update.ratio / rate
        state["updates"] = state.get("updates", 0) + 1
        weight = 1 / _STEPS_IN_MEAN / (1 - (1 - 1 / _STEPS_IN_MEAN) ** state["updates"])
        value = math.log(state["last_ratio"])
        state["ratio"] = (1 - weight) * state.get("ratio", value) + weight * value
