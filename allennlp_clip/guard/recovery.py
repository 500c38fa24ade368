"""
A roll-back, as an experiment that can be taken back. Its phases are those of `Phase`:

    watching --an alarm--> testing --the old weights do better--> retrying --progress--> watching
                              ^  `--they do no better--> waiting --the run learns--> watching
                              `------the loss stays high----'
"""

import logging
import math
from enum import Enum
from statistics import median
from typing import Any, List, Optional

from allennlp_clip.gradients.optim import optimizers
from allennlp_clip.gradients.ranks.peers import Ranks
from allennlp_clip.guard.snapshots import Member, Snapshots
from allennlp_clip.health.evidence import NEW_RATE
from allennlp_clip.health.judge import Alarm, Judge
from allennlp_clip.record import StepRecord
from allennlp_clip.results import Rollback
from allennlp_clip.saving.schema import RecoveryState

logger = logging.getLogger(__name__)

MOST_ROLLBACKS = 4
"""In a row, with no progress between them."""

_PATIENCE = 100  # Steps: of progress past the trouble, and of bad data that may yet pass.
_TEST_STEPS, _STEPS_BETWEEN_TESTS = 3, 20
_CUT = 5.0  # What a rate is divided by that has not risen, and yet is at fault.


class Phase(str, Enum):
    WATCHING = "watching"
    TESTING = "testing"
    """The old weights are in place, and a few steps are sat out, to see their loss."""
    RETRYING = "retrying"
    """The run has gone back, and has not yet got past the trouble."""
    WAITING = "waiting"
    """The test was taken back. The task has moved, or else bad data may yet pass."""


class Recovery:
    def __init__(self, state: RecoveryState, judge: Judge) -> None:
        self.state, self._judge = state, judge
        if state.phase == Phase.TESTING:  # The checkpoint has the old weights, so they stay.
            self._enter(Phase.RETRYING, state.until)
        self._member: Optional[Member] = None
        self._alarm: Optional[Alarm] = None
        self._losses: List[float] = []
        """Those of the test."""
        self._tested_at = 0
        """0 where it is the guard of another of the model's optimizers that tests."""
        self._highest = self._asked = self._in_force = 0.0
        self._was_waiting = self._has_stale_gradients = self._has_explained = False

    def __getstate__(self) -> Any:
        return {**vars(self), "_member": None}

    def watch(self, member: Member) -> None:
        self._member, member.recovery = member, self

    def let_go(self) -> None:
        if self._member is not None:
            if self._alarm is not None and self.state.phase == Phase.TESTING:
                self._take_back(self._tested_at)  # The run must not end on the old weights.
            self._member.leave()
        self._member = None

    def before_step(self, record: StepRecord, ranks: Ranks, highest: float) -> None:
        """`highest` is the rate that a ceiling would scale down, if there is one."""
        assert self._member is not None
        self._member.keep_snapshots(ranks)
        state, asked = self.state, record.learning_rate or 0.0
        if asked < state.last_asked / NEW_RATE**3 and asked < NEW_RATE * state.lowered_to:
            state.ceiling, state.lowered_to = math.inf, 0.0  # The rate has come down by itself.
        state.last_asked, self._asked, self._highest = asked, asked, max(highest, asked)

    def sits_out(self, loss: Optional[float]) -> bool:
        is_stale, self._has_stale_gradients = self._has_stale_gradients, False
        if self.state.phase != Phase.TESTING or self._alarm is None or is_stale:
            return is_stale or self.state.phase == Phase.TESTING
        is_finite = loss is None or math.isfinite(loss)
        if is_finite and self._alarm.limit == math.inf:
            self._end_test(Phase.RETRYING, self.state.until)  # The batches are sound again.
            return False
        self._losses += [loss] if is_finite and loss is not None else []
        return True

    def wants(self, alarm: Alarm, step: int) -> bool:
        """Whether to go back. Where the alarm shows that the task has moved, it acts on that."""
        state = self.state
        if alarm.is_sure and alarm.blames_the_steps and state.phase != Phase.WAITING:
            return True
        if alarm.code != "diverged":
            return alarm.code == "nonfinite" or (alarm.is_sure and self._is_due(step))
        if state.phase == Phase.WAITING:
            return self._is_due(step)
        is_ruled_out = state.phase == Phase.RETRYING and (state.was_the_data or state.lowered_to)
        if is_ruled_out and not alarm.blames_the_steps:
            self._accept(step, alarm.level)
            return False
        is_known = alarm.level <= state.highest_normal
        return alarm.blames_the_steps or (not is_known and (alarm.is_abrupt or alarm.is_sure))

    def can_go_before(self, step: int) -> bool:
        return self._snapshots.healthy.step < step

    def go_back(self, record: StepRecord, alarm: Alarm) -> Optional[Rollback]:
        """Returns the roll-back, unless a test must first show that it is one."""
        state, needs_a_test = self.state, alarm.limit < math.inf
        self._alarm, self._losses = alarm, []
        self._in_force = record.rate_in_force or self._in_force
        self._was_waiting = state.phase == Phase.WAITING
        self._snapshots.go_back(keeps_the_present=needs_a_test)
        until = state.until if self._was_waiting else record.step + _PATIENCE
        for each in self._together():
            each._enter(Phase.TESTING, until)
            each._tested_at = record.step if each is self else 0
        self._note_new_weights()
        return None if needs_a_test else self._keep(record.step, alarm)

    def after_step(self, record: StepRecord) -> Optional[Rollback]:
        """For a step that raised no alarm, or was sat out."""
        state, step, alarm = self.state, record.step, self._alarm
        self._in_force = record.rate_in_force or self._in_force
        if state.phase == Phase.TESTING and alarm is not None:
            if len(self._losses) == _TEST_STEPS and median(self._losses) <= alarm.limit:
                rollback = self._keep(step, alarm)
                self._end_test(Phase.RETRYING, state.until)
                return rollback
            if len(self._losses) == _TEST_STEPS or (step > state.until and alarm.limit < math.inf):
                self._take_back(step)
            elif step > state.until:  # No batch has been finite, which the limit on skips will say.
                self._end_test(Phase.RETRYING, step + _PATIENCE)
        elif state.phase == Phase.WAITING:
            if step > state.until or (self._tested_at and self._judge.alarm is None):
                self._accept(step, state.highest_normal)
        elif state.phase == Phase.RETRYING and self._judge.state.healthy_step > state.until:
            self._enter(Phase.WATCHING, 0)
            state.attempts, state.was_the_data = 0, False
        return None

    def advance(self, step: int, healthy_step: int, is_calm: bool) -> None:
        member = self._member
        is_settled = self.state.phase in (Phase.WATCHING, Phase.RETRYING)
        if member is not None and member.snapshots is not None and is_settled:
            member.snapshots.advance(member, step, healthy_step, is_calm)

    def _keep(self, step: int, alarm: Alarm) -> Rollback:
        """The run was broken, and the old weights stay."""
        to_step, state = self._snapshots.healthy.step, self.state
        self._snapshots.forget_the_present()
        logger.warning(
            "Step %d: The run has %s since step %d. %s It goes back to its state of step %d.",
            *(step, "been dead" if alarm.code == "dead" else "diverged"),
            *(alarm.since, alarm.evidence, to_step),
        )
        is_at_once = alarm.since <= self._judge.state.window
        is_the_rate = alarm.blames_the_steps or state.attempts > 0 or is_at_once
        attempts = state.attempts + 1
        for each in self._together():
            each.state.attempts, each.state.was_the_data = attempts, self._was_waiting
            each.state.until = step + (step - to_step if alarm.limit < math.inf else 0) + _PATIENCE
            if not self._was_waiting:
                each._lower_rate(step, each._judge.rate_at(to_step), is_the_rate)
            each._judge.go_back_to(to_step)
        return Rollback(to_step, step - to_step, alarm.evidence)

    def _take_back(self, step: int) -> None:
        """The old weights did no better, so it was not the run that broke."""
        assert self._alarm is not None
        self._snapshots.return_to_the_present()
        self.state.highest_normal = max(self.state.highest_normal, self._alarm.level)
        self._tested_at = step
        self._note_new_weights()
        self._end_test(Phase.WAITING, self.state.until)
        self._explain(step, "the weights from before do no better on these batches")

    def _accept(self, step: int, level: float) -> None:
        """The task has moved. Any rate that was lowered for this is given back."""
        state, given_back = self.state, ""
        is_retrying = state.phase == Phase.RETRYING and not state.was_the_data
        for each in self._together():
            if is_retrying and each.state.lowered_to:
                each.state.ceiling, each.state.lowered_to = math.inf, 0.0
                given_back += f" {each._optimizer}'s rate of {each._asked:.3g} is given back."
            each.state.attempts, each.state.was_the_data = 0, False
            each._enter(Phase.WATCHING, 0)
            each._judge.start_again()
        state.highest_normal = max(state.highest_normal, level)
        self._snapshots.start_again(step)
        self._has_explained = self._has_explained and not given_back
        self._explain(step, "it has done so again after a roll-back", given_back)

    def _explain(self, step: int, finding: str, more: str = "") -> None:
        if not self._has_explained:
            self._has_explained = True
            logger.warning(
                f"Step {step}: the {self._judge.name} has risen, but {finding}. So it is the data "
                f"or the task that has changed, and training goes on from here.{more}"
            )

    def _lower_rate(self, step: int, healthy: float, is_at_fault: bool) -> None:
        has_risen = self._in_force > NEW_RATE * healthy > 0
        if not (self._asked and self._in_force and (has_risen or is_at_fault)):
            return
        rate = self._in_force = healthy if has_risen else self._in_force / _CUT
        self.state.lowered_to = rate
        self.state.ceiling = rate * self._highest / self._asked  # The schedule keeps its decay.
        logger.warning(
            f"Step {step}: {self._optimizer}'s learning rate of {self._asked:.3g} is lowered to "
            f"{rate:.3g} from here on."
        )

    def _is_due(self, step: int) -> bool:
        is_ours = self.state.phase != Phase.WAITING or self._tested_at > 0
        return is_ours and step >= self._tested_at + _STEPS_BETWEEN_TESTS

    def _end_test(self, phase: Phase, until: int) -> None:
        self._alarm = None
        for each in self._together():
            each._enter(phase, until)

    def _enter(self, phase: Phase, until: int) -> None:
        self.state.phase, self.state.until = phase.value, until

    def _note_new_weights(self) -> None:
        """The model's other optimizers may already have gradients of the weights that have gone."""
        for each in self._together():
            assert each._member is not None
            each._member.clipper.bookkeeping.skips.nonfinite_in_a_row = 0
            owned = optimizers.owned(each._member.trained.optimizers.given)
            each._has_stale_gradients = each is not self and any(p.grad is not None for p in owned)

    def _together(self) -> List["Recovery"]:
        """Those of all the model's optimizers, which go back as one."""
        assert self._member is not None
        return [each.recovery for each in self._member.with_others()]

    @property
    def _snapshots(self) -> Snapshots:
        assert self._member is not None and self._member.snapshots is not None
        return self._member.snapshots

    @property
    def _optimizer(self) -> str:
        return self._member.trained.optimizers.name if self._member else "The optimizer"
