"""Appends records to a file, one for each step. No failure here may stop training."""

import glob
import json
import logging
import os
import re
import shutil
from collections import deque
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any, BinaryIO, Deque, Dict, Iterable, List, Optional

from allennlp_clip.runlog import files

logger = logging.getLogger(__name__)

_STEP = re.compile(rb'"step":\s*(\d+)')


class StepLog:
    """
    Carries on the log of a run that has done `after` steps. Anything later in the file is moved
    to another at the first write. If there is no file, it begins as a copy of `earlier`.
    """

    most_held_back = 10_000

    def __init__(
        self, path: Path, after: int, earlier: Optional[Path] = None, backlog: Iterable[str] = ()
    ) -> None:
        self.path = path
        self.backlog: Deque[str] = deque(backlog, maxlen=self.most_held_back)
        """Lines that could not be written yet."""
        self._kept = json.loads(self.backlog[0])["step"] - 1 if self.backlog else after
        self._earlier = earlier
        self._file: Optional[BinaryIO] = None
        self._is_trimmed = self._has_warned = False

    def write(self, record: Dict[str, Any]) -> None:
        self.backlog.append(files.encode(record))
        self.flush()

    def flush(self) -> None:
        try:
            self._trim()
            while self.backlog:
                self._file = self._file or open(self.path, "ab", buffering=0)  # noqa: SIM115
                _append_whole(self._file, f"{self.backlog[0]}\n".encode())
                self.backlog.popleft()
        except OSError as error:
            if not self._has_warned:
                logger.warning(
                    f"Cannot write {self.path} ({error}). Training goes on, and up to "
                    f"{self.most_held_back} steps are held back until it can be written."
                )
            self._has_warned = True
            self.close()

    def _trim(self) -> None:
        if not self._is_trimmed:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            keep_until(self._kept, self.path, self._earlier)
            self._is_trimmed = True

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
        self._file = None


def keep_until(step: int, path: Path, earlier: Optional[Path] = None) -> None:
    """Leaves at `path` a plain log that ends with `step`, from that file or else from `earlier`."""
    source = files.find(path) or (files.find(earlier) if earlier else None)
    if source is None or not source.is_file():
        return
    if source == path and files.is_as_written(path):
        _cut_after(step, path)
        return
    records = (entry.record for entry in files.entries(source) if isinstance(entry.record, dict))
    try:
        if source == path:
            later = (entry.record for entry in files.entries(source))
            later_steps = [r for r in later if isinstance(r, dict) and r["step"] > step]
            if later_steps:
                files.replace(_free_name(path, step), later_steps)
        files.replace(path, takewhile(lambda record: record["step"] <= step, records))
    except (files.ReportError, KeyError, TypeError):
        if source == path:
            source = path.rename(path.with_name(f"{path.name}.damaged"))
        logger.warning("%s cannot be read, so the log goes on without its steps.", source)


def _cut_after(step: int, path: Path) -> None:
    """Sets aside the steps that a run is about to repeat, and drops a line torn by a kill."""
    with open(path, "r+b") as file:
        kept, is_ended = 0, True
        for line in file:
            steps = _STEP.findall(line)
            is_torn = not line.endswith(b"\n") and not files.is_record(line)
            if (steps and int(steps[-1]) > step) or is_torn:
                break
            kept, is_ended = kept + len(line), line.endswith(b"\n")
        file.seek(kept)
        if file.readline().endswith(b"\n"):
            file.seek(kept)
            with open(_free_name(path, step), "xb") as aside:
                shutil.copyfileobj(file, aside)
        file.seek(kept)
        file.truncate()
        if not is_ended:
            file.write(b"\n")


def set_aside(path: Path) -> List[Path]:
    """The files with steps of the log at `path` that a resume has abandoned."""
    return sorted(path.parent.glob(f"{glob.escape(path.stem)}_abandoned_*"))


def _free_name(path: Path, step: int) -> Path:
    kind = "abandoned" if step else "earlier_run"
    names = (path.with_name(f"{path.stem}_{kind}_{n}{path.suffix}") for n in count(1))
    return next(name for name in names if not name.exists())


def _append_whole(file: BinaryIO, data: bytes) -> None:
    """A disk that fills up takes part of a line. That part is taken back."""
    written = 0
    try:
        while written < len(data):
            written += file.write(data[written:])
    except OSError:
        if written:
            file.truncate(os.fstat(file.fileno()).st_size - written)
        raise
