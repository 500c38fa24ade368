"""What the step log shows to be wrong with the clipping itself."""

import math
from typing import Iterator, Tuple

import numpy as np

from allennlp_clip.diagnosis.observations import Diagnosis
from allennlp_clip.diagnosis.series import lower_median
from allennlp_clip.results import COLLAPSE_FACTOR, NONFINITE_GRADIENT
from allennlp_clip.storage.log.reader import LoggedSteps, rules_in

Finding = Tuple[str, str]

_MIN_NORMS, _SAME_NORM, _HIGHEST_LIMIT = 10, 1e-4, 10  # To tell that a norm has been clipped.
_MANY_SKIPS = 0.05  # As a share of the steps.


def clipping_findings(log: LoggedSteps, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Yields the findings on the skips, the threshold and any other clipping."""
    if not diagnosis.has_failed:
        yield from _skips(log)
    # After a failure, any threshold is far below the norms, which says nothing about it.
    yield from _collapse(log, log.step < (diagnosis.since if diagnosis.has_failed else math.inf))
    if not diagnosis.has_failed and rate_excess(log) < 2:
        yield from _collapsed_parts(log)
    yield from _upstream(log)


def percent(share: float) -> str:
    """Formats a share, and never rounds it to 0% or 100% unless it is that."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{100 * share:.1f}%"


def limits_norm(log: LoggedSteps) -> bool:
    """Returns whether the log's `threshold` is a limit on the norm, and not on single elements."""
    is_value = any(rule["type"] == "value" for rule in rules_in(log.block))
    return not is_value and not log.noted("limits_elements")


def rate_excess(log: LoggedSteps) -> float:
    """Returns by what factor the steps had to be shortened, for the learning rate's sake."""
    own_ceiling = log.block.get("max_learning_rate", np.inf)
    if log.lowered_peak and log.lowered_peak < float(f"{own_ceiling:.2g}"):
        lowered = (log.learning_rate_factor > 0) & (log.learning_rate_factor < 1)
        return 1 / float(log.learning_rate_factor[lowered][-1])
    steps = np.flatnonzero(log.norm > 0)[-max(100, len(log.norm) // 2) :]
    is_bound = log.because("step_length", "loss")[steps] & (log.norm_after[steps] > 0)
    with np.errstate(all="ignore"):
        factors = np.where(is_bound, log.norm[steps] / log.norm_after[steps], 1.0)
    return lower_median(factors) if len(steps) else 1.0


def _skips(log: LoggedSteps) -> Iterator[Finding]:
    """Finds more steps with a non-finite gradient than a loss scaler explains."""
    is_unexplained = log.because(NONFINITE_GRADIENT, None) & np.isnan(log.norm)
    skipped = np.flatnonzero(log.skipped & is_unexplained & log.has_stood)
    routine = max(2 * _MIN_NORMS, _MANY_SKIPS * len(log.step)) if log.is_scaled.any() else 0
    if len(skipped) > routine:
        name = log.words[np.bincount(log.largest[skipped]).argmax()]
        where = f", most often in '{name}'" if name else ""
        yield (
            "skips",
            f"{len(skipped)} of {len(log.step)} steps had a non-finite gradient and were skipped, "
            f"first at step {log.step[skipped[0]]}{where}.",
        )


def _upstream(log: LoggedSteps) -> Iterator[Finding]:
    norms = log.raw_norm[log.raw_norm > 0]
    if len(norms) < _MIN_NORMS or "clipped_upstream" in log.mistakes:
        return
    limit = float(f"{norms.max():.2g}")
    share = float(np.mean(np.abs(norms / limit - 1) < _SAME_NORM))
    if share > 0.5 and abs(norms.max() / limit - 1) < _SAME_NORM and limit <= _HIGHEST_LIMIT:
        yield (
            "clipped_upstream",
            f"{percent(share)} of the norms are exactly {limit:g}, and none is higher. Something "
            "clips the gradients before the block sees them, which hides their spikes.",
        )


def _collapse(log: LoggedSteps, is_healthy: np.ndarray) -> Iterator[Finding]:
    """Finds a threshold that ends far below the norms, whether it is fixed or has sunk there."""
    for_rate = log.because("step_length", "loss")
    both = np.flatnonzero(
        is_healthy & (log.norm > 0) & (log.threshold >= 0) & ~for_rate & ~log.skipped
    )
    if not limits_norm(log) or len(both) < 3:
        return
    recent = both[-max(3, len(both) // 10) :]
    limit = lower_median(log.threshold[recent])
    usual = lower_median(log.norm[recent])
    if limit * COLLAPSE_FACTOR >= usual:
        return
    numbers = f"{limit:.3g}, against a usual norm of {usual:.3g}"
    is_fixed = any(rule.get("max_norm") == limit for rule in rules_in(log.block))
    if is_fixed or np.ptp(log.threshold[both]) == 0:
        yield "too_low", f"The threshold is far below the norms: {numbers}."
    else:
        yield "collapsed", f"The threshold has collapsed: it is {numbers}."


def _collapsed_parts(log: LoggedSteps) -> Iterator[Finding]:
    names = [
        f"'{name}'"
        for name, part in log.parts.items()
        if part.moved and np.median(part.recent_ratios or [0]) > COLLAPSE_FACTOR
    ]
    if names:
        some = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        yield "collapsed", f"The threshold has collapsed to far below the norms in {some}."
