"""The part of `auto` that bounds the update, by lowering the learning rate."""

import logging
import math
from typing import Any, Dict, Optional

from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.results import Update

logger = logging.getLogger(__name__)

_HELD_RATIO = 0.06  # Once a run is held, a step moves its weights by this share of their size.
_HELD_DROP = 0.6  # And it may promise to remove this share of the loss that the run began with.

# A run is left alone until its steps are this many times too long.
_RATIO_TOLERANCE, _DROP_TOLERANCE = 3.6, 2.7
_FIRST_STEPS = 3.0  # With no warm-up, the first steps are long: step n gets 1 + this / n.

# A large model's steps promise much and do no harm, so the promise never holds one below this.
_HARMLESS_RATIO = 0.001
_LEAST_BELIEVABLE = 0.02  # A loss that calls for under this share of that is near 0 by accident.
_OPENING_LOSSES = 10

# Steps without momentum mostly cancel each other, so they may be up to this much longer.
_WANDERING, _ALIGNED = 3.0, 0.7

_DECAY = 0.9  # Of the running means.
_MOST_GROWTH = 3.0  # A high rate inflates the weights. Growth up to this earns no longer steps.
_SETTLING_STEPS, _LEAST_SETTLED = 20, 0.3  # A held rate that no schedule lowers falls as 1/√n.
_LEVELS_TO_A_DOUBLING = 4  # A held rate takes few values, since each may cost a compilation.
_LEAST_RATE_TO_REVIEW = 1e-4  # Below this, no first step is worth a copy of the weights.


class UpdateBound:
    """
    Works on a dict that is checkpointed. With a `limit`, it holds the update ratio to that from
    the start. Without one, it leaves a run alone until its steps are far too long.
    """

    def __init__(self, state: Dict[str, Any], limit: Optional[float]) -> None:
        self._state, self._limit = state, limit

    def factor(self, gradients: Gradients, rate: float) -> float:
        state = self._state
        self._note_loss(gradients.loss, gradients.step)
        if gradients.last_update is not None:
            self._note_update(gradients.last_update)
        state["is_warming_up"] = rate > state.get("highest", math.inf)
        state["highest"] = max(state.get("highest", 0.0), rate)
        if "ratio" not in state:
            if rate > (0 if self._limit else _LEAST_RATE_TO_REVIEW) and not state.get("reviewed"):
                state["reviewed"] = True
                gradients.review_update(lambda update: self._review(update, rate))
            return 1.0
        return self._factor(gradients.step, rate)

    def _review(self, update: Update, rate: float) -> float:
        """The first step comes before anything is measured, and can be the fatal one."""
        self._note_update(update)
        rate_in_force = update.learning_rate
        if "ratio" not in self._state or not rate_in_force:
            return 1.0
        return self._factor(update.step, rate) * rate / rate_in_force

    def _factor(self, step: int, rate: float) -> float:
        state = self._state
        if not rate or ("held_since" not in state and rate <= self._tolerated_rate()):
            return 1.0
        since = state.get("held_since", step)
        level = math.floor(_LEVELS_TO_A_DOUBLING * math.log2(self._safe_rate(step - since, rate)))
        # Over the highest rate so far, and not today's, so that the schedule keeps its decay.
        factor = min(1.0, 2 ** (level / _LEVELS_TO_A_DOUBLING) / state["highest"])
        if "held_since" not in state and factor < 1:
            state["held_since"] = step
            logger.warning(
                "Step %d: the learning rate of %.3g would move the weights too far, so 'auto' "
                "holds it to %.3g. Ask for a rate near that in your next run, or set max_update "
                "to null to leave the rate alone.",
                step,
                rate,
                rate * factor,
            )
        return factor

    def _tolerated_rate(self) -> float:
        if self._limit is not None:
            return self._strict_rate(self._limit)
        allowance = 1 if self._state["is_warming_up"] else 1 + _FIRST_STEPS / self._state["updates"]
        by_ratio = _RATIO_TOLERANCE * allowance * _HELD_RATIO / self._unit_ratio()
        return min(by_ratio, _DROP_TOLERANCE * self._rate_by_drop())

    def _safe_rate(self, steps_held: int, rate: float) -> float:
        if self._limit is not None:
            return self._strict_rate(self._limit)
        settled = max(_LEAST_SETTLED, math.sqrt(_SETTLING_STEPS / max(steps_held, _SETTLING_STEPS)))
        beyond_schedule = min(1.0, settled * self._state["highest"] / rate)
        return beyond_schedule * min(_HELD_RATIO / self._unit_ratio(), self._rate_by_drop())

    def _strict_rate(self, limit: float) -> float:
        return limit / max(math.exp(self._state["ratio"]), self._state["last_ratio"])

    def _unit_ratio(self) -> float:
        """The update ratio at a rate of 1, against the size that the weights began with."""
        growth = self._state["size"] / self._state["first_size"]
        return math.exp(self._state["ratio"]) * min(max(growth, 1.0), _MOST_GROWTH) / self._leeway()

    def _leeway(self) -> float:
        wandering = 1 - self._state.get("alignment", 1.0) / _ALIGNED
        return 1 + (_WANDERING - 1) * min(max(wandering, 0.0), 1.0)

    def _rate_by_drop(self) -> float:
        state = self._state
        if not state.get("losses") or state.get("loss_has_no_floor") or "drop" not in state:
            return math.inf
        opening = math.exp(sum(map(math.log, state["losses"])) / len(state["losses"]))
        rate = _HELD_DROP * opening * math.sqrt(self._leeway()) / math.exp(state["drop"])
        harmless = _HARMLESS_RATIO / math.exp(state["ratio"])
        return max(rate, harmless) if rate > _LEAST_BELIEVABLE * harmless else math.inf

    def _note_loss(self, loss: Optional[float], step: int) -> None:
        losses = self._state.setdefault("losses", [])
        if loss is not None and (loss < 0 or (loss == 0 and not losses)):
            self._state["loss_has_no_floor"] = True
        elif loss and step <= _OPENING_LOSSES:  # A rule that joins later never learns that scale.
            losses.append(loss)

    def _note_update(self, update: Update) -> None:
        """Keeps geometric running means for a unit of rate, which one spike hardly moves."""
        state, rate = self._state, update.learning_rate
        if update.step == state.get("last_step") or not rate or not 0 < update.ratio < math.inf:
            return
        state.update(last_step=update.step, updates=state.get("updates", 0) + 1)
        state.update(size=update.weight_size, last_ratio=update.ratio / rate)
        state.setdefault("first_size", update.weight_size)
        weight = (1 - _DECAY) / (1 - _DECAY ** state["updates"])
        if update.alignment is not None:
            earlier = state.get("alignment", update.alignment)
            state["alignment"] = (1 - weight) * earlier + weight * update.alignment
        for key, value in (("ratio", update.ratio), ("drop", update.loss_drop)):
            if value and value < math.inf:
                logarithm = math.log(value / rate)
                state[key] = (1 - weight) * state.get(key, logarithm) + weight * logarithm
