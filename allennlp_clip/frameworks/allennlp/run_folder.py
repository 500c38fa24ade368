"""
Keeps the run that `--force` replaces until the new trainer has been built. Some mistakes, such as
a regex that matches nothing, only show once there is a model.

The old run waits under a hidden name, and three rules keep that safe wherever a process is killed:

- It is deleted only for the command that asked for `--force`, and is first renamed in one move.
  So whatever has the hidden name is whole.
- The folder is removed to make way for it only if all that it holds is what AllenNLP writes
  before training, which shows by itself that no training is lost.
- Any other command only names the hidden copy.
"""

import fnmatch
import logging
import os
import shutil
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator, Union

logger = logging.getLogger(__name__)

Folder = Union[str, "os.PathLike[str]"]

_WRITTEN_BEFORE_TRAINING = ("config.json", "meta.json", "vocabulary", "out*.log", "log")


@contextmanager
def protected(given: Folder, will_replace: bool) -> Iterator[None]:
    """Hides the run that `--force` will replace, and puts it back if training never starts."""
    folder = Path(os.path.realpath(given))
    will_replace = will_replace and _can_move(given, folder)
    if _hidden(folder).exists() and not (will_replace and _holds_no_training(folder)):
        with suppress(OSError):  # Out of reach of `discard_replaced`.
            _hidden(folder).rename(_unique(_hidden(folder)))
    for left in _siblings(folder):
        logger.warning(
            "An interrupted --force left the run that it was replacing in %s. Rename that folder "
            "to get the run back, or delete it.",
            left,
        )
    if not will_replace:
        yield
        return
    if not _hidden(folder).exists():
        with suppress(OSError):  # If it cannot be moved, --force goes on as it does without us.
            folder.rename(_hidden(folder))
    try:
        yield
    except BaseException:
        _put_back(folder)
        raise
    discard_replaced(folder)


def discard_replaced(given: Folder) -> None:
    """Deletes the hidden run. The trainer calls this once it is built, on each node."""
    folder = Path(os.path.realpath(given))
    trash = _unique(folder.parent / f".{folder.name}.deleted")
    with suppress(OSError):
        _hidden(folder).rename(trash)
        shutil.rmtree(trash, ignore_errors=True)
        if trash.exists():
            logger.warning("Part of the replaced run cannot be deleted, and is left in %s.", trash)


def _put_back(folder: Path) -> None:
    if not _hidden(folder).exists():
        return
    if _holds_no_training(folder):
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            _hidden(folder).rename(folder)
    kept_in = _hidden(folder) if _hidden(folder).exists() else folder
    logger.warning("The run that --force was to replace is kept, in %s.", kept_in)


def _can_move(given: Folder, folder: Path) -> bool:
    """
    Returns whether the folder can be hidden. It cannot if `--force` would fail, or if we are inside
    it.
    """
    text = os.fspath(given).rstrip(os.sep)
    here = Path(os.path.realpath(os.getcwd()))
    is_plain = os.path.basename(text) not in ("", ".", "..") and not os.path.islink(text)
    return is_plain and folder not in (here, *here.parents) and not folder.is_file()


def _holds_no_training(folder: Path) -> bool:
    names = os.listdir(folder) if folder.exists() else []
    return all(
        any(fnmatch.fnmatch(name, pattern) for pattern in _WRITTEN_BEFORE_TRAINING)
        for name in names
    )


def _hidden(folder: Path) -> Path:
    return folder.parent / f".{folder.name}.replaced"


def _siblings(folder: Path) -> Iterator[Path]:
    with suppress(OSError):
        for name in sorted(os.listdir(folder.parent)):
            if name.startswith(_hidden(folder).name):
                yield folder.parent / name


def _unique(path: Path) -> Path:
    return path.with_name(f"{path.name}-{uuid.uuid4().hex[:6]}")
