"""Reads the `metrics.csv` of Lightning's CSV logger, and finds its checkpoints."""

import csv
import io
import re
from pathlib import Path
from typing import List

from allennlp_clip.reporting.readers.log import Log
from allennlp_clip.runlog.decoding import ReportError, read_text
from allennlp_clip.runlog.outcome import Checkpoint

NAME = "metrics.csv"


def read(path: Path) -> Log:
    log = Log("lightning")
    try:
        rows = csv.DictReader(io.StringIO(read_text(path), newline=""), skipinitialspace=True)
        if "step" not in (rows.fieldnames or ()):
            raise ReportError(
                f"{path} has no column 'step'. Its first line must name the columns, with commas "
                "between them, as Lightning writes it."
            )
        for row in rows:
            _add(log, row, f"{path}, line {rows.line_num}")
    except csv.Error as error:
        raise ReportError(f"{path} is not valid CSV ({error}).") from None
    return log


def checkpoints(folder: Path) -> List[Checkpoint]:
    """Only a name tells a checkpoint's step without loading it."""
    paths = [*folder.glob("*.ckpt"), *folder.glob("checkpoints/*.ckpt")]
    steps = ((re.search(r"step[=_-]?(\d+)", path.name), path) for path in paths)
    return sorted(Checkpoint(int(step[1]), path) for step, path in steps if step)


def _add(log: Log, row: dict, place: str) -> None:
    if None in row:
        raise ReportError(f"{place} has more cells than there are columns.")
    if None in row.values() or not any(row.values()):  # It is still being written, or blank.
        return
    try:
        step = int(float(row["step"])) + 1  # Lightning counts from 0.
        if not 0 < step < 2**62:
            raise ValueError
    except (ValueError, OverflowError):
        raise ReportError(f"{place}: the step is {row['step']!r:.40}, and not a number.") from None
    for name, cell in row.items():
        if name not in ("step", "epoch", "") and cell.strip():
            try:
                log.add(name, step, float(cell))
            except ValueError:
                if "loss" in name:
                    raise ReportError(f"{place}: {name} is {cell!r:.40}, not a number.") from None
