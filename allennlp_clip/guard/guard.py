"""Acts on a run that goes wrong, as `on_divergence` says: it warns, stops or rolls back."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Dict, List, Mapping, NoReturn, Optional, Tuple

import torch

from allennlp_clip.config.run_settings import RunSettings
from allennlp_clip.gradients.ranks.peers import Ranks
from allennlp_clip.gradients.setup import Setup
from allennlp_clip.guard.checkpoints import GoodCheckpoints, LastCalmCheckpoint
from allennlp_clip.guard.recovery import MOST_ROLLBACKS, Recovery
from allennlp_clip.guard.snapshots import Member
from allennlp_clip.health.live import Alarm, Watch
from allennlp_clip.record import NONFINITE_GRADIENT, NONFINITE_LOSS, SAT_OUT, StepRecord
from allennlp_clip.results import ClipResult, Rollback
from allennlp_clip.saving.trained import Trained

logger = logging.getLogger(__name__)

_NONFINITE_STEPS, _OVERFLOWS = 10, 30  # In a row. A new scaler overflows about 16 times.
_IDLE_TO_WARN, _IDLE_TO_STOP = 20, 100  # Steps from the start that changed nothing.
_STEPS_TO_EXPECT_A_METRIC = 1000
_ONLY_NAN = "Meanwhile, on_divergence acts only on values that are not finite."
_PREFIXES = "", "eval_", "val_", "validation_", "val/"  # What frameworks put before a name.
_PROOF = 10  # With no figure to judge by, so many finite steps prove the one before them.


class DivergenceError(RuntimeError):
    """Raised on every rank under `on_divergence: 'stop'`, or when rolling back does not help."""

    step: int = 0
    """The step at which the trouble began."""
    checkpoint: Optional[str] = None
    """The last one from before that, if the framework has written any."""


class Guard:
    def __init__(self, settings: RunSettings, saved: Optional[Dict[str, Any]] = None) -> None:
        self._settings, self._action = settings, settings.on_divergence
        name = settings.divergence_metric
        self._watch = Watch(name[1:], name[0] == "+", is_hasty=self._action == "rollback")
        self.recovery = Recovery(self._watch)
        self.checkpoints = GoodCheckpoints() if self.keeps_checkpoints else LastCalmCheckpoint()
        self._said: List[str] = []
        self._nonfinite_steps = self._idle_steps = self._steps = 0
        self._has_had_a_figure = self._has_moved = False
        self._metrics: List[float] = []
        self._member: Optional[Member] = None
        if saved is not None:
            self._load(saved)

    @property
    def keeps_checkpoints(self) -> bool:
        return self._action in ("stop", "rollback")

    def note_metric(self, metric: Any) -> None:
        if self._watch.name == "loss":
            hint = "Name it in the block, as in divergence_metric: '+reward'."
            self._say_once("metric", f"observe() got a metric, but the loss is judged. {hint}")
        else:
            self._metrics.append(float(torch.as_tensor(metric).detach().double().mean()))

    def note_figures(self, figures: Mapping[str, Any], are_all: bool) -> None:
        if self._watch.name == "loss":
            return
        names = (f"{prefix}{self._watch.name}" for prefix in _PREFIXES)
        name = next(filter(figures.__contains__, names), None)
        if name is not None:
            self.note_metric(figures[name])
        elif are_all and not self._metrics:
            self._miss_figure(f"the run has only {', '.join(sorted(figures))}")

    def __getstate__(self) -> Dict[str, Any]:
        return {**vars(self), "_member": None}

    @property
    def ceiling(self) -> float:
        return self.recovery.ceiling

    def watch(self, trained: Trained, clipper: Any) -> None:
        self._member = Member(trained, clipper)

    def let_go(self) -> None:
        if self._member is not None:
            self._member.leave()
        self._member = None
        self.recovery.let_go()

    def before_step(self, record: StepRecord, setup: Setup, highest: float) -> Optional[Callable]:
        if self._action != "rollback" or self._member is None:
            return None
        steps = self._member.clipper.completed_steps
        self.recovery.begin(self._member, steps, setup.ranks.from_each)
        return partial(self.recovery.sits_out, steps + 1, record.learning_rate or 0.0, highest)

    def judge(self, record: StepRecord, ranks: Ranks, has_finite_weights: Callable) -> None:
        metrics, self._metrics = self._metrics, []
        record.metric = None if self._watch.name == "loss" else ranks.mean(metrics)
        try:
            rollback = self._after_step(record, ranks, has_finite_weights)
        except DivergenceError as error:
            record.diverged_since = error.step
            raise
        if rollback is not None:
            record.result = replace(record.result, rollback=rollback)

    def _after_step(
        self, record: StepRecord, ranks: Ranks, has_finite_weights: Callable
    ) -> Optional[Rollback]:
        """It decides from what all ranks know, so they all act alike."""
        step, result, metric, rate = record.step, record.result, record.metric, record.learning_rate
        is_scaled = record.is_scaled
        if self._action == "ignore" or self.recovery.follow_others() or result.reason == SAT_OUT:
            return None
        self._steps += 1
        loss = None if ranks.has_unknown_peers else result.loss
        figure = loss if self._watch.name == "loss" else metric
        self._check_progress(step, result, rate)
        alarm = self._check_finite(step, result, is_scaled, has_finite_weights)
        if alarm is None and figure is not None and result.reason != NONFINITE_LOSS:
            self._has_had_a_figure = True
            alarm = self._watch.add(step, figure, rate or 0.0)
        self._check_signal()
        is_stuck = self._nonfinite_steps > is_scaled  # One overflow is a scaler's routine.
        self.checkpoints.is_in_doubt = bool(alarm) or is_stuck or not self._watch.is_calm
        if alarm is not None:
            return self._act(step, alarm)
        if self.keeps_checkpoints and not self._nonfinite_steps:
            healthy = self._watch.healthy_step if self._has_had_a_figure else step - _PROOF
            self.checkpoints.note_healthy(healthy)
            self.recovery.advance(step, healthy, self._watch.is_calm)
        return None

    def _miss_figure(self, offered: str) -> None:
        if not self._has_had_a_figure and self._action != "ignore":
            name = self._settings.divergence_metric
            self._say_once("signal", f"divergence_metric is '{name}', but {offered}. {_ONLY_NAN}")

    def save(self) -> Dict[str, Any]:
        return {
            "watch": self._watch.save(),
            "recovery": self.recovery.save(),
            "checkpoints": self.checkpoints.saved,
            "flags": [self._has_had_a_figure, self._has_moved, self._nonfinite_steps],
            "metrics": self._metrics,
        }

    def _load(self, saved: Dict[str, Any]) -> None:
        self._watch.load(saved["watch"])
        self.recovery.load(saved["recovery"])
        self._metrics = list(saved["metrics"])
        self.checkpoints.saved = list(saved["checkpoints"])
        self._has_had_a_figure, self._has_moved, self._nonfinite_steps = saved["flags"]

    def _check_finite(
        self, step: int, result: ClipResult, is_scaled: bool, has_finite_weights: Callable[[], bool]
    ) -> Optional[Alarm]:
        is_nonfinite = result.reason in (NONFINITE_GRADIENT, NONFINITE_LOSS)
        count = self._nonfinite_steps = self._nonfinite_steps + 1 if is_nonfinite else 0
        is_overflow = is_scaled and result.reason == NONFINITE_GRADIENT
        if count == 1 and self.keeps_checkpoints and not is_overflow and not has_finite_weights():
            return Alarm(step, "A weight is no longer finite.")
        most = max(1, self._settings.max_consecutive_skips)
        patience = (
            most if self._action == "stop" else _OVERFLOWS if is_overflow else _NONFINITE_STEPS
        )
        if count < min(patience, most) or (self._action == "warn" and count < patience):
            return None
        what = "loss" if result.reason == NONFINITE_LOSS else "gradient"
        return Alarm(step - count + 1, f"The {what} has not been finite for {count} steps.")

    def _check_progress(self, step: int, result: ClipResult, rate: Optional[float]) -> None:
        if self._has_moved or (result.largest is None and not result.skipped):
            return
        self._has_moved = not (result.skipped or rate == 0 or result.norm == 0)
        self._idle_steps += 1
        if self._has_moved or self._idle_steps < _IDLE_TO_WARN:
            return
        cause = (
            "every step has been skipped. Look at the labels, the loss and the block"
            if result.skipped
            else "the learning rate has been 0. Look at the rate and at its scheduler"
            if rate == 0
            else "the gradient has been exactly 0. Look for masked labels or a constant loss"
        )
        since = step - self._idle_steps + 1
        message = f"The run is not learning: since step {since}, {cause}."
        if self._action == "stop" and self._idle_steps >= _IDLE_TO_STOP:
            self._stop(since, message)
        if not (result.skipped and "trouble" in self._said):
            self._say_once("idle", f"Step {step}: {message}")

    def _check_signal(self) -> None:
        if self._watch.name != "loss":
            if self._steps == _STEPS_TO_EXPECT_A_METRIC:
                self._miss_figure("no such figure has been given to observe(metric=)")
        elif self.keeps_checkpoints and self._watch.says_nothing:
            self._say_once(
                "signal",
                "The loss does not seem to measure progress, as in reinforcement learning. Name a "
                f"figure that does in divergence_metric, such as '+reward'. {_ONLY_NAN}",
            )
        elif self.keeps_checkpoints and self._steps == _IDLE_TO_WARN:
            self._miss_figure("no loss that all ranks know has been given to observe()")

    def _act(self, step: int, alarm: Alarm) -> Optional[Rollback]:
        message = f"The run has diverged since step {alarm.since}. {alarm.evidence}"
        if self._action == "warn":
            self._say_once(
                "trouble",
                f"Step {step}: {message}{self._last_good()[1]} Run clip-report on its folder for "
                "the cause and a way back, or set on_divergence to 'rollback' in the block.",
            )
            return None
        if self._action == "stop":
            self._stop(alarm.since, message)
        if self.recovery.attempts >= MOST_ROLLBACKS:
            self._stop(alarm.since, f"{message} {MOST_ROLLBACKS} roll-backs have not helped.")
        to_step = self.recovery.roll_back(step, alarm)
        self.checkpoints.note_spoilt(to_step + 1)
        self._nonfinite_steps = 0
        logger.warning("Step %d: %s It goes back to its state of step %d.", step, message, to_step)
        return Rollback(to_step, step - to_step, alarm.evidence)

    def _stop(self, since: int, message: str) -> NoReturn:
        self.checkpoints.note_spoilt(since - 1)  # A loss is measured on the step before's weights.
        checkpoint, where = self._last_good()
        error = DivergenceError(f"{message}{where}\nFor the cause and a way back, run clip-report.")
        error.step, error.checkpoint = since, checkpoint
        raise error

    def _last_good(self) -> Tuple[Optional[str], str]:
        """The checkpoint, and a sentence that names it."""
        path = self.checkpoints.saved[-1][1] if self.checkpoints.saved else None
        return path, f" The last good checkpoint is {path}." if path else ""

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.append(topic)
            logger.warning(message)
