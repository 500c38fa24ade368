"""The rows of the table of verdicts that tell whether a run that has not broken has learnt."""

import math
from typing import Optional

from allennlp_clip.diagnosis import proofs
from allennlp_clip.diagnosis import thresholds as limits
from allennlp_clip.diagnosis.facts import Trend
from allennlp_clip.diagnosis.observations import Diagnosis, Observations


def unread(run: Observations) -> Optional[Diagnosis]:
    """Gives no verdict on a log of which too much could not be read."""
    return Diagnosis("cannot_judge", run.unread) if run.unread else None


def not_learning(run: Observations) -> Optional[Diagnosis]:
    """Finds a run that surely is no better than at its start."""
    trend = run.trend
    score = run.score_trend
    validation = run.validation
    if trend is None or not _shows_the_start(trend) or (score and score.has_improved):
        return None
    if trend.setback and (run.sees_every_step or trend.has_a_large_gain):
        return None
    shown = trend.curve.shown
    count = sum(window.size for window in trend.windows)
    course = f"The {trend.curve.name} began at {shown(trend.start)}, and is {shown(trend.late)}"
    for classes in (2, 3):
        ratios = (level / math.log(classes) for level in (trend.start, trend.late))
        if count >= limits.WINDOW_STEPS and all(abs(r - 1) < limits.SMALL_CHANGE for r in ratios):
            return Diagnosis("not_learning", f"{course}, as when guessing among {classes} classes.")
    if run.validation_has_improved:
        return None
    is_worse = trend.z_score(trend.late, trend.start, trend.point_noise) > limits.SURE_Z_SCORE
    # A high score may have been reached before the first validation, as in a fine-tune.
    is_stuck = validation is not None and validation.is_flat and not validation.is_a_high_score
    if (trend.is_flat or is_worse) and (count >= limits.WINDOW_STEPS or is_stuck):
        return Diagnosis("not_learning", f"{course}.")
    has_hardly_moved = not trend.has_improved or (trend.ends_near_its_start and trend.has_stalled)
    if validation is not None and is_stuck and has_hardly_moved:
        stays = f"{validation.curve.name} stays at {validation.curve.shown(validation.now)}"
        return Diagnosis("not_learning", f"{course}. Validation {stays}.")
    return None


def bad_data_has_passed(run: Observations) -> Optional[Diagnosis]:
    """Finds a stretch of bad data from which the run has recovered."""
    if run.training.name != "loss":
        return None
    for then in run.passed_setbacks:
        cause = proofs.bad_data(then)
        if cause is not None:
            first = proofs.first_bad_step(then)
            last = proofs.last_bad_step(then) or then.windows[-1].last_step
            evidence = f"The loss was high from step {first} to step {last}."
            return Diagnosis("bad_data", evidence, first, cause, last)
    return None


def worse_on_validation(run: Observations) -> Optional[Diagnosis]:
    """Finds a run that has got worse on validation. It overfits if its training loss fell too."""
    score, loss = run.score_trend, run.validation_loss_trend
    worse = score if score and score.setback else None
    if worse is None and loss is not None and loss.is_surely_above_best(loss.now):
        least_rise = 2 * limits.SMALL_CHANGE * max(abs(loss.best), loss.gain)
        has_risen = loss.setback or loss.now - loss.best > least_rise
        best_step = loss.windows[max(0, loss.best_index)].last_step
        # A score outranks the loss, so stopping there must have been better for it too.
        is_outranked = score is not None and (
            score.has_improved_since(score.index_of(best_step))
            or score.now - score.best <= limits.NEGLIGIBLE_CHANGE * abs(score.best)
        )
        worse = loss if has_risen and not is_outranked else None
    if worse is None:
        return None
    step = worse.windows[max(0, worse.best_index)].last_step
    trend = run.trend
    evidence = f"Validation {worse.describe_rise()}"
    is_a_loss = trend is not None and trend.curve.name == "loss"
    if (
        trend
        and is_a_loss
        and trend.has_improved
        and trend.has_improved_since(trend.index_of(step))
    ):
        return Diagnosis("overfitting", f"{evidence} The training loss went on falling.", step + 1)
    return None if worse is loss and score is not None else Diagnosis("setback", evidence, step + 1)


def some_losses_were_not_finite(run: Observations) -> Optional[Diagnosis]:
    """Finds a run that has outlived a loss that was not finite."""
    steps = run.nonfinite_steps
    if not len(steps):
        return None
    more = f"It had {len(steps)} such losses in all. " if len(steps) > 1 else ""
    evidence = more + _progress(run)
    return Diagnosis("nonfinite_loss", evidence, int(steps[0]))


def in_doubt(run: Observations) -> Optional[Diagnosis]:
    """Gives no verdict where nothing has surely improved, or something speaks against the run."""
    reason = _why_it_may_not_have_learnt(run) or _what_speaks_against_it(run) or _stuck_score(run)
    return Diagnosis("cannot_judge", f"{_progress(run)} {reason}".strip()) if reason else None


def stopped(run: Observations) -> Optional[Diagnosis]:
    """Finds a run that was learning, and ended with an error. An interrupt is none."""
    if run.error is None or run.error.startswith("KeyboardInterrupt"):
        return None
    return Diagnosis("stopped", f"{_progress(run)} Then it ended with an error.")


def healthy(run: Observations) -> Diagnosis:
    """Calls a run healthy. The rows before it have left a sure gain, and nothing against it."""
    spike = " It has recovered from a spike." if run.passed_setbacks else ""
    return Diagnosis("healthy", _progress(run) + spike)


def _why_it_may_not_have_learnt(run: Observations) -> Optional[str]:
    """Returns why the log does not show a sure gain, or `None` if it does."""
    trend, score = run.trend, run.score_trend
    if score is not None and score.has_improved:
        return None
    if trend is not None and trend.curve.name == "loss":
        if run.is_cross_entropy and trend.late > math.log(limits.LARGEST_VOCABULARY):
            return "That cross-entropy is higher than that of guessing."
        if trend.late - trend.start > limits.LARGE_CHANGE * abs(trend.start):
            return "It ends well above where it began."
        if trend.may_begin_blown_up:
            return "The log lacks the untrained loss, and a run that blew up at once falls so too."
        if _fell_only_with_the_rate(trend):
            return "It fell only as the rate was cut, as the loss of an unstable run does too."
    if run.validation_has_improved:
        return None
    if trend is None and run.training.windows:
        return "The loss measures no progress, as in reinforcement or adversarial learning."
    if trend is None or sum(window.size for window in trend.windows) < limits.LASTING_WINDOWS:
        return f"The log has too few values of the {run.training.name} to show a trend."
    if not trend.has_improved:
        return (
            f"The {trend.curve.name} shows no sure gain, and is too short or noisy to rule one out."
        )
    if trend.curve.name == "loss" and trend.ends_near_its_start and trend.has_stalled:
        return "It soon stalled, as that of a fine-tune may, or of a model with a single answer."
    return None


def _what_speaks_against_it(run: Observations) -> Optional[str]:
    """Returns anything that is at odds with calling the run healthy."""
    trend, score = run.trend, run.score_trend
    is_alone = trend is not None and run.validation is None and trend.now > 2 * trend.best > 0
    if trend is not None and is_alone and trend.has_lost(2 * limits.SMALL_CHANGE, trend.now):
        return f"But it had been {trend.curve.shown(trend.best)}."
    validation = run.validation
    if validation and validation.now - validation.start > limits.SMALL_CHANGE * abs(
        validation.start
    ):
        return "So it ends worse on validation than it began."
    if run.validation_loss is not None and run.validation_loss.nonfinite is not None:
        return "But its validation loss is not finite."
    if score is not None and score.is_constant:
        has_room_to_rise = 0 < -score.now < (1 - limits.SMALL_CHANGE) * score.full_marks
        if has_room_to_rise:
            return f"But validation {score.curve.name} has never moved."
    if (
        score is not None
        and score.curve.metric[0] == "+"
        and (score.now == 0 or score.is_a_low_accuracy)
    ):
        is_rising = score.has_a_large_gain and not score.has_stalled
        name = score.curve.name
        value = score.curve.shown(score.now)
        return None if is_rising else f"But validation {name} is only {value}."
    return None


def _stuck_score(run: Observations) -> Optional[str]:
    """Returns the evidence if a score on the training batches has not followed the loss."""
    score = Trend.of(run.training_score, limits.SMALL_CHANGE)
    if score is None or len(score.windows) < limits.WINDOW_STEPS:
        return None
    if score.has_improved or score.is_a_high_score:
        return None
    start, end = score.curve.shown(score.start), score.curve.shown(score.late)
    return f"But the training {score.curve.name} shows no sure gain, from {start} to {end}."


def _fell_only_with_the_rate(trend: Trend) -> bool:
    """Returns whether a small fall came only after a long plateau at the highest rate."""
    high = max(window.rate for window in trend.windows) / limits.RATE_CHANGE_FACTOR
    end = max(index for index, window in enumerate(trend.windows, 1) if window.rate >= high)
    if not limits.LASTING_WINDOWS <= end < len(trend.windows) or not trend.has_improved:
        return False
    return trend.levels[end - 1] < math.inf and not trend.until(end).has_improved


def _shows_the_start(trend: Trend) -> bool:
    """Returns whether the log begins near the run's start. A resumed run may have converged."""
    return trend.windows[0].first_step <= limits.HALF * trend.windows[-1].last_step


def _progress(run: Observations) -> str:
    """Says where the training metric and validation began and ended."""
    sentences = []
    for prefix, trend in (("The", run.trend), ("Validation", run.validation)):
        if trend is not None and len(trend.windows) > 1:
            start = trend.curve.shown(trend.start)
            now = trend.curve.shown(trend.now)
            sentences.append(f"{prefix} {trend.curve.name} went from {start} to {now}.")
    return " ".join(sentences)
