"""Picks the folder for a step log, so that two logs are never written into one file."""

import logging
import re
from itertools import count
from pathlib import Path
from typing import Dict

logger = logging.getLogger(__name__)

_clock = count(1)
_last_written: Dict[Path, int] = {}


class Lease:
    """
    A log that was last written before this lease was made is an earlier run's, and is taken over.
    One that has been written since is another optimizer's, and keeps its folder.
    """

    def __init__(self) -> None:
        self._made_at = next(_clock)
        self._folder = Path()

    def take(self, wanted: Path, earlier: Path) -> Path:
        """`earlier` is where the log was before a resume, when the order may have been another."""
        was_moved = earlier.parent == wanted.absolute() and earlier.name.startswith("optimizer_")
        folder, numbers = wanted / earlier.name if was_moved else wanted, count(1)
        while _last_written.get(folder.resolve(), 0) > self._made_at:
            folder = wanted / f"optimizer_{next(numbers)}"
        if folder != wanted:
            logger.warning("Another optimizer logs to %s, so this one logs to %s.", wanted, folder)
        if re.match(r"\w\w+:/", folder.as_posix()):
            logger.warning(
                "The step log cannot be written to a URL, and goes to the local folder %s. Pass "
                "log_dir= to choose another.",
                folder.absolute(),
            )
        self._folder = folder.resolve()
        return folder

    def note_write(self) -> None:
        _last_written[self._folder] = next(_clock)
