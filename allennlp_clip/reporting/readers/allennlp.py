"""Reads an AllenNLP run: its config, its epochs and its checkpoints, or else its console."""

import ast
import math
import re
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional

import numpy as np

from allennlp_clip.reporting.run import Checkpoint, Run, flattened
from allennlp_clip.storage.log import files
from allennlp_clip.storage.log.reader import LoggedSteps
from allennlp_clip.storage.log.redaction import redact

Epochs = Dict[int, Dict[str, Any]]

_NAN = "nan loss encountered"
_NAME = re.compile(r"model_state_e(\d+)_b(\d+)(_w\d+)?\.th")
_MESSAGE = re.compile(r" - allennlp\.[\w.]{1,80} - (.{1,400})")
_TABLE_HEADER = re.compile(r"\s*Training \|\s+Validation\s*")
_TABLE_ROW = re.compile(r"(\S+)\s+\|\s+(\S+)\s+\|\s+(\S+)\s*")


class Position(NamedTuple):
    """Where a checkpoint stands in an AllenNLP run."""

    epochs: int
    """How many had been completed."""
    batches: int
    """How many steps of the next one had been taken."""

    def __str__(self) -> str:
        steps = f" and {self.batches} steps" if self.batches else ""
        return f"after {self.epochs} epochs{steps}"

    def paths(self, folder: Path, kind: str) -> List[Path]:
        """Returns its "model" or its "training" files. A sharded run has one for each rank."""
        stem = f"{kind}_state_e{self.epochs}_b{self.batches}"
        return sorted([*folder.glob(f"{stem}.th"), *folder.glob(f"{stem}_w*.th")])

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Position":
        """Reads it from a checkpoint's file name."""
        return cls(*map(int, _NAME.findall(checkpoint.path.name)[0][:2]))

    def steps(self, log: LoggedSteps) -> int:
        """Returns how many steps the run had taken by then."""
        earlier = np.flatnonzero(log.epoch < self.epochs)
        if len(earlier):
            return int(log.step[earlier[-1]]) + self.batches
        if self.epochs == 0:
            return self.batches
        # The log begins later, so the checkpoint is no newer than the step before it.
        before_log = int(log.step[0]) - 1
        return before_log + self.batches if log.epoch[0] == self.epochs else before_log


def positions(folder: Path) -> List[Position]:
    """Returns the positions of a folder's checkpoints, newest first."""
    names = (_NAME.fullmatch(path.name) for path in folder.glob("model_state_*.th"))
    found = {Position(int(name[1]), int(name[2])) for name in names if name}
    return sorted(
        (position for position in found if position.paths(folder, "training")), reverse=True
    )


def is_its_folder(folder: Path) -> bool:
    """Returns whether a folder has the config or the metrics of an AllenNLP run."""
    has_a_trainer = isinstance(files.json_object(folder / "config.json").get("trainer"), dict)
    return has_a_trainer or (folder / "metrics.json").is_file() or bool(epochs_in(folder))


def epochs_in(folder: Path) -> Epochs:
    """Returns the metrics of each epoch, in order."""
    paths = {path.stem.rpartition("_")[2]: path for path in folder.glob("metrics_epoch_*.json")}
    found = {int(index): files.json_object(paths[index]) for index in paths if index.isdigit()}
    return {index: found[index] for index in sorted(found) if found[index]}


def read_folder(run: Run) -> None:
    """Reads a run's folder. Without a step log, its metrics go by epoch, counted from 1."""
    folder, log = run.folder, run.log
    run.finished = run.finished or (run.error is None and (folder / "metrics.json").is_file())
    config = redact(files.json_object(folder / "config.json"))
    run.settings = flattened(config) if isinstance(config.get("trainer"), dict) else run.settings
    epochs = epochs_in(folder)
    if not epochs and log is not None:
        epochs = {int(log.epoch[-1]): files.json_object(folder / "metrics.json")}
    _add_epochs(epochs, run)
    if log is None and not run.finished and _ends_in_a_nan(folder / "out.log"):
        run.rows.add({"epoch": max(epochs, default=-1) + 2, "training_loss": math.inf})
        run.error = f"ValueError: {_NAN}"
    for position in reversed(positions(folder)):
        step = position.steps(log) if log else position.epochs + bool(position.batches)
        run.checkpoints.append(Checkpoint(step, position.paths(folder, "model")[0]))


def read_console(text: str, run: Run) -> bool:
    """Reads the config and the epochs' tables in a console. Returns whether an epoch ended."""
    epochs: Epochs = {}
    settings = {}
    number = -1
    end = 0
    for found in _MESSAGE.finditer(text):
        message = found[1].rstrip()
        key, is_a_setting, value = message.partition(" = ")
        if is_a_setting and value != "None":
            settings[key] = _setting(value)
        elif re.fullmatch(r"Epoch \d{1,9}/\d+", message):
            number = int(message[6:].partition("/")[0])
        elif _TABLE_HEADER.fullmatch(message):
            epochs[number] = {}
        elif number in epochs and (row := _TABLE_ROW.fullmatch(message)):
            values = {"training": _setting(row[2]), "validation": _setting(row[3])}
            epochs[number].update({f"{kind}_{row[1]}": values[kind] for kind in values})
            end = found.end()
    if not epochs and _NAN not in text:
        return False
    run.settings = redact(settings)
    _add_epochs(epochs, run)
    if _NAN in text[end:]:
        run.rows.add({"epoch": max(epochs, default=-1) + 2, "training_loss": math.inf})
    run.finished = " - allennlp.common.util - Metrics:" in text[end:]
    return True


def _add_epochs(epochs: Epochs, run: Run) -> None:
    stated = run.settings.get("trainer.validation_metric", "-loss")
    signed = str(stated[0] if isinstance(stated, list) and stated else stated)
    run.framework, run.monitor = "allennlp", f"{signed[:1]}validation_{signed[1:]}"
    log, step = run.log, -1
    for number, metrics in sorted(epochs.items()):
        row = {
            name: metrics[name] for name in metrics if name.startswith(("training_", "validation_"))
        }
        if log is None:
            run.rows.add({"epoch": number + 1, **row})
            continue
        end = Position(number + 1, 0).steps(log)
        if number < log.epoch[0]:  # From before the block was added.
            end = end * (number + 1) // int(log.epoch[0])
        step = max(end, step + 1)
        run.rows.add({"step": step, **row})


def _setting(text: str) -> Optional[Any]:
    try:
        return float(text) if text in ("nan", "inf") else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _ends_in_a_nan(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - 2000))
        return _NAN.encode() in file.read()
