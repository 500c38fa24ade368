"""
The ceiling that a run's learning rate gets when the run goes back, under `auto` or `'rollback'`.

It acts as `max_learning_rate` does. Where the steps were very long, it starts at a rate whose steps
are not, and is then adjusted for 100 steps. After that it stays.
"""

import logging
import math
from statistics import median
from typing import Optional

from allennlp_clip.callbacks.guard.probation import HARMLESS_RATIO, LONG_RATIO, PROBATION_STEPS
from allennlp_clip.diagnosis.thresholds import RATE_CHANGE_FACTOR
from allennlp_clip.results import StepRecord
from allennlp_clip.storage.schema import Adjustment, CeilingState, ProbationState

logger = logging.getLogger(__name__)

_CUT = 5.0  # A rate that is at fault is divided by at least this.

_STEPS_TO_ADJUST = 5
_SHORT_RATIO = 0.07  # An update ratio up to this is never a reason to halve the rate.
_SHORT_DECREASE = 0.5  # The predicted decrease is kept under this share of the highest loss.
_NO_EFFECT = 1000  # Steps that have grown so much for a unit of rate do not follow the rate.


class Ceiling:
    """Sets the ceiling on one optimizer's rate, adjusts it, and lifts it."""

    def __init__(self, state: CeilingState) -> None:
        self.state = state
        self.asked = self._highest = self._in_force = 0.0

    def before_step(self, record: StepRecord) -> None:
        """Applies the ceiling, unless the rate has come back down to one that was healthy."""
        state = self.state
        asked = record.learning_rate or 0.0
        has_dropped = asked * RATE_CHANGE_FACTOR < state.last_asked
        healthy = state.healthy_rate
        if has_dropped and healthy / RATE_CHANGE_FACTOR < asked < healthy * RATE_CHANGE_FACTOR:
            self.lift()
        state.last_asked = asked
        self.asked = asked
        self._highest = max(record.highest_rate, asked)
        record.rate_ceiling = min(record.rate_ceiling, state.rate)
        record.needs_slope = state.adjustment is not None

    def after_step(self, record: StepRecord) -> None:
        """Notes the rate in force, and adjusts a ceiling that is new."""
        self._in_force = record.rate_in_force or self._in_force
        adjustment = self.state.adjustment
        if adjustment is not None and record.step > adjustment.until:
            self.state.adjustment = None
        elif adjustment is not None:
            self._adjust(adjustment, record)

    def lower(
        self, step: int, name: str, healthy_rate: float, is_at_fault: bool, seen: ProbationState
    ) -> None:
        """
        Lowers a rate that has risen since it was `healthy_rate`, or that is otherwise at fault.
        `name` is the optimizer's, and `seen` says whether its steps were very long.
        """
        has_risen = self._in_force > RATE_CHANGE_FACTOR * healthy_rate > 0
        if has_risen:
            rate = healthy_rate
        elif seen.suspicion is not None:
            rate = seen.peak_rate / _CUT
        else:
            rate = self._in_force / _CUT if is_at_fault else math.inf
        rate = min(rate, _rate_of_short_steps(seen))
        if not self.asked or rate >= self._in_force:
            return
        state, to_peak = self.state, self._highest / self.asked  # The schedule keeps its decay.
        state.rate = rate * to_peak
        state.healthy_rate = healthy_rate if has_risen else 0.0
        state.adjustment = _new_adjustment(step, max(rate, self._in_force / _CUT) * to_peak, seen)
        state.is_for_long_steps |= seen.suspicion is not None
        self._in_force = rate
        more = " from here on."
        if state.adjustment is not None:
            more = (
                f", and may be adjusted in the next {PROBATION_STEPS} steps. To leave the rate "
                "alone, set max_update to null."
            )
        change = f"learning rate of {self.asked:.3g} is lowered to {rate:.3g}"
        logger.warning(f"Step {step}: {name}'s {change}{more}")

    def lift(self) -> None:
        """Gives the whole rate back."""
        self.put_back(math.inf, 0.0)

    def put_back(self, rate: float, healthy_rate: float) -> None:
        """Returns to an earlier ceiling."""
        self.state.rate = rate
        self.state.healthy_rate = healthy_rate
        self.state.adjustment = None
        self.state.is_for_long_steps &= rate < math.inf

    def _adjust(self, adjustment: Adjustment, record: StepRecord) -> None:
        """
        Halves or doubles the ceiling after every few steps.

        If the loss would fall were all weights larger, they still have far to go, and long steps
        are right. If it would not, the noise of long steps has inflated them.
        """
        update = record.update
        slope = record.slope_along_weights
        loss = record.result.loss
        if update is None or not update.learning_rate or slope is None or loss is None:
            return
        to_ceiling = self.state.rate / update.learning_rate
        first = adjustment.first_step
        if update.ratio / update.learning_rate > _NO_EFFECT * first.ratio / first.rate:
            assert record.meter is not None
            record.meter.rate.cannot_scale("takes steps that do not follow its learning rate")
            self.lift()
            return
        growth = max(1.0, update.weight_size / first.weight_size)
        adjustment.ratios.append(update.ratio * growth * to_ceiling)
        adjustment.decreases.append((update.loss_drop or 0.0) * to_ceiling)
        adjustment.slopes.append(slope)
        if len(adjustment.slopes) < _STEPS_TO_ADJUST:
            return
        ratio = median(adjustment.ratios)
        decrease = median(adjustment.decreases)
        has_far_to_go = sum(slope >= 0 for slope in adjustment.slopes) <= 1
        adjustment.ratios = []
        adjustment.decreases = []
        adjustment.slopes = []
        predicts_too_much = decrease > adjustment.most_decrease and ratio > HARMLESS_RATIO
        if predicts_too_much or (ratio > _SHORT_RATIO and not has_far_to_go):
            self.state.rate /= 2
        elif has_far_to_go and 2 * decrease < adjustment.most_decrease and loss < adjustment.start:
            self.state.rate = min(2 * self.state.rate, adjustment.highest_rate)


def _rate_of_short_steps(seen: ProbationState) -> float:
    """Returns the highest rate at which the first step is not long, if any later one was."""
    first = seen.first_step
    if seen.suspicion is None or first is None:
        return math.inf
    excess = max(first.ratio / LONG_RATIO, first.decrease / (_SHORT_DECREASE * seen.highest_loss))
    return first.rate / min(excess, first.ratio / HARMLESS_RATIO)


def _new_adjustment(step: int, highest_rate: float, seen: ProbationState) -> Optional[Adjustment]:
    if seen.suspicion is None or seen.suspicion.start is None or seen.first_step is None:
        return None
    return Adjustment(
        until=step + PROBATION_STEPS,
        highest_rate=highest_rate,
        start=seen.suspicion.start,
        most_decrease=_SHORT_DECREASE * seen.highest_loss,
        first_step=seen.first_step,
    )
