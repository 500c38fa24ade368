"""Keeps Lightning from removing or overwriting the last checkpoint that has proved healthy."""

import shutil
from pathlib import Path
from typing import Any, Callable, List

from allennlp_clip.patching import Patches
from allennlp_clip.pipeline import Pipeline


class SparedCheckpoints:
    def __init__(self, pipelines: List[Pipeline]) -> None:
        self._pipelines = pipelines
        self._overdue: List[str] = []
        """Those that Lightning is done with, and that we still need."""

    def patch(self, trainer: Any, patches: Patches) -> None:
        self._trainer = trainer
        patches.add(trainer, "save_checkpoint", self._save)
        patches.add(trainer.strategy, "remove_checkpoint", self._remove)

    def _save(self, save: Callable, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        self._move_aside(filepath)
        for pipeline in self._pipelines:
            pipeline.note_checkpoint(filepath)
        self._move_aside(filepath)  # That has looked at the weights, which may have shown trouble.
        outcome = save(filepath, *args, **kwargs)
        overdue, self._overdue = self._overdue, []
        for each in overdue:
            self._trainer.strategy.remove_checkpoint(each)
        return outcome

    def _move_aside(self, filepath: Any) -> None:
        path, step = Path(filepath), self._step_of(filepath)
        if step is not None and step < self._pipelines[0].clipper.completed_steps:
            kept = path.with_name(f"{path.stem}-step={step}{path.suffix}")
            if self._trainer.is_global_zero and path.exists():
                shutil.move(str(path), kept)
            for pipeline in self._pipelines:
                pipeline.good_checkpoints.move(filepath, kept)
            self._overdue.append(str(kept))

    def _remove(self, remove: Callable, filepath: Any) -> None:
        if self._step_of(filepath) is None:
            remove(filepath)
        else:
            self._overdue.append(str(filepath))

    def _step_of(self, path: Any) -> Any:
        steps = (pipeline.good_checkpoints.step_of(path) for pipeline in self._pipelines)
        return next((step for step in steps if step is not None), None)
