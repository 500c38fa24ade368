"""Finds AllenNLP's checkpoints in a run's folder, and tells which are from before any trouble."""

import re
from pathlib import Path
from typing import List, NamedTuple, Optional

import numpy as np

from allennlp_clip.health import verdict
from allennlp_clip.runlog.outcome import Outcome
from allennlp_clip.runlog.run import Run

_NAME = re.compile(r"model_state_e(\d+)_b(\d+)(_w\d+)?\.th")


class Checkpoint(NamedTuple):
    epochs: int
    """How many had been completed."""
    batches: int
    """How many steps of the next one had been taken."""

    def __str__(self) -> str:
        steps = f" and {self.batches} steps" if self.batches else ""
        return f"after {self.epochs} epochs{steps}"

    def paths(self, folder: Path, kind: str) -> List[Path]:
        """`kind` is `"model"` or `"training"`. A sharded run has one file for each rank."""
        stem = f"{kind}_state_e{self.epochs}_b{self.batches}"
        return sorted([*folder.glob(f"{stem}.th"), *folder.glob(f"{stem}_w*.th")])

    def steps(self, run: Run) -> int:
        earlier = np.flatnonzero(run.epoch < self.epochs)
        if len(earlier):
            return int(run.step[earlier[-1]]) + self.batches
        if self.epochs == 0:
            return self.batches
        # The log begins later, so the checkpoint is no newer than the step before it.
        before_log = int(run.step[0]) - 1
        return before_log + self.batches if run.epoch[0] == self.epochs else before_log


def find_checkpoints(folder: Path) -> List[Checkpoint]:
    """Newest first."""
    names = (_NAME.fullmatch(path.name) for path in folder.glob("model_state_*.th"))
    found = {Checkpoint(int(name[1]), int(name[2])) for name in names if name}
    return sorted((each for each in found if each.paths(folder, "training")), reverse=True)


def healthy_checkpoints(folder: Path, run: Optional[Run], outcome: Outcome) -> List[Checkpoint]:
    """Best first. Without a step log, only the epochs' metrics can vouch for one."""
    found = find_checkpoints(folder)
    bad_epoch = verdict.first_bad_epoch(outcome)
    if bad_epoch is not None and (run is None or run.epoch[0] > bad_epoch.number):
        found = [each for each in found if each <= (bad_epoch.number, 0)]
    if run is None:
        losses = [epoch.loss for epoch in outcome.epochs if epoch.loss is not None]
        is_dead = bool(losses) and verdict.has_learnt_nothing(outcome, min(losses[:2]), losses[-1])
        if is_dead and bad_epoch is None:
            return []
        return sorted(found, key=lambda each: each.batches > 0)
    trouble = verdict.find_trouble(run)
    if trouble is None:
        return found
    return [
        each
        for each in found
        # The step at which trouble began is known only to within the noise of a few batches.
        if each.steps(run) < trouble.step + (3 if _validated_best(each, outcome) else 0)
    ]


def _validated_best(checkpoint: Checkpoint, outcome: Outcome) -> bool:
    sign = 1 if outcome.higher_is_better else -1
    scores = {e.number + 1: sign * e.score for e in outcome.epochs if e.score is not None}
    is_best = len(scores) > 1 and scores.get(checkpoint.epochs) == max(scores.values())
    return is_best and not checkpoint.batches and checkpoint.epochs > min(scores)
