"""Reads a saved console log, of any tool, from the names and numbers on each line."""

import math
import re
from functools import lru_cache
from typing import Dict, Iterator, NamedTuple, Optional

from allennlp_clip.reporting.readers import lines
from allennlp_clip.reporting.readers import log as logs
from allennlp_clip.reporting.readers.log import Log, Names, first_match
from allennlp_clip.storage.log.outcome import is_higher_better

_PROGRESS = re.compile(r"(?<![\w./])(\d{1,12}) ?/ *(\d{1,12})(?![\w./])")


class _Row(NamedTuple):
    step: Optional[int]
    progress: Optional[int]
    """The count of a progress bar since the last row."""
    epoch: Optional[float]
    figures: Dict[str, float]


def read(text: str, wanted: Names) -> Log:
    """
    Reads the metrics in a console's text.

    Only metrics that could matter are kept, so that memory stays in line with the steps.
    """
    log, clock = Log("torch"), _Clock()
    for row in _rows(text, wanted, log):
        step = clock.step if all(map(logs.is_validation, row.figures)) else clock.step_of(row)
        for name, value in row.figures.items():
            log.add(name, step, value)
    if clock.steps_to_epochs is not None:
        log.unit, log.names["step"], shift = "epoch", "the epoch", clock.steps_to_epochs
        for name, values in log.figures.items():
            log.figures[name] = {max(1, step + shift): value for step, value in values.items()}
    log.names.setdefault(
        "step", "the progress bar" if clock.has_a_bar else "the order of the lines"
    )
    return log


class _Clock:
    """
    A line's step is a number that is named so, or else the count of the last progress bar, or else
    the line's own place. It makes one count out of a count that starts again in each epoch.
    """

    def __init__(self) -> None:
        self.step = self._offset = self._last = 0
        self._epoch: Optional[float] = None
        self.has_a_bar = False
        self.steps_to_epochs: Optional[int] = None
        """While each line has been the next epoch, what turns its place into epochs completed."""

    def step_of(self, row: _Row) -> int:
        """Returns the step of a line, from its own count or else from its place."""
        count = row.progress if row.step is None else row.step
        if count is None:
            shift = None if row.epoch is None or row.epoch % 1 else int(row.epoch) - self.step
            self.steps_to_epochs = shift if not self.step or shift == self.steps_to_epochs else None
            self.step += 1
            return self.step
        self.steps_to_epochs = None
        self.has_a_bar |= row.step is None
        is_new_epoch = (row.epoch or 0) > (self._epoch or 0)
        if (count < self._last and row.step is None) or (count <= self._last and is_new_epoch):
            self._offset = self.step + (count == 0)  # A count that is named falls on a resume.
        self._last, self._epoch, self.step = count, row.epoch, self._offset + count
        return self.step


def _rows(text: str, wanted: Names, log: Log) -> Iterator[_Row]:
    count = epoch = None
    loss_name, has_begun = "", False
    for line, pairs, error in lines.read(text):
        log.error, step = error or log.error, None
        figures: Dict[str, float] = {}
        roles = [_role(name, wanted) for name, _ in pairs]
        for role, (name, value) in zip(roles, pairs):
            if role == "step" and step is None and 0 <= value < 2**53:
                step, log.names["step"] = int(value), logs.short_name(name)
            elif role == "epoch":
                epoch = value if abs(value) < 2**53 else None
            elif role in ("rate", "norm"):  # Those of training, wherever on the line they stand.
                figures.setdefault(re.sub("^val ", "", name), value)
            elif role is not None:
                figures.setdefault(name, value)
                loss_name = name if role == "loss" and not loss_name else loss_name
            elif len(log.other_names) < 100:
                log.other_names[name] = None
        is_result = "loss" in roles or "figure" in roles or (step is not None and bool(figures))
        is_validation = bool(pairs) and logs.is_validation(pairs[0][0])
        bar = _last_bar(line) if (is_result or "%|" in line) and not is_validation else None
        if bar is not None:  # One that fills up before training is for the data or the weights.
            count = int(bar[1]) if has_begun or is_result or bar[1] != bar[2] else None
        if "train_runtime" in line:  # Hugging Face's means over the whole run.
            log.finished, log.framework, log.error = True, "huggingface", None
        elif not (has_begun or is_result):  # What comes before the first result is a setting.
            rate = first_match(list(figures), ["learning_rate", "lr"])
            log.settings.update({"learning_rate": figures[rate]} if rate else {})
        elif figures:
            log.finished, log.error, has_begun = False, None, True  # It has outlived any error.
            log.framework = "huggingface" if "{'loss': " in line else log.framework
            has_nan = any(value != value or (value and "nan" in name) for name, value in pairs)
            if loss_name and step is not None and has_nan:  # Some leave out a loss that is NaN.
                figures.setdefault(loss_name, math.inf)
            yield _Row(step, count, epoch, figures)
            count = None


@lru_cache(maxsize=4096)
def _role(name: str, wanted: Names) -> Optional[str]:
    short = logs.short_name(name)
    if short == logs.short_name(wanted.step) if wanted.step else first_match([short], logs.STEP):
        return "step"
    if short == "epoch":
        return "epoch"
    if first_match([short], logs.LOSS) and not logs.is_validation(name):
        return "loss"
    if first_match([short], (*logs.NORM, *logs.RATE)):
        return "norm" if first_match([short], logs.NORM) else "rate"
    is_named = short in map(logs.short_name, filter(None, wanted))
    is_usual = first_match([short], (*logs.REWARD, *logs.LOSS, *logs.LOSS_OF_A_PART))
    is_a_score = logs.is_validation(name) and ("loss" in short or is_higher_better(short))
    return "figure" if is_named or is_usual or is_a_score else None


def _last_bar(line: str) -> "Optional[re.Match[str]]":
    """Returns the last count such as 12/400, unless that is of epochs."""
    bars = list(_PROGRESS.finditer(line)) if "/" in line else []
    own = (bar for bar in reversed(bars) if "epoch" not in line[: bar.start()][-8:].lower())
    return next(own, None)
