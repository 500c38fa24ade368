"""Tells whether a recorded run has failed, and since which step."""

import math
from typing import List, NamedTuple, Optional

import numpy as np

from allennlp_clip.diagnosis import course, criteria, evidence, judge, norms
from allennlp_clip.diagnosis.norms import HARMFUL_SPIKE, lower_median
from allennlp_clip.diagnosis.replay import nonfinite_in_a_row, replay
from allennlp_clip.diagnosis.trend import ORDER_OF_MAGNITUDE, Trend
from allennlp_clip.diagnosis.validation import Scores, scores_of
from allennlp_clip.storage.log.outcome import Series
from allennlp_clip.storage.log.run import Run

_POOR_SCORE, _POOR_LOSS = 1 / 3, 0.6  # The second is a share of the first loss.
_MAX_NORMS = 100_000


class Trouble(NamedTuple):
    """When and how a run failed."""

    step: int
    """The first step that did damage. A checkpoint from before it is healthy."""
    code: str
    """`"diverged"` or `"dead"`."""
    evidence: str


class Verdict:
    """
    What the judge finds when the log is replayed to it, with hindsight: it knows how the run
    ended, and what validation said.
    """

    trend: Optional[Trend]

    def __init__(self, run: Run) -> None:
        self.run, signal = run, run.outcome.signal
        self._figure = "-loss"
        if signal:
            self._figure = ("+" if signal.higher_is_better else "-") + signal.name
        self._replay(signal.costs if signal else _losses(run))
        self.jump = self._find_jump()
        """The step at which a resume seems to have lost the weights."""
        if self.jump is not None:
            self._replay(self.series.between(self.jump))
        validation = run.outcome.validation
        if validation is not None and self.jump is not None:
            validation = validation._replace(series=validation.series.between(self.jump))
        self.scores: Optional[Scores] = scores_of(validation)
        self.is_worse_on_validation = bool(self.scores and self.scores.has_collapsed(True))
        says_nothing = not signal and bool(self.trend and criteria.says_nothing(self.trend))
        self.says_nothing = says_nothing and not self.is_worse_on_validation
        if self.says_nothing:
            self.trend = None
        self.blow_up = self._find_blow_up()
        stuck = self._stuck_on_nonfinite()
        found = [self._diverged() or self._stopped_by_the_guard() or self._dead(), stuck]
        self.trouble = min(filter(None, found), default=None, key=lambda trouble: trouble.step)
        self.is_stuck_on_gradients = (
            bool(stuck) and self.trouble is stuck and run.loss[-1] < math.inf
        )
        """Whether the loss is finite, and the gradients no longer are."""

    def _replay(self, series: Series) -> None:
        self.series, self.judge = series, replay(self.run, self._figure, series)
        self.name, self.shown, self.trend = self.judge.name, self.judge.shown, self.judge.trend()

    @property
    def has_learnt(self) -> bool:
        """Whether the training or the validation metric has surely improved."""
        by_validation = self.scores is not None and self.scores.has_improved
        return by_validation or bool(self.trend and criteria.has_learnt(self.trend))

    @property
    def has_a_setback(self) -> bool:
        """Whether the training metric is above its best, with no good validation since."""
        return (
            bool(self.trend and criteria.has_a_setback(self.trend))
            and not self._validation_is_healthy()
        )

    @property
    def was_ever_well(self) -> bool:
        """A run that got nowhere even at its best has no checkpoint that is worth going back to."""
        trend, scores = self.trend, self.scores
        if self.trouble is not None and self.trouble.step <= 1:
            return False
        if self.trouble and trend and trend.best_index < 0 and trend.windows[0].first_step <= 1:
            return False  # Its best was the untrained loss.
        if trend is None or scores is None or not scores.metric.higher_is_better:
            return True
        is_poor = 0 <= scores.best < _POOR_SCORE * scores.full_marks
        return not (is_poor and trend.best > _POOR_LOSS * trend.first > 0)

    def onset(self) -> int:
        """Returns the step at which the metric left its best for good."""
        trend, run = self.trend, self.run
        assert trend is not None
        step = judge.onset(trend, *self.series)
        is_abrupt = self.series.between(step).values[0] > trend.above(
            trend.best, criteria.SIGNIFICANT_Z_SCORE
        )
        before = self.series.between(0, step - 1).steps
        if len(before) and before[-1] < step - 1:  # A mean over the steps since the record before.
            return int(before[-1]) + 1
        index, limit = int(run.step.searchsorted(step)), HARMFUL_SPIKE * norms.usual_norm(run)
        if is_abrupt and run.unit == "step" and self.series.between(step).values[0] < math.inf:
            # A loss is measured on the weights that the step before left.
            index = max(0, index - 1)
        index = min(index, len(run.step) - 1)
        while index and run.raw_norm[index - 1] > limit:
            index -= 1
        return int(run.step[index])

    def _find_blow_up(self) -> Optional[course.BlowUp]:
        """
        Finds an early leap of the loss.

        A validation score, where there is one, says whether the run has recovered.
        """
        scores, is_loss = self.scores, self.run.outcome.signal is None
        found = course.find_blow_up(self.series, self.trend) if self.trend and is_loss else None
        if found is None or scores is None or not scores.metric.higher_is_better:
            return found
        is_good = scores.last > _POOR_SCORE * scores.full_marks and scores.is_at_its_best
        return found._replace(has_recovered=is_good or bool(found.has_recovered))

    def _validation_is_healthy(self) -> bool:
        """
        Returns whether validation, since the training metric rose, is as good as it has ever been.
        """
        scores = self.scores
        if scores is None or self.trend is None or self.trend.now == math.inf:
            return False
        steps = scores.metric.series.steps
        is_recent = steps[-1] >= self.trend.windows[-1].first_step
        is_healthy = scores.is_at_its_best and not scores.is_near_chance
        return is_recent and is_healthy and steps[0] < self.onset()

    def _has_moved(self) -> bool:
        """Returns whether the loss has risen with no second sign that the run broke."""
        trend, alarm = self.trend, self.judge.alarm
        assert trend is not None
        if self.name != "loss" or trend.now == math.inf or self.is_worse_on_validation:
            return False
        if (alarm and alarm.is_sure) or evidence.cause_of_a_rise(trend):
            return False
        if trend.windows[-1].share:
            return True  # The log is ours, and would show any sign.
        # In a sparse log, losing a real gain must do. An adversary's loss never had one.
        has_halved = not trend.is_positive or trend.best < trend.first / 2
        is_lost = trend.rise > trend.gain / 2 or trend.now > ORDER_OF_MAGNITUDE * abs(trend.best)
        has_exploded = trend.now > course.EXPLOSION * trend.first
        return not (has_exploded or (is_lost and (has_halved or evidence.is_abrupt(trend))))

    def _diverged(self) -> Optional[Trouble]:
        trend, scores, run = self.trend, self.scores, self.run
        has_failed = trend and (criteria.has_diverged(trend) or criteria.never_came_back(trend))
        if (
            trend is not None
            and has_failed
            and not (self._validation_is_healthy() or self._has_moved())
        ):
            ending = "stopped being finite" if trend.now == math.inf else "ended at "
            ending += self.shown(trend.now) if trend.now < math.inf else ""
            step = self.onset()
            was_well = trend.best_index >= 0
            if was_well and scores and scores.best_step > scores.metric.series.steps[0]:
                step = step if scores.is_at_its_best else max(step, scores.best_step + 1)
            text = f"The {self.name} had been {self.shown(trend.best)}, and {ending}."
            return Trouble(step, "diverged", text)
        if scores is not None and scores.has_collapsed(self.has_a_setback):
            step = scores.last_good_step + 1
            ending = f"{scores.last:.3g}" if scores.last < math.inf else "not finite"
            text = f"Validation {scores.metric.name} had been {scores.best:.3g}, and is {ending}."
            return Trouble(step, "diverged", text)
        start = None if run.series(run.loss) else norms.start_of_explosion(run)
        if start is not None:
            return Trouble(start, "diverged", "The gradients exploded, and did not come back.")
        return None

    def _stopped_by_the_guard(self) -> Optional[Trouble]:
        since = self.run.noted("diverged_since").get(int(self.run.step[-1]))
        if type(since) is not int or self.run.outcome.error is None:
            return None
        return Trouble(since, "diverged", "It was stopped for that while it trained.")

    def _stuck_on_nonfinite(self) -> Optional[Trouble]:
        run = self.run
        if run.outcome.signal and (self.series.values == math.inf).all():
            return Trouble(int(run.step[0]), "dead", f"The {self.name} has never been finite.")
        count = int(nonfinite_in_a_row(run)[-1])
        start = len(run.step) - count
        # Other tools log only some steps, or stop at the first.
        least = judge.NONFINITE_STEPS_TO_ALARM if run.is_ours else 1 if run.outcome.error else 3
        if count < least:
            return None
        if (run.loss[start:] == math.inf).all():
            code = "diverged" if start else "dead"
            return Trouble(int(run.step[start]), code, "No loss has been finite since.")
        name = run.words[run.largest[start]]
        where = f" It first shows in {name!r}." if name else ""
        loss = ", though the loss is" if (run.loss[start:] < math.inf).all() else ""
        return Trouble(int(run.step[start]), "dead", f"No gradient since is finite{loss}.{where}")

    def _dead(self) -> Optional[Trouble]:
        """Finds a run whose loss has stayed near its start, with a sign that this is no good."""
        trend, scores, run = self.trend, self.scores, self.run
        if scores is not None and scores.is_frozen:
            text = f"Validation {scores.metric.name} stays at exactly {scores.last:.3g}, as when "
            return Trouble(int(run.step[0]), "dead", f"{text}every answer is the same.")
        if trend is None or self._figure[0] == "+":
            return None
        alarm = self.judge.alarm
        if (
            alarm
            and alarm.code == "dead"
            and alarm.is_sure
            and not (scores and scores.has_improved)
        ):
            return Trouble(alarm.since, "dead", alarm.evidence)
        if trend.late == math.inf or not (run.outcome.finished or scores or len(trend.levels) > 3):
            return None
        if self.blow_up is not None and self.blow_up.has_recovered is False:
            leap = f"The loss began at {trend.opening:.3g}, and leapt to {self.blow_up.peak:.3g}."
            text = f"{leap} It has come back only to {trend.now:.3g}."
            return Trouble(self.blow_up.step, "dead", text)
        # One explosion makes the mean of the first epoch any size.
        is_by_epoch = self.series is run.outcome.epoch_losses or run.unit == "epoch"
        first = float(trend.levels[:2].min()) if is_by_epoch else trend.first
        if not criteria.is_near(trend.late, first):
            return None
        updates, is_flat = (
            run.series(run.update_ratio).values,
            trend.late_fall_errors < criteria.SIGNIFICANT_Z_SCORE,
        )
        text = f"The loss began at {first:.3g}, and stays at {trend.late:.3g}."
        if scores is not None and scores.is_near_chance:
            if not run.outcome.finished and not (is_flat and len(scores.metric.series.steps) > 1):
                return None
            text = f"Validation {scores.metric.name} is {scores.last:.3g}. {text}"
        elif scores is not None and scores.has_improved:
            return None
        elif is_flat and updates[: norms.tenth(updates)].max(initial=0) > evidence.RUINOUS_UPDATE:
            text += f" A step moved the weights by {updates.max():.0%} of their size."
        else:
            return None
        return Trouble(int(self.series.steps[0]), "dead", text)

    def _find_jump(self) -> Optional[int]:
        if self.trend is None:
            return None
        trend, size = self.trend, min(self.trend.windows[0].size, 3)
        for step in sorted({*self.run.outcome.resumes, *self.run.blocks}, reverse=True):
            before = self.series.between(0, step - 1).values[-max(size, trend.windows[0].size) :]
            after = self.series.between(step).values[:size]
            if len(before) and len(after) and after[0] < math.inf:
                then, now = lower_median(before), lower_median(after)
                is_back = (now - then) / 2 > abs(now - trend.first) and after[0] > (now + then) / 2
                if is_back and now > trend.above(then, criteria.SIGNIFICANT_Z_SCORE):
                    return step
        return None


def final_loss(run: Run) -> Optional[float]:
    """Returns the median over the last stretch of steps, or else the last epoch's."""
    losses = run.loss[~np.isnan(run.loss)]
    if len(losses) and run.unit == "step":
        stretch = max(min(25, norms.tenth(losses)), min(3, len(losses)), len(losses) // 200)
        return lower_median(losses[-stretch:])
    return run.outcome.epochs[-1].loss if run.outcome.epochs else None


def healthy_norms(run: Run, steps: int) -> List[float]:
    """Returns the 2-norms of the first `steps` steps, without spikes or any from a failure."""
    if any(block.get("norm_type", 2) != 2 for block in run.blocks.values()):
        return []
    trouble = Verdict(run).trouble
    last = min(steps, trouble.step - 1) if trouble else steps
    found = run.norm[(run.step <= last) & (run.norm > 0)]
    if not len(found):  # Even a run that failed at once began with a finite gradient.
        found = run.norm[(run.step <= steps) & (run.norm > 0)][:1]
    if not len(found):
        return []
    return found[found <= HARMFUL_SPIKE * lower_median(found)][-_MAX_NORMS:].tolist()


def _losses(run: Run) -> Series:
    """
    Returns the series of losses to judge.

    A batch that was skipped for its loss says nothing of the weights, unless all since were.
    """
    is_known = ~np.isnan(run.loss)
    if not is_known.any():
        return run.outcome.epoch_losses
    finite = np.flatnonzero(run.loss < math.inf)
    end = int(finite[-1]) + 1 if len(finite) else 0
    is_lasting = run.outcome.error is not None or is_known[end:].sum() > 2
    is_known[: end if is_lasting else None] &= run.loss[: end if is_lasting else None] < math.inf
    return (
        Series(run.step, run.loss)
        if is_known.all()
        else Series(run.step[is_known], run.loss[is_known])
    )
