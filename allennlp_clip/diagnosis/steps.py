"""Adds a step to a curve, in the same way whether it is live or comes from a log."""

import math
import sys
from typing import NamedTuple, Optional

from allennlp_clip.diagnosis.curve import Curve, Point
from allennlp_clip.results import NONFINITE_GRADIENT, NONFINITE_LOSS

OVERFLOW = "scaled gradient"
"""The fault of a step on which only the gradient was not finite, under a loss scaler."""

ZERO_GRADIENT = "the gradient has been exactly 0"
ZERO_RATE = "the learning rate has been 0"
ALL_SKIPPED = "every step has been skipped"
WHAT_TO_LOOK_AT = {
    ZERO_GRADIENT: "Look for frozen weights, labels that are all masked, or a detached loss.",
    ZERO_RATE: "Look at the rate and at its scheduler.",
    ALL_SKIPPED: "Look at the labels, the loss and the block.",
}


class Step(NamedTuple):
    """What is known of one step. An unknown number is `None` or NaN."""

    number: int
    loss: Optional[float]
    rate: Optional[float]
    """The learning rate in force."""
    norm: Optional[float]
    median_norm: Optional[float]
    update_ratio: Optional[float]
    skipped: bool
    reason: Optional[str]
    is_scaled: bool


def add_step(curve: Curve, step: Step, value: Optional[float]) -> bool:
    """Adds a step, and its value of the metric if it has one. Returns whether a window closed."""
    curve.note_step(step.number, _what_is_not_finite(step), _why_it_is_idle(step))
    # A batch that was skipped for its loss says nothing of the weights.
    if value is None or (curve.name == "loss" and step.reason == NONFINITE_LOSS):
        return False
    curve.add(point_of(step, curve.cost_of(value)))
    return not curve.open_points


def point_of(step: Step, cost: float) -> Point:
    """Returns a step's point on a curve."""
    norm, share = _known(step.norm), 0.0
    if norm and step.median_norm is not None and step.median_norm >= 0:
        share = max(step.median_norm / norm, sys.float_info.min)  # 0 would stand for unknown.
    return Point(step.number, cost, _known(step.rate), _known(step.update_ratio), norm, share)


def _known(value: Optional[float]) -> float:
    return value if value is not None and value < math.inf else 0.0


def _what_is_not_finite(step: Step) -> Optional[str]:
    if step.reason == NONFINITE_GRADIENT:
        return OVERFLOW if step.is_scaled else "gradient"
    return "loss" if step.reason == NONFINITE_LOSS else None


def _why_it_is_idle(step: Step) -> Optional[str]:
    if step.skipped:
        return ALL_SKIPPED
    if step.rate == 0:
        return ZERO_RATE
    return ZERO_GRADIENT if step.norm == 0 else None
