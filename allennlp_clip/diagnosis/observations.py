"""What the diagnosis is given, and what it returns."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import List, NamedTuple, Optional, Sequence

from allennlp_clip.diagnosis import proofs
from allennlp_clip.diagnosis import thresholds as limits
from allennlp_clip.diagnosis.curve import Curve
from allennlp_clip.diagnosis.facts import Trend
from allennlp_clip.diagnosis.proofs import Cause


@dataclass
class Observations:
    """What is known of a run. The guard has only the first two."""

    training: Curve
    """The training loss, or the metric that stands in for it, such as a reward."""
    sees_every_step: bool
    """Whether we watched the optimizer ourselves, so that any sign from it would show."""
    score: Optional[Curve] = None
    """A validation metric other than the loss, such as an accuracy."""
    training_score: Optional[Curve] = None
    """Such a metric on the training batches."""
    validation_loss: Optional[Curve] = None
    error: Optional[str] = None
    """What ended the run, if that was an error."""
    last_step: int = 0
    nonfinite_steps: Sequence[int] = ()
    """The steps on which the loss was not finite."""
    is_adversarial: bool = False
    is_cross_entropy: bool = False
    unread: Optional[str] = None
    """Something that could not be read, and might change the verdict."""

    @cached_property
    def trend(self) -> Optional[Trend]:
        """The trend of the training metric, unless that is a loss that measures no progress."""
        trend = Trend.of(self.training, limits.SMALL_CHANGE)
        if trend is None or self.training.name != "loss" or trend.now == math.inf:
            return trend
        return None if self.is_adversarial or trend.stays_around_zero else trend

    @cached_property
    def passed_setbacks(self) -> List[Trend]:
        """The training metric's trend at the end of each large setback that has passed."""
        return list(proofs.passed_setbacks(self.trend)) if self.trend else []

    @cached_property
    def score_trend(self) -> Optional[Trend]:
        """The trend of `score`."""
        return Trend.of(self.score, limits.NEGLIGIBLE_CHANGE)

    @cached_property
    def validation_loss_trend(self) -> Optional[Trend]:
        """The trend of `validation_loss`."""
        return Trend.of(self.validation_loss, limits.NEGLIGIBLE_CHANGE)

    @property
    def validation(self) -> Optional[Trend]:
        """The trend of the score, which outranks the validation loss, or else of that."""
        return self.score_trend or self.validation_loss_trend

    @property
    def validation_has_improved(self) -> bool:
        """Whether validation has surely improved. A gain under 5% must still be going on."""
        trend = self.validation
        if trend is None or not trend.has_improved:
            return False
        is_small = trend.start - trend.late < limits.SMALL_CHANGE * abs(trend.start)
        return trend is self.score_trend or not (is_small and trend.has_stalled)


class Diagnosis(NamedTuple):
    """What a run's curves show."""

    code: str
    """The name of a finding in docs/reports.md, or `"healthy"`."""
    evidence: str
    since: int = 0
    """The first step of any trouble. A checkpoint from before it is healthy."""
    cause: Optional[Cause] = None
    until: Optional[int] = None
    """The last step of bad data that has passed."""
    is_sudden: bool = False
    is_recovering: bool = False
    is_nonfinite: bool = False
    idle: Optional[str] = None
    """Why the weights cannot change, if they cannot."""
    level: float = math.inf
    """The cost in the trouble."""
    limit: float = math.inf
    """A loss above this is nearer to the trouble than to the healthy run."""

    @property
    def has_failed(self) -> bool:
        """Whether the run has diverged or died."""
        return self.code in ("diverged", "dead")

    @property
    def explanation(self) -> str:
        """The evidence, and the proof of any cause."""
        return f"{self.evidence} {self.cause.evidence}" if self.cause else self.evidence

    @property
    def announcement(self) -> str:
        """What the guard says of a failure."""
        what = "been dead" if self.code == "dead" else "diverged"
        return f"The run has {what} since step {self.since}. {self.explanation}"

    @property
    def blames_the_rate(self) -> bool:
        """Whether too high a learning rate is the proven cause."""
        return self.cause is not None and self.cause.code == proofs.RATE

    @property
    def blames_the_data(self) -> bool:
        """Whether bad data is the proven cause."""
        return self.cause is not None and self.cause.code == proofs.DATA
