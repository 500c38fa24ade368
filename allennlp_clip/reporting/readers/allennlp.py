"""Reads the metrics of AllenNLP's epochs, and finds its checkpoints."""

import math
import re
from pathlib import Path
from typing import List, NamedTuple, Optional

import numpy as np

from allennlp_clip.reporting.readers.log import Log
from allennlp_clip.storage.log.outcome import Checkpoint, allennlp_epochs
from allennlp_clip.storage.log.run import Run

_NAN = "nan loss encountered"
_NAME = re.compile(r"model_state_e(\d+)_b(\d+)(_w\d+)?\.th")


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

    def steps(self, run: Run) -> int:
        """Returns how many steps the run had taken by then."""
        earlier = np.flatnonzero(run.epoch < self.epochs)
        if len(earlier):
            return int(run.step[earlier[-1]]) + self.batches
        if self.epochs == 0:
            return self.batches
        # The log begins later, so the checkpoint is no newer than the step before it.
        before_log = int(run.step[0]) - 1
        return before_log + self.batches if run.epoch[0] == self.epochs else before_log


def positions(folder: Path) -> List[Position]:
    """Returns the positions of a folder's checkpoints, newest first."""
    names = (_NAME.fullmatch(path.name) for path in folder.glob("model_state_*.th"))
    found = {Position(int(name[1]), int(name[2])) for name in names if name}
    return sorted(
        (position for position in found if position.paths(folder, "training")), reverse=True
    )


def read(folder: Path, run: Optional[Run]) -> Log:
    """Reads a run that has no step log. Its metrics go by epoch, counted from 1."""
    log = Log("allennlp", "step" if run else "epoch")
    step = -1
    for number, metrics in allennlp_epochs(folder).items():
        end = Position(number + 1, 0).steps(run) if run else number + 1
        if run is not None and number < run.epoch[0]:  # From before the block was added.
            end = end * (number + 1) // int(run.epoch[0])
        step = max(end, step + 1)
        for name, value in metrics.items():
            if name.startswith(("training_", "validation_")):
                log.add(name, step, value)
    printed = folder / "out.log"
    if run is None and not (folder / "metrics.json").exists() and _ends_in_a_nan(printed):
        log.add("training_loss", max(step, 0) + 1, math.inf)
        log.error = f"ValueError: {_NAN}"
    for position in reversed(positions(folder)):
        step = position.steps(run) if run else position.epochs + bool(position.batches)
        log.checkpoints.append(Checkpoint(step, position.paths(folder, "model")[0]))
    return log


def _ends_in_a_nan(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - 2000))
        return _NAN.encode() in file.read()
