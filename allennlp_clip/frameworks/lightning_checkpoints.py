"""Keeps Lightning from removing or overwriting the last checkpoint that has proved healthy."""

import logging
import shutil
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, List

from allennlp_clip.patching import Patches
from allennlp_clip.pipeline import Pipeline
from allennlp_clip.storage.log.files import PathName

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

logger = logging.getLogger(__name__)


class SparedCheckpoints:
    """Puts off Lightning's removal of the good checkpoint until another has taken its place."""

    def __init__(self, pipelines: List[Pipeline]) -> None:
        self._pipelines = pipelines
        self._overdue: List[str] = []
        """The checkpoints that Lightning would have removed by now."""

    def patch(self, trainer: "Trainer", patches: Patches) -> None:
        """Wraps the trainer's saving and removing of checkpoints."""
        self._trainer = trainer
        patches.add(trainer, "save_checkpoint", self._save)
        patches.add(trainer.strategy, "remove_checkpoint", self._remove)

    def _save(self, save: Callable, filepath: PathName, *args: Any, **kwargs: Any) -> Any:
        for pipeline in self._pipelines:
            pipeline.note_checkpoint(filepath, partial(self._keep_a_copy, pipeline, Path(filepath)))
        self._trainer.strategy.barrier()  # No rank may write while the first one copies.
        outcome = save(filepath, *args, **kwargs)
        overdue, self._overdue = self._overdue, []
        for path in overdue:
            if Path(path) != Path(filepath):  # That one is Lightning's again.
                self._trainer.strategy.remove_checkpoint(path)
        return outcome

    def _keep_a_copy(self, pipeline: Pipeline, path: Path) -> None:
        """Copies, and does not rename, since a run that dies while it saves must still find it."""
        step = pipeline.good_checkpoints.step_of(path)
        copy = path.with_name(f"{path.stem}-step={step}{path.suffix}")
        if str(copy) not in self._overdue:  # Another optimizer's pipeline may have made it.
            self._overdue.append(str(copy))
            if self._trainer.is_global_zero and path.exists():
                _copy(path, copy)
        pipeline.good_checkpoints.note_copy(copy)

    def _remove(self, remove: Callable, filepath: PathName) -> None:
        spared = filter(None, (pipeline.good_checkpoints.spared for pipeline in self._pipelines))
        oldest = min(spared, key=lambda checkpoint: checkpoint.step, default=None)
        if oldest is not None and Path(oldest.path) == Path(filepath):
            self._overdue.append(str(filepath))
        else:
            remove(filepath)


def _copy(checkpoint: Path, target: Path) -> None:
    """Copies a file or a sharded checkpoint's folder. A full disk must not end the run."""
    try:
        if checkpoint.is_dir():
            shutil.copytree(checkpoint, target, dirs_exist_ok=True)
        else:
            shutil.copy2(checkpoint, target)
    except OSError as error:
        logger.warning("The last good checkpoint cannot be kept: %s", error)
        if target.is_dir():
            shutil.rmtree(target, ignore_errors=True)
        else:
            target.unlink(missing_ok=True)
