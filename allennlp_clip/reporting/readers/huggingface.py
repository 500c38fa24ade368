"""Reads the `trainer_state.json` of Hugging Face's Trainer, and finds its checkpoints."""

import json
import math
from pathlib import Path
from typing import Any, Dict, List, Optional

from allennlp_clip.reporting.readers import table
from allennlp_clip.reporting.readers.log import Log
from allennlp_clip.storage.log.decoding import ReportError, read_text
from allennlp_clip.storage.log.outcome import Checkpoint

NAME = "trainer_state.json"


def find(folder: Path, last_step: float = math.inf) -> Optional[Path]:
    """
    Returns the newest whole state file, leaving out those that a resume has not reached again.
    """
    saved = [
        checkpoint.path / NAME
        for checkpoint in _checkpoints(folder)
        if checkpoint.step <= last_step
    ]
    paths = [path for path in (folder / NAME, *saved[-1:]) if path.is_file()]
    return max(paths, key=lambda path: _step_of(path) or 0, default=None)


def read(path: Path, step_name: Optional[str] = None) -> Log:
    """Reads the logs and the checkpoints that a `trainer_state.json` names."""
    state, folder = _state(path), path.parent
    folder = folder.parent if folder.name.startswith("checkpoint-") else folder
    rows = ((f"{path} is damaged", row) for row in state["log_history"] if isinstance(row, dict))
    log = table.read_rows(rows, Log("huggingface", checkpoints=_checkpoints(folder)), step_name)
    steps, most = state.get("global_step"), state.get("max_steps")
    log.finished = log.finished or bool(steps and steps == most)
    return log


def _step_of(path: Path) -> Optional[int]:
    """Returns a state file's step, or `None` if a kill has left it damaged."""
    try:
        return int(_state(path).get("global_step") or 0)
    except (ReportError, TypeError, ValueError):
        return None


def _state(path: Path) -> Dict[str, Any]:
    try:
        state = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is not valid JSON ({error}).") from None
    if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
        raise ReportError(f"{path} has no log_history, so it is not a Trainer's state.")
    return state


def _checkpoints(folder: Path) -> List[Checkpoint]:
    numbered = {path.name.partition("-")[2]: path for path in folder.glob("checkpoint-*")}
    whole = {n: path for n, path in numbered.items() if n.isdigit() and (path / NAME).is_file()}
    found = sorted(Checkpoint(int(n), path) for n, path in whole.items())
    while found and _step_of(found[-1].path / NAME) is None:
        del found[-1]
    return found
