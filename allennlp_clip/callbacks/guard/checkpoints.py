"""Knows which of a framework's checkpoints is the last good one, so that it is not rotated away."""

from pathlib import Path
from typing import Optional

from allennlp_clip.storage.log.files import PathName
from allennlp_clip.storage.schema import CheckpointsState, SavedCheckpoint


class GoodCheckpoints:
    """
    Follows two checkpoints: the last one that has proved healthy, and the latest one.

    The latest one is judged just before the next is written, which is when a framework would
    remove it. So at most one checkpoint is ever spared.
    """

    def __init__(self, state: CheckpointsState, always_spares: bool) -> None:
        self._state, self._always_spares = state, always_spares
        self.is_in_doubt = False
        """Whether the run shows any sign of trouble."""

    @property
    def spared(self) -> Optional[SavedCheckpoint]:
        """The checkpoint that must be neither removed nor overwritten, if there is one."""
        return self._state.good if self._always_spares or self.is_in_doubt else None

    def step_of(self, path: PathName) -> Optional[int]:
        """
        Returns the step of the checkpoint at `path` if it must be spared, and otherwise `None`.
        """
        spared = self.spared
        return spared.step if spared and Path(spared.path) == Path(path) else None

    def judge_latest(self, last_healthy_step: int) -> None:
        """Makes the latest checkpoint the good one, if the steps after it have been healthy."""
        latest = self._state.latest
        if latest is not None and latest.step <= last_healthy_step:
            self._state.good = latest._replace(written_at=_written_at(latest.path))
            self._state.latest = None

    def add(self, step: int, path: PathName) -> None:
        """Notes a checkpoint that is about to be written. The first of each step is followed."""
        self.forget(path)
        if self._state.latest is None or self._state.latest.step != step:
            self._state.latest = SavedCheckpoint(step, str(path))

    def forget(self, path: PathName) -> None:
        """Stops following the checkpoint at `path`, which is about to be overwritten."""
        state = self._state
        if state.good is not None and Path(state.good.path) == Path(path):
            state.good = None
        if state.latest is not None and Path(state.latest.path) == Path(path):
            state.latest = None

    def forget_since(self, step: int) -> None:
        """Stops following those from `step` on, whose weights were bad or have been rolled back."""
        for checkpoint in (self._state.good, self._state.latest):
            if checkpoint is not None and checkpoint.step >= step:
                self.forget(checkpoint.path)

    def note_copy(self, path: PathName) -> None:
        """Follows a copy of the good checkpoint in place of the original."""
        assert self._state.good is not None
        self._state.good = SavedCheckpoint(self._state.good.step, str(path), _written_at(str(path)))

    def last_before(self, step: int) -> Optional[str]:
        """
        Returns the path of the last checkpoint from before `step` that is still as it was written.
        """
        for checkpoint in (self._state.latest, self._state.good):
            if checkpoint is not None and checkpoint.step < step and _is_intact(checkpoint):
                return checkpoint.path
        return None


def _is_intact(checkpoint: SavedCheckpoint) -> bool:
    if "://" in checkpoint.path:  # A remote one cannot be looked at.
        return True
    written_at = _written_at(checkpoint.path)
    return written_at is not None and checkpoint.written_at in (None, written_at)


def _written_at(path: str) -> Optional[float]:
    """When a file, or the newest file in a folder, was written. `None` if there is none."""
    files = [file for file in (Path(path), *Path(path).rglob("*")) if file.is_file()]
    return max((file.stat().st_mtime for file in files), default=None)
