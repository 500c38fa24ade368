"""Gives the guard the loss or the metric that it judges, and warns if there is none."""

import logging
from typing import Any, Mapping, Optional

import torch

from allennlp_clip.gradients.ranks.peers import Ranks
from allennlp_clip.results import NONFINITE_LOSS, StepRecord
from allennlp_clip.rules.config.run_settings import RunSettings
from allennlp_clip.storage.schema import GuardState
from allennlp_clip.warn_once import WarnOnce

logger = logging.getLogger(__name__)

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
