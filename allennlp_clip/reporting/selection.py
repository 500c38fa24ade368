"""Picks the series that a run is judged by: those that it states, or else those of usual names."""

import math
from dataclasses import replace
from typing import Any, Dict, List, Optional, Sequence

import numpy as np

from allennlp_clip.diagnosis.series import EMPTY_SERIES, Series
from allennlp_clip.reporting.readers import names
from allennlp_clip.reporting.readers.clock import Job, move_first_validations, split_into_jobs
from allennlp_clip.reporting.readers.names import Names
from allennlp_clip.reporting.readers.rows import BAR, BAR_TOTAL, Rows
from allennlp_clip.reporting.run import Metric, Reading, Run
from allennlp_clip.storage.log.decoding import ReportError
from allennlp_clip.storage.log.redaction import redact

_SMALLEST_REAL_LOSS = 0.01  # A loss that is fitted passes through smaller values on its way to 0.
_MOST_UNPARSED = 0.1  # As a share of the points.


def select(run: Run, wanted: Names) -> List[Run]:
    """Returns a run for each job in the rows, with its series filled in."""
    rows, log = run.rows, run.log
    columns = _Columns(run, wanted if log is None else Names(wanted.metric))
    driver = columns.driver()
    if driver is None and log is None:
        raise _nothing_to_judge(run)
    jobs = split_into_jobs(rows, driver, columns.step) if driver else []
    if len(jobs) > 1:
        move_first_validations(jobs, rows.column(columns.score or columns.validation_loss or ""))
    if log is not None:  # Any earlier job in the framework's files was another run.
        return [_with_our_log(_run_of(run, jobs[-1], columns) if jobs else run, wanted.metric)]
    runs = [_run_of(run, job, columns) for job in jobs]
    if len(runs) > 1:
        for number, job_run in enumerate(runs, 1):
            job_run.name = f"{run.name}, job {number}"
    for earlier in runs[:-1]:
        earlier.is_the_last_job, earlier.checkpoints = False, []
    return runs


class _Columns:
    """Which of a log's columns plays each part."""

    def __init__(self, run: Run, wanted: Names) -> None:
        self.rows, self._sizes = run.rows, run.rows.sizes
        # Of equally likely names, the most frequent wins, and so not the one test at the end.
        by_size = sorted(self._sizes, key=lambda name: (name.endswith("_step"), -self._sizes[name]))
        self._validation = list(filter(names.is_validation, by_size))
        self._training = [name for name in self._sizes if not names.is_validation(name)]
        self.step = wanted.step and self._named("--step", wanted.step)
        self.losses = self._losses(wanted.loss)
        self.norm = self._named("--norm", wanted.norm) if wanted.norm else self._usual(names.NORM)
        self.rate = self._named("--rate", wanted.rate) if wanted.rate else self._usual(names.RATE)
        self.validation_loss = names.first_match(self._validation, names.VALIDATION_LOSS)
        scores = [name for name in self._validation if "loss" not in name.lower()]
        self.score = names.first_match(scores, names.SCORES)
        self.stand_in = self._usual(names.REWARD)
        self.is_higher_better: Dict[str, bool] = {}
        """Whether higher is better, for each column whose direction is stated."""
        monitored = run.monitor and self._like(run.monitor[1:])
        if run.monitor and monitored and names.is_validation(monitored):
            self._judge_by(monitored, run.monitor[0])
        if wanted.metric == "-loss":
            self.stand_in = None
        elif wanted.metric and (run.log is None or self._like(wanted.metric[1:])):
            self._judge_by(self._named("--metric", wanted.metric), wanted.metric[0])
        has_only_losses = self.score is None and self.stand_in is None and not wanted.metric
        self.training_score = self._usual(names.OVERALL_SCORES) if has_only_losses else None

    def driver(self) -> Optional[Series]:
        """Returns the column whose rows drive the clock."""
        candidates = *self.losses, self.stand_in, self.score, self.validation_loss, self.norm
        name = next(filter(None, candidates), None)
        return None if name is None else self.rows.column(name)

    def loss(self) -> Series:
        """Returns the column of the loss, or the sum of its parts."""
        parts = list(map(self.rows.column, self.losses)) or [EMPTY_SERIES]
        return Series(parts[0].steps, np.sum([part.values for part in parts], axis=0))

    def used(self) -> List[Optional[str]]:
        """Returns the names of the columns that play a part."""
        scores = self.stand_in, self.score, self.training_score
        return [*self.losses, self.norm, self.rate, self.validation_loss, *scores]

    def _judge_by(self, name: str, sign: str) -> None:
        self.is_higher_better[name] = sign == "+"
        if not names.is_validation(name):
            self.stand_in = name
        elif sign == "-" and "loss" in name.lower():
            self.validation_loss = name
        else:
            self.score = name

    def _losses(self, wanted: Optional[str]) -> List[str]:
        whole = self._named("--loss", wanted) if wanted else self._usual(names.LOSS)
        first = whole or self._usual(names.LOSS_OF_A_PART)
        if whole or first is None:
            return [whole] if whole else []
        places = self.rows.column(first).steps
        parts = (name for name in self._training if names.matches(name, names.LOSS_OF_A_PART))
        return [name for name in parts if np.array_equal(self.rows.column(name).steps, places)]

    def _usual(self, patterns: Sequence[str]) -> Optional[str]:
        """Returns the training metric with the likeliest name, unless it is far rarer."""
        found = [name for name in self._training if names.matches(name, patterns)]
        most = max((self._sizes[name] for name in found), default=0)
        return names.first_match((n for n in found if 3 * self._sizes[n] > most), patterns)

    def _like(self, wanted: str) -> Optional[str]:
        """Returns the column of that name, or else of that name after a word such as "val"."""
        for spelling in (str, names.plain_name, names.short_name):
            ordered = *self._validation, *self._training
            found = [name for name in ordered if spelling(name) == spelling(wanted)]
            if found:
                return found[0]
        return None

    def _named(self, option: str, wanted: str) -> str:
        found = self._like(wanted.lstrip("+-"))
        if found is None:
            raise ReportError(f"{option} is {wanted}, but the log has only: {_listed(self.rows)}.")
        return found


def _run_of(whole: Run, job: Job, columns: _Columns) -> Run:
    """Returns the run that one job stands for."""
    rows = whole.rows
    run = replace(whole, unit=job.counter.unit, unreadable=list(whole.unreadable))
    run.reading = Reading(set_aside=job.set_aside)

    def metric(column: Optional[str], name: Optional[str] = None) -> Optional[Metric]:
        series = job.series(rows.column(column or ""))
        if column is None or not series:
            return None
        is_higher = columns.is_higher_better.get(column, names.is_higher_better(column))
        if is_higher and column not in columns.is_higher_better:
            run.reading.guesses.append(f"a higher {column} is better")
        return Metric(name or names.short_name(column), is_higher, series)

    run.norm, run.rate = (
        job.series(rows.column(name or "")) for name in (columns.norm, columns.rate)
    )
    run.loss = job.series(columns.loss())
    stand_in = columns.stand_in
    if stand_in is not None:
        columns.is_higher_better.setdefault(stand_in, True)  # Only a reward is picked unasked.
    run.stand_in = metric(stand_in, stand_in)
    if run.framework == "huggingface" and run.stand_in is None:
        run.loss = _with_hidden_nans(run.loss, run.norm)
    run.score = _one_for_each_step(metric(columns.score))
    run.training_score = _one_for_each_step(metric(columns.training_score))
    run.validation_loss = _one_for_each_step(metric(columns.validation_loss))
    if run.validation_loss and "loss" in run.validation_loss.name:
        run.validation_loss = run.validation_loss._replace(name="loss", higher_is_better=False)
    run.rate = run.rate or _rate_in_settings(run)

    roles = {"loss": " + ".join(columns.losses), "norm": columns.norm, "rate": columns.rate}
    run.names = {"step": job.counter.name, **{role: name for role, name in roles.items() if name}}
    counters = job.counter.name, BAR, BAR_TOTAL, names.first_match(rows.sizes, names.EPOCH)
    unused = (name for name in rows.sizes if name not in (*columns.used(), *counters))
    left_out = [*unused, *rows.names_left_out]
    run.reading.left_out = sorted(left_out, key=lambda name: not names.is_validation(name))
    run.reading.points = len(run.training.series.steps) or len(job.rows)
    if run.unit == "point":
        run.reading.guesses.append("its lines are evenly spaced")
    _read_the_ending(run, job)
    return run


def _read_the_ending(run: Run, job: Job) -> None:
    """Takes in what the log says after the job's last point."""
    rows, last_row = run.rows, job.rows[-1]
    endings = [text for row, text in rows.endings.items() if last_row < row <= job.end_row]
    if endings and run.log is None:
        run.error = run.error or redact(endings[-1]) or None
        run.finished = run.error is None
    unparsed = [row for row in rows.unparsed if job.rows[0] < row <= job.end_row]
    run.reading.unparsed = len(unparsed)
    is_at_the_end = sum(row > last_row for row in unparsed) > 1  # One may be still unfinished.
    if is_at_the_end or len(unparsed) > max(1, _MOST_UNPARSED * len(job.rows)):
        run.unreadable.append(f"{len(unparsed)} lines name the loss, but have no number for it.")


def _with_our_log(run: Run, wanted_metric: Optional[str]) -> Run:
    """Puts the series of our own step log in the place of the framework's, which are sparser."""
    log = run.log
    assert log is not None
    run.unit = "step"
    run.names = {}
    run.reading.points = len(log.step)
    run.loss = log.series(log.loss) or run.loss
    run.norm = log.series(log.norm)
    run.rate = log.series(log.learning_rate) or run.rate
    observed = log.noted("metric")
    watched = str(log.block.get("divergence_metric", "-metric"))
    is_validation = run.score is not None and run.score.name == names.short_name(watched)
    if observed and not (is_validation or names.is_validation(watched)):
        values = {step: v if type(v) in (int, float) else math.inf for step, v in observed.items()}
        run.stand_in = Metric(watched[1:], watched[0] == "+", Series.of(values))
    if wanted_metric == "-loss":
        run.stand_in = None
    elif wanted_metric and run.stand_in and wanted_metric[1:] in (watched[1:], "metric"):
        run.stand_in = run.stand_in._replace(higher_is_better=wanted_metric[0] == "+")
    elif wanted_metric:
        known = [names.short_name(m.name) for m in (run.stand_in, run.validation) if m]
        if names.short_name(wanted_metric) not in (*known, "loss"):
            listed = _listed(run.rows)
            raise ReportError(f"--metric is {wanted_metric}, but {run.name} has only: {listed}.")
    return run


def _one_for_each_step(metric: Optional[Metric]) -> Optional[Metric]:
    """Keeps the last of a validation's running means."""
    if metric is None:
        return None
    steps = metric.series.steps
    return metric._replace(series=metric.series.where(np.append(np.diff(steps) > 0, True)))


def _with_hidden_nans(loss: Series, norm: Series) -> Series:
    """Puts back the NaN losses that Hugging Face leaves out of a mean, which is then 0."""
    is_hidden = (loss.values == 0) & (norm.at(loss.steps) == math.inf)
    nonzero = np.flatnonzero(loss.values)
    end = nonzero[-1] + 1 if len(nonzero) else 0
    if len(loss.values) - end > 1 and (not end or loss.values[end - 1] > _SMALLEST_REAL_LOSS):
        is_hidden[end:] = True
    return Series(loss.steps, np.where(is_hidden, math.inf, loss.values))


def _rate_in_settings(run: Run) -> Series:
    """Returns the rate in the settings as a series, unless a scheduler is known to move it."""
    keys = "trainer.optimizer.lr", "learning_rate", "lr"
    rate: Any = next((run.settings[key] for key in keys if key in run.settings), None)
    is_scheduled = any("learning_rate_scheduler" in key for key in run.settings)
    if is_scheduled or type(rate) not in (int, float) or not 0 <= rate < math.inf:
        return EMPTY_SERIES
    return Series(run.loss.steps, np.full(len(run.loss.steps), rate, float))


def _listed(rows: Rows) -> str:
    """Names the log's first metrics, for a message."""
    found = [name for name in (*rows.sizes, *rows.names_left_out) if name not in (BAR, BAR_TOTAL)]
    return ", ".join(found[:30]) or "its loss"


def _nothing_to_judge(run: Run) -> ReportError:
    """Returns the error for a log with no loss, which says why if that is known."""
    error = run.error or redact(next(reversed(run.rows.endings.values()), ""))
    if error:
        return ReportError(f"{run.name} stopped before it logged a loss. {error}")
    if run.framework == "huggingface":
        return ReportError(
            f"{run.name} has no loss, since the Trainer logs one only every logging_steps steps, "
            "which is 500 by default. Lower logging_steps, and train again."
        )
    has_any = run.rows.sizes or run.rows.names_left_out
    found = f"It has: {_listed(run.rows)}." if has_any else "It has no metrics."
    return ReportError(
        f"{run.name} has no loss. Name one with --loss NAME, or another metric to judge by with "
        f"--metric +NAME or --metric=-NAME. {found}"
    )
