"""
Rolls a run back, and undoes that if it turns out that the run was not broken.

A roll-back takes effect at once: the old weights are restored, and the rate is lowered. The next
few steps are its trial. They train as usual, and their loss decides which phase follows:

    watching --a setback--> trial --the loss is low again--> retrying --progress--> watching
                             ^  `--it is not: undo--> waiting --the run learns--> watching
                             `------the loss stays high--'
"""

import logging
import math
from enum import Enum
from statistics import median
from typing import Any, List, Optional

from allennlp_clip.callbacks.guard.ceiling import Ceiling
from allennlp_clip.callbacks.guard.probation import Probation
from allennlp_clip.callbacks.guard.snapshots import Member, Snapshots
from allennlp_clip.callbacks.guard.watch import Watch
from allennlp_clip.diagnosis.observations import Diagnosis
from allennlp_clip.gradients.optim import optimizers
from allennlp_clip.gradients.ranks.peers import Ranks
from allennlp_clip.results import SKIPPED_BY_CALLBACK, Rollback, StepRecord
from allennlp_clip.storage.schema import RecoveryState, Trial

logger = logging.getLogger(__name__)

MAX_ROLLBACKS = 4
"""The most roll-backs in a row, with no progress between them."""

_PATIENCE = 100  # Steps: of progress past the trouble, and of bad data that may yet pass.
_TRIAL_STEPS, _STEPS_BETWEEN_TRIALS = 3, 20
_NO_BETTER = "the weights from before do no better on these batches"


class Phase(str, Enum):
    """
    Where a run stands with its roll-backs. The module's docstring shows how they follow each other.
    """

    WATCHING = "watching"
    RETRYING = "retrying"
    """The run has gone back, and has not yet got past the trouble."""
    WAITING = "waiting"
    """The roll-back was undone. The task has changed, or else bad data may yet pass."""


class Recovery:
    """Decides when to roll back and when to undo it, and has the rate lowered."""

    def __init__(
        self, state: RecoveryState, watch: Watch, ceiling: Ceiling, probation: Probation
    ) -> None:
        self.state = state
        self._watch = watch
        self._ceiling = ceiling
        self._probation = probation
        self._member: Optional[Member] = None
        self._has_stale_gradients = self._has_explained = False

    def __getstate__(self) -> Any:
        return {**vars(self), "_member": None}

    def look_after(self, member: Member) -> None:
        """Starts to look after a pipeline's part of the model."""
        self._member, member.recovery = member, self

    def release(self) -> None:
        """Frees the snapshots, and forgets the model."""
        if self._member is not None:
            self._member.leave()
        self._member = None

    def keep_snapshots(self, ranks: Ranks) -> None:
        """Makes sure that there is a snapshot, as `'rollback'` needs before every step."""
        assert self._member is not None
        trial = self.state.trial
        self._member.keep_snapshots(ranks, trial.to_step if trial else None)

    def take_stale_gradients(self) -> bool:
        """
        Returns whether this step's gradients are of weights that another optimizer has rolled back.
        """
        is_stale, self._has_stale_gradients = self._has_stale_gradients, False
        return is_stale

    def wants(self, trouble: Diagnosis, step: int) -> bool:
        """
        Returns whether to go back. If the trouble shows that the task has moved, it acts on that.
        """
        state = self.state
        if trouble.has_failed and trouble.blames_the_rate and state.phase != Phase.WAITING:
            return True
        if trouble.is_nonfinite:
            return True
        if trouble.code == "dead" or state.phase == Phase.WAITING:
            return self._is_due(step)
        is_lowered = self._ceiling.state.rate < math.inf
        is_ruled_out = state.phase == Phase.RETRYING and (state.was_the_data or is_lowered)
        if is_ruled_out and not trouble.blames_the_rate:
            self._accept(step, trouble.level)
            return False
        is_known = trouble.level <= state.highest_normal
        return trouble.blames_the_rate or (
            not is_known and (trouble.is_sudden or trouble.has_failed)
        )

    def unfinished_trouble(self) -> Optional[Diagnosis]:
        """Returns what is left of a setback whose roll-back was undone, as after bad data."""
        if self.state.phase != Phase.WAITING or self._any_snapshots is None:
            return None
        return self._watch.setback_since(self._snapshots.healthy.step)

    @property
    def has_a_proved_snapshot(self) -> bool:
        """
        Whether later losses have shown the snapshot to be healthy. Just after a resume they have
        not.
        """
        return self._snapshots.healthy.step <= self._watch.state.healthy_step

    def can_go_before(self, trouble: Diagnosis) -> bool:
        """Returns whether the snapshot is from before the trouble."""
        return self._snapshots.healthy.step < trouble.since

    def go_back(self, record: StepRecord, trouble: Diagnosis) -> Rollback:
        """Restores the snapshot, lowers the rate if that is at fault, and starts the trial."""
        step, to_step = record.step, self._snapshots.healthy.step
        can_be_undone = trouble.limit < math.inf
        is_waiting = self.state.phase == Phase.WAITING
        self._snapshots.go_back(keeps_the_present=can_be_undone)
        message = (
            f"Step {step}: {trouble.announcement} It goes back to its state of step {to_step}."
        )
        if is_waiting and can_be_undone:  # It only tries whether bad data has passed.
            logger.info(message)
        else:
            logger.warning(message)
            record.alarm = message
        is_at_once = trouble.since <= self._watch.curve.window_size
        is_the_rate = trouble.blames_the_rate or self.state.attempts > 0 or is_at_once
        limit = max(trouble.limit, self._watch.highest_usual_at(to_step))
        for recovery in self._together():
            recovery.state.trial = Trial(
                to_step=to_step,
                from_step=step,
                limit=limit if recovery is self else None,
                blames_the_steps=trouble.blames_the_rate,
                losses=[],
                level=trouble.level,
                ceiling=recovery._ceiling.state.rate,
                healthy_rate=recovery._ceiling.state.healthy_rate,
            )
            if not is_waiting:
                recovery._lower_rate(step, to_step, is_the_rate)
        self._note_new_weights()
        return Rollback(to_step, step - to_step, trouble.explanation)

    def lower_in_place(self, record: StepRecord, trouble: Diagnosis, obstacle: str) -> None:
        """Lowers the rate of a run that cannot go back, for the reason that `obstacle` gives."""
        record.alarm = (
            f"Step {record.step}: {trouble.announcement} "
            f"It cannot go back, because {obstacle}. It goes on from the weights that it has, but "
            "would do better to start again at the lowered rate."
        )
        logger.warning(record.alarm)
        self.state.attempts += 1
        self._lower_rate(record.step, trouble.since, is_at_fault=True)

    def go_on_with_trial(self, record: StepRecord) -> Optional[Rollback]:
        """Keeps the roll-back if the loss is low again. Returns the move that undoes it, if any."""
        trial = self.state.trial
        step = record.step
        result = record.result
        assert trial is not None
        self._forget_skips()  # The batches that set it off may not have passed yet.
        steps_tried = step - trial.from_step
        if trial.limit is None:  # The guard of another of the model's optimizers decides.
            if steps_tried > _PATIENCE:
                self.state.trial = None
            return None
        is_finite = result.reason != SKIPPED_BY_CALLBACK and math.isfinite(result.loss or 0)
        if trial.limit == math.inf:
            if is_finite or steps_tried >= _PATIENCE:
                self._keep(step, trial)
            return None
        if is_finite and result.loss is not None:
            trial.losses.append(result.loss)
        if len(trial.losses) < _TRIAL_STEPS:
            return self._undo(step, trial) if steps_tried >= _PATIENCE else None
        # Steps that are too long spoil the old weights again, so one low loss is then enough.
        level = min(trial.losses) if trial.blames_the_steps else median(trial.losses)
        if level > trial.limit:
            return self._undo(step, trial)
        self._keep(step, trial)
        return None

    def after_step(self, record: StepRecord) -> None:
        """Ends a phase that is over. It is for a step that led to no roll-back."""
        state = self.state
        step = record.step
        watch = self._watch
        if state.phase == Phase.WAITING:
            has_just_looked = watch.curve.open_points == 0
            has_learnt = state.undone_at > 0 and has_just_looked and not self.unfinished_trouble()
            if step > state.until or has_learnt:
                self._accept(step, state.highest_normal)
        elif state.phase == Phase.RETRYING and watch.state.healthy_step > state.until:
            self._enter(Phase.WATCHING, 0)
            state.attempts, state.was_the_data = 0, False

    def advance(self, step: int, healthy_step: int, is_calm: bool) -> None:
        """Takes a new snapshot if one is due, unless a roll-back is still undecided."""
        member = self._member
        is_settled = self.state.phase != Phase.WAITING and self.state.trial is None
        if member is not None and member.snapshots is not None and is_settled:
            member.snapshots.advance(member, step, healthy_step, is_calm)

    def _keep(self, step: int, trial: Trial) -> None:
        """Lets the roll-back stand, because its trial has shown that the run was broken."""
        if self._any_snapshots is not None:
            self._any_snapshots.forget_the_present()
        was_waiting = self.state.phase == Phase.WAITING
        attempts = self.state.attempts + 1
        if was_waiting and trial.limit != math.inf:
            logger.warning(
                f"Step {step}: the bad data has passed, so the run goes on from its state of step "
                f"{trial.to_step}."
            )
        steps_to_make_up = 0 if trial.limit == math.inf else trial.from_step - trial.to_step
        for recovery in self._together():
            recovery.state.trial = None
            recovery.state.attempts, recovery.state.was_the_data = attempts, was_waiting
            recovery._enter(Phase.RETRYING, step + steps_to_make_up + _PATIENCE)
            recovery._watch.go_back_to(trial.to_step)

    def _undo(self, step: int, trial: Trial) -> Optional[Rollback]:
        """Returns to the state before the roll-back, because the old weights did no better."""
        state = self.state
        snapshots = self._any_snapshots  # A resume has lost the present.
        has_returned = snapshots is not None and snapshots.return_to_the_present()
        state.highest_normal = max(state.highest_normal, trial.level)
        self._has_explained &= state.phase == Phase.WAITING  # Each first roll-back was announced.
        until = state.until if state.phase == Phase.WAITING else trial.from_step + _PATIENCE
        for recovery in self._together():
            own, before = recovery.state, recovery.state.trial
            if before is not None:
                recovery._ceiling.put_back(before.ceiling, before.healthy_rate)
            recovery._probation.give_up()
            own.trial = None
            own.undone_at = step if recovery is self else 0
            recovery._enter(Phase.WAITING, until)
        if not has_returned:
            self._explain(step, _NO_BETTER)
            return None
        self._note_new_weights()
        self._explain(step, _NO_BETTER, " The roll-back is undone, with any change to the rate.")
        return Rollback(trial.from_step, trial.to_step - trial.from_step, f"Undone: {_NO_BETTER}.")

    def _accept(self, step: int, level: float) -> None:
        """
        Takes the higher loss as the task's new level, and gives back any rate that was lowered for
        it.
        """
        state, given_back = self.state, ""
        is_retrying = state.phase == Phase.RETRYING and not state.was_the_data
        for recovery in self._together():
            ceiling = recovery._ceiling
            if (
                is_retrying
                and ceiling.state.rate < math.inf
                and not ceiling.state.is_for_long_steps
            ):
                ceiling.lift()
                given_back += f" {recovery._optimizer}'s rate of {ceiling.asked:.3g} is given back."
            recovery.state.attempts, recovery.state.was_the_data = 0, False
            recovery._enter(Phase.WATCHING, 0)
            recovery._watch.start_again(step)
        state.highest_normal = max(state.highest_normal, level)
        if self._any_snapshots is not None:
            self._any_snapshots.start_again(step)
        self._has_explained = self._has_explained and not given_back
        self._explain(step, "it has done so again after a roll-back", given_back)

    def _explain(self, step: int, finding: str, more: str = "") -> None:
        if not self._has_explained:
            self._has_explained = True
            logger.warning(
                f"Step {step}: the {self._watch.curve.name} has risen, but {finding}. So it is the "
                f"data or the task that has changed, and training goes on.{more}"
            )

    def _lower_rate(self, step: int, to_step: int, is_at_fault: bool) -> None:
        healthy_rate = self._watch.rate_at(to_step)
        seen = self._probation.state
        self._ceiling.lower(step, self._optimizer, healthy_rate, is_at_fault, seen)
        self._probation.start_again()

    def _is_due(self, step: int) -> bool:
        is_ours = self.state.phase != Phase.WAITING or self.state.undone_at > 0
        return is_ours and step >= self.state.undone_at + _STEPS_BETWEEN_TRIALS

    def _enter(self, phase: Phase, until: int) -> None:
        self.state.phase, self.state.until = phase.value, until

    def _forget_skips(self) -> None:
        assert self._member is not None
        self._member.clipper.runner.skips.nonfinite_in_a_row = 0

    def _note_new_weights(self) -> None:
        """
        Marks as stale any gradients that the model's other optimizers have of the old weights.
        """
        for recovery in self._together():
            assert recovery._member is not None
            recovery._forget_skips()
            owned = optimizers.owned(recovery._member.trained.optimizers.given)
            recovery._has_stale_gradients = recovery is not self and any(
                p.grad is not None for p in owned
            )

    def _together(self) -> List["Recovery"]:
        """Returns the `Recovery` of each of the model's optimizers, which all go back as one."""
        assert self._member is not None
        return [member.recovery for member in self._member.with_others() if member.recovery]

    @property
    def _any_snapshots(self) -> Optional[Snapshots]:
        """Without `'rollback'`, there are some only while a rate is on probation."""
        return self._member.snapshots if self._member is not None else None

    @property
    def _snapshots(self) -> Snapshots:
        assert self._any_snapshots is not None
        return self._any_snapshots

    @property
    def _optimizer(self) -> str:
        return self._member.trained.optimizers.name if self._member else "The optimizer"
