"""Feeds a live run's loss or metric to the diagnosis, and tells which steps have proved healthy."""

import logging
import math
from typing import Any, Mapping, Optional

import torch

from allennlp_clip.diagnosis import proofs
from allennlp_clip.diagnosis import thresholds as limits
from allennlp_clip.diagnosis.curve import Curve, Step, add_step
from allennlp_clip.diagnosis.facts import Trend
from allennlp_clip.diagnosis.observations import Diagnosis, Observations
from allennlp_clip.diagnosis.verdicts import diagnose
from allennlp_clip.gradients.ranks.peers import Ranks
from allennlp_clip.results import NONFINITE_LOSS, StepRecord
from allennlp_clip.rules.config.run_settings import RunSettings
from allennlp_clip.storage.schema import GuardState, WatchState
from allennlp_clip.warn_once import WarnOnce

logger = logging.getLogger(__name__)

_USUAL_DEVIATIONS = 2.0
_WINDOWS_TO_A_NEW_NORMAL = 30  # A level that has lasted this long is the run's usual one.
_WINDOWS_OF_BAD_BATCHES = 10  # For so long, the batches with a high loss are recorded.
_STEPS_TO_EXPECT_A_LOSS, _STEPS_TO_EXPECT_A_METRIC = 20, 1000
_ONLY_NAN = "Meanwhile, on_divergence acts only on values that are not finite."
_PREFIXES = "", "eval_", "val_", "validation_", "val/"  # What frameworks put before a name.


class JudgedMetric:
    """Collects the values of `divergence_metric`."""

    def __init__(self, state: GuardState, settings: RunSettings) -> None:
        self._state, self._settings = state, settings
        self._name, self._steps = settings.divergence_metric[1:], 0
        self._warn_once = WarnOnce(logger)

    def note_metric(self, metric: Any) -> None:
        """Takes a new value of the metric, to be judged at the next step."""
        if self._name == "loss":
            hint = "Name it in the block, as in divergence_metric: '+reward'."
            self._warn_once("metric", f"observe() got a metric, but the loss is judged. {hint}")
        else:
            self._state.metrics.append(float(torch.as_tensor(metric).detach().double().mean()))

    def note_metrics_by_name(self, metrics: Mapping[str, Any], are_all: bool) -> None:
        """Picks the metric out of a framework's, and warns if it is missing."""
        if self._name == "loss":
            return
        names = (f"{prefix}{self._name}" for prefix in _PREFIXES)
        name = next(filter(metrics.__contains__, names), None)
        if name is not None:
            self.note_metric(metrics[name])
        elif are_all and not self._state.metrics:
            self._warn_of_absence(f"the run has only {', '.join(map(repr, sorted(metrics)))}")

    def take_metric(self, ranks: Ranks) -> Optional[float]:
        """Returns the mean of all ranks' values since the last step, if there are any."""
        metrics, self._state.metrics = self._state.metrics, []
        return None if self._name == "loss" else ranks.mean(metrics)

    def value_of(self, record: StepRecord, ranks: Ranks) -> Optional[float]:
        """Returns what a step is judged by, if all ranks know it."""
        value = record.metric
        if self._name == "loss" and not ranks.has_unknown_peers:
            value = None if record.result.reason == NONFINITE_LOSS else record.result.loss
        self._state.has_had_a_value |= value is not None
        return value

    def warn_if_useless(self, says_nothing: bool) -> None:
        """Counts a step that has been judged, and warns once if there is nothing to judge by."""
        self._steps += 1
        can_act = self._settings.on_divergence in ("stop", "rollback")
        if self._name != "loss":
            if self._steps == _STEPS_TO_EXPECT_A_METRIC:
                self._warn_of_absence("no such metric has been given to observe(metric=)")
        elif can_act and says_nothing:
            self._warn_once(
                "signal",
                "The loss does not seem to measure progress, as in reinforcement learning. Name a "
                f"metric that does in divergence_metric, such as '+reward'. {_ONLY_NAN}",
            )
        elif can_act and self._steps == _STEPS_TO_EXPECT_A_LOSS:
            self._warn_of_absence("no loss that all ranks know has been given to observe()")

    def _warn_of_absence(self, offered: str) -> None:
        if not self._state.has_had_a_value and self._settings.on_divergence != "ignore":
            name = self._settings.divergence_metric
            self._warn_once("signal", f"divergence_metric is '{name}', but {offered}. {_ONLY_NAN}")


class Watch:
    """Diagnoses the run whenever a window is full, and on each step of a long streak of faults."""

    def __init__(self, state: WatchState) -> None:
        self.state, self.curve = state, state.curve
        self.highest_ordinary_loss = math.inf
        """The loss above which a batch stands out from what the model has learnt."""
        self._follow(self._observations().trend)

    def add(self, record: StepRecord, value: Optional[float]) -> Optional[Diagnosis]:
        """Takes in a step and its value of the metric. Returns a diagnosis if it has made one."""
        curve, result = self.curve, record.result
        rate = record.rate_in_force if record.is_measured else record.learning_rate
        has_a_gradient = result.largest is not None or result.skipped
        step = Step(
            number=record.step,
            loss=result.loss,
            rate=record.learning_rate if rate is None else rate,
            norm=result.norm if has_a_gradient else None,
            median_norm=result.median_norm,
            update_ratio=result.update_ratio,
            skipped=result.skipped,
            reason=result.reason,
            is_scaled=record.is_scaled,
        )
        has_closed_a_window = add_step(curve, step, value)
        if not (has_closed_a_window or curve.nonfinite or curve.idle):
            return None
        run = self._observations()
        diagnosis = diagnose(run)
        self._follow(run.trend)
        if has_closed_a_window:
            self.state.is_calm = self._is_calm(diagnosis)
            if self.state.is_calm and len(curve.windows) > 1 and not self._may_prove_dead():
                self.state.healthy_step = max(self.state.healthy_step, curve.windows[-2].last_step)
        return diagnosis

    @property
    def says_nothing(self) -> bool:
        """Whether there is a loss, but one that measures no progress."""
        return self.trend is None and any(w.level < math.inf for w in self.curve.windows)

    def rate_at(self, step: int) -> float:
        """Returns the last rate that was in force up to there and has proved healthy, or 0."""
        last = max(1, min(step + 1, self.state.healthy_step))
        earlier = [window for window in self.curve.windows if window.first_step <= last]
        return earlier[-1].rate if earlier else 0.0

    def highest_usual_at(self, step: int) -> float:
        """Returns the highest cost that would have been no surprise at an earlier step."""
        if self.trend is None:
            return -math.inf
        return self.trend.above(self._level_at(step), _USUAL_DEVIATIONS)

    def setback_since(self, step: int) -> Optional[Diagnosis]:
        """Returns a setback if the loss is surely above its level at `step`, however little."""
        trend = self.trend
        if trend is None or self.curve.name != "loss":
            return None
        then = self._level_at(step)
        is_enough = trend.now - then > limits.SMALL_CHANGE * abs(then)
        if not is_enough or trend.z_score(trend.now, then) < limits.SURE_Z_SCORE:
            return None
        evidence = f"The loss had been {then:.3g}, and is {trend.now:.3g}."
        return Diagnosis(
            "setback", evidence, step + 1, level=trend.now, limit=(then + trend.now) / 2
        )

    def last_healthy_step(self) -> int:
        """Returns the last step whose weights have had only usual values after them, as of now."""
        last = self.state.healthy_step
        highest = math.inf if self.says_nothing else self.highest_usual_at(last)
        for point in self.curve.points:
            if point.step > last and point.cost > highest:
                break
            last = max(last, point.step - 1)  # A value is of the weights that the step before left.
        return last

    def go_back_to(self, step: int) -> None:
        """Forgets the steps after `step`, which have been rolled back."""
        self.curve.go_back_to(step)
        self._follow(self._observations().trend)
        self.state.is_calm = True
        self.state.healthy_step = min(self.state.healthy_step, step)

    def start_again(self, step: int) -> None:
        """Forgets the values so far, because the task has changed and they no longer compare."""
        curve = self.curve
        self.curve = self.state.curve = Curve(curve.metric, has_moved=curve.has_moved)
        self.state.healthy_step = step
        self.go_back_to(step)

    def _observations(self) -> Observations:
        return Observations(self.curve, sees_every_step=True)

    def _follow(self, trend: Optional[Trend]) -> None:
        self.trend, self.highest_ordinary_loss = trend, math.inf
        if trend is None or self.curve.name != "loss" or not self.curve.is_positive:
            return
        is_steady = len(trend.levels) - len(trend.setback) >= limits.LASTING_WINDOWS
        if is_steady and len(trend.setback) <= _WINDOWS_OF_BAD_BATCHES:
            lost = max(limits.MOST * trend.gain, limits.HALF * trend.best)
            noisy = trend.above(trend.best, limits.RISE_Z_SCORE)
            self.highest_ordinary_loss = max(trend.best + lost, noisy)

    def _level_at(self, step: int) -> float:
        earlier = [window.level for window in self.curve.windows if window.first_step <= step]
        return earlier[-1] if earlier else self.curve.first_points[0].cost

    def _may_prove_dead(self) -> bool:
        """Returns whether the first steps were too long, and the run has not learnt since."""
        trend = self.trend
        if trend is None or not trend.ends_near_its_start:
            return False
        is_early = len(trend.windows) <= limits.WINDOW_STEPS
        return is_early and proofs.too_high_from_the_start(trend) is not None

    def _is_calm(self, diagnosis: Diagnosis) -> bool:
        trend = self.trend
        if diagnosis.has_failed or (diagnosis.code == "setback" and diagnosis.blames_the_rate):
            return False
        if trend is None:
            return True
        lately = min(trend.levels[-_WINDOWS_TO_A_NEW_NORMAL:])
        is_small = trend.now - lately < limits.SMALL_CHANGE * trend.gain
        return is_small or trend.z_score(trend.now, lately) < limits.SURE_Z_SCORE
