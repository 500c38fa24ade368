"""Finds the runs at a path, and joins our step log with whatever their framework wrote."""

import math
from pathlib import Path
from typing import Dict, List, Optional

import numpy as np

from allennlp_clip.reporting.readers import allennlp, huggingface, lightning, tensorboard
from allennlp_clip.reporting.readers import log as logs
from allennlp_clip.reporting.readers.log import Log
from allennlp_clip.runlog import files
from allennlp_clip.runlog.files import ReportError
from allennlp_clip.runlog.outcome import (
    NOTHING,
    Checkpoint,
    Metric,
    Outcome,
    Series,
    is_higher_better,
    json_object,
    read_outcome,
)
from allennlp_clip.runlog.run import NoStepsError, Run, RunReader

_BESIDE = "optimizer_*", "process_*"
_BELOW = "lightning_logs/version_*", "version_*", "*/version_*", "runs/*", "run-*"


def find_runs(given: str) -> List[str]:
    """The run itself with the logs of its other optimizers, or else the runs below a root."""
    path = Path(given)
    if not path.is_dir():
        return [given]
    found = [given]
    if not _holds_a_run(path):
        below = (filter(_holds_a_run, sorted(path.glob(p), key=_in_order)) for p in _BELOW)
        found = list(map(str, next(filter(None, map(list, below)), []))) or found
    return [name for run in found for name in (run, *_beside(Path(run)))]


class Source:
    """One run, which can be read again and again. `metric` is a signed name to judge it by."""

    def __init__(self, given: str, metric: Optional[str] = None) -> None:
        self._given, self._metric, self._reader = given, metric, RunReader(given)

    def read(self) -> Run:
        path = Path(self._given)
        try:
            if path.is_file() and _is_a_frameworks(path):
                return self._joined(None, _read_file(path), path.parent, read_outcome(path.parent))
            try:
                own = self._reader.read()
            except NoStepsError:
                outcome = read_outcome(path)
                log = _read_folder(path, None, outcome) if path.is_dir() else None
                if log is None or not log.figures:
                    raise
                return self._joined(None, log, path, outcome)
            try:
                log = _read_folder(own.folder, own, own.outcome)
            except ReportError as problem:
                log = None
                own.outcome.unreadable.append(str(problem))
            return self._joined(own, log or Log(own.outcome.framework), own.folder, own.outcome)
        except OSError as error:
            raise ReportError(f"Cannot read {error.filename or path}: {error.strerror}.") from None

    def _joined(self, own: Optional[Run], log: Log, folder: Path, outcome: Outcome) -> Run:
        theirs = {
            key: log.series(log.training(*names))
            for key, names in [
                ("loss", logs.LOSS),
                ("norm", logs.NORM),
                ("learning_rate", logs.RATE),
            ]
        }
        outcome.framework, outcome.resumes = log.framework, log.resumes
        outcome.finished = outcome.error is None and (
            outcome.finished or (log.finished and not own)
        )
        outcome.checkpoints = log.checkpoints or _other_checkpoints(folder, outcome)
        outcome.epoch_losses = theirs["loss"]
        _choose_metrics(outcome, log, own, self._metric, self._given)
        if own is not None:
            return own
        if log.unit == "epoch":
            theirs["learning_rate"] = _constant_rate(outcome, theirs["loss"])
        judged = [each.series for each in (outcome.signal, outcome.validation) if each]
        if not any([*theirs.values(), *judged]):
            raise ReportError(
                f"{self._given} has no loss. Name a figure to judge by, as in --metric=-NAME or "
                f"--metric +NAME. It has: {_listed(log)}."
            )
        others: Dict[str, Series] = {f"other {i}": each for i, each in enumerate(judged)}
        return Run.of_series(self._given, folder, outcome, log.unit, **theirs, **others)


def _read_file(path: Path) -> Log:
    if tensorboard.MARK in path.name:
        return tensorboard.read([path], _writer_of_events(path.parent))
    return lightning.read(path) if path.suffix.lower() == ".csv" else huggingface.read(path)


def _read_folder(folder: Path, own: Optional[Run], outcome: Outcome) -> Optional[Log]:
    if outcome.framework == "allennlp":
        return allennlp.read(folder, own)
    state = huggingface.find(folder, own.step[-1] if own else math.inf)
    if state is not None:
        return huggingface.read(state)
    if (folder / lightning.NAME).is_file():
        return lightning.read(folder / lightning.NAME)
    events = tensorboard.find(folder)
    return tensorboard.read(events, _writer_of_events(folder)) if events else None


def _choose_metrics(
    outcome: Outcome, log: Log, own: Optional[Run], signed: Optional[str], run: str
) -> None:
    validation = log.validation()
    outcome.validation_loss = log.series(validation.get("loss") or validation.get("loss_epoch"))
    usual = logs.short_name(outcome.metric or "")
    scores = [name for name in validation if is_higher_better(name)]
    chosen = next((n for n in [usual, *scores, "loss", "loss_epoch"] if n in validation), None)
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
        raise ReportError(f"--metric is {signed}, but {run} has only: {_listed(log)}.")


def _constant_rate(outcome: Outcome, losses: Series) -> Series:
    rate = outcome.settings.get("trainer.optimizer.lr")
    is_scheduled = any("learning_rate_scheduler" in key for key in outcome.settings)
    if is_scheduled or type(rate) not in (int, float):
        return NOTHING
    return Series(losses.steps, np.full(len(losses.steps), rate, float))


def _other_checkpoints(folder: Path, outcome: Outcome) -> List[Checkpoint]:
    found = lightning.checkpoints(folder)
    if found:
        outcome.framework = "lightning"
        return found
    tags = {path.name[len("global_step") :]: path for path in folder.glob("global_step*")}
    found = sorted(Checkpoint(int(step), path) for step, path in tags.items() if step.isdigit())
    outcome.framework = "deepspeed" if found else outcome.framework
    return found


def _writer_of_events(folder: Path) -> str:
    if (folder / "hparams.yaml").exists():
        return "lightning"
    return "torch"


def _is_a_frameworks(path: Path) -> bool:
    if path.suffix.lower() == ".json":
        return "trainer_state" in path.name or "log_history" in json_object(path)
    return path.suffix.lower() == ".csv" or tensorboard.MARK in path.name


def _holds_a_run(folder: Path) -> bool:
    names = (files.LOG_NAME, huggingface.NAME, lightning.NAME, "metrics_epoch_*.json")
    patterns = (*(f"{name}*" for name in names), f"checkpoint-*/{huggingface.NAME}")
    return any(any(folder.glob(each)) for each in patterns) or bool(tensorboard.find(folder))


def _beside(folder: Path) -> List[str]:
    below = (path for pattern in _BESIDE for path in sorted(folder.glob(pattern), key=_in_order))
    return [str(path) for path in below if files.find(path / files.LOG_NAME)]


def _in_order(path: Path) -> tuple:
    return path.parent, len(path.name), path.name


def _listed(log: Log) -> str:
    return ", ".join(list(log.figures)[:30]) or "its loss"
