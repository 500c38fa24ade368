"""Finds a resumed run's own steps, in a folder where other runs may have logged since."""

import math
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional

from allennlp_clip.storage.log import files
from allennlp_clip.storage.log.step_log import Records, set_aside

Marks = Dict[int, Optional[float]]
"""The logged norms of a few steps, by which a run knows its log."""


def steps_elsewhere(log: Path, earlier_log: Path, marks: Marks) -> Optional[Records]:
    """
    Returns where the run's earlier steps are, or `None` if `log` itself has them. `earlier_log` is
    where the log was before a resume.
    """
    own = _agreement(partial(_records, log), marks)
    if files.find(log) and (own is None or own == len(marks)):
        return None  # It has all the marks, or else is damaged, which the log will say.
    others: List[Records] = [partial(_records, earlier_log)] if earlier_log != log else []
    for path in dict.fromkeys([log, earlier_log] if marks else []):
        others += [partial(_records, aside) for aside in set_aside(path, "earlier_run")]
        others += [partial(_joined, path, aside) for aside in set_aside(path)]
    scores = [_agreement(other, marks) or 0 for other in others]
    if files.find(log) and max(scores, default=0) <= max(own or 0, 0):
        return None if (own or 0) >= 0 else list  # A crash may have cost it its last lines.
    if not others or max(scores) < 0 or not (max(scores) or files.find(earlier_log)):
        return None
    return others[scores.index(max(scores))]


def _agreement(records: Records, marks: Marks) -> Optional[int]:
    """
    Returns how many of the marks it has, or -1 if it contradicts one. `None` if it cannot be read.
    """
    with suppress(files.ReportError, OSError, KeyError, TypeError):
        early = takewhile(lambda record: record["step"] <= max(marks), records() if marks else ())
        found = [
            (marks[record["step"]], record["norm"]) for record in early if record["step"] in marks
        ]
        return len(found) if all(_is_same(*pair) for pair in found) else -1
    return None


def _is_same(mark: Optional[float], logged: Optional[float]) -> bool:
    """Compares two norms loosely, since a log that has been through pandas has fewer digits."""
    return math.isclose(mark or 0, logged or 0, rel_tol=1e-6, abs_tol=1e-9)


def _records(path: Path) -> Iterator[Dict[str, Any]]:
    found = files.find(path)
    return files.records(found) if found else iter(())


def _joined(log: Path, abandoned: Path) -> Iterator[Dict[str, Any]]:
    """Yields the run as it was before a resume from an earlier checkpoint."""
    first = next(_records(abandoned), {"step": 0})["step"]
    yield from takewhile(lambda record: record["step"] < first, _records(log))
    yield from _records(abandoned)
