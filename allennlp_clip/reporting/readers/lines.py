"""
Finds the names and numbers on each line of a console's text.

A word such as "val" or "test" marks the metrics after it as those of validation. In a table, the
names are those of the header.
"""

import re
from functools import lru_cache
from typing import Iterator, List, NamedTuple, Optional, Tuple

from allennlp_clip.reporting.readers.log import is_validation

Pairs = List[Tuple[str, float]]

_LINE = re.compile(r"[^\r\n\b]{1,4000}")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_WORD = r"[A-Za-z][\w./@-]{0,60}"
_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?!\d)|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)"
_FIGURE = re.compile(
    rf"""(?<![\w./@-])(?P<name>{_WORD}(?:\ {_WORD}){{0,2}}?)(?:\([^()]{{0,12}}\))?
    (?:['"]?\ {{0,3}}[:=]\s{{0,20}}|\s{{1,20}})(?:['"\[]\ {{0,9}}|(?:tensor|np\.float\d+)\()?
    (?P<value>{_NUMBER})(?![\w.]*\w|[:-]\d)""",
    re.VERBOSE | re.IGNORECASE,
)
_CELL = re.compile(rf"({_NUMBER})(?:/\d+|%)?", re.IGNORECASE)
_BETWEEN_CELLS = re.compile(r" *[\t|│][\s|│]*| {2,}")
_PHASE = re.compile(r"\b(?:(train(?:ing)?)|val|valid\w*|eval(?:uat\w+)?|test(?:ing)?)\b", re.I)
_ERROR = re.compile(r"\b[A-Za-z_.]*(?:Error|Exception|Interrupt)\b(?::.*|$)")
_QUALIFIERS = re.compile(r"((train(ing)?|val\w*|eval|test|lm|total|avg|mean|grad\w*|learning) )+$")


class Line(NamedTuple):
    """One line of a console, with the names and numbers on it."""

    text: str
    """Empty for a row of a table."""
    pairs: Pairs
    error: Optional[str] = None
    """The message that ends a traceback."""


def read(text: str) -> Iterator[Line]:
    """Yields each line of a console's text, and the error that ends each traceback."""
    is_in_traceback = False
    header: List[str] = []
    for found in _LINE.finditer(text):
        line = _COLOUR.sub("", found[0]) if "\x1b" in found[0] else found[0]
        is_in_traceback |= "Traceback (most recent call last)" in line
        if not is_in_traceback:
            row = _row(header, line) if header else []
            own = Line("", row) if row else Line(line, _pairs(line))
            if not own.pairs and "loss" in line.lower() and len(_cells(line)) > 1:
                header = _cells(line)
            yield own
        elif "  File" not in line and not re.search(r"\b(raise|except)\b", line):
            error = _ERROR.search(line)
            if error:
                is_in_traceback = False
                yield Line("", [], error[0])


def _pairs(line: str) -> Pairs:
    phases = [(phase.start(), not phase[1]) for phase in _PHASE.finditer(line)]
    pairs: Pairs = []
    for found in _FIGURE.finditer(line):
        name = _name(found["name"])
        earlier = [is_val for start, is_val in phases if start < found.end("name")]
        # As in "loss=1 acc=0.5 | val_loss=2 acc=0.4".
        is_repeat = pairs and is_validation(pairs[-1][0]) and name in dict(pairs)
        if (
            (is_repeat or (earlier and earlier[-1]))
            and not is_validation(name)
            and "train" not in name.lower()
        ):
            name = f"val {name}"
        pairs.append((name, float(found["value"].replace(",", ""))))
    return pairs


@lru_cache(maxsize=4096)
def _name(words: str) -> str:
    """Returns the last word, with those before it that say which metric it is."""
    start, _, last = re.sub(r" (value|is|of|at)$", "", words).rpartition(" ")
    if last.lower() == "iterations" or last.lower() == "scale":  # As in "nan iterations".
        return f"{start.rpartition(' ')[2]} {last}".strip()
    kept = _QUALIFIERS.search(f"{start.lower()} ")
    is_whole = kept and not start[: kept.start()][-1:].isalnum()
    return f"{start[kept.start() :]} {last}" if kept and is_whole else last


def _cells(line: str) -> List[str]:
    return _BETWEEN_CELLS.split(line.strip(" \t|│"))


def _row(header: List[str], line: str) -> Pairs:
    """
    Returns a line's values under the header's names.

    Empty unless the line is a row of the table. A score beside a validation loss is one too.
    """
    numbers = list(map(_CELL.fullmatch, _cells(line)))
    if len(numbers) != len(header) or not numbers[0]:
        return []
    pairs, is_late = [], False
    for name, number in zip(header, numbers):
        is_late = is_validation(name) or (is_late and "train" not in name.lower())
        own = f"val {name}" if is_late and not is_validation(name) else name
        pairs += [(own, float(number[1].replace(",", "")))] if number else []
    return pairs
