"""
Reads a saved console log, of any tool: it takes the names and numbers on each line.

A word such as "val" or "test" marks the figures after it as those of validation. A line's step is a
number that is named so, or else the count of the last progress bar, or else the line's own place.
"""

import math
import re
from functools import lru_cache
from typing import Dict, Iterator, List, NamedTuple, Optional, Tuple

from allennlp_clip.reporting.readers import log as logs
from allennlp_clip.reporting.readers.log import Log, Names, first_match
from allennlp_clip.runlog.outcome import is_higher_better

_LINE = re.compile(r"[^\r\n\b]{1,4000}")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_WORD = r"[A-Za-z][\w./@-]{0,60}"
_FIGURE = re.compile(
    rf"""(?<![\w./@-])(?P<name>{_WORD}(?:\ {_WORD}){{0,2}}?)(?:\([^()]{{0,12}}\))?
    (?:['"]?\ {{0,3}}[:=]\s{{0,20}}|\s{{1,20}})(?:['"\[]\ {{0,9}}|(?:tensor|np\.float\d+)\()?
    (?P<value>[-+]?(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf))
    (?![\w.]*\w|[:-]\d)""",
    re.VERBOSE | re.IGNORECASE,
)
_PROGRESS = re.compile(r"(?<![\w./])(\d{1,12}) ?/ *(\d{1,12})(?![\w./])")
_PHASE = re.compile(r"\b(?:(train(?:ing)?)|val|valid\w*|eval(?:uat\w+)?|test(?:ing)?)\b", re.I)
_ERROR = re.compile(r"\b[A-Za-z_.]*(?:Error|Exception|Interrupt)\b(?::.*|$)")
_QUALIFIERS = re.compile(r"((train(ing)?|val\w*|eval|test|lm|total|avg|mean|grad\w*|learning) )+$")


class _Row(NamedTuple):
    step: Optional[int]
    progress: Optional[int]
    """The count of the last progress bar."""
    epoch: Optional[float]
    figures: Dict[str, float]


def read(text: str, wanted: Names) -> Log:
    """Only figures that could matter are kept, so that memory stays in line with the steps."""
    log, clock = Log("torch"), _Clock()
    for row in _rows(text, wanted, log):
        is_training = not all(map(logs.is_validation, row.figures))
        step = clock.step_of(row) if is_training else clock.step
        for name, value in row.figures.items():
            log.add(name, step, value)
    log.names.setdefault(
        "step", "the progress bar" if clock.has_a_bar else "the order of the lines"
    )
    return log


class _Clock:
    """Makes one count of steps out of a count that may start again in each epoch."""

    def __init__(self) -> None:
        self.step = self._offset = self._last = 0
        self._epoch: Optional[float] = None
        self.has_a_bar = False

    def step_of(self, row: _Row) -> int:
        count = row.progress if row.step is None else row.step
        if count is None:
            self.step += 1
            return self.step
        self.has_a_bar |= row.step is None
        is_new_epoch = (row.epoch or 0) > (self._epoch or 0)
        if (count < self._last and row.step is None) or (count <= self._last and is_new_epoch):
            self._offset = self.step + (count == 0)  # A count that is named falls on a resume.
        self._last, self._epoch, self.step = count, row.epoch, self._offset + count
        return self.step


def _rows(text: str, wanted: Names, log: Log) -> Iterator[_Row]:
    count = epoch = None
    loss_name, is_in_traceback = "", False
    for found in _LINE.finditer(text):
        line = _COLOUR.sub("", found[0]) if "\x1b" in found[0] else found[0]
        is_in_traceback |= "Traceback (most recent call last)" in line
        error = _ERROR.search(line) if is_in_traceback and "  File" not in line else None
        if error and not re.search(r"\b(raise|except)\b", line):
            log.error, is_in_traceback = error[0], False
        if is_in_traceback or error:
            continue
        pairs, step = list(_pairs(line)), None
        figures: Dict[str, float] = {}
        bars = [each for each in _PROGRESS.finditer(line) if not _counts_epochs(line, each)]
        if bars and not any(logs.is_validation(name) for name, _ in pairs[:1]):
            count = int(bars[-1][1])
        for name, value in pairs:
            role = _role(name, wanted)
            if role == "step" and step is None and 0 <= value < 2**53:
                step, log.names["step"] = int(value), logs.short_name(name)
            elif role == "epoch":
                epoch = value
            elif role is not None:
                figures.setdefault(name, value)
                loss_name = name if role == "loss" and not loss_name else loss_name
            elif len(log.other_names) < 100:
                log.other_names[name] = None
        if "train_runtime" in line:  # Hugging Face's means over the whole run.
            log.finished, log.framework, log.error = True, "huggingface", None
        elif figures:
            log.finished, log.error = False, None  # It has gone on since any error.
            log.framework = "huggingface" if "{'loss': " in line else log.framework
            has_nan = any(value != value or (value and "nan" in name) for name, value in pairs)
            if loss_name and step is not None and has_nan:  # Some leave out a loss that is NaN.
                figures.setdefault(loss_name, math.inf)
            yield _Row(step, count, epoch, figures)


def _pairs(line: str) -> Iterator[Tuple[str, float]]:
    phases = [(each.start(), not each[1]) for each in _PHASE.finditer(line)]
    for found in _FIGURE.finditer(line):
        name = _name(found["name"])
        earlier: List[bool] = [is_val for start, is_val in phases if start < found.end("name")]
        if earlier and earlier[-1] and not logs.is_validation(name) and "train" not in name.lower():
            name = f"val {name}"
        yield name, float(found["value"].replace(",", ""))


@lru_cache(maxsize=4096)
def _name(words: str) -> str:
    """The last word, with those before it that say which figure it is."""
    start, _, last = re.sub(r" (value|is|of|at)$", "", words).rpartition(" ")
    if last.lower() == "iterations" or last.lower() == "scale":  # As in "nan iterations".
        return f"{start.rpartition(' ')[2]} {last}".strip()
    kept = _QUALIFIERS.search(f"{start.lower()} ")
    is_whole = kept and not start[: kept.start()][-1:].isalnum()
    return f"{start[kept.start() :]} {last}" if kept and is_whole else last


@lru_cache(maxsize=4096)
def _role(name: str, wanted: Names) -> Optional[str]:
    short = logs.short_name(name)
    if short == logs.short_name(wanted.step) if wanted.step else first_match([short], logs.STEP):
        return "step"
    if short == "epoch":
        return "epoch"
    if first_match([short], logs.LOSS) and not logs.is_validation(name):
        return "loss"
    is_named = short in map(logs.short_name, filter(None, wanted))
    is_usual = first_match([short], (*logs.NORM, *logs.RATE, *logs.REWARD, *logs.LOSS_OF_A_PART))
    is_a_score = logs.is_validation(name) and ("loss" in short or is_higher_better(short))
    return "figure" if is_named or is_usual or is_a_score else None


def _counts_epochs(line: str, progress: "re.Match[str]") -> bool:
    return bool(re.search(r"epoch\W{0,3}$", line[: progress.start()][-9:], re.IGNORECASE))
