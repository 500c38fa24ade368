"""Reads the `trainer_state.json` of Hugging Face's Trainer, and finds its checkpoints."""

import json
from pathlib import Path
from typing import Any, Dict, List, Optional

from allennlp_clip.reporting.readers import table, tensorboard
from allennlp_clip.reporting.readers.ownership import is_of_the_run
from allennlp_clip.reporting.run import Checkpoint, Run
from allennlp_clip.storage.log import files
from allennlp_clip.storage.log.decoding import ReportError, read_text

NAME = "trainer_state.json"

State = Dict[str, Any]


def is_its_folder(folder: Path) -> bool:
    """Returns whether a folder has a Trainer's state, of its own or in a checkpoint."""
    return (folder / NAME).is_file() or any(folder.glob(f"checkpoint-*/{NAME}"))


def read_folder(run: Run) -> None:
    """Reads the longest state of the latest run in a folder, and any events from after it."""
    states = _states(run.folder, run)
    if not states and (run.folder / NAME).is_file():
        parse(run.folder / NAME)  # It says what is wrong, unless the state is another run's.
    run.framework = "huggingface"
    if not states:
        return
    latest = states[max(states, key=lambda path: path.stat().st_mtime)]
    own = [state for state in states.values() if _is_part_of(latest, state)]
    state = max(own, key=lambda state: (_step(state), len(state["log_history"])))
    _read(state, states, run)
    if run.log is None and not run.finished:
        _add_later_events(state, run)


def read_state(state: State, run: Run) -> None:
    """Reads a state that the user has named."""
    if run.folder.name.startswith("checkpoint-"):
        run.folder = run.folder.parent
    _read(state, _states(run.folder, run), run)


def parse(path: Path) -> State:
    """Returns the state in a file."""
    try:
        state = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is not valid JSON ({error}).") from None
    if not is_a_state(state):
        raise ReportError(f"{path} has no log_history, so it is not a Trainer's state.")
    return state


def is_a_state(found: Any) -> bool:
    """Returns whether some JSON is a Trainer's state."""
    return isinstance(found, dict) and isinstance(found.get("log_history"), list)


def _read(state: State, saved: Dict[Path, State], run: Run) -> None:
    history = [row for row in state["log_history"] if isinstance(row, dict)]
    table.add_rows(history, run)
    run.framework = "huggingface"
    run.monitor = run.monitor or _monitor(state, history)
    has_ended = bool(_step(state)) and _step(state) == state.get("max_steps")
    run.finished = run.finished or (has_ended and run.log is None)
    run.checkpoints = sorted(
        Checkpoint(_step(other), path.parent)
        for path, other in saved.items()
        if path.parent != run.folder and _is_part_of(other, state)
    )


def _states(folder: Path, run: Run) -> Dict[Path, State]:
    """Returns the whole states in a folder, without any that our step log shows to be another's."""
    found = {
        path: files.read_json(path)
        for path in (folder / NAME, *folder.glob(f"checkpoint-*/{NAME}"))
    }
    return {
        path: state
        for path, state in found.items()
        if is_a_state(state) and is_of_the_run(run.log, _step(state), _our_state(state))
    }


def _our_state(state: State) -> Any:
    try:
        return json.loads(state["stateful_callbacks"]["gradient_clipping"])
    except (LookupError, TypeError, ValueError):
        return None


def _step(state: State) -> int:
    step = state.get("global_step")
    return step if isinstance(step, int) else 0


def _is_part_of(earlier: State, later: State) -> bool:
    """Returns whether one state's history is the start of another's, as within one run."""
    history = later["log_history"][: len(earlier["log_history"])]
    is_same = repr(history[-1:]) == repr(earlier["log_history"][-1:])  # A NaN equals nothing.
    return is_same and _step(earlier) <= _step(later)


def _monitor(state: State, history: List[Dict[str, Any]]) -> Optional[str]:
    """Finds the metric and its direction from the `best_metric` that the state gives."""
    best = state.get("best_metric")
    for name in {name: None for row in history for name in row if row[name] == best}:
        values = [row[name] for row in history if isinstance(row.get(name), (int, float))]
        if name.startswith("eval_") and best is not None and min(values) < max(values):
            return {max(values): f"+{name}", min(values): f"-{name}"}.get(best)
    return None


def _add_later_events(state: State, run: Run) -> None:
    """Adds what the Trainer's newest event file has from after its last checkpoint."""
    paths = sorted(run.folder.glob(f"runs/*/*{tensorboard.MARK}*"), key=lambda path: path.name)
    try:
        rows = list(tensorboard.rows_in(paths[-1:], run.unreadable))
    except ReportError as problem:
        run.unreadable.append(str(problem))
        return
    for row in rows:
        named = {tag.replace("train/", "", 1).replace("/", "_", 1): row[tag] for tag in row}
        if row["step"] > _step(state):
            table.add_rows([named], run)
