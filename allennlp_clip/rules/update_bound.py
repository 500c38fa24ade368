"""
The part of `auto` that bounds the update, by lowering the learning rate.

A long step is only a suspicion: weights that start small and have far to go take long steps
rightly. The run itself says which it is. If the loss would fall were all weights larger, they are
behind where they need to be, and the rate rises again. If it would fall were they smaller, the
steps' noise has inflated them, and the rate falls further.
"""

import logging
import math
from typing import Literal, Optional, TypedDict

from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.gradients.optim.rates import NEW_SCHEDULE
from allennlp_clip.results import Update

logger = logging.getLogger(__name__)

# Update ratios, against the size that the weights began with. A step up to the first is never
# shortened for its length, and no evidence shortens one below the second.
_LONG_RATIO, _SHORT_RATIO = 0.2, 0.07
_RISE, _FALL = 0.05, 0.2  # So the bound rises only if four steps in five ask for larger weights.

# A pretrained model is ruined by steps that look short, so there is a second test. A step's
# predicted decrease is Σ ‖gradient‖ × ‖update‖ over the tensors. Once that is this many times the
# highest loss so far, the rate is lowered until it is no more than the present loss. With a highest
# loss of 3, a present one of 2 and a predicted decrease of 8, the rate is divided by 4.
_EXCESSIVE_DECREASE = 2.0
_HARMLESS_RATIO = 0.001  # Below this, even a large predicted decrease does no harm.
_MIN_BELIEVABLE_SHARE = (
    0.02  # A loss that calls for under this share of that is near 0 by accident.
)

_SPAN_STEPS = 10  # Steps. That of the running means, and the wait before a warning.
_GROWTH_IF_RATE_IS_IGNORED = (
    1000  # Steps that have grown so much for a unit of rate do not follow the rate.
)
_LEVELS_TO_A_DOUBLING = 4  # A lowered rate takes few values, since each may cost a compilation.
_MIN_RATE_TO_REVIEW = 1e-4  # Below this, no first step is worth a copy of the weights.


_Mean = Literal["ratio", "drop", "alignment", "loss"]


class BoundState(TypedDict, total=False):
    """What `UpdateBound` saves. Each key appears when its value is first known."""

    asked: float  # The last rate that the optimizer asked for.
    highest: float  # The peak of the schedule that is being scaled down.
    factor: float  # The last factor on the rate.
    bound: float  # The present limit on the update ratio.
    updates: int  # How many have been measured.
    last_step: int  # That of the last one.
    ratio: float  # The running mean of log(update ratio / rate).
    last_ratio: float  # The last update ratio / rate.
    ratio_when_lowered: float  # `ratio` when the rate was first lowered.
    drop: float  # The running mean of log(predicted decrease / rate).
    alignment: float  # The running mean of the cosine between one update and the next.
    size: float  # The size of the weights, now
    first_size: float  # and at the first update.
    loss: float  # The running mean of log(loss).
    highest_loss: float
    loss_has_no_floor: bool
    overpromises: bool  # Whether the predicted decrease limits the rate.
    reviewed: bool  # Whether the first step has been looked at.
    is_ignored: bool  # Whether the optimizer's steps do not follow its rate.
    announcements: int  # How many warnings have been given,
    steps_of_news: int  # and for how many steps the next has been due.


class UpdateBound:
    """
    Works on a dict that is checkpointed. With a `limit`, it keeps the update ratio to that from
    the start. Without one, it leaves a run alone until its steps are very long.
    """

    def __init__(self, state: BoundState, limit: Optional[float], optimizer: str) -> None:
        self._state, self._limit, self._optimizer = state, limit, optimizer

    def factor(self, gradients: Gradients, rate: float) -> float:
        """
        Returns the factor on the learning rate for this step, given the `rate` that is asked for.
        """
        state, update = self._state, gradients.last_update
        self._note_loss(gradients.loss, gradients.step)
        if update is not None and self._note_update(update) and self._was_in_charge(update):
            self._announce(update)
            if self._limit is None and self._full_ratio() > _LONG_RATIO:
                change = _RISE if gradients.slope_along_weights() < 0 else -_FALL
                state["bound"] = state.get("bound", _LONG_RATIO) * math.exp(change)
        if not rate:
            return 1.0
        if state.get("factor", 1) == 1:
            state["highest"] = rate
            state["overpromises"] = False
        elif rate < NEW_SCHEDULE * state["asked"]:
            is_as_advised = NEW_SCHEDULE * rate < state["highest"] * state["factor"]
            state["highest"] = rate
            state["overpromises"] = state.get("overpromises", False) and (not is_as_advised)
        state["asked"] = rate
        state["highest"] = max(rate, state["highest"])
        if "ratio" in state:
            return self._decide(gradients.step)
        is_worth_a_review = rate > (0 if self._limit else _MIN_RATE_TO_REVIEW)
        if is_worth_a_review and gradients.norm() > 0 and not state.get("reviewed"):
            state["reviewed"] = True
            gradients.review_update(self._review)
        return 1.0

    def _review(self, update: Update) -> float:
        """Returns the share to keep of the first step, which comes before anything is measured."""
        if not (self._note_update(update) and update.learning_rate):
            return 1.0
        return self._decide(update.step) * self._state["asked"] / update.learning_rate

    def _decide(self, step: int) -> float:
        """
        Works out the factor from the measured updates.

        The limit is on the highest rate so far, so that a schedule keeps its decay.
        """
        state = self._state
        if self._limit is not None:
            allowed = self._limit / max(math.exp(state["ratio"]), state["last_ratio"])
        else:
            allowed = (
                math.inf
                if self._is_ignored()
                else min(self._by_ratio(), self._by_predicted_decrease())
            )
        factor = 1.0
        if allowed < state["highest"]:
            level = math.floor(_LEVELS_TO_A_DOUBLING * math.log2(allowed))
            factor = 2 ** (level / _LEVELS_TO_A_DOUBLING) / state["highest"]
            if "ratio_when_lowered" not in state:
                state["ratio_when_lowered"] = state["ratio"]
                logger.info("Step %d: 'auto' begins to lower %s's rate.", step, self._optimizer)
        state["factor"] = factor
        return factor

    def _by_ratio(self) -> float:
        state, full = self._state, self._full_ratio()
        # A run that is just over the line is never slowed by much, and one under it not at all.
        least = max(_SHORT_RATIO, _LONG_RATIO * min(1.0, _LONG_RATIO / full))
        state["bound"] = max(
            least, min(state.setdefault("bound", _LONG_RATIO), max(full, _LONG_RATIO))
        )
        return state["highest"] * (state["bound"] / full)

    def _full_ratio(self) -> float:
        """Returns the update ratio at the highest rate, against the weights' first size."""
        state = self._state
        growth = max(1.0, state["size"] / state["first_size"])
        return state["highest"] * math.exp(state["ratio"]) * growth

    def _by_predicted_decrease(self) -> float:
        state = self._state
        if state.get("loss_has_no_floor") or not {"loss", "drop"} <= state.keys():
            return math.inf
        harmless = _HARMLESS_RATIO / math.exp(state["ratio"])
        # Steps without momentum undo much of each other, and so count for about half.
        drop = state["drop"] - math.log(2 - state.get("alignment", 1.0))
        allowed = max(harmless, math.exp(min(state["loss"] - drop, 700)))
        by_highest_loss = state["highest_loss"] / math.exp(drop)
        is_too_much = (
            _MIN_BELIEVABLE_SHARE * harmless
            < by_highest_loss
            < state["asked"] / _EXCESSIVE_DECREASE
        )
        goes_on = state.get("overpromises", False) and allowed < state["highest"]
        state["overpromises"] = is_too_much or goes_on
        return allowed if state["overpromises"] else math.inf

    def _was_in_charge(self, update: Update) -> bool:
        """
        Returns whether a step had our rate, and was not lowered further by a ceiling or a
        roll-back.
        """
        own = self._state.get("asked", 0.0) * self._state.get("factor", 1.0)
        return (update.learning_rate or 0.0) > own * 2 ** (-1 / _LEVELS_TO_A_DOUBLING) > 0

    def _is_ignored(self) -> bool:
        state = self._state
        growth = state["ratio"] - state.get("ratio_when_lowered", math.inf)
        if growth > math.log(_GROWTH_IF_RATE_IS_IGNORED) and not state.get("is_ignored"):
            state["is_ignored"] = True
            logger.warning(
                "The steps of %s do not follow its learning rate, so 'auto' cannot lower the rate.",
                self._optimizer,
            )
        return state.get("is_ignored", False)

    def _announce(self, update: Update) -> None:
        """
        Warns once the rate has stayed lowered, and once more if it has then stayed given back.
        """
        state, is_lowered = self._state, self._state.get("factor", 1) < 1
        said = state.setdefault("announcements", 0)
        is_news = said < 2 and is_lowered == (said == 0) and not state.get("is_ignored")
        state["steps_of_news"] = state.get("steps_of_news", 0) + 1 if is_news else 0
        if state["steps_of_news"] < _SPAN_STEPS:
            return
        state["announcements"] = said + 1
        state["steps_of_news"] = 0
        start = f"Step {update.step}: 'auto' has"
        if is_lowered:
            logger.warning(
                f"{start} lowered {self._optimizer}'s learning rate of {state['asked']:.3g} to "
                f"{update.learning_rate:.3g}, because its steps were too long. It gives the rate "
                "back if the run calls for it. If it does not, ask for a rate near "
                f"{state['highest'] * state['factor']:.3g} next time. To leave the rate alone, "
                "set max_update to null."
            )
        else:
            logger.warning(
                f"{start} given {self._optimizer} its full learning rate back, which is now "
                f"{update.learning_rate:.3g}."
            )

    def _note_loss(self, loss: Optional[float], step: int) -> None:
        state = self._state
        if loss is not None and (loss < 0 or (loss == 0 and "loss" not in state)):
            state["loss_has_no_floor"] = True
        elif loss and (
            step <= _SPAN_STEPS or "loss" in state
        ):  # One that joins later lacks the scale.
            state["highest_loss"] = max(loss, state.get("highest_loss", 0.0))
            self._average("loss", math.log(loss), state.get("updates", 0) + 1)

    def _note_update(self, update: Update) -> bool:
        """Keeps its values for a unit of rate. Returns whether there was anything new."""
        state, rate = self._state, update.learning_rate
        if update.step == state.get("last_step") or not rate or not 0 < update.ratio < math.inf:
            return False
        state["last_step"] = update.step
        state["updates"] = state.get("updates", 0) + 1
        state["size"] = update.weight_size
        state["last_ratio"] = update.ratio / rate
        state.setdefault("first_size", update.weight_size)
        if update.alignment is not None:
            self._average("alignment", update.alignment, state["updates"] - 1)
        self._average("ratio", math.log(update.ratio / rate), state["updates"])
        if update.loss_drop and update.loss_drop < math.inf:
            self._average("drop", math.log(update.loss_drop / rate), state["updates"])
        return True

    def _average(self, key: _Mean, value: float, count: int) -> None:
        """Updates a running mean. Sizes go in as logarithms, whose mean one spike hardly moves."""
        weight = 1 / _SPAN_STEPS / (1 - (1 - 1 / _SPAN_STEPS) ** max(1, count))
        self._state[key] = (1 - weight) * self._state.get(key, value) + weight * value
