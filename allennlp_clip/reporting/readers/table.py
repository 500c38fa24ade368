"""Reads rows of named metrics: a CSV file as anyone saves it, or rows that are in memory."""

import csv
import io
import math
import re
from pathlib import Path
from typing import Any, Dict, Iterable, List, Mapping, Optional, Tuple

from allennlp_clip.reporting.readers.log import STEP, Log, first_match
from allennlp_clip.storage.log.decoding import ReportError, read_text

Row = Mapping[Any, Any]

SUFFIXES = ".csv", ".tsv"

_MAX_TITLE_LINES = 20
_OF_A_RUN = re.compile(r"(.+) - (.+?)(__MIN|__MAX)?")  # A column of W&B's export.


def rows_of(table: Any) -> List[Row]:
    """Returns the rows of a list of dicts, or of a DataFrame, where NaN stands for no value."""
    if not hasattr(table, "columns"):
        return list(table)
    rows = (table.reset_index() if table.index.name else table).to_dict("records")
    # But a metric that was on every row, and is missing from some row on, has turned NaN.
    known = {name: table[name].notna().tolist() for name in table.columns}
    ended = {name for name, own in known.items() if own[:2] == [True] * 2 and not any(own[-3:])}
    ended = {name for name in ended if known[name] == sorted(known[name], reverse=True)}
    return [{k: v for k, v in row.items() if v == v or k in ended} for row in rows]


def read_rows(rows: Iterable[Tuple[str, Row]], log: Log, step_name: Optional[str]) -> Log:
    """
    Adds rows of named values to a log.

    Each row comes with its place, for messages. Without a step, the rows are counted.
    """
    rows = list(rows)
    names = list({str(name): None for _, row in rows for name in row})
    if step_name is not None and step_name not in names:
        raise ReportError(f"--step is {step_name}, but the log has only: {', '.join(names[:30])}.")
    step_name = step_name or first_match(names, STEP)
    log.names["step"] = step_name or "the order of the rows"
    steps = [
        _step(row.get(step_name), place) if step_name else i
        for i, (place, row) in enumerate(rows, 1)
    ]
    is_reversed = steps == sorted(steps, reverse=True) and len(set(steps)) > 1
    first = int(log.framework == "lightning")  # Lightning counts from 0.
    for step, (_, row) in list(zip(steps, rows))[:: -1 if is_reversed else 1]:
        if "train_runtime" in row:  # The summary of a whole run, which may have gone on.
            log.resumes.append(step + 1)
        log.finished = "train_runtime" in row
        for name, value in () if log.finished else row.items():
            if name not in (step_name, "epoch"):
                is_nan = value is None or value in ("NaN", "nan", "Infinity")
                log.add(str(name), step + first, math.inf if is_nan else value)
    return log


def runs_in(path: Path) -> List[str]:
    """Returns the names of the runs in W&B's export, or none for any other table."""
    found = map(_OF_A_RUN.fullmatch, _header(path, read_text(path))[0])
    return list({match[1]: None for match in found if match})


def read(path: Path, step_name: Optional[str], run: Optional[str] = None) -> Log:
    """Reads a CSV file. In W&B's export of several runs, `run` picks one."""
    text = read_text(path)
    names, reader = _header(path, text, step_name)
    for i, found in enumerate(map(_OF_A_RUN.fullmatch, names if run else ())):
        if found:
            names[i] = found[2] if found[1] == run and not found[3] else ""
    try:
        lines = [
            (f"{path}, line {reader.line_num}", cells) for cells in reader if "".join(cells).strip()
        ]
    except csv.Error as error:
        raise ReportError(f"{path} is not valid CSV ({error}).") from None
    is_lightnings = {"epoch", "step"} <= set(names) or path.name == "metrics.csv"
    log = Log("lightning" if is_lightnings else "torch")
    if lines and not text.endswith(("\n", "\r")) and _is_cut([cells for _, cells in lines]):
        place, _ = lines.pop()  # Lightning ends every line, so there it is still being written.
        log.unreadable = None if is_lightnings else f"{place} seems cut short, and is left out."
    rows = ((place, _numbers(names, cells, place)) for place, cells in lines)
    return read_rows(rows, log, step_name)


def _header(path: Path, text: str, step_name: Optional[str] = None) -> Tuple[List[str], Any]:
    """
    Returns the names of the columns, and a reader of the lines after them. A title may come first.
    """
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        try:
            for _, cells in zip(range(_MAX_TITLE_LINES), reader):
                names = [cell.strip() for cell in cells]
                has_step = step_name in names or first_match(names, (*STEP, "epoch"))
                if has_step and sum(map(bool, names)) > 1:
                    return names, reader
        except csv.Error as error:
            raise ReportError(f"{path} is not valid CSV ({error}).") from None
    raise ReportError(
        f"{path} has no column 'step'. A line near its top must name the columns, with commas, "
        "semicolons or tabs between them. If the step has another name, give it with --step."
    )


def _is_cut(lines: List[List[str]]) -> bool:
    """
    Returns whether a last line with no end is still being written: it is shorter than its like.
    """
    *earlier, last = lines
    place = len(last) - 1
    alike = [cells for cells in earlier if len(cells) > place and cells[place]]
    if earlier and len(last) < min(map(len, earlier)):
        return True
    return bool(alike and last[-1]) and len(last[-1]) < min(len(cells[place]) for cells in alike)


def _numbers(names: List[str], cells: List[str], place: str) -> Dict[str, Any]:
    if any(cell.strip() for cell in cells[len(names) :]):
        raise ReportError(
            f"{place} has more cells than there are columns. If its numbers have decimal commas, "
            "save it with semicolons between the cells."
        )
    found: Dict[str, Any] = {}
    for name, cell in ((name, cell.strip()) for name, cell in zip(names, cells)):
        if name and cell:
            try:
                is_whole = first_match([name], STEP)  # There a comma can only group thousands.
                found[name] = float(cell.replace(",", "" if is_whole else "."))
            except ValueError:
                if "loss" in name.lower():
                    raise ReportError(f"{place}: {name} is {cell!r:.40}, not a number.") from None
                found[name] = cell
    return found


def _step(value: Any, place: str) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value < 2**62:
        raise ReportError(f"{place}: the step is {value!r:.40}, and not a number.")
    return int(value)
