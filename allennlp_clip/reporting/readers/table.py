"""Reads rows of named metrics: a CSV file as anyone saves it, or rows that are in memory."""

import csv
import io
import math
import re
from itertools import islice
from pathlib import Path
from typing import Any, Dict, Iterable, List, Mapping, Optional, Tuple

from allennlp_clip.reporting.readers import names
from allennlp_clip.reporting.run import Run, flattened
from allennlp_clip.storage.log.decoding import ReportError, read_text

Row = Mapping[Any, Any]

SUFFIXES = ".csv", ".tsv"
USUAL_FILES = "metrics.csv", "results.csv", "summary.csv"

_MAX_TITLE_LINES = 20
_NOT_FINITE = None, "NaN", "nan", "Infinity", "-Infinity"
_NO_VALUE = "", "NA", "N/A", "n/a", "None", "null", "-"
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


def add_rows(rows: Iterable[Row], run: Run) -> None:
    """Adds rows of named values to a run. Those that are sorted newest first are turned round."""
    given = [flattened(dict(row)) for row in rows]
    counter = names.first_match(given[0], (*names.STEP, *names.EPOCH)) if given else None
    counts: List[Any] = [row.get(counter or "") for row in given]
    is_numeric = all(type(count) in (int, float) for count in counts)
    if is_numeric and counts[:1] != counts[-1:] and counts == sorted(counts, reverse=True):
        given.reverse()
    for row in given:
        if "train_runtime" in row or "train/train_runtime" in row:
            # Hugging Face's means over the whole run, which may go on after them.
            run.framework, run.rows.endings[run.rows.count] = "huggingface", ""
        else:
            run.rows.add({name: _value(value) for name, value in row.items()})


def runs_in(path: Path) -> List[str]:
    """Returns the names of the runs in W&B's export, or none for any other table."""
    found = map(_OF_A_RUN.fullmatch, _header(path, read_text(path), None)[0])
    return list({match[1]: None for match in found if match})


def read(path: Path, run: Run, step_name: Optional[str], part: Optional[str] = None) -> None:
    """Adds a CSV file's rows to a run. In W&B's export of several runs, `part` picks one."""
    text = read_text(path)
    header, reader = _header(path, text, step_name)
    for i, found in enumerate(map(_OF_A_RUN.fullmatch, header if part else ())):
        if found:
            header[i] = found[2] if found[1] == part and not found[3] else ""
    try:
        lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise ReportError(f"{path} is not valid CSV ({error}).") from None
    if lines and not text.endswith(("\n", "\r")) and _is_cut([cells for _, cells in lines]):
        lines.pop()  # It is still being written.
    counters = {name for name in header if name == step_name or names.matches(name, names.STEP)}
    add_rows((_numbers(header, cells, counters, f"{path}, line {n}") for n, cells in lines), run)


def _header(path: Path, text: str, step_name: Optional[str]) -> Tuple[List[str], Any]:
    """Returns the names of the columns, and a reader of the lines below. A title may come first."""
    usual = *names.STEP, *names.EPOCH, *names.LOSS
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        try:
            for cells in islice(reader, _MAX_TITLE_LINES):
                header = [cell.strip() for cell in cells]
                is_header = step_name in header or names.first_match(header, usual)
                if is_header and sum(map(bool, header)) > 1:
                    return header, reader
        except csv.Error as error:
            raise ReportError(f"{path} is not valid CSV ({error}).") from None
    raise ReportError(
        f"{path} has no column 'step', 'epoch' or 'loss'. A line near its top must name the "
        "columns, with commas, semicolons or tabs between them. If the step has another name, "
        "give it with --step."
    )


def _is_cut(lines: List[List[str]]) -> bool:
    """Returns whether a last line with no end is shorter than any line like it."""
    *earlier, last = lines
    place = len(last) - 1
    alike = [cells for cells in earlier if len(cells) > place and cells[place]]
    if earlier and len(last) < min(map(len, earlier)):
        return True
    is_a_number = last[-1][-1:] in ".0123456789"
    shortest = min((len(cells[place]) for cells in alike), default=0)
    return is_a_number and 0 < len(last[-1]) < shortest


def _numbers(header: List[str], cells: List[str], counters: set, place: str) -> Dict[str, float]:
    if any(cell.strip() for cell in cells[len(header) :]):
        raise ReportError(
            f"{place} has more cells than there are columns. If its numbers have decimal commas, "
            "save it with semicolons between the cells."
        )
    found = {}
    for name, cell in zip(header, map(str.strip, cells)):
        if not name or cell in _NO_VALUE or cell == name:  # A second job repeats the header.
            continue
        try:
            # In a count, a comma can only group thousands.
            found[name] = float(cell.replace(",", "" if name in counters else "."))
        except ValueError:
            if name in counters or "loss" in name.lower():
                raise ReportError(f"{place}: {name} is {cell!r:.40}, not a number.") from None
    return found


def _value(value: Any) -> Any:
    return math.inf if isinstance(value, (str, type(None))) and value in _NOT_FINITE else value
