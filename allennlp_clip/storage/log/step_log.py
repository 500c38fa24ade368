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
from typing import Any, BinaryIO, Callable, Deque, Dict, Iterable, List, Optional

from allennlp_clip.storage.log import files
from allennlp_clip.warn_once import WarnOnce

logger = logging.getLogger(__name__)

_STEP = re.compile(rb'"step":\s*(\d+)')


Records = Callable[[], Iterable[Dict[str, Any]]]


class StepLog:
    """
    Carries on the log of a run that has done `after` steps. Anything later in the file is moved
    to another at the first write. If the run's steps are not in the file, `earlier` gives them.
    """

    most_held_back = 10_000

    def __init__(
        self, path: Path, after: int, earlier: Optional[Records] = None, backlog: Iterable[str] = ()
    ) -> None:
        self.path = path
        self.backlog: Deque[str] = deque(backlog, maxlen=self.most_held_back)
        """Lines that could not be written yet."""
        self._kept = json.loads(self.backlog[0])["step"] - 1 if self.backlog else after
        self._earlier = earlier
        self._file: Optional[BinaryIO] = None
        self._is_trimmed = False
        self._warn_once = WarnOnce(logger)

    def write(self, record: Dict[str, Any]) -> None:
        """Appends one record."""
        self.backlog.append(files.encode(record))
        self.flush()

    def flush(self) -> None:
        """Writes any lines that are waiting. If that fails, they go on waiting."""
        try:
            self._trim()
            while self.backlog:
                if self._file is None or self._file.closed:  # The garbage collector may close it.
                    self._file = open(self.path, "ab", buffering=0)  # noqa: SIM115
                _append_whole(self._file, f"{self.backlog[0]}\n".encode())
                self.backlog.popleft()
        except OSError as error:
            self._warn_once(
                "write",
                f"Cannot write {self.path} ({error}). Training goes on, and up to "
                f"{self.most_held_back} steps are held back until it can be written.",
            )
            self.close()

    def _trim(self) -> None:
        if not self._is_trimmed:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            keep_until(self._kept, self.path, self._earlier)
            self._is_trimmed = True

    def close(self) -> None:
        """Closes the file. A later write opens it again."""
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
        self._file = None


def keep_until(step: int, path: Path, earlier: Optional[Records] = None) -> None:
    """
    Leaves at `path` a plain log that ends with `step`: from `earlier`, or else from that file.
    Whatever else the file held is kept under another name.
    """
    found = files.find(path)
    try:
        if earlier is not None:
            draft = path.with_name(f".{path.name}.earlier")
            files.replace(draft, takewhile(lambda record: record["step"] <= step, earlier()))
            if path.is_file():
                path.rename(_free_name(path, 0))
            draft.replace(path)
        elif found is not None and found.is_file():
            if found != path or not files.is_as_written(path):
                files.replace(path, files.records(found))
            _cut_after(step, path)
    except (files.ReportError, KeyError, TypeError) as error:
        if path.is_file():
            path.rename(path.with_name(f"{path.name}.damaged"))
        logger.warning("The log goes on without its earlier steps, which cannot be read: %s", error)


def _cut_after(step: int, path: Path) -> None:
    """Sets aside the steps that a run is about to repeat, and drops a line torn by a kill."""
    with open(path, "r+b") as file:
        kept, is_ended = 0, True
        for line in files.bounded_lines(file, path):
            steps = _STEP.findall(line)
            is_torn = not line.endswith(b"\n") and not files.is_record(line)
            if (steps and int(steps[-1]) > step) or is_torn:
                break
            kept = kept + len(line)
            is_ended = line.endswith(b"\n")
        file.seek(kept)
        if file.readline().endswith(b"\n"):
            file.seek(kept)
            with files.replacing(_free_name(path, step)) as aside:
                shutil.copyfileobj(file, aside)
        file.seek(kept)
        file.truncate()
        if not is_ended:
            file.write(b"\n")


def set_aside(path: Path, kind: str = "abandoned") -> List[Path]:
    """
    Returns the files with steps that a resume has abandoned, or with those of an `earlier_run`.
    """
    return sorted(path.parent.glob(f"{glob.escape(path.stem)}_{kind}_*"))


def _free_name(path: Path, step: int) -> Path:
    kind = "abandoned" if step else "earlier_run"
    names = (path.with_name(f"{path.stem}_{kind}_{n}{path.suffix}") for n in count(1))
    return next(name for name in names if not name.exists())


def _append_whole(file: BinaryIO, data: bytes) -> None:
    """Appends a whole line or nothing, even if the disk fills up halfway."""
    written = 0
    try:
        while written < len(data):
            written += file.write(data[written:])
    except OSError:
        if written:
            file.truncate(os.fstat(file.fileno()).st_size - written)
        raise
