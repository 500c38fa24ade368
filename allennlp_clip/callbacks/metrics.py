"""Running values over a stretch of steps."""

import math
from dataclasses import dataclass, field
from typing import Dict, Optional

from allennlp_clip.callbacks.base import Callback
from allennlp_clip.history import History
from allennlp_clip.results import ClipResult, StepRecord

EPOCH_KEYS = ("grad_norm_median", "grad_norm_max", "clip_rate", "clip_threshold", "skipped_steps")


@dataclass
class Tally:
    """What a framework's logger gets for each of its intervals."""

    steps: int = 0
    clipped: int = 0
    skipped: int = 0
    norm: Optional[float] = None
    norm_max: Optional[float] = None
    threshold: Optional[float] = None
    update_ratio: Optional[float] = None
    learning_rate_factor: Optional[float] = None
    learning_rate_in_force: Optional[float] = None
    """The rate that steps are taken at, while that is lower than the one asked for."""
    rollbacks: int = 0
    steps_lost: int = 0

    @property
    def clip_rate(self) -> float:
        """The share of the steps that were clipped."""
        return self.clipped / self.steps

    def add(self, result: ClipResult) -> None:
        """Counts one step."""
        self.steps += 1
        if result.rollback is not None:
            self.rollbacks += result.rollback.steps_lost >= 0
            self.steps_lost += result.rollback.steps_lost
        if result.skipped:
            self.skipped += 1
            return
        self.clipped += bool(result.clipped)
        self.norm, self.norm_max = result.norm, max(result.norm, self.norm_max or 0.0)
        self.learning_rate_in_force = result.lowered_rate
        if result.update_ratio is not None:
            self.update_ratio = result.update_ratio
        if result.update_ratio is not None or result.learning_rate_factor < 1:
            self.learning_rate_factor = result.learning_rate_factor
        if result.threshold is not None:
            self.threshold = float(result.threshold)

    def metrics(self) -> Dict[str, float]:
        """Returns the totals by name, without those that are unknown."""
        if not self.steps:
            return {}
        totals = {
            "norm": self.norm,
            "norm_max": self.norm_max,
            "threshold": self.threshold,
            "clip_rate": self.clip_rate,
            "update_ratio": self.update_ratio,
            "learning_rate_factor": self.learning_rate_factor,
            "skipped_steps": self.skipped,
            "learning_rate_in_force": self.learning_rate_in_force,
        }
        known = {key: value for key, value in totals.items() if value is not None}
        return {**known, **self._rollbacks()}

    def _rollbacks(self) -> Dict[str, float]:
        if not (self.rollbacks or self.steps_lost):
            return {}
        return {"rollbacks": self.rollbacks, "steps_lost": self.steps_lost}


@dataclass
class EpochTally(Tally):
    """What AllenNLP's metrics get for each epoch."""

    norms: History = field(default_factory=History)
    loss_sum: float = 0.0
    finite_losses: int = 0
    nonfinite_losses: int = 0

    def add(self, result: ClipResult) -> None:
        """Counts one step, and keeps its norm for the median."""
        super().add(result)
        if not result.skipped:
            self.norms.add(result.norm)
        if result.loss is not None and math.isfinite(result.loss):
            self.loss_sum += result.loss
            self.finite_losses += 1
        elif result.loss is not None:
            self.nonfinite_losses += 1

    def metrics(self) -> Dict[str, float]:
        """Returns the totals under the names of AllenNLP's epoch metrics."""
        if not self.steps:
            return {}
        median = self.norms.percentile(50) if self.norms else None
        totals = (median, self.norm_max, self.clip_rate, self.threshold, self.skipped)
        found = {key: value for key, value in zip(EPOCH_KEYS, totals) if value is not None}
        return {**found, **self._rollbacks(), **self.mean_of_finite_losses()}

    def mean_of_finite_losses(self) -> Dict[str, float]:
        """Returns the mean over the steps whose loss was finite, where that is not all of them."""
        if not self.nonfinite_losses:
            return {}
        return {"loss": self.loss_sum / self.finite_losses if self.finite_losses else math.nan}


class Metrics(Callback):
    """Adds up the steps since a framework's logger last asked."""

    def __init__(self) -> None:
        self._tally = Tally()

    def on_step_end(self, record: StepRecord) -> None:
        self._tally.add(record.result)

    def take(self) -> Dict[str, float]:
        """Returns the metrics of those steps, and starts again."""
        tally = self._tally
        self._tally = Tally()
        return {f"gradient_clipping/{key}": value for key, value in tally.metrics().items()}
