"""Reads what a Lightning run's folder states: its settings, its checkpoints and their metric."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Optional

from allennlp_clip.reporting.readers import pickles
from allennlp_clip.reporting.readers.ownership import is_of_the_run
from allennlp_clip.reporting.run import Checkpoint, Run, flattened
from allennlp_clip.storage.log.decoding import ReportError, read_text

_MONITOR = re.compile(r"'monitor': '(.+?)', 'mode': '(min|max)'")  # In a callback's `state_key`.


class _Saved(NamedTuple):
    """What a checkpoint states."""

    logged_steps: int
    """The step as Lightning's loggers count it."""
    our_state: Any
    monitor: Optional[str]


def read_folder(run: Run) -> None:
    """Fills in what the run's folder states, if that is Lightning's."""
    folder = run.folder
    paths = [*folder.glob("*.ckpt"), *folder.glob("checkpoints/*.ckpt")]
    settings = folder / "hparams.yaml"
    if not (paths or settings.is_file() or folder.resolve().parent.name == "lightning_logs"):
        return
    run.framework, run.rows.first_step = "lightning", 0
    run.settings = run.settings or _settings(settings)
    for path in paths:
        saved = _read(path, path.stat().st_mtime)
        named = re.search(r"step[=_-]?(\d+)", path.name)
        # Under manual optimization, the name, the loggers and our log each count steps differently.
        step = saved.logged_steps if saved else named and int(named[1])
        if saved and saved.our_state and run.log:
            step = saved.our_state["clipper"]["steps"]
        if step and (saved is None or is_of_the_run(run.log, step, saved.our_state)):
            run.checkpoints.append(Checkpoint(step, path))
            run.monitor = run.monitor or (saved and saved.monitor)
    run.checkpoints.sort()


def _settings(path: Path) -> dict:
    if not path.is_file():
        return {}
    import yaml

    try:
        # This loader makes text of every value, and builds no object that a tag names.
        found = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, ReportError, RecursionError):
        return {}
    settings = flattened(found) if isinstance(found, dict) else {}
    return {key: as_number(value) for key, value in settings.items()}


def as_number(value: Any) -> Any:
    """Returns a setting that was saved as text as the number that it spells, if any."""
    for kind in (int, float):
        try:
            return kind(value)
        except (TypeError, ValueError):
            continue
    return value


@lru_cache(maxsize=1024)
def _read(path: Path, written: float) -> Optional[_Saved]:
    saved = pickles.read(path)
    try:
        loop = saved["loops"]["fit_loop"]
        callbacks = saved.get("callbacks", {})
        batches = loop["epoch_loop.batch_progress"]["total"]
        # One that is saved at the end of a batch comes before that batch has been counted.
        is_behind = batches["ready"] > batches["completed"]
        steps = loop["epoch_loop.state_dict"]["_batches_that_stepped"] + is_behind
        pipelines = callbacks.get("GradientClipping", {}).get("pipelines") or [None]
        found = _MONITOR.search(" ".join(map(str, callbacks)))
    except (AttributeError, LookupError, TypeError):
        return None
    return _Saved(steps, pipelines[0], found and ("+" if found[2] == "max" else "-") + found[1])
