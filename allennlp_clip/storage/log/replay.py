"""Builds from a step log the curve that the guard had."""

import math
from typing import Any, List, Optional

import numpy as np

from allennlp_clip.diagnosis.curve import Curve, Point, Step, add_step, point_of
from allennlp_clip.diagnosis.observations import Observations
from allennlp_clip.diagnosis.series import LazyPoints, lower_median
from allennlp_clip.diagnosis.thresholds import EXPLOSION
from allennlp_clip.diagnosis.verdicts import diagnose
from allennlp_clip.results import NONFINITE_GRADIENT, NONFINITE_LOSS, SKIPPED_BY_CALLBACK
from allennlp_clip.storage.log.reader import LoggedSteps

_MAX_NORMS = 100_000


def replay(log: LoggedSteps, metric: str, values: np.ndarray) -> Curve:
    """Returns the curve of a metric. `values` has one for each step, or NaN where there is none."""
    curve = Curve(metric)
    in_force = log.learning_rate * np.nan_to_num(log.learning_rate_factor, nan=1)
    numbers = log.step, log.loss, in_force, log.norm, log.median_norm, log.update_ratio, log.skipped
    # These are the fields of a `Step`. The items of a memoryview are Python's own, and so fast.
    columns: List[Any] = [*(column.data for column in numbers), _reasons(log), log.is_scaled.data]
    given = values.data

    def step_at(index: int) -> Step:
        return Step(*[column[index] for column in columns])

    judged = np.flatnonzero(log.has_stood & ~log.because(SKIPPED_BY_CALLBACK))
    for index in judged.data:
        value = given[index]
        add_step(curve, step_at(index), None if math.isnan(value) else value)

    has_a_point = ~np.isnan(values) & ~(log.because(NONFINITE_LOSS) & (curve.name == "loss"))
    with_points = judged[has_a_point[judged]]

    def point_at(position: int) -> Point:
        index = int(with_points[position])
        return point_of(step_at(index), curve.cost_of(given[index]))

    curve.points = LazyPoints(len(with_points), point_at)  # type: ignore[assignment]
    return curve


def healthy_norms(log: LoggedSteps, steps: int) -> List[float]:
    """Returns the 2-norms of the first `steps` steps, without spikes or any from a failure."""
    if any(block.get("norm_type", 2) != 2 for block in log.blocks.values()):
        return []
    diagnosis = diagnose(Observations(replay(log, "-loss", log.loss), sees_every_step=True))
    last = min(steps, diagnosis.since - 1) if diagnosis.has_failed else steps
    found = log.norm[(log.step <= last) & (log.norm > 0)]
    if not len(found):  # Even a run that failed at once began with a finite gradient.
        found = log.norm[(log.step <= steps) & (log.norm > 0)][:1]
    if not len(found):
        return []
    return found[found <= EXPLOSION * lower_median(found)][-_MAX_NORMS:].tolist()


def _reasons(log: LoggedSteps) -> List[Optional[str]]:
    """Returns each step's `reason`. Format 1 has none, but only a skipped step lacks its norm."""
    reasons = [log.words[index] for index in log.reason.data]
    for index in np.flatnonzero(log.skipped & np.isnan(log.norm)):
        reasons[index] = reasons[index] or NONFINITE_GRADIENT
    return reasons
