"""
Finds out whether a learning rate harms the run. This is how `auto` comes to lower one.

Each time that the rate reaches a new peak, it is on probation for 100 steps. A very long step in
that time is only a suspicion, since weights that start small take long steps rightly. The evidence
is a loss that then rises and stays up. docs/rate.md has the whole mechanism.
"""

import logging
import math
from statistics import mean, median
from typing import List, Optional

from allennlp_clip.diagnosis.observations import Diagnosis
from allennlp_clip.diagnosis.proofs import RATE, Cause
from allennlp_clip.results import SKIPPED_BY_CALLBACK, StepRecord, Update
from allennlp_clip.storage.schema import ProbationState, StepLength, Suspicion
from allennlp_clip.warn_once import WarnOnce

logger = logging.getLogger(__name__)

PROBATION_STEPS = 100
WINDOW = 10
"""The number of steps whose losses are averaged."""

LONG_RATIO = 0.2
"""A step is very long if its update ratio is over this."""
_LONG_DECREASE = 2.0
"""It is also very long if it predicts a decrease of this many times the run's highest loss."""
HARMLESS_RATIO = 0.001
"""A large model predicts much from any step. Up to this update ratio, that is no sign of harm."""

# If a step with this update ratio would predict the whole loss away, the loss is near 0 by
# accident, as a surrogate loss is, and says nothing of how long a step may be.
_TINY_RATIO = 2e-5

# A rise must be twice the loss's noise. These bounds on that are shares of the loss before it.
_LEAST_RISE, _MOST_FIRST_RISE = 0.05, 0.5
_RECOVERY = 0.2  # A rise is forgiven once the loss has fallen this share below where it was.


class Probation:
    """Follows the steps and the loss while a rate is new. All ranks see the same values."""

    def __init__(self, state: ProbationState) -> None:
        self.state = state
        self._warn_once = WarnOnce(logger)

    def look(self, record: StepRecord, loss: Optional[float]) -> Optional[Diagnosis]:
        """
        Takes in a step, with its loss if all ranks know that. Returns a diagnosis if the run is
        worse for its long steps.
        """
        state = self.state
        if record.is_on_probation and (record.rate_in_force or 0) > state.peak_rate:
            state.peak_rate = record.rate_in_force or 0
            state.until = record.step + PROBATION_STEPS
        if record.step > state.until:
            self._forget_steps()
            return None
        if loss is not None and record.result.reason != SKIPPED_BY_CALLBACK:
            state.losses.append([record.step, loss if math.isfinite(loss) else math.inf])
            del state.losses[:-WINDOW]
            if loss < 0:
                state.highest_loss = math.inf
        if state.suspicion is None and record.update is not None:
            self._measure(record.update)
        elif state.suspicion is not None and not self._is_long(state.suspicion.length):
            state.suspicion = None  # A negative loss has shown that the loss gives no scale.
        suspicion = state.suspicion
        if suspicion is None:
            return None
        if record.update is not None:
            suspicion.reach += record.update.loss_drop or 0.0
        if len(state.losses) >= WINDOW // 2:  # A gain may be made and lost within one window.
            suspicion.lowest = min(suspicion.lowest, self._mean_loss())
        if record.step < suspicion.length.step + WINDOW:
            return None
        if not state.losses or suspicion.start is None:
            self._warn_of_missing_loss(record)
            return None
        return self._weigh(suspicion, suspicion.start)

    def _finite_losses(self) -> List[float]:
        return [loss for _, loss in self.state.losses if loss < math.inf]

    def _latest_loss(self) -> float:
        """Returns the median of the later half of the window."""
        return median(loss for _, loss in self.state.losses[-WINDOW // 2 :])

    def _mean_loss(self) -> float:
        """Returns the window's mean, which is infinite only if most of the latest losses are."""
        return mean(self._finite_losses()) if self._latest_loss() < math.inf else math.inf

    def _forget_steps(self) -> None:
        """Drops any suspicion, and the losses that it rests on."""
        self.state.suspicion, self.state.losses = None, []

    def start_again(self) -> None:
        """Puts the next rate on probation afresh, after the run has gone back."""
        self._forget_steps()
        self.state.peak_rate = 0.0

    def give_up(self) -> None:
        """Ends all probation, because the loss or the steps have proved to be no evidence."""
        self._forget_steps()
        self.state.peak_rate, self.state.until = math.inf, 0

    def _measure(self, update: Update) -> None:
        """Notes the run's first step, and any step that is very long."""
        state = self.state
        if not update.learning_rate or not update.ratio > 0:
            return
        # On a GPU an update is known one step late, so the last loss may be from after it.
        before = [loss for step, loss in state.losses if step <= update.step and loss < math.inf]
        length = StepLength(
            step=update.step,
            rate=update.learning_rate,
            ratio=update.ratio,
            decrease=update.loss_drop or 0.0,
            weight_size=update.weight_size,
            loss=before[-1] if before else 0.0,
        )
        if state.first_step is None or update.step < state.first_step.step + WINDOW:
            state.highest_loss = max([state.highest_loss, *before])
        if state.first_step is None and update.ratio < math.inf:
            state.first_step = length
            is_near_zero = state.highest_loss * length.ratio <= _TINY_RATIO * length.decrease
            if is_near_zero or update.step > PROBATION_STEPS:  # Or the run's start was not seen.
                state.highest_loss = math.inf
        if self._is_long(length):
            start = mean(before) if before else None
            state.suspicion = Suspicion(length, start, before)

    def _is_long(self, length: StepLength) -> bool:
        too_much = _LONG_DECREASE * max(self.state.highest_loss, length.loss)
        predicts_too_much = length.decrease > too_much and length.ratio > HARMLESS_RATIO
        return length.ratio > LONG_RATIO or predicts_too_much

    def _weigh(self, suspicion: Suspicion, start: float) -> Optional[Diagnosis]:
        """Returns a diagnosis if the loss has risen beyond its noise, and has not recovered."""
        level = self._mean_loss()
        now = self._latest_loss()
        margin = _margin(suspicion, start, self._finite_losses())
        best = min(start, suspicion.lowest)
        halfway = (start + best) / 2  # Above this, half of any gain has been lost.
        is_noise = level <= best + margin or suspicion.reach <= margin
        if is_noise or level <= halfway or now < halfway - _RECOVERY * abs(start):
            return None
        outcome = f"now averages {level:.3g}" if level < math.inf else "is no longer finite"
        gain = f", fell to {best:.3g}" if best < start - margin else ""
        return Diagnosis(
            "diverged",
            f"The loss, which was {start:.3g}{gain}, {outcome}.",
            max(suspicion.length.step + 1, int(self.state.losses[0][0])) - 1,
            Cause(RATE, "Its steps are very long."),
            limit=max(suspicion.losses_before) + (level - best) / 2,
            level=level,
        )

    def _warn_of_missing_loss(self, record: StepRecord) -> None:
        self._warn_once(
            "loss",
            f"Step {record.step}: the steps are very long, so the learning rate may be too high. "
            "'auto' lowers it only if the loss rises, and it has no loss that all ranks know. Call "
            "observe(loss) on what attach() returned, or set max_update to a number.",
        )


def _margin(suspicion: Suspicion, start: float, losses: List[float]) -> float:
    """Updates the estimate of the loss's noise, and returns the least rise that is beyond it."""
    changes = [abs(later - earlier) for earlier, later in zip(losses, losses[1:])]
    noise = median(changes) if changes else 0.0  # About one standard deviation.
    if suspicion.noise is None:
        # So soon after the long step, this noise may be the steps' doing, and the more so the
        # longer they have been.
        long_enough = WINDOW * _LONG_DECREASE * abs(start)
        share = long_enough / suspicion.reach if suspicion.reach > long_enough else 1.0
        suspicion.noise = noise
        most = share * _MOST_FIRST_RISE * abs(start)
    else:
        suspicion.noise, most = suspicion.noise + (noise - suspicion.noise) / WINDOW, math.inf
    spread = suspicion.noise * math.sqrt(1 + 1 / len(suspicion.losses_before))
    return max(min(2 * spread, most), _LEAST_RISE * abs(start))
