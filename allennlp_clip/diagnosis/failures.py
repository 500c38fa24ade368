"""The rows of the table of verdicts that find a failure or a setback."""

import math
import re
from typing import Optional

from allennlp_clip.diagnosis import proofs
from allennlp_clip.diagnosis import thresholds as limits
from allennlp_clip.diagnosis.curve import OVERFLOW, ZERO_GRADIENT
from allennlp_clip.diagnosis.facts import Trend
from allennlp_clip.diagnosis.observations import Diagnosis, Observations

_NONFINITE_ERROR = re.compile(r"\b(nan|nans|inf|infinite|non-?finite)\b|NonFinite", re.IGNORECASE)


def not_finite(run: Observations) -> Optional[Diagnosis]:
    """Finds a run whose last steps were not finite, or whose error says so."""
    streak = run.training.nonfinite
    is_fatal = run.error is not None and bool(_NONFINITE_ERROR.search(run.error))
    if streak is not None:
        is_searching = streak.fault == OVERFLOW and streak.since == 1
        least = limits.OVERFLOWS_OF_A_NEW_SCALER if is_searching else limits.NONFINITE_STEPS
        if run.sees_every_step and streak.steps < least and not is_fatal:
            return None
        what = "gradient" if streak.fault == OVERFLOW else streak.fault
        since = streak.since
        evidence = f"The {what} {'is no longer' if since > 1 else 'has never been'} finite."
    elif is_fatal:
        since, evidence = run.last_step + 1, "It stopped on a value that was not finite."
    else:
        return None
    code = "diverged" if since > 1 else "dead"
    since, cause = (
        proofs.explosion_before(run.training, since) if run.training.first_points else (since, None)
    )
    if run.trend is not None and run.trend.setback:
        lead_up = _setback_of(run, run.trend, code)
        if lead_up.since <= since:
            since = lead_up.since
            cause = lead_up.cause or cause
            evidence = f"{lead_up.evidence} {evidence}"
    return Diagnosis(code, evidence, since, cause, is_nonfinite=True)


def cannot_move(run: Observations) -> Optional[Diagnosis]:
    """Finds weights that cannot change: the rate or the gradient is 0, or every step is skipped."""
    streak, trend = run.training.idle, run.trend
    least = limits.IDLE_STEPS if run.sees_every_step else limits.LASTING_WINDOWS
    if streak is None or streak.steps < least or (trend is not None and trend.setback):
        return None
    if run.training.has_moved:
        # A schedule may end at 0, and a loss that has reached 0 has no gradient.
        is_frozen = streak.fault == ZERO_GRADIENT and trend is not None and trend.now != 0
        if not (is_frozen and run.sees_every_step):
            return None
    elif trend is not None and trend.has_improved and not run.sees_every_step:
        return None  # The tool has logged a 0 for what it did not measure.
    evidence = f"{streak.fault.capitalize()} since step {streak.since}."
    return Diagnosis("not_learning", evidence, streak.since, idle=streak.fault)


def diverged(run: Observations) -> Optional[Diagnosis]:
    """Finds a large setback that has lasted, with a sign that the run broke."""
    trend = run.trend
    if trend is None or not trend.setback or _validation_vouches(run, trend):
        return None
    return _lasting_failure(run, trend)


def never_made_up_for_it(run: Observations) -> Optional[Diagnosis]:
    """Finds a run that its rate had broken, and that has since come only part of the way back."""
    trend = run.trend
    # With every step in view, the noise is too small to hide what is left of the setback.
    if trend is None or run.sees_every_step:
        return None
    worst = trend.levels.index(max(trend.levels))
    if not 0 <= trend.best_index < worst:
        return None
    then = trend.until(worst + 1)
    found = _lasting_failure(run, then)
    best_since = min(trend.levels[worst:])
    is_behind = best_since - then.best > limits.LARGE_CHANGE * then.gain
    if not (found and found.blames_the_rate and is_behind) or _validation_vouches(run, then):
        return None
    shown = trend.curve.shown
    levels = shown(then.best), shown(max(then.levels)), shown(best_since)
    evidence = "The {} had been {}, rose to {}, and has come back only to {}."
    return found._replace(evidence=evidence.format(trend.curve.name, *levels))


def _lasting_failure(run: Observations, trend: Trend) -> Optional[Diagnosis]:
    """Returns a failure if a large setback has lasted, and something shows that the run broke."""
    far = [window.level for window in trend.setback if trend.is_far_above_best(window.level)]
    lasting = limits.LASTING_WINDOWS if trend.windows[-1].size > 1 else 2
    if len(far) < lasting:
        return None
    found = _setback_of(run, trend, "diverged")
    lost = [level for level in far if trend.has_lost(limits.MOST, level)]
    # A loss that never fell may be of a kind that drifts up, so it must go further.
    explosion = limits.EXPLOSION ** (1 if trend.has_a_large_gain else 2) * abs(trend.start)
    has_exploded = sum(level > explosion for level in lost) >= lasting
    if found.blames_the_rate or has_exploded:
        return found
    if not run.sees_every_step or run.training.name != "loss":
        return found if len(lost) >= lasting else None
    return found if found.is_sudden and len(lost) >= limits.LEAP_WINDOWS else None


def validation_collapsed(run: Observations) -> Optional[Diagnosis]:
    """Finds a validation metric that has lost much of its best value."""
    validation = run.validation
    if validation is None or not validation.setback:
        return None
    is_training_worse = run.trend is not None and run.trend.has_lost(
        limits.LARGE_CHANGE, run.trend.late
    )
    has_learnt = run.trend is not None and run.trend.has_improved and not is_training_worse
    is_a_score = validation.curve.metric[0] == "+"
    share = limits.LARGE_CHANGE if is_a_score and not has_learnt else limits.HALF
    is_far = validation.now - validation.best > share * abs(validation.best)
    # A validation loss that rises while the training loss falls is overfitting.
    if validation.now < math.inf and not (is_far and (is_a_score or is_training_worse)):
        return None
    since = validation.windows[max(0, validation.calm_index)].last_step + 1
    cause = proofs.too_high_a_rate(run.trend, since - 1) if run.trend else None
    was_poor = is_a_score and -validation.best < limits.HALF * validation.full_marks
    if was_poor and run.trend is not None and run.trend.may_begin_blown_up:
        since, cause = 1, proofs.too_high_from_the_start(run.trend)  # It never was well.
    return Diagnosis("diverged", f"Validation {validation.describe_rise()}", since, cause)


def dead(run: Observations) -> Optional[Diagnosis]:
    """Finds a model that learns nothing, going by its score, its gradient or an early blow-up."""
    trend, score = run.trend, run.score_trend
    evidence = score and _score_of_a_dead_model(score, trend)
    if not evidence and trend and (trend.ends_exploded or not (score and score.has_improved)):
        evidence = _loss_of_a_dead_model(run, trend)
    if not evidence:
        return None
    cause = proofs.too_high_from_the_start(trend) if trend else None
    return Diagnosis("dead", evidence, 1, cause, is_recovering=bool(trend and trend.is_recovering))


def setback(run: Observations) -> Optional[Diagnosis]:
    """Finds a training metric that has given back a part of its gain, for whatever reason."""
    trend = run.trend
    if trend is None or not trend.setback or _validation_vouches(run, trend):
        return None
    # One window that is a little high may be only the unluckiest of many.
    is_real = len(trend.setback) > 1 or trend.is_far_above_best(trend.now)
    return _setback_of(run, trend, "setback") if is_real else None


def _setback_of(run: Observations, trend: Trend, code: str) -> Diagnosis:
    """Dates the training metric's setback, and looks for its cause."""
    since = proofs.first_bad_step(trend)
    cause = None
    if any(trend.is_far_above_best(window.level) for window in trend.setback):
        calm = trend.windows[trend.calm_index].first_step - 1 if trend.calm_index > 0 else 0
        cause = proofs.too_high_a_rate(trend, min(calm, since - 1))
        if cause is None and not run.sees_every_step and trend.calm_index <= 0:
            cause = proofs.too_high_from_the_start(trend)
        if cause is None and trend.curve.name == "loss":
            cause = proofs.bad_data(trend)
    healthy = trend.levels[trend.calm_index] if trend.calm_index >= 0 else trend.best
    # Old weights that do no better than untrained ones are no healthier than the present ones.
    halfway = (healthy + min(trend.now, max(trend.start, 3 * abs(healthy)))) / 2
    return Diagnosis(
        code,
        f"The {trend.describe_rise()}",
        since,
        cause,
        until=proofs.last_bad_step(trend) if cause and cause.code == proofs.DATA else None,
        is_sudden=proofs.is_a_leap(trend) and not proofs.has_a_new_scale(trend),
        is_recovering=trend.is_recovering,
        level=trend.now,
        limit=halfway if trend.curve.name == "loss" else math.inf,
    )


def _validation_vouches(run: Observations, trend: Trend) -> bool:
    """Returns whether validation has improved, and is at its best during the training's setback."""
    validation = run.validation
    if validation is None or trend.ends_exploded or not validation.has_improved:
        return False
    is_recent = validation.windows[-1].last_step >= trend.setback[0].first_step
    # A validation loss also falls as a model comes down from a blow-up.
    is_from_before = validation.windows[0].first_step < trend.setback[0].first_step
    can_tell = is_from_before or (
        validation is run.score_trend and not validation.is_a_low_accuracy
    )
    return is_recent and can_tell and not validation.is_surely_above_best(validation.now)


def _score_of_a_dead_model(score: Trend, trend: Optional[Trend]) -> Optional[str]:
    """Returns the evidence if a validation score stays at 0, at one value, or low."""
    last, stays = score.levels[-limits.LASTING_WINDOWS :], f"Validation {score.curve.name} stays at"
    if len(last) < limits.LASTING_WINDOWS or score.curve.metric[0] != "+":
        return None
    if not any(last):
        return f"{stays} 0."
    is_poor = score.best < 0 and not score.is_a_high_score
    if is_poor and len(set(last)) == 1 and not score.has_improved:
        return f"{stays} exactly {score.curve.shown(score.now)}, as when every answer is the same."
    has_no_gain = trend is None or trend.ends_near_its_start
    if score.is_a_low_accuracy and (
        (has_no_gain and not score.has_improved) or (trend and trend.may_begin_blown_up)
    ):
        return f"{stays} {score.curve.shown(score.best)} or less."
    return None


def _loss_of_a_dead_model(run: Observations, trend: Trend) -> Optional[str]:
    """Returns the evidence if the loss is stuck after a vanished gradient or an early blow-up."""
    if not trend.curve.is_positive or len(trend.windows) <= limits.LASTING_WINDOWS:
        return None
    course = f"The loss began at {trend.start:.3g}, and stays at {trend.now:.3g}."
    shares = [point.share for point in trend.curve.first_points]
    shares += [window.share for window in trend.windows]
    recent = shares[-limits.LASTING_WINDOWS :]
    has_vanished = 0 < max(recent) * limits.EXPLOSION**2 < max(shares)
    if has_vanished and trend.now > trend.start / limits.EXPLOSION and not trend.is_recovering:
        return f"{course} The gradient has vanished from most of the model."
    start = min(trend.start, trend.levels[0])  # One hard first batch must not make a recovery.
    has_leapt = trend.early_peak or max(trend.levels[: limits.LASTING_WINDOWS + 1]) > 2 * start
    is_learning = trend.is_recovering and trend.now < start
    if not has_leapt or trend.late < limits.MOST * start or is_learning:
        return None
    if run.sees_every_step:
        is_wrecked = max(point.update_ratio for point in trend.early_points) > limits.LONG_UPDATE
    else:  # One hard batch is no blow-up.
        high = max(2 * trend.start, trend.above(trend.late, limits.SURE_Z_SCORE))
        is_wrecked = sum(point.cost > high for point in trend.early_points) > 1
    has_exploded = max(trend.early_peak or 0, *trend.levels) > limits.EXPLOSION * trend.start
    return course if is_wrecked or has_exploded else None
