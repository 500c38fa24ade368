"""Acts on a run that goes wrong, as `on_divergence` says: it warns, stops or rolls back."""

import copy
import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, Dict, NoReturn, Optional, Tuple

from allennlp_clip.callbacks.base import Callback
from allennlp_clip.callbacks.guard.ceiling import Ceiling
from allennlp_clip.callbacks.guard.checkpoints import GoodCheckpoints
from allennlp_clip.callbacks.guard.probation import Probation
from allennlp_clip.callbacks.guard.recovery import MAX_ROLLBACKS, Phase, Recovery
from allennlp_clip.callbacks.guard.snapshots import Member
from allennlp_clip.callbacks.guard.spare_copy import SpareCopy
from allennlp_clip.callbacks.guard.watch import JudgedMetric, Watch
from allennlp_clip.diagnosis.curve import WHAT_TO_LOOK_AT, Curve
from allennlp_clip.diagnosis.observations import Diagnosis
from allennlp_clip.diagnosis.proofs import RATE, Cause
from allennlp_clip.diagnosis.thresholds import NONFINITE_STEPS
from allennlp_clip.results import (
    NONFINITE_GRADIENT,
    SKIPPED_BY_CALLBACK,
    Rollback,
    StepRecord,
)
from allennlp_clip.storage import schema
from allennlp_clip.storage.log.files import PathName
from allennlp_clip.storage.schema import GuardState, WatchState
from allennlp_clip.warn_once import WarnOnce

if TYPE_CHECKING:
    from allennlp_clip.pipeline import Pipeline

logger = logging.getLogger(__name__)

_IDLE_STEPS_TO_STOP = 100  # Steps from the start that changed nothing.


class DivergenceError(RuntimeError):
    """Raised on every rank under `on_divergence: 'stop'`, or when rolling back does not help."""

    step: int = 0
    """The step at which the trouble began."""
    checkpoint: Optional[str] = None
    """The last one from before that, if the framework has written any."""


class Guard(Callback):
    """Judges each step from what all ranks know, so that they all act alike."""

    def __init__(self, pipeline: "Pipeline") -> None:
        self._pipeline, self._settings = pipeline, pipeline.clipper.run_settings
        self._action = self._settings.on_divergence
        self._can_act = self._action in ("stop", "rollback")
        self._spare: Optional[SpareCopy] = None
        self._begin_with(GuardState())

    def on_start(self, pipeline: "Pipeline") -> None:
        training = pipeline.require_training()
        if self._action == "rollback":
            member = Member(training, pipeline.clipper)
            member.join()
        else:
            member = Member(training.own_part(), pipeline.clipper)
            self._spare = SpareCopy(member, self._state.probation)
        self._recovery.look_after(member)

    def before_clipping(self, record: StepRecord) -> None:
        if self._action == "rollback":
            self._recovery.keep_snapshots(self._pipeline.ranks)
            record.skip_step |= self._recovery.take_stale_gradients()
        self._ceiling.before_step(record)
        record.highest_ordinary_loss = self._watch.highest_ordinary_loss

    def before_optimizer_step(self, record: StepRecord) -> None:
        ranks = self._pipeline.ranks
        if not record.is_on_probation:
            return
        if ranks.unlike_the_others(record.own_and_shared_norms):
            self._probation.give_up()  # Each would find its own long steps, and act alone.
        elif self._spare is not None and not ranks.has_unknown_peers:
            self._spare.before_step(record, ranks)

    def after_optimizer_step(self, record: StepRecord) -> None:
        record.metric = self.judged.take_metric(self._pipeline.ranks)
        self._ceiling.after_step(record)
        if self._state.recovery.trial is not None:
            self._probation.look(record, record.result.loss)
            self._log_move(record, self._recovery.go_on_with_trial(record))
        elif record.result.reason != SKIPPED_BY_CALLBACK:
            self._judge(record)

    def _judge(self, record: StepRecord) -> None:
        """Looks for trouble in a step that is no part of a roll-back's trial, and acts on it."""
        state = self._state
        has_probation = record.is_on_probation or state.probation.until > 0  # As under `auto`.
        trouble = None if self._action == "ignore" else self._look(record)
        harm = self._harm_of_long_steps(record, trouble) if has_probation else None
        if self._action == "rollback":
            self._recover(record, harm or trouble)
            self._advance_snapshots(record)
        elif harm is not None and state.recovery.attempts < MAX_ROLLBACKS:
            self._lower_the_rate(record, harm)
        else:
            self._recovery.after_step(record)
            if trouble is not None and trouble.has_failed:
                self._warn_or_stop(record, trouble)
        if has_probation and self._spare is not None and state.recovery.trial is None:
            self._spare.after_step(record, self._pipeline.ranks)

    def on_finish(self, error: Optional[BaseException]) -> None:
        self._recovery.release()
        self._spare = None

    def __getstate__(self) -> Dict[str, Any]:
        return {**vars(self), "_spare": None}

    def state_dict(self) -> Dict[str, Any]:
        return schema.to_dict(self._state)

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        self._recovery.release()
        self._begin_with(schema.from_dict(GuardState, copy.deepcopy(state_dict)))
        if self._pipeline.training is not None:
            self.on_start(self._pipeline)

    def _begin_with(self, state: GuardState) -> None:
        if state.watch.curve.metric != self._settings.divergence_metric:
            state.watch = WatchState(Curve(self._settings.divergence_metric))
        self._state = state
        self._watch = Watch(state.watch)
        self._ceiling = Ceiling(state.ceiling)
        self._probation = Probation(state.probation)
        self._recovery = Recovery(state.recovery, self._watch, self._ceiling, self._probation)
        self.checkpoints = GoodCheckpoints(state.checkpoints, always_spares=self._can_act)
        self._warn_once = WarnOnce(logger)
        self.judged = JudgedMetric(state, self._settings)

    def note_checkpoint(self, path: PathName, keep_a_copy: Optional[Callable[[], None]]) -> None:
        """Decides which checkpoint to spare, just before the framework writes another."""
        if self._action == "ignore":
            return
        clipper, checkpoints = self._pipeline.clipper, self.checkpoints
        step = clipper.completed_steps
        if self._state.has_had_a_value:
            checkpoints.judge_latest(self._watch.last_healthy_step())
        else:
            checkpoints.judge_latest(step - clipper.runner.skips.nonfinite_in_a_row - 1)
        is_finite = self._has_finite_weights_here()
        checkpoints.is_in_doubt |= not is_finite
        if keep_a_copy is not None and checkpoints.step_of(path) is not None:
            keep_a_copy()
        if is_finite:
            checkpoints.add(step, path)
        else:  # The last step was the fatal one.
            checkpoints.forget(path)

    def _has_finite_weights_here(self) -> bool:
        return self._pipeline.setup is None or self._pipeline.setup.has_finite_weights_here()

    def _has_finite_weights(self) -> bool:
        return all(self._pipeline.ranks.from_each(self._has_finite_weights_here()))

    def _look(self, record: StepRecord) -> Optional[Diagnosis]:
        """Returns the run's failure or setback, if the watch has found one on this step."""
        count, watch = record.nonfinite_in_a_row, self._watch
        found = watch.add(record, self.judged.value_of(record, self._pipeline.ranks))
        self.judged.warn_if_useless(watch.says_nothing)
        routine_skips = 1 if record.is_scaled else 0  # A scaler overflows now and then.
        self.checkpoints.is_in_doubt = count > routine_skips or not watch.state.is_calm
        if found is not None and found.idle:
            self._warn_of_idle_steps(record, found)
        if found is not None and not (found.has_failed or found.code == "setback"):
            found = self._recovery.unfinished_trouble()
            if not self.checkpoints.is_in_doubt:
                self._warn_once.topics.discard("trouble")  # It has passed, so the next is news.
        return self._judge_nonfinite_step(record, found) if count and self._can_act else found

    def _judge_nonfinite_step(
        self, record: StepRecord, found: Optional[Diagnosis]
    ) -> Optional[Diagnosis]:
        """Returns a failure if a weight is not finite, or the skips are about to end the run."""
        count = record.nonfinite_in_a_row
        is_overflow = record.is_scaled and record.result.reason == NONFINITE_GRADIENT
        if count == 1 and not is_overflow and not self._has_finite_weights():
            evidence = "A weight is no longer finite."
        elif count >= max(1, self._settings.max_consecutive_skips):
            evidence = f"The last {count} steps have not been finite."
        elif self._action == "stop" and found is not None and found.is_nonfinite:
            return None  # The weights are finite, so the run goes on if the bad batches pass.
        else:
            return found
        return Diagnosis("diverged", evidence, record.step - count + 1, is_nonfinite=True)

    def _harm_of_long_steps(
        self, record: StepRecord, trouble: Optional[Diagnosis]
    ) -> Optional[Diagnosis]:
        """Returns the evidence against a rate that is on probation. Any failure counts too."""
        if self._pipeline.ranks.has_unknown_peers:  # They could not all go back as one.
            self._probation.look(record, None)
            return None
        harm = self._probation.look(record, record.result.loss)
        if harm is None and trouble and trouble.has_failed and self._state.probation.suspicion:
            return trouble._replace(cause=Cause(RATE, "Its steps are very long."))
        return harm

    def _lower_the_rate(self, record: StepRecord, harm: Diagnosis) -> None:
        """Goes back to before the long steps, if there is a copy of that state."""
        obstacle = self._spare.obstacle() if self._spare else "the run has not been started"
        if obstacle is None:
            self._log_move(record, self._recovery.go_back(record, harm))
        else:
            self._recovery.lower_in_place(record, harm, obstacle)

    def _advance_snapshots(self, record: StepRecord) -> None:
        if record.nonfinite_in_a_row or record.result.rollback:
            return
        watch, has_had_a_value = self._state.watch, self._state.has_had_a_value
        healthy = watch.healthy_step if has_had_a_value else record.step - NONFINITE_STEPS
        self._recovery.advance(record.step, healthy, watch.is_calm)

    def _recover(self, record: StepRecord, trouble: Optional[Diagnosis]) -> None:
        """Carries out `'rollback'`. If the run cannot go back, it warns or stops the run."""
        recovery = self._recovery
        if trouble is None or not recovery.wants(trouble, record.step):
            recovery.after_step(record)
            return
        if recovery.state.attempts >= MAX_ROLLBACKS:
            obstacle = f" {MAX_ROLLBACKS} roll-backs have not helped."
        elif recovery.can_go_before(trouble):
            self._log_move(record, recovery.go_back(record, trouble))
            if not self._has_finite_weights():
                self._stop_for_lack_of_a_snapshot(record, trouble)
            return
        elif recovery.has_a_proved_snapshot:
            obstacle = " Its snapshots are all from after that."
        else:
            self._stop_for_lack_of_a_snapshot(record, trouble)
        if trouble.has_failed and recovery.state.phase != Phase.WAITING:
            self._warn_or_stop(record, trouble, obstacle)
        recovery.after_step(record)

    def _log_move(self, record: StepRecord, rollback: Optional[Rollback]) -> None:
        """Puts a roll-back in the step's result, and forgets the checkpoints that it outdates."""
        if rollback is not None:
            record.result = replace(record.result, rollback=rollback)
            self.checkpoints.forget_since(rollback.to_step + 1)

    def _stop_for_lack_of_a_snapshot(self, record: StepRecord, trouble: Diagnosis) -> NoReturn:
        self._stop(
            record,
            trouble.since,
            f"{trouble.announcement} It was resumed in "
            "that trouble, so it has no healthy state to go back to. Resume from an earlier "
            "checkpoint, or set on_divergence to 'warn' to train on from this one.",
        )

    def _warn_or_stop(self, record: StepRecord, trouble: Diagnosis, obstacle: str = "") -> None:
        """Stops the run if the block allows that and it is not recovering, and otherwise warns."""
        message = trouble.announcement + obstacle
        if self._can_act and not trouble.is_recovering:
            self._stop(record, trouble.since, message)
        offer = "" if self._can_act else ", or set on_divergence to 'rollback' in the block"
        self._raise_alarm(
            record,
            "trouble",
            f"{message}{self._last_good(trouble.since)[1]} Run clip-report on "
            f"its folder for the cause and a way back{offer}.",
        )

    def _warn_of_idle_steps(self, record: StepRecord, found: Diagnosis) -> None:
        """Warns of weights that cannot change. Under `'stop'`, it stops a run that never moved."""
        curve = self._watch.curve
        assert curve.idle is not None
        message = f"The run is not learning. {found.evidence} {WHAT_TO_LOOK_AT[curve.idle.fault]}"
        is_hopeless = not curve.has_moved and curve.idle.steps >= _IDLE_STEPS_TO_STOP
        if self._action == "stop" and is_hopeless:
            self._stop(record, found.since, message)
        self._raise_alarm(record, "idle", message)

    def _stop(self, record: StepRecord, since: int, message: str) -> NoReturn:
        self.checkpoints.forget_since(since)
        checkpoint, where = self._last_good(since)
        error = DivergenceError(f"{message}{where}\nFor the cause and a way back, run clip-report.")
        error.step = since
        error.checkpoint = checkpoint
        record.diverged_since = since
        record.alarm = f"Step {record.step}: {message}{where}"
        raise error

    def _last_good(self, since: int) -> Tuple[Optional[str], str]:
        """Returns the last checkpoint from before the trouble, and a sentence that names it."""
        path = self.checkpoints.last_before(since)
        return path, f" The last good checkpoint is {path}." if path else ""

    def _raise_alarm(self, record: StepRecord, topic: str, message: str) -> None:
        """Warns once of the run's trouble, and tells the user's callbacks."""
        if topic not in self._warn_once.topics:
            record.alarm = f"Step {record.step}: {message}"
            self._warn_once(topic, record.alarm)
