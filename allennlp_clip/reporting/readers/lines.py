"""
Finds the names and numbers on each line of a console's text.

A word such as "val" or "test" marks the metrics after it as those of validation. In a table, the
names are those of the header.
"""

import re
from functools import lru_cache
from typing import Iterator, List, NamedTuple, Optional, Tuple

from allennlp_clip.reporting.readers.names import VALIDATION_WORDS, is_validation

Pairs = List[Tuple[str, float]]

# Every repeat is bounded, so that no line can take long.
_LINE = re.compile(r"[^\r\n\b]{1,4000}")
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,30}[A-Za-z]")
_WORD = r"[a-z][\w./@-]{0,60}"
_DIGITS = r"(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40})(?:e[-+]?\d{1,3})?"
_NUMBER = rf"[-+]?(?:\d{{1,3}}(?:,\d{{3}}){{1,9}}(?!\d)|{_DIGITS}|nan|inf(?:inity)?)"
_METRIC = re.compile(
    rf"""(?<![\w./@])(?<![a-z]-)(?P<name>{_WORD}(?:\ {_WORD}){{0,2}}?)(?:\([^()]{{0,12}}\))?
    (?:['"]?\ {{0,3}}(?:[:=：]|[-=]{{1,2}}>)\s{{0,20}}|\s{{1,20}})
    (?:['"\[#]\ {{0,9}}|(?:(?:tf\.)?tensor|np\.float\d+)\()?
    (?P<value>{_NUMBER})(?:(?<=[nf])\.0)?(?!\w|\.\w|[:-]\d)""",  # Lightning's bar prints nan.0.
    re.VERBOSE,
)
_MEASURE = "(?:loss|cost|acc|accuracy|perplexity)"
_PREPOSITION = "(?:after|at|for|in|of|on|over|so)"
_START_OF_A_PHRASE = re.compile(rf"{_MEASURE}(?: ?\([a-z]| {_PREPOSITION} )")
_METRIC_AND_PHRASE = re.compile(
    rf"""(?<![\w./@-])(?P<metric>(?:[a-z]{{1,20}}\ ){{0,2}}\w{{0,40}}{_MEASURE})
    (?:\ ?\((?P<aside>[a-z ]{{1,30}})\))?
    (?:\ {_PREPOSITION}\ (?P<phrase>[\w #/-]{{1,50}}?))?
    (?=\ ?[:=]|\ (?:is|was)\b)""",
    re.VERBOSE,
)
_WHEN = re.compile(r"\b(?:epoch|step|iter|batch|far\b)")
_OUT_OF = re.compile(r" ?/ ?([1-9]\d{0,11})(?![.\d])")
_CELL = re.compile(rf"({_NUMBER})(?:/\d+|%)?", re.IGNORECASE)
_BETWEEN_CELLS = re.compile(r"[\t|│]|  ")
_PHASE = re.compile(rf"\b(?:(?P<training>train(?:ing)?)|{VALIDATION_WORDS})\b")
_QUALIFIERS = re.compile(
    rf"((train(ing)?|{VALIDATION_WORDS}|lm|total|avg|mean|grad\w*|learning|best"
    r"|d|g|discriminator|generator|actor|critic|policy|value) )+$"
)
_TRACEBACK = "Traceback (most recent call last)"
_ERROR = re.compile(r"\b[\w.]{0,80}(?:Error|Exception|Interrupt)(?:: .*|$)")
_FATAL_NAN = re.compile(
    r"(?=.*\b(nan|inf|infinite|non-finite)\b)(?=.*\b(stop|abort|exit|terminat|halt))", re.IGNORECASE
)


class Line(NamedTuple):
    """One line of a console, with the names and numbers on it."""

    text: str
    """The line's text, which is empty for a row of a table."""
    pairs: Pairs
    error: Optional[str] = None
    """The error that the line reports."""


def read(text: str) -> Iterator[Line]:
    """Yields each line of a console's text, but for the frames of a traceback."""
    prefix: Optional[str] = None  # In a traceback, what its lines start with, such as "[rank0]: ".
    header: List[str] = []
    is_source_code = False
    for found in _LINE.finditer(text.replace("\N{NO-BREAK SPACE}", " ")):
        line = _COLOUR.sub("", found[0]) if "\x1b" in found[0] else found[0]
        is_frame = is_source_code and line[0] == " "
        is_source_code = '  File "' in line
        if is_frame:
            continue
        if _TRACEBACK in line:
            prefix = line.partition(_TRACEBACK)[0]
            continue
        if prefix is None:
            error = _fatal_nan(line)
        else:
            own = line[len(prefix) :] if line[:2] == prefix[:2] else line
            if own[:1] in (" ", "│", ">") and "%|" not in line:
                continue
            named = _ERROR.search(own)
            is_interleaved = not named and ("loss" in line.lower() or "%|" in line)
            error = None
            if not is_interleaved:  # This line ends the traceback.
                error = named[0] if named else own.strip()
                prefix = None
        row = _row(header, line) if header else []
        pairs = row or _pairs(line)
        if not pairs and "loss" in line.lower() and len(_cells(line)) > 1:
            header = _cells(line)
        yield Line("" if row else line, pairs, error)


def _fatal_nan(line: str) -> Optional[str]:
    """Returns the error on a line that stops training for a NaN, without a traceback."""
    lower = line.lower()
    if "nan" in lower or "inf," in lower or "finite" in lower:
        named = _ERROR.search(line)
        if named or ("loss" in lower and _FATAL_NAN.match(line)):
            return named[0] if named else line.strip()
    return None


def _pairs(line: str) -> Pairs:
    """
    Returns the names and numbers on a line. Those that follow a word for validation get `val`.
    """
    line = _with_names_before_values(line.lower())  # A search that ignores case is slower.
    found = list(_METRIC.finditer(line))
    if not found:
        # Some tools print a box, with one name and its value in each row.
        cells = _cells(line) if line[0] == "|" else []
        number = _CELL.fullmatch(cells[1]) if len(cells) == 2 else None
        return [(cells[0], _number(number[1]))] if number else []
    phases = list(_PHASE.finditer(line))
    pairs: Pairs = []
    seen = set()
    for match in found:
        name = _name(match["name"])
        # As in "loss=1 acc=0.5 | val_loss=2 acc=0.4".
        is_repeat = name in seen and is_validation(pairs[-1][0])
        if is_repeat or (phases and _is_in_validation(phases, match.end("name"))):
            name = _of_validation(name)
        seen.add(name)
        pairs.append((name, _value(name, match)))
    return pairs


def _is_in_validation(phases: "List[re.Match[str]]", position: int) -> bool:
    """Returns whether the last word such as "train" or "val" before a position is of validation."""
    earlier = [phase for phase in phases if phase.start() < position]
    return bool(earlier) and earlier[-1]["training"] is None


def _of_validation(name: str) -> str:
    """Puts "val" before a name, unless that already says what it is of."""
    is_marked = is_validation(name) or "train" in name or name.startswith("best")
    return name if is_marked else f"val {name}"


def _with_names_before_values(line: str) -> str:
    """Turns "loss at step 9: 0.5" into "step 9, loss: 0.5", and "loss (val)" into "val, loss"."""
    if not _START_OF_A_PHRASE.search(line):  # Few lines have one, and this is quick.
        return line
    return _METRIC_AND_PHRASE.sub(_phrase_first, line)


def _phrase_first(match: "re.Match[str]") -> str:
    """Moves a phrase that says when, or on which data. Any other makes it another metric."""
    phrase = match.expand(r"\g<aside> \g<phrase>")
    is_understood = _WHEN.search(phrase) or _PHASE.search(phrase)
    return f"{phrase}, {match['metric']}" if is_understood else match[0]


@lru_cache(maxsize=4096)
def _name(words: str) -> str:
    """Returns the last word, with those before it that say which metric it is."""
    start, _, last = re.sub(r" (value|is|was|of|at)$", "", words).rpartition(" ")
    if last in ("iterations", "scale"):  # As in "nan iterations" and "loss scale".
        return f"{start.rpartition(' ')[2]} {last}".strip()
    kept = _QUALIFIERS.search(f"{start} ")
    is_whole = kept and not start[: kept.start()][-1:].isalnum()
    return f"{start[kept.start() :]} {last}" if kept and is_whole else last


def _value(name: str, match: "re.Match[str]") -> float:
    """Returns a metric's number. An accuracy of 9661/10000 is 0.9661."""
    value = _number(match["value"])
    is_a_count = "acc" in name and match["value"].isdigit()
    total = _OUT_OF.match(match.string, match.end()) if is_a_count else None
    return value / int(total[1]) if total else value


def _number(text: str) -> float:
    return float(text.replace(",", ""))


def _cells(line: str) -> List[str]:
    return [cell.strip() for cell in _BETWEEN_CELLS.split(line) if cell.strip()]


def _row(header: List[str], line: str) -> Pairs:
    """
    Returns a line's values under the header's names, or none if it is not a row of the table.

    A score that comes after a validation loss is of validation too.
    """
    numbers = list(map(_CELL.fullmatch, _cells(line)))
    if len(numbers) != len(header) or not numbers[0]:
        return []
    pairs, is_late = [], False
    for name, number in zip(map(str.lower, header), numbers):
        is_late = is_validation(name) or (is_late and "train" not in name)
        own = f"val {name}" if is_late and not is_validation(name) else name
        pairs += [(own, _number(number[1]))] if number else []
    return pairs
