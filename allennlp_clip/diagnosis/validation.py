"""What the validation metrics say, which outranks the training loss."""

import math
from typing import NamedTuple, Optional

import numpy as np

from allennlp_clip.diagnosis.criteria import NEGLIGIBLE_CHANGE, SIGNIFICANT_Z_SCORE
from allennlp_clip.storage.log.outcome import Metric

_NEAR_CHANCE = 0.25  # For a score from 0 to 1, such as an accuracy.
_MIN_CHANGE = 0.03  # As a share of the best metric. A smaller change never matters.


class Scores(NamedTuple):
    """A validation metric's course, in its own units."""

    metric: Metric
    first: float
    best: float
    best_step: int
    last: float
    last_good_step: int
    """The last at which it was about as good as its best."""
    margin: float
    """The least change that counts."""

    @property
    def full_marks(self) -> float:
        """A score runs from 0 to this, as a share or in percent."""
        return 100.0 if "acc" in self.metric.name.lower() and self.best > 1 else 1.0

    @property
    def loss_since_best(self) -> float:
        """How much worse the last value is than the best."""
        return math.inf if self.last == math.inf else abs(self.last - self.best)

    @property
    def is_at_its_best(self) -> bool:
        """Whether the last value is within the margin of the best."""
        return self.loss_since_best <= self.margin

    @property
    def has_improved(self) -> bool:
        """Whether the last value is better than the first, by the margin or at every validation."""
        costs = self.metric.costs.values
        gain = float(costs[0]) - float(costs[-1])
        # Fine-tuning gains little.
        is_steady = len(costs) > 2 and bool((costs[1:] < costs[:-1]).all()) and not self.is_unmoved
        return (gain > self.margin or is_steady) and self.last < math.inf

    @property
    def is_unmoved(self) -> bool:
        """Whether all the values are nearly the same."""
        values = self.metric.series.values
        is_known = len(values) > 1 and bool(np.isfinite(values).all())
        return is_known and np.ptp(values) <= NEGLIGIBLE_CHANGE * abs(self.best)

    @property
    def is_frozen(self) -> bool:
        """Whether a poor score no longer changes at all, as when the answer is always the same."""
        last = self.metric.series.values[-3:]
        is_poor = (
            self.metric.higher_is_better and 0 < self.best / self.full_marks < 3 * _NEAR_CHANCE
        )
        return is_poor and len(last) == 3 and len(set(last)) == 1 and not self.has_improved

    def is_no_worse_since(self, step: int) -> bool:
        """Returns whether the last value is at least as good as the first one from `step` on."""
        costs = self.metric.costs.between(step).values
        return len(costs) > 1 and costs[-1] <= costs[0]

    @property
    def is_near_chance(self) -> bool:
        """Whether a score has stayed low."""
        stays_low = self.metric.higher_is_better and 0 <= self.best / self.full_marks < _NEAR_CHANCE
        return stays_low and not self.last > 1.5 * self.first

    def has_collapsed(self, training_is_worse: bool) -> bool:
        """
        Returns whether the metric has lost much of its best value.

        A validation loss that rises while the training loss falls is only overfitting.
        """
        if self.last == math.inf or self.is_at_its_best:
            return self.last == math.inf
        if not self.metric.higher_is_better:
            return self.loss_since_best > (0.5 if training_is_worse else 99) * abs(self.best)
        share = 0.25 if training_is_worse else 0.5
        return self.loss_since_best > max(share * abs(self.best), _NEAR_CHANCE / 4)


def scores_of(metric: Optional[Metric]) -> Optional[Scores]:
    """Sums up a validation metric, or returns `None` if it has no values."""
    if metric is None or not metric.series:
        return None
    steps, costs = metric.costs
    values, best = metric.series.values.tolist(), int(costs.argmin())
    finite = costs[costs < math.inf].clip(-1e100, 1e100)
    bends = np.abs(np.diff(finite, 2))
    noise = float(np.percentile(bends, 25)) if len(bends) > 3 else 0.0
    margin = (
        max(SIGNIFICANT_Z_SCORE * noise, _MIN_CHANGE * abs(values[best])) if len(finite) else 0.0
    )
    good = steps[costs <= costs[best] + margin]
    first, last = values[0], values[-1]
    return Scores(metric, first, values[best], int(steps[best]), last, int(good[-1]), margin)
