"""
Keeps an existing run intact until a new trainer has been built. Some mistakes, such as a regex
that matches nothing, only show once there is a model, and by then `--force` has deleted the run.
"""

import json
import logging
import os
import shutil
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, ContextManager, Dict, Iterator, Union

logger = logging.getLogger(__name__)

Folder = Union[str, "os.PathLike[str]"]

_CONFIG = "config.json"
_CONFIG_BEFORE = ".config.json.replaced"


def protected(
    folder: Folder, settings: Dict[str, Any], force: bool, recover: bool
) -> ContextManager[None]:
    path = Path(os.path.abspath(folder))
    if force and path.is_dir() and not path.is_symlink():
        return _replacing(path)
    if recover and _only_adds_block(path / _CONFIG, settings):
        return _adopting(path, settings)
    return nullcontext()


def release(folder: Folder) -> None:
    """Drops what was kept. The trainer calls this, from whichever process it is built in."""
    path = Path(os.path.abspath(folder))
    shutil.rmtree(_aside(path), ignore_errors=True)
    with suppress(OSError):
        (path / _CONFIG_BEFORE).unlink()


def _aside(folder: Path) -> Path:
    return folder.parent / f".{folder.name}.replaced"


@contextmanager
def _replacing(folder: Path) -> Iterator[None]:
    release(folder)
    with suppress(OSError):  # If it cannot be moved, --force goes on as it does without us.
        folder.rename(_aside(folder))
    try:
        yield
    except BaseException:
        if _aside(folder).exists():
            shutil.rmtree(folder, ignore_errors=True)
            _aside(folder).rename(folder)
            logger.warning("Training did not start, so the earlier run in %s is kept.", folder)
        raise
    release(folder)


def _only_adds_block(saved_config: Path, settings: Dict[str, Any]) -> bool:
    try:
        saved = json.loads(saved_config.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return False
    trainer = {k: v for k, v in settings["trainer"].items() if k != "gradient_clipper"}
    return saved == {**settings, "trainer": trainer}


@contextmanager
def _adopting(folder: Path, settings: Dict[str, Any]) -> Iterator[None]:
    """`--recover` refuses any change to the config. Adding a block to a run is worth allowing."""
    shutil.copy2(folder / _CONFIG, folder / _CONFIG_BEFORE)
    try:
        (folder / _CONFIG).write_text(json.dumps(settings, indent=4), encoding="utf-8")
        yield
    except BaseException:
        with suppress(FileNotFoundError):
            os.replace(folder / _CONFIG_BEFORE, folder / _CONFIG)
        raise
    release(folder)
