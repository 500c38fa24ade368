"""Feeds a recorded run to the judge."""

import math
from typing import Iterator, Tuple

import numpy as np

from allennlp_clip.diagnosis.judge import Judge
from allennlp_clip.results import ClipResult, StepRecord
from allennlp_clip.storage.log.outcome import Series
from allennlp_clip.storage.log.run import Run
from allennlp_clip.storage.schema import JudgeState


def replay(run: Run, figure: str, costs: Series) -> Judge:
    """Feeds a whole series to a new judge, in windows that suit the run's length."""
    count = len(costs.steps)
    size = 1 if count < 18 else max(3, min(count // 15, 20), count // 200)
    judge, sign = Judge(JudgeState(figure, size, is_sized=True)), -1 if figure[0] == "+" else 1
    # In a run that was cut short, the last steps may be all that shows.
    tail = min(3, size) if run.outcome.error is not None else 0
    for i, (record, cost) in enumerate(records(run, costs)):
        if i == count - tail:
            judge.end_window()
        judge.add(record, sign * cost)
    if tail or judge.state.filled > size / 2:
        judge.end_window()
    return judge


def records(run: Run, figure: Series) -> Iterator[Tuple[StepRecord, float]]:
    """Yields each value of a series, with what the log says of its step."""
    at = run.step.searchsorted(figure.steps).clip(max=len(run.step) - 1)
    rates = run.learning_rate * np.nan_to_num(run.learning_rate_factor, nan=1)
    columns = (column[at] for column in (rates, run.norm, run.median_norm, run.update_ratio))
    rows = zip(*(np.ascontiguousarray(column).data for column in (*figure, *columns)))
    for step, value, rate, norm, median, ratio in rows:
        result = ClipResult(norm, None, False, False, update_ratio=ratio, median_norm=median)
        yield StepRecord(step, rate, result=result), value


def nonfinite_in_a_row(run: Run) -> np.ndarray:
    """Returns, for each step, how many in a row up to it were not finite."""
    is_bad = (run.skipped & np.isnan(run.norm)) | (run.loss == math.inf)
    index = np.arange(len(is_bad))
    return index - np.maximum.accumulate(np.where(is_bad, -1, index))
