"""Reads the `trainer_state.json` of Hugging Face's Trainer, and finds its checkpoints."""

import json
import math
from pathlib import Path
from typing import Any, Dict, List, Optional

from allennlp_clip.reporting.readers.log import Log
from allennlp_clip.runlog.decoding import ReportError, read_text
from allennlp_clip.runlog.outcome import Checkpoint

NAME = "trainer_state.json"


def find(folder: Path, last_step: float = math.inf) -> Optional[Path]:
    """The newest, leaving out checkpoints that a resume has not yet reached again."""
    saved = [each.path / NAME for each in _checkpoints(folder) if each.step <= last_step]
    own = folder / NAME
    if own.is_file() and saved:
        return max(own, saved[-1], key=lambda path: _state(path).get("global_step") or 0)
    return own if own.is_file() else saved[-1] if saved else None


def read(path: Path) -> Log:
    state, folder = _state(path), path.parent
    folder = folder.parent if folder.name.startswith("checkpoint-") else folder
    log = Log("huggingface", checkpoints=_checkpoints(folder))
    records = [each for each in state["log_history"] if isinstance(each, dict)]
    for record in records:
        step = record.get("step")
        if not isinstance(step, (int, float)) or not 0 <= step < 2**62:
            raise ReportError(f"{path} is damaged: a record of log_history has no valid 'step'.")
        if "train_runtime" in record:  # The summary of a whole run, which may have gone on.
            log.resumes.append(int(step) + 1)
            continue
        if record.get("loss") == 0 and not _is_finite(record.get("grad_norm", 0)):
            record = {**record, "loss": math.inf}  # The trainer leaves a NaN out of its mean.
        for name, value in record.items():
            if name not in ("step", "epoch"):
                log.add(name, int(step), math.inf if value is None else value)
    steps, most = state.get("global_step"), state.get("max_steps")
    log.finished = bool(records and "train_runtime" in records[-1]) or bool(steps and steps == most)
    return log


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
    return sorted(Checkpoint(int(n), path) for n, path in whole.items())


def _is_finite(value: Any) -> bool:
    return isinstance(value, (int, float)) and abs(value) < math.inf
