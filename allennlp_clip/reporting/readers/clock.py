"""
Gives each row of a log its step, and splits a log that holds several jobs.

Only the rows of one metric, mostly the training loss, drive the clock. Where their count goes back:

- If the epoch has gone on, or the count is one of batches, the steps go on too.
- If the count, the epoch and the metric start over, a new job begins. So it does after any line
  which says that training has finished.
- On proof of a resume, the rows that it replaces are set aside.
- Otherwise every row keeps its place.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import zip_longest
from typing import Dict, List, NamedTuple, Optional

import numpy as np

from allennlp_clip.diagnosis.series import EMPTY_SERIES, Series
from allennlp_clip.reporting.readers import names
from allennlp_clip.reporting.readers.rows import BAR, BAR_TOTAL, Rows

_ORDER = "the order of the lines"
_LARGEST_STEP = 2**53


class Counter(NamedTuple):
    """The column that counts a log's progress."""

    name: str
    unit: str
    column: Series

    @property
    def starts_again_each_epoch(self) -> bool:
        """Whether it may go back to its start with no word of a new epoch."""
        return self.name == BAR or "batch" in self.name.lower()


@dataclass
class Job:
    """The rows of one run, from `first_row` up to `end_row`."""

    counter: Counter
    first_row: int
    end_row: int
    rows: List[int] = field(default_factory=list)
    """The rows of the metric that drives the clock, without any that a resume has replaced."""
    steps: List[int] = field(default_factory=list)
    offsets: List[int] = field(default_factory=list)
    """For each of those rows, what to add to its count to get its step."""
    replaced_rows: List[range] = field(default_factory=list)
    set_aside: int = 0

    def series(self, column: Series) -> Series:
        """Returns this job's part of a column, by step."""
        own = column.between(self.first_row, self.end_row - 1)
        for replaced in self.replaced_rows:
            own = own.where((own.steps < replaced.start) | (own.steps >= replaced.stop))
        if not own:
            return EMPTY_SERIES
        # Another metric's row stands between two of the driver's, at its own count if it has one.
        index = np.searchsorted(self.rows, own.steps, "right")
        earliest = np.append(0, self.steps)[index]
        latest = np.append(self.steps, math.inf)[index]
        stated = self.counter.column.at(own.steps) + np.append(self.offsets[0], self.offsets)[index]
        is_its_own = np.isin(own.steps, self.counter.column.steps) & (stated <= latest)
        steps = np.where(is_its_own & (stated > earliest), stated, earliest)
        return Series(np.maximum.accumulate(steps).astype(np.int64), own.values)

    def set_aside_from(self, step: int, row: int) -> None:
        """Sets aside the rows from `step` on, which a resume at `row` replaces."""
        first = bisect_left(self.steps, step)
        if first < len(self.rows):
            self.replaced_rows.append(range(self.rows[first], row))
            self.set_aside += len(self.rows) - first
            del self.rows[first:], self.steps[first:], self.offsets[first:]


class _Point(NamedTuple):
    """One row of the metric that drives the clock."""

    row: int
    counted: int
    """What the counter stands at."""
    epoch: float
    value: float


class _Turn(Enum):
    """How a point follows the one before it."""

    GOES_ON = auto()
    NEXT_PASS = auto()
    """The count starts again, and the steps go on."""
    RESUME = auto()
    NEW_JOB = auto()


def split_into_jobs(rows: Rows, driver: Series, step_name: Optional[str]) -> List[Job]:
    """Returns the jobs in a log. `driver` is the column whose rows drive the clock."""
    epoch_column = rows.column(names.first_match(rows.sizes, names.EPOCH) or "")
    counter = _counter(rows, driver.steps, step_name, epoch_column)
    counts = _known(counter.column.at(driver.steps)).astype(np.int64).tolist()
    epochs = _known(epoch_column.at(driver.steps)).tolist()
    points = list(map(_Point, driver.steps.tolist(), counts, epochs, driver.values.tolist()))
    first_offset = 1 - rows.first_step if counter.unit == "step" else 0
    finishes = [row for row, error in rows.endings.items() if rows.is_console and not error]

    job = Job(counter, 0, rows.count + 1)
    jobs = [job]
    first = last = points[0]
    offset = first_offset
    offset_by_epoch: Dict[float, int] = {}
    for point, following in zip_longest(points, points[1:]):
        if finishes and _any_between(finishes, last.row + 1, point.row):
            turn = _Turn.NEW_JOB
        else:
            turn = _turn(rows, counter, first, last, point, following)
        if turn is _Turn.NEXT_PASS:
            offset = job.steps[-1] + (1 if point.counted == 0 else 0)
        elif turn is _Turn.RESUME:
            offset = offset_by_epoch.get(point.epoch, offset)
            job.set_aside_from(offset + point.counted, point.row)
        elif turn is _Turn.NEW_JOB:
            job.end_row = last.row + 1 + _rows_that_trail(rows, last.row, point.row)
            job = Job(counter, job.end_row, rows.count + 1)
            jobs.append(job)
            first = point
            offset = 1 - point.counted if counter.name == _ORDER else first_offset
            offset_by_epoch = {}
        offset_by_epoch.setdefault(point.epoch, offset)
        job.rows.append(point.row)
        job.steps.append(max(offset + point.counted, job.steps[-1] if job.steps else 0))
        job.offsets.append(offset)
        last = point
    return jobs


def _turn(
    rows: Rows,
    counter: Counter,
    first: _Point,
    last: _Point,
    point: _Point,
    following: Optional[_Point],
) -> _Turn:
    """Says how `point` follows `last`, in the job that began with `first`."""
    if point.epoch > last.epoch and point.counted <= last.counted:
        is_the_same_step = point.counted == last.counted and point.counted > first.counted
        return _Turn.GOES_ON if is_the_same_step else _Turn.NEXT_PASS
    if point.counted >= last.counted and point.epoch >= last.epoch:
        return _Turn.GOES_ON

    has_restarted = _any_between(rows.restarts, last.row + 1, point.row)
    is_same_epoch = point.epoch == last.epoch
    if is_same_epoch and counter.starts_again_each_epoch and not has_restarted:
        return _Turn.NEXT_PASS
    place = point.epoch, point.counted
    is_carried_on = following is not None and (following.epoch, following.counted) >= place
    is_at_start = point.counted <= first.counted if is_same_epoch else point.epoch <= first.epoch
    has_relapsed = abs(point.value - first.value) < abs(point.value - last.value)
    if is_at_start and is_carried_on and (has_relapsed or has_restarted or not is_same_epoch):
        return _Turn.NEW_JOB
    if is_at_start and is_same_epoch:
        return _Turn.NEXT_PASS
    is_a_proof = has_restarted or not rows.is_console
    return _Turn.RESUME if is_carried_on and is_a_proof else _Turn.GOES_ON


def move_first_validations(jobs: List[Job], validation: Series) -> None:
    """
    Gives each job the validation of its untrained model, which follows the last row of the job
    before. The first job shows how many such rows the script prints.
    """
    count = len(validation.between(0, jobs[0].rows[0] - 1).steps)
    for earlier, later in zip(jobs, jobs[1:]):
        between = validation.between(earlier.rows[-1] + 1, later.rows[0] - 1).steps
        if 0 < count <= len(between):
            later.first_row = min(later.first_row, int(between[-count]))
            earlier.end_row = later.first_row


def _counter(rows: Rows, places: np.ndarray, step_name: Optional[str], epochs: Series) -> Counter:
    """Returns the first column that counts the driver's rows, or else their own order."""
    if step_name is not None:
        return Counter(step_name, "step", _counts(rows.column(step_name)))
    candidates = {
        name: _counts(rows.column(name))
        for pattern in names.STEP
        for name in rows.sizes
        if names.matches(name, [pattern]) and not names.is_validation(name)
    }
    candidates[BAR] = _main_bar(rows, places)
    for name, column in candidates.items():
        changes = np.count_nonzero(np.diff(_known(column.at(places))))
        is_on_most_rows = 2 * np.isin(places, column.steps).sum() > len(places)
        if 2 * changes >= len(places) or (is_on_most_rows and (changes or len(places) == 1)):
            return Counter(name, "step", column)
    by_epoch = _known(epochs.at(places))
    is_whole = bool(epochs) and not (by_epoch % 1).any()
    if is_whole and np.count_nonzero(np.diff(by_epoch)) >= 0.9 * (len(places) - 1):
        return Counter("epoch", "epoch", _counts(epochs))
    return Counter(_ORDER, "point", Series(places, np.arange(1.0, len(places) + 1)))


def _main_bar(rows: Rows, places: np.ndarray) -> Series:
    """Returns the counts of the bar that most often comes just before the driver's rows."""
    counts = rows.column(BAR)
    totals = rows.column(BAR_TOTAL)
    found, times = np.unique(_known(totals.at(places)), return_counts=True)
    return counts.where(totals.values == found[times.argmax()])


def _rows_that_trail(rows: Rows, last_row: int, next_row: int) -> int:
    """Returns how many of the rows between two jobs are the earlier one's."""
    restart = rows.restarts[bisect_left(rows.restarts, last_row + 1) :][:1]
    return min([next_row, *restart]) - last_row - 1


def _counts(column: Series) -> Series:
    return column.where((column.values >= 0) & (column.values < _LARGEST_STEP))


def _known(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, posinf=0)


def _any_between(ordered: List[int], first: int, last: int) -> bool:
    return bisect_left(ordered, first) < bisect_left(ordered, last + 1)
