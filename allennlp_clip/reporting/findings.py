"""Says in plain words what a run's metrics show. What to do about it is `advice`'s job."""

from typing import Iterator, Optional, Sequence, Tuple

import numpy as np

from allennlp_clip.diagnosis import causes, criteria
from allennlp_clip.diagnosis.norms import HARMFUL_SPIKE, lower_median
from allennlp_clip.diagnosis.validation import Scores, scores_of
from allennlp_clip.diagnosis.verdict import Verdict
from allennlp_clip.reporting.clipping_findings import (
    Finding,
    clipping_findings,
    percent,
    rate_excess,
)
from allennlp_clip.reporting.layer_findings import layer_findings
from allennlp_clip.storage.log import files, step_log
from allennlp_clip.storage.log.outcome import Metric
from allennlp_clip.storage.log.run import Run

# The findings that are verdicts, the gravest first.
_VERDICTS = {
    **{"diverged": "diverged", "dead": "dead", "learning_rate_too_high": "rate too high"},
    **{"not_learning": "not learning", "overfitting": "overfitting", "setback": "setback"},
    "cannot_judge": "cannot tell",
}
_OPENING = 9  # So many steps give the loss that a run began with.


def findings(verdict: Verdict) -> Iterator[Finding]:
    """Yields (a stable code, a sentence or two), the most urgent first."""
    run, trouble = verdict.run, verdict.trouble
    for code, (step, evidence, _) in run.mistakes.items():
        yield code, f"A check failed at step {step}. {evidence}"
    yield from _ending(run)
    if trouble is not None:
        what = "diverged at" if trouble.code == "diverged" else "has been dead since"
        yield trouble.code, f"The run {what} {when(run, trouble.step)}. {trouble.evidence}"
    for check in (_jump, _rate, _learning, _overfitting, _explosions, _rollbacks):
        yield from check(verdict)
    yield from layer_findings(verdict)
    yield from clipping_findings(run, trouble)
    yield from _context(run) if run.is_ours else ()
    yield from (("unreadable", problem) for problem in run.outcome.unreadable)


def conclusion(verdict: Verdict, found: Sequence[Finding]) -> Tuple[str, str]:
    """Returns the verdict in a word or two, and in a sentence with the metrics that it rests on."""
    texts, trend, scores = dict(found), verdict.trend, verdict.scores
    if verdict.run.mistakes:  # A proof comes before anything that the curves suggest.
        return "mistake", texts[next(iter(verdict.run.mistakes))]
    for code, word in _VERDICTS.items():
        is_borne = code == "learning_rate_too_high" and not causes.too_high_a_rate(verdict)
        if code in texts and not is_borne:
            return word, texts[code]
    parts = []
    if trend is not None and criteria.has_learnt(trend):
        first, last = verdict.shown(trend.first), verdict.shown(trend.now)
        parts.append(f"the {verdict.name} went from {first} to {last}")
    if scores is not None and len(scores.metric.series.steps) > 1:
        parts.append(
            f"validation {scores.metric.name} went from {scores.first:.3g} to {scores.last:.3g}"
        )
    return "healthy", f"The run is healthy: {', and '.join(parts)}."


def when(run: Run, step: int) -> str:
    """Names a step, with its epoch. AllenNLP numbers its epochs from 0."""
    return f"step {step}" if run.unit == "step" else f"epoch {step - 1}"


def overfitting(verdict: Verdict) -> Optional[Scores]:
    """Returns the validation metric that has got worse while the training loss fell, if any has."""
    run = verdict.run
    if verdict.trouble or verdict.has_a_setback or run.outcome.signal or verdict.says_nothing:
        return None
    losses = scores_of(Metric("loss", False, run.outcome.validation_loss))
    if losses and verdict.scores and verdict.scores.is_no_worse_since(losses.best_step):
        losses = None  # The metric outranks the loss, and stopping there would not have helped it.
    for scores in filter(None, [losses, verdict.scores]):
        later = verdict.series.between(scores.best_step).values
        early, late = later[: len(later) // 2], later[len(later) // 2 :]
        has_fallen = len(early) and lower_median(late) < lower_median(early)
        if has_fallen and scores.loss_since_best > 2 * scores.margin and not scores.is_near_chance:
            return scores
    return None


def _ending(run: Run) -> Iterator[Finding]:
    last = when(run, run.step[-1])
    if run.outcome.error is not None:
        reason = run.outcome.error.partition("\n")[0]
        yield "stopped", f"Training stopped after {last}. {reason}"
    elif not run.outcome.finished and run.is_ours:
        yield "unfinished", f"The log ends at {last}, with no sign of a finished run."


def _jump(verdict: Verdict) -> Iterator[Finding]:
    if verdict.jump is not None:
        yield (
            "jump_on_resume",
            f"When the run was resumed at step {verdict.jump}, the {verdict.name} went back to "
            "about its first value. The weights seem not to have been loaded.",
        )


def _rate(verdict: Verdict) -> Iterator[Finding]:
    cause, excess, trend = causes.too_high_a_rate(verdict), rate_excess(verdict.run), verdict.trend
    setback = ""
    if verdict.has_a_setback and not verdict.trouble and trend is not None:
        best, now = verdict.shown(trend.best), verdict.shown(trend.now)
        since = when(verdict.run, verdict.onset())
        setback = f"The {verdict.name} had been {best} before {since}, and ends at {now}. "
    if cause is not None:
        yield "learning_rate_too_high", f"{setback}The learning rate is too high. {cause.evidence}"
    elif excess >= 2:
        yield (
            "learning_rate_too_high",
            f"The learning rate is too high: the block shortened its steps {excess:.3g}-fold.",
        )
    if setback and cause is None:
        yield (
            "setback",
            f"{setback}Nothing else shows that the run broke, so the task may have changed.",
        )


def _learning(verdict: Verdict) -> Iterator[Finding]:
    evidence, trouble = causes.not_learning(verdict), verdict.trouble
    if evidence is None and trouble and trouble.code == "dead" and causes.is_too_slow(verdict):
        evidence = "The loss is falling, but slowly. The rate may be too low, or the run too short."
    if evidence is not None:
        yield "not_learning", f"The run is not learning. {evidence}"
    elif not (trouble or verdict.has_a_setback) and (reason := causes.doubt(verdict)):
        yield "cannot_judge", f"The log cannot tell whether the run has learnt. {reason}"


def _overfitting(verdict: Verdict) -> Iterator[Finding]:
    scores = overfitting(verdict)
    if scores is not None:
        yield (
            "overfitting",
            f"The run is overfitting. Validation {scores.metric.name} was {scores.best:.3g} at "
            f"{when(verdict.run, scores.best_step)} and ends at {scores.last:.3g}, while the "
            "training loss went on falling.",
        )


def _explosions(verdict: Verdict) -> Iterator[Finding]:
    """
    Finds losses that exploded and came back.

    An epoch's mean shows even one huge loss. A stretch of high ones shows in the windows.
    """
    run, trend = verdict.run, verdict.trend
    epochs = [(epoch.number, epoch.loss) for epoch in run.outcome.epochs if epoch.loss is not None]
    opening = run.loss[np.isfinite(run.loss)][:_OPENING] if run.unit == "step" else np.zeros(0)
    start = [lower_median(opening)] if len(opening) else []
    for i, (number, loss) in enumerate(epochs):
        earlier = [*start, *(earlier for _, earlier in epochs[:i])][:2]
        # With nothing to start from, only an absurd metric can be told from fast learning.
        usual = min(earlier) if earlier else 100 * max(1.0, min(epoch for _, epoch in epochs))
        if loss > HARMFUL_SPIKE * usual > 0:
            shown = f"{loss:,.0f}" if 100 <= loss < 1e9 else f"{loss:.3g}"
            yield "loss_exploded", f"The training loss of epoch {number} exploded, to {shown}."
            return
    if trend is not None and not (verdict.trouble or verdict.has_a_setback or run.rollbacks):
        spike = criteria.worst_spike(trend)
        if spike is not None:
            yield (
                "recovered",
                f"The {verdict.name} spiked to {verdict.shown(spike.level)} at about "
                f"{when(run, spike.first_step)}, and the run recovered.",
            )


def _rollbacks(verdict: Verdict) -> Iterator[Finding]:
    run = verdict.run
    for step, event in run.rollbacks.items():
        yield (
            "rolled_back",
            f"At step {step} the run went back to its state of step {event.get('to_step')}, "
            f"which cost {event.get('steps_lost')} steps. {event.get('cause')}",
        )
    undone = (len(run.noted("rollback")) - len(run.rollbacks)) // 2
    sat_out = int(run.because("sat_out").sum())
    if undone:
        yield "sat_out", f"{undone} roll-backs were undone, since the old weights did no better."
    elif sat_out:
        yield "sat_out", f"{sat_out} steps were skipped for a roll-back, or by a callback."


def _context(run: Run) -> Iterator[Finding]:
    share = float(np.mean(run.raw_norm > run.norm))
    if share:
        yield (
            "grad_norm",
            f"The trainer's grad_norm acted first, and clipped {percent(share)} of steps. The "
            f"table shows what it left. Before it, norms reached {np.nanmax(run.raw_norm):.3g}.",
        )
    batches = run.noted("nonfinite_batches")
    if batches:
        yield (
            "nonfinite_batches",
            f"{len(batches)} steps had a batch whose loss was not finite, as with no labels. "
            f"Their gradients were finite, so they were taken. The first was step {min(batches)}.",
        )
    abandoned = step_log.set_aside(run.folder / files.LOG_NAME)
    if abandoned:
        names = ", ".join(path.name for path in abandoned[-3:])
        yield "abandoned_steps", f"A resume abandoned some steps, which are kept in {names}."
    first = int(run.step[0])
    was_added = first > 1 and first in run.blocks and not run.holes
    if was_added:
        yield "block_added", f"The block was added on a resume, so the log begins at step {first}."
    starts = sorted(run.blocks)
    changes = [b for a, b in zip(starts, starts[1:]) if run.blocks[a] != run.blocks[b]]
    if changes:
        earlier = run.blocks[starts[starts.index(changes[-1]) - 1]].get("type")
        yield "block_changed", f"The block changed at step {changes[-1]}, from a '{earlier}' block."
    steps = np.concatenate([[first - 1 if was_added else 0], run.step])
    gaps = [(int(steps[i]) + 1, int(steps[i + 1]) - 1) for i in np.flatnonzero(np.diff(steps) > 1)]
    if gaps or run.holes:
        count = sum(last - start + 1 for start, last in gaps)
        spans = ", ".join(str(a) if a == b else f"{a} to {b}" for a, b in gaps[:3])
        lacking = (
            f"The log lacks {count} steps: {spans}{' and more' * (len(gaps) > 3)}. " if gaps else ""
        )
        crash = f"A crash left NUL bytes on line {run.holes[0]}." if run.holes else ""
        yield "gaps", (lacking + crash).strip()
