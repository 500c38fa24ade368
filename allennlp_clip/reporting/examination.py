"""Turns a run that has been read into the curves that the diagnosis takes."""

import math
from typing import Optional

import numpy as np

from allennlp_clip.diagnosis.curve import Curve
from allennlp_clip.diagnosis.observations import Diagnosis, Observations
from allennlp_clip.diagnosis.series import training_curve, validation_curve
from allennlp_clip.diagnosis.verdicts import diagnose
from allennlp_clip.reporting.readers import names
from allennlp_clip.reporting.run import Metric, Run
from allennlp_clip.storage.log.replay import replay


def diagnose_run(run: Run) -> Diagnosis:
    """Returns a run's diagnosis."""
    found = diagnose(observations(run))
    # The guard may have stopped the run on what no log shows, such as a weight that is NaN.
    since = run.log.noted("diverged_since").get(run.last_step) if run.log else None
    if type(since) is int and run.error is not None and not (found.has_failed or found.idle):
        return Diagnosis("diverged", "It was stopped for that while it trained.", since)
    return found


def observations(run: Run) -> Observations:
    """Returns what is known of a run. With our step log, its training curve is the guard's own."""
    training, log = run.training, run.log
    is_in_our_log = log is not None and (
        bool(log.noted("metric")) if run.stand_in else bool(log.series(log.loss)) or not run.loss
    )
    if log is not None and is_in_our_log:
        values = np.full(len(log.step), math.nan)
        own = training.series.between(log.step[0], log.step[-1])
        values[log.step.searchsorted(own.steps)] = own.values
        curve = replay(log, training.signed_name, values)
    else:
        others = run.rate, run.norm, run.unit == "step" and log is None
        curve = training_curve(training.signed_name, training.series, *others)
        if run.stand_in and run.loss:  # A reward may go on though the loss is NaN.
            curve.nonfinite = (
                curve.nonfinite or training_curve("-loss", run.loss, *others).nonfinite
            )
    nonfinite = run.loss.steps[run.loss.values == math.inf]
    if log is not None:
        nonfinite = np.setdiff1d(nonfinite, log.step[~log.has_stood])
    logged = [name for name in run.rows.sizes if not names.is_validation(name)]
    losses = [name for name in logged if "loss" in name.lower()]
    return Observations(
        curve,
        sees_every_step=is_in_our_log,
        score=_curve(run.score),
        training_score=_curve(run.training_score),
        validation_loss=_curve(run.validation_loss),
        error=run.error,
        last_step=run.last_step,
        nonfinite_steps=nonfinite.tolist(),
        is_adversarial=log is None and names.first_match(losses, names.ADVERSARY) is not None,
        is_cross_entropy=names.first_match(run.rows.sizes, names.PERPLEXITY) is not None,
        unread=next(iter(run.unreadable), None),
    )


def _curve(metric: Optional[Metric]) -> Optional[Curve]:
    return None if metric is None else validation_curve(metric.signed_name, metric.series)
