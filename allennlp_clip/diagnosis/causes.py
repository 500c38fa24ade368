"""Whether the metrics show why a run went wrong: too high a rate, or nothing to learn from."""

import math
from typing import NamedTuple, Optional

import numpy as np

from allennlp_clip.diagnosis import course, criteria
from allennlp_clip.diagnosis.norms import lower_median, tenth
from allennlp_clip.diagnosis.verdict import Verdict

_RISEN = 1.2
_AT_ONCE = 20  # Trouble within so many steps needs no other cause than the rate.
_LONG_UPDATE = 0.05
_SLIDE = 3  # Windows. A bad batch does its harm at once, and too high a rate bit by bit.
_MIN_STEPS = 10


class Rate(NamedTuple):
    """The finding that the learning rate was too high."""

    evidence: str
    last_healthy: Optional[float]
    """`None` if the run never was."""
    fatal: float


def too_high_a_rate(verdict: Verdict) -> Optional[Rate]:
    """Returns the evidence that the learning rate harmed the run, or `None` if there is none."""
    run, trend, trouble = verdict.run, verdict.trend, verdict.trouble
    rates = run.rate_in_force
    if not rates or not rates.values.max() > 0:
        return None
    if not (trouble or verdict.has_a_setback):
        return _made_worse(verdict)
    if trend is None or (trouble and trouble.code == "dead" and not _was_hit(verdict)):
        return None
    onset = trouble.step if trouble else verdict.onset()
    reach = max(2 * trend.windows[-1].size, (int(run.step[-1]) - onset) // 5)
    before, during = rates.between(0, onset - 1).values, rates.between(onset).values[:reach]
    fatal = float(during.max() if len(during) else before[-1])
    last = float(before[-1]) if len(before) and before[-1] > 0 else None
    updates = run.series(run.update_ratio).between(onset - reach, onset).values
    is_early = onset <= max(_AT_ONCE if run.unit == "step" else 1, rates.steps[0])
    if last is not None and fatal > _RISEN * lower_median(before):
        evidence = f"It was last healthy at a rate of {last:.3g}, which rose to {fatal:.3g}."
    elif trouble and is_early:
        last, evidence = None, f"It went wrong from the start, at a rate of {fatal:.3g}."
    elif len(updates) and lower_median(updates) > _LONG_UPDATE:
        share = lower_median(updates)
        evidence = f"At a rate of {fatal:.3g}, each step moved the weights by {share:.0%}."
    elif trouble and _slid(verdict):
        evidence = f"At a rate of {fatal:.3g}, the {verdict.name} climbed bit by bit."
    else:
        return None
    return Rate(evidence, last, fatal)


def _made_worse(verdict: Verdict) -> Optional[Rate]:
    """
    Finds a run that got worse on validation and gained nothing in training.

    Too low a rate leaves a model as it was. Only too high a one harms it and gains nothing.
    """
    scores, trend, rates = verdict.scores, verdict.trend, verdict.run.rate_in_force
    if scores is None or trend is None or scores.has_improved or not verdict.series:
        return None
    costs, fatal = scores.metric.costs.values, float(rates.values.max())
    has_gained = trend.errors(trend.first, trend.late) > criteria.SIGNIFICANT_Z_SCORE
    if has_gained or costs[-1] - costs[0] <= scores.margin:
        return None
    return Rate(
        f"At a rate of {fatal:.3g}, validation {scores.metric.name} went from {scores.first:.3g} "
        f"to {scores.last:.3g}, and the training {verdict.name} did not fall.",
        None,
        fatal,
    )


def stands_still(verdict: Verdict) -> Optional[str]:
    """Returns any evidence that the weights cannot change, which no block can cure."""
    run = verdict.run
    rates, norms = run.series(run.learning_rate).values, run.series(run.norm)
    losses = run.series(run.loss).values
    if run.step[-1] < _MIN_STEPS and (run.outcome.error is None or not run.is_ours):
        return None
    if len(losses) and (losses == math.inf).all() and run.is_ours:
        return "No loss was ever finite. Look at the labels: if all are masked, the loss is 0 / 0."
    if len(rates) > 1 and not rates.any():
        return "The learning rate is 0 on every step. Look at the rate and at its scheduler."
    last = int(np.flatnonzero(np.append(1, norms.values))[-1])  # How many came before the zeros.
    # A tool may log a norm that it has not measured, and a loss that is fitted has no gradient.
    is_excused = (not last and verdict.has_learnt) or (last and not losses[-1:].any())
    if not is_excused and len(norms.values) - last > 1 and not last:
        return (
            "The gradient is exactly 0 on every step. The usual causes are labels that are all "
            "masked, a loss that is detached or constant, and zero_grad() after backward()."
        )
    if not is_excused and last and run.step[-1] - norms.steps[last - 1] > _MIN_STEPS:
        is_lasting = len(norms.values) - last > 2 and not verdict.trouble
        since = f"The gradient has been exactly 0 since step {norms.steps[last - 1] + 1}."
        return f"{since} Look for weights that were frozen there." if is_lasting else None
    if run.is_ours and run.skipped.all():
        return "Every step was skipped, so the weights have never changed."
    return None


def not_learning(verdict: Verdict) -> Optional[str]:
    """Returns the evidence that a run is not learning, and the usual causes, or else `None`."""
    run, trend = verdict.run, verdict.trend
    standstill, scores = stands_still(verdict), verdict.scores
    if standstill is not None or trend is None or verdict.trouble:
        return standstill
    classes, is_scored = criteria.chance_level(trend), scores and scores.metric.higher_is_better
    has_improved = scores is not None and scores.has_improved
    count = len(verdict.series.steps)
    if classes and count >= _MIN_STEPS and not (is_scored and has_improved):
        return (
            f"The loss began at {trend.first:.3g} and is {trend.late:.3g}, which is that of "
            f"guessing among {classes} classes."
        )
    if has_improved or verdict.has_a_setback or count < (_MIN_STEPS if run.unit == "step" else 3):
        return None
    start = f"The {verdict.name} began at {verdict.shown(trend.first)}"
    hidden = course.most_gained(verdict.series, trend)
    if hidden is not None:
        text = f"{start}, and is no better at {verdict.shown(trend.late)}."
        if scores is not None and scores.is_unmoved:
            return f"{text} Validation {scores.metric.name} stays at {scores.last:.3g}."
        return text if hidden < criteria.MEANINGFUL_CHANGE else None
    has_never_improved = (
        scores and len(scores.metric.series.steps) > 2 and scores.best == scores.first
    )
    if scores and has_never_improved and criteria.has_stalled(trend):
        return f"{start} and soon stalled, and validation {scores.metric.name} never improved."
    return None


def doubt(verdict: Verdict) -> Optional[str]:
    """
    Returns why the metrics do not show whether a run without any trouble has learnt, if they do
    not.
    """
    trend, scores, blow_up = verdict.trend, verdict.scores, verdict.blow_up
    if not verdict.has_learnt:
        if verdict.says_nothing:
            return (
                "The loss does not measure progress, as in reinforcement or adversarial learning."
            )
        if trend is None:
            return "The log has no loss."
        return f"The {verdict.name} has too few or too noisy values to show a small gain."
    if scores is not None and scores.metric.higher_is_better:
        is_low = scores.is_near_chance and len(scores.metric.series.steps) > 1
        change = f"{scores.metric.name} went only from {scores.first:.3g} to {scores.last:.3g}"
        return f"Validation {change}. Compare that with guessing." if is_low else None
    if trend is None or verdict.name != "loss" or (blow_up and blow_up.has_recovered):
        return None
    if scores is None and criteria.has_stalled(trend):
        return (
            f"The loss fell only from {trend.first:.3g} to {trend.late:.3g}, and has stalled. A "
            "fine-tune may do so, and so does a model that has one answer to everything."
        )
    if blow_up is None and not course.may_begin_blown_up(verdict.series, trend):
        return None
    return (
        f"The loss was {blow_up.peak if blow_up else trend.opening:.3g} near the start, and has "
        f"come down to {trend.now:.3g}. A run that blew up in its first steps looks so too. "
        "Compare it with the untrained loss."
    )


def is_too_slow(verdict: Verdict) -> bool:
    """Returns whether the loss is surely falling, but has hardly left its start."""
    trend = verdict.trend
    if trend is None or not criteria.is_near(trend.late, trend.first):
        return False
    return trend.late_fall_errors > criteria.SIGNIFICANT_Z_SCORE and not _was_hit(verdict)


def has_never_moved(verdict: Verdict) -> bool:
    """Returns whether the loss has stayed where it began, with no mark of too high a rate."""
    trend = verdict.trend
    if (
        trend is None
        or verdict.series is verdict.run.outcome.epoch_losses
        or verdict.run.unit != "step"
        or verdict.series.steps[0] > _AT_ONCE
    ):
        return False  # The start is not in the log.
    if not np.isfinite(verdict.series.values).all() or verdict.run.skipped.any():
        return False
    return not (criteria.has_learnt(trend) or criteria.has_a_setback(trend) or _was_hit(verdict))


def _was_hit(verdict: Verdict) -> bool:
    """
    Returns whether the first steps show the harm of too high a rate.

    A run can be dead of too low a rate as well. Too high a one leaves a mark at the start.
    """
    trend, run = verdict.trend, verdict.run
    assert trend is not None
    early = verdict.series.values[: max(_AT_ONCE, tenth(verdict.series.values))]
    updates = run.series(run.update_ratio).values
    has_jumped = (
        early[early < math.inf] > trend.above(trend.opening, criteria.SIGNIFICANT_Z_SCORE)
    ).any()
    has_sunk_at_once = (
        criteria.has_learnt(trend) and trend.late_fall_errors < criteria.SIGNIFICANT_Z_SCORE
    )
    has_leapt = has_jumped or verdict.blow_up is not None
    return bool(has_leapt or has_sunk_at_once or (len(updates) and updates.max() > _LONG_UPDATE))


def _slid(verdict: Verdict) -> bool:
    trend = verdict.trend
    assert trend is not None
    later = trend.levels[trend.last_calm_index + 1 :]
    halfway = trend.best + min(trend.rise, max(trend.gain, abs(trend.best))) * 2 / 3
    return int(np.argmax(np.append(later, math.inf) > halfway)) >= _SLIDE - 1
