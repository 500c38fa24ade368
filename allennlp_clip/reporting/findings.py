"""Says in plain words what a run shows. What to do about it is `advice`'s job."""

from typing import Iterator, Optional, Tuple

import numpy as np

from allennlp_clip.diagnosis.observations import Diagnosis
from allennlp_clip.diagnosis.proofs import DATA
from allennlp_clip.diagnosis.series import Series, lower_median
from allennlp_clip.diagnosis.thresholds import WINDOW_STEPS
from allennlp_clip.reporting.clipping_findings import Finding, clipping_findings, rate_excess
from allennlp_clip.reporting.layer_findings import layer_findings
from allennlp_clip.reporting.run import Run
from allennlp_clip.storage.log.reader import LoggedSteps

# For each code of a diagnosis: the verdict's word, and the sentence that opens its text.
_VERDICTS = {
    "healthy": ("healthy", "The run is healthy."),
    "diverged": ("diverged", "The run diverged at {when}."),
    "dead": ("dead", "The run has been dead since its start."),
    "not_learning": ("not learning", "The run is not learning."),
    "overfitting": ("overfitting", "The run is overfitting."),
    "setback": ("setback", "The run has had a setback since {when}, with no proof that it broke."),
    "bad_data": ("bad data", "The run met a stretch of bad data, and has recovered."),
    "nonfinite_loss": ("NaN losses", "The run has outlived a loss that was not finite, at {when}."),
    "stopped": ("stopped", "The run was learning."),
    "cannot_judge": ("cannot tell", "The log cannot tell whether the run is healthy."),
}


def verdict(run: Run, diagnosis: Diagnosis) -> Tuple[str, str]:
    """Returns the verdict in a word or two, and in sentences with the numbers that it rests on."""
    if run.log is not None and run.log.mistakes:  # A proof comes before what the curves suggest.
        return "mistake", next(_mistakes(run.log))[1]
    return _VERDICTS[diagnosis.code][0], _in_words(run, diagnosis)


def findings(run: Run, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Yields a stable code and a sentence or two for each finding, the most urgent first."""
    log = run.log
    if log is not None:
        yield from _mistakes(log)
    if run.error is not None:
        reason = run.error.partition("\n")[0]
        yield "stopped", f"Training stopped after {run.when(run.last_step)}. {reason}"
    if diagnosis.code not in ("healthy", "stopped"):
        yield diagnosis.code, _in_words(run, diagnosis)
    yield from _cause(run, diagnosis)
    if log is not None:
        for step, event in log.rollbacks.items():
            yield (
                "rolled_back",
                f"At step {step} the run went back to its state of step {event.get('to_step')}, "
                f"which cost {event.get('steps_lost')} steps. {event.get('cause')}",
            )
        yield from layer_findings(log, diagnosis)
        yield from clipping_findings(log, diagnosis)
        yield from _gaps(log)
    yield from (("unreadable", problem) for problem in run.unreadable)


def _in_words(run: Run, diagnosis: Diagnosis) -> str:
    opening = _VERDICTS[diagnosis.code][1].format(when=run.when(diagnosis.since))
    evidence = diagnosis.explanation if diagnosis.code == DATA else diagnosis.evidence
    return f"{opening} {evidence}"


def _mistakes(log: LoggedSteps) -> Iterator[Finding]:
    for code, (step, evidence, _) in log.mistakes.items():
        yield code, f"A check failed at step {step}. {evidence}"


def _cause(run: Run, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Yields the proven cause of any trouble, and a rate that the block had to lower."""
    cause = diagnosis.cause
    jump = _resume_that_lost_the_weights(run.log, run.loss) if run.log else None
    excess = rate_excess(run.log) if run.log else 1.0
    if jump is not None:
        yield (
            "jump_on_resume",
            f"When the run was resumed at step {jump}, the loss went back to about its first "
            "value. The weights seem not to have been loaded.",
        )
    elif cause is not None and diagnosis.blames_the_rate:
        yield cause.code, f"The cause is too high a rate. {cause.evidence}"
    elif cause is not None and diagnosis.code != DATA:
        end = f"to step {diagnosis.until}" if diagnosis.until else "on"
        yield cause.code, f"The data was bad from step {diagnosis.since} {end}. {cause.evidence}"
    if excess >= 2 and not diagnosis.blames_the_rate:
        yield (
            "learning_rate_too_high",
            f"The learning rate is too high: the block shortened its steps {excess:.3g}-fold.",
        )


def _resume_that_lost_the_weights(log: LoggedSteps, loss: Series) -> Optional[int]:
    """Returns the first step of a resume at which the loss went back to where it had begun."""
    for step in sorted(log.blocks, reverse=True):
        before = loss.between(0, step - 1).values
        after = loss.between(step).values[:3]
        if len(before) > WINDOW_STEPS and len(after) and after.max() < np.inf:
            then = before[-WINDOW_STEPS:]
            now = lower_median(after)
            is_back = (now - lower_median(then)) / 2 > abs(now - lower_median(before[:3]))
            if is_back and after.min() > then.max():
                return step
    return None


def _gaps(log: LoggedSteps) -> Iterator[Finding]:
    """Finds steps that are missing from the log."""
    first = int(log.step[0])
    was_added_on_a_resume = first in log.blocks and not log.holes
    steps = np.append(first - 1 if was_added_on_a_resume else 0, log.step)
    gaps = [(int(steps[i]) + 1, int(steps[i + 1]) - 1) for i in np.flatnonzero(np.diff(steps) > 1)]
    sentences = []
    if gaps:
        count = sum(last - start + 1 for start, last in gaps)
        spans = ", ".join(str(a) if a == b else f"{a} to {b}" for a, b in gaps[:3])
        more = " and more" if len(gaps) > 3 else ""
        sentences.append(f"The log lacks {count} steps: {spans}{more}.")
    if log.holes:
        sentences.append(f"A crash left NUL bytes on line {log.holes[0]}.")
    if sentences:
        yield "gaps", " ".join(sentences)
