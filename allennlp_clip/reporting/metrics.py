"""Picks the metrics that a run is judged by, beside its loss."""

import math
from typing import Optional

from allennlp_clip.reporting.readers import log as logs
from allennlp_clip.reporting.readers.log import Log
from allennlp_clip.storage.log.decoding import ReportError
from allennlp_clip.storage.log.outcome import Metric, Outcome, Series, is_higher_better
from allennlp_clip.storage.log.run import Run


def choose(outcome: Outcome, log: Log, own: Optional[Run], signed: Optional[str], run: str) -> None:
    """Fills in the outcome's validation metric, and any metric to judge in place of the loss."""
    validation = log.validation()
    loss = logs.first_match(list(validation), ["loss", "loss_epoch", *logs.LOSS])
    outcome.validation_loss = log.series(validation.get(loss or ""))
    usual = logs.short_name(outcome.metric or "")
    scores = [name for name in validation if is_higher_better(name)]
    chosen = next((n for n in [usual, *scores, loss] if n in validation), None)
    if chosen is not None:
        is_higher = outcome.higher_is_better if chosen == usual else is_higher_better(chosen)
        name = outcome.metric if chosen == usual else chosen
        outcome.validation = Metric(str(name), is_higher, log.series(validation[chosen]))
    elif own is not None and outcome.score is not None:  # Our summary has the last one alone.
        last = Series.of({int(own.step[-1]): outcome.score})
        outcome.validation = Metric(str(outcome.metric), outcome.higher_is_better, last)
    reward = log.training(*logs.REWARD)
    if reward is not None:
        outcome.signal = Metric(reward, True, log.series(reward))

    observed = own.noted("metric") if own else {}
    watched = str(own.block.get("divergence_metric", "-metric")) if own else ""
    if observed:
        by_step = {s: v if type(v) in (int, float) else math.inf for s, v in observed.items()}
        metric = Metric(watched[1:], watched[0] == "+", Series.of(by_step))
        outcome.signal = outcome.signal if logs.is_validation(metric.name) else metric
    if signed is not None:
        _judge_by(outcome, log, signed, watched[1:] if observed else None, run)
    if outcome.validation is not None and (
        outcome.score is None or signed or chosen not in (usual, None)
    ):
        outcome.metric, outcome.higher_is_better = outcome.validation[:2]
        outcome.score = float(outcome.validation.series.values[-1])


def _judge_by(outcome: Outcome, log: Log, signed: str, observed: Optional[str], run: str) -> None:
    wanted, is_higher = signed[1:], signed[0] == "+"
    short = logs.short_name(wanted)
    like = [name for name in log.figures if logs.short_name(name) == short]
    like.sort(key=lambda name: (name != wanted, not logs.is_validation(name)))
    if signed == "-loss":
        outcome.signal = None
    elif like and logs.is_validation(like[0]):
        outcome.validation = Metric(short, is_higher, log.series(like[0]))
    elif like:
        outcome.signal = Metric(wanted, is_higher, log.series(like[0]))
    elif outcome.signal is not None and wanted in (observed, "metric"):
        outcome.signal = outcome.signal._replace(higher_is_better=is_higher)
    else:
        raise ReportError(f"--metric is {signed}, but {run} has only: {log.listed()}.")
