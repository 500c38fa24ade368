"""Picks the folder for a step log, so that two logs are never written into one file."""

import logging
import os
import re
import weakref
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Dict, Optional, Tuple

from filelock import FileLock, Timeout

logger = logging.getLogger(__name__)

_LOCK_NAME = "_gradient_clipping.lock"
_SUBFOLDER = re.compile(r"(optimizer|process|rank)_\d+")

_clock = count(1)
_last_written: Dict[str, int] = {}


class _Lock:
    """Keeps other processes out of a folder, for as long as anything in this one refers to it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(str(folder / _LOCK_NAME))
        lock.acquire(timeout=0)
        weakref.finalize(self, _unlock, lock, os.getpid())


def _unlock(lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker has a copy of the lock, which is not its own.
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


_locks: "weakref.WeakValueDictionary[Tuple[int, Path], _Lock]" = weakref.WeakValueDictionary()


class LogLock:
    """
    One run's hold on the folder of its step log.

    A log that was last written before this hold was made is an earlier run's, and is taken over.
    One that has been written since is another optimizer's, and keeps its folder. So does one that
    another process is writing.
    """

    def __init__(self) -> None:
        self._lock: Optional[_Lock] = None
        self.renew()

    def renew(self) -> None:
        """Starts afresh, so that any log written until now counts as an earlier run's."""
        self._made_at = next(_clock)
        self._folder, self._written_at = "", 0

    @classmethod
    def for_a_copy(cls) -> "LogLock":
        """
        Returns a hold for a copied pipeline, which takes over no log that this process has written.
        """
        lock = cls()
        lock._made_at = 0
        return lock

    def reserve(self, folder: Path) -> bool:
        """Keeps other processes out. Returns False if one is there already."""
        try:
            key = os.getpid(), folder.resolve()
            self._lock = _locks[key] = _locks.get(key) or _Lock(key[1])
        except Timeout:
            return False
        except (OSError, NotImplementedError, RuntimeError):
            pass  # The file system has no locks, or cannot be written, which the log will say.
        return True

    def release(self) -> None:
        """Lets other processes into the folder again."""
        self._lock = None

    def take(self, wanted: Path, earlier: Path, rank: int) -> Path:
        """
        Returns the folder to log in: the `wanted` one, or a subfolder if another run has that.

        `earlier` is where the log was before a resume, when the order may have been another.
        """
        was_moved = earlier.parent == wanted.absolute() and _SUBFOLDER.fullmatch(earlier.name)
        folder = wanted / earlier.name if was_moved else wanted
        numbers = count(1)
        other = ""
        while True:
            if _last_written.get(str(folder.resolve()), 0) > self._made_at:
                other = "optimizer"
                folder = wanted / f"optimizer_{next(numbers)}"
            elif not self.reserve(folder):
                name = f"rank_{rank}" if rank and not other else f"process_{next(numbers)}"
                other, folder = "process", wanted / name
            else:
                break
        if other and not (rank and other == "process"):
            logger.warning("Another %s logs to %s, so this one logs to %s.", other, wanted, folder)
        if re.match(r"\w\w+:/", folder.as_posix()):
            logger.warning(
                "The step log cannot be written to a URL, and goes to the local folder %s. Pass "
                "log_dir= to choose another.",
                folder.absolute(),
            )
        self._folder = str(folder.resolve())
        self.note_write()
        return folder

    @property
    def is_lost(self) -> bool:
        """Whether a later run in this process has taken the folder over."""
        return bool(self._written_at) and _last_written[self._folder] != self._written_at

    def note_write(self) -> None:
        """Notes that this run is the last to have written in the folder."""
        self._written_at = _last_written[self._folder] = next(_clock)
