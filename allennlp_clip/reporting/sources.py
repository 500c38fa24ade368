"""Reads one run: our step log, joined with whatever its framework or its tracker wrote."""

import math
from pathlib import Path
from typing import Any, Dict, List, Optional

import numpy as np

from allennlp_clip.reporting import metrics
from allennlp_clip.reporting.readers import (
    allennlp,
    console,
    huggingface,
    lightning,
    table,
    tensorboard,
    trackers,
)
from allennlp_clip.reporting.readers import log as logs
from allennlp_clip.reporting.readers.log import Log, Names
from allennlp_clip.storage.log import files
from allennlp_clip.storage.log.decoding import ReportError, read_text
from allennlp_clip.storage.log.outcome import (
    EMPTY_SERIES,
    Checkpoint,
    Outcome,
    Series,
    read_outcome,
)
from allennlp_clip.storage.log.redaction import redact
from allennlp_clip.storage.log.run import NoStepsError, Run, RunReader

CONSOLE_LOGS = ".log", ".out", ".txt"


class Source:
    """
    One run, which can be read again and again. `part` names one of several in a file. `content`
    is a console's text, or rows, where there is no file.
    """

    def __init__(
        self,
        given: str,
        names: Optional[Names] = None,
        part: Optional[str] = None,
        content: Any = None,
    ) -> None:
        self._path, self._name, self._part, self._content = (
            Path(given),
            part or given,
            part,
            content,
        )
        self._names, self._reader = names or Names(), RunReader(given)

    def read(self) -> Run:
        """Reads the run as it now is. It can be called again while the run goes on."""
        path = self._path
        try:
            log = self._read_alone()
            if log is not None:
                is_apart = self._content is not None or log.framework == "torch"
                outcome = Outcome() if is_apart else read_outcome(path.parent)
                return self._joined(None, log, path if is_apart else path.parent, outcome)
            try:
                own = self._reader.read()
            except NoStepsError:
                outcome = read_outcome(path)
                log = self._read_folder(path, None, outcome) if path.is_dir() else None
                if log is None or not log.figures:
                    raise
                return self._joined(None, log, path, outcome)
            try:
                log = self._read_folder(own.folder, own, own.outcome)
            except ReportError as problem:
                own.outcome.unreadable.append(str(problem))
            framework = next(iter(own.noted("framework").values()), own.outcome.framework)
            return self._joined(own, log or Log(str(framework)), own.folder, own.outcome)
        except OSError as error:
            raise ReportError(f"Cannot read {error.filename or path}: {error.strerror}.") from None

    def _read_alone(self) -> Optional[Log]:
        """Reads a single file of another tool. Returns `None` for a folder, and for our own log."""
        path, step = self._path, self._names.step
        if isinstance(self._content, str):
            return console.read(self._content, self._names)
        if self._content is not None:
            rows = ((f"Row {i}", row) for i, row in enumerate(self._content))
            return table.read_rows(rows, Log("torch"), step)
        if not path.is_file() or path.name.startswith(Path(files.LOG_NAME).stem):
            return None
        if tensorboard.MARK in path.name:
            return tensorboard.read([path], _writer_of_events(path.parent))
        if path.suffix == ".wandb":
            return trackers.read_wandb(path, step)
        if path.suffix.lower() in table.SUFFIXES:
            return table.read(path, step, self._part)
        if path.suffix.lower() == ".json":
            return huggingface.read(path, step)
        return None if files.is_ours(path) else console.read(read_text(path), self._names)

    def _read_folder(self, folder: Path, own: Optional[Run], outcome: Outcome) -> Optional[Log]:
        if outcome.framework == "allennlp":
            return allennlp.read(folder, own)
        state, step = huggingface.find(folder, own.step[-1] if own else math.inf), self._names.step
        if state is not None:
            log = huggingface.read(state, step)
            return log if own or log.finished else _with_later_events(log, folder)
        if (folder / lightning.NAME).is_file():
            return table.read(folder / lightning.NAME, step)
        if trackers.is_mlflows(folder):
            return trackers.read_mlflow(folder)
        events, wandb = tensorboard.find(folder), trackers.wandb_file(folder)
        if wandb is not None:
            log, printed = trackers.read_wandb(wandb, step), folder / "files" / "output.log"
            has_printed = not log.figures and printed.is_file()
            return console.read(read_text(printed), self._names) if has_printed else log
        return tensorboard.read(events, _writer_of_events(folder)) if events else None

    def _joined(self, own: Optional[Run], log: Log, folder: Path, outcome: Outcome) -> Run:
        names = Names() if own else self._names
        loss = log.take("loss", names.loss, logs.LOSS, logs.LOSS_OF_A_PART)
        norm, rate = (
            log.take("norm", names.norm, logs.NORM),
            log.take("rate", names.rate, logs.RATE),
        )
        theirs = {"loss": _with_hidden_nans(loss, norm), "norm": norm, "learning_rate": rate}
        outcome.framework, outcome.resumes = log.framework, log.resumes
        outcome.error = outcome.error or redact(log.error)
        outcome.settings = outcome.settings or redact(log.settings)
        outcome.unreadable += filter(None, [log.unreadable])
        has_finished = outcome.finished or (log.finished and not own)
        outcome.finished = outcome.error is None and has_finished
        outcome.checkpoints = log.checkpoints or _other_checkpoints(folder, outcome, bool(own))
        outcome.epoch_losses = theirs["loss"]
        metrics.choose(outcome, log, own, self._names.metric, self._name)
        if own is not None:
            return own
        outcome.names = log.names
        theirs["learning_rate"] = rate or _constant_rate(outcome, loss)
        judged = [metric.series for metric in (outcome.signal, outcome.validation) if metric]
        if not (loss or norm or any(judged)):
            if outcome.error is not None:
                raise ReportError(f"{self._name} stopped before it logged a loss. {outcome.error}")
            found = (
                f"It has: {log.listed()}."
                if log.figures or log.other_names
                else "It has no metrics."
            )
            raise ReportError(
                f"{self._name} has no loss. Name one with --loss NAME, or another metric to judge "
                f"by with --metric +NAME or --metric=-NAME. {found}"
            )
        others: Dict[str, Series] = {f"other {i}": series for i, series in enumerate(judged)}
        return Run.of_series(self._name, folder, outcome, log.unit, **theirs, **others)


def _with_hidden_nans(loss: Series, norm: Series) -> Series:
    """
    Puts back the NaN losses that a log hides.

    Hugging Face's Trainer leaves a NaN out of its mean, so a dead run shows a loss of 0.
    """
    is_hidden = (loss.values == 0) & np.isin(loss.steps, norm.steps[norm.values == math.inf])
    return Series(loss.steps, np.where(is_hidden, math.inf, loss.values))


def _with_later_events(log: Log, folder: Path) -> Log:
    """Adds what the Trainer's event files have from after its last checkpoint."""
    events = sorted(folder.glob(f"runs/*/*{tensorboard.MARK}*"), key=lambda path: path.name)
    last = max((max(values, default=0) for values in log.figures.values()), default=0)
    try:
        later = tensorboard.read(events, "huggingface").figures if events else {}
    except ReportError as problem:
        log.unreadable, later = str(problem), {}
    for name, values in later.items():
        own = name.replace("train/", "", 1).replace("/", "_", 1)
        for step in (step for step in values if step > last and own in log.figures):
            log.add(own, step, values[step])
    return log


def _constant_rate(outcome: Outcome, losses: Series) -> Series:
    """Returns the rate in the run's settings as a series, for a log that has none."""
    keys = "trainer.optimizer.lr", "learning_rate", "lr"
    rate = next((outcome.settings[key] for key in keys if key in outcome.settings), None)
    is_scheduled = any("learning_rate_scheduler" in key for key in outcome.settings)
    if is_scheduled or type(rate) not in (int, float):
        return EMPTY_SERIES
    return Series(losses.steps, np.full(len(losses.steps), rate, float))


def _other_checkpoints(folder: Path, outcome: Outcome, has_our_log: bool) -> List[Checkpoint]:
    found = lightning.checkpoints(folder, has_our_log)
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
