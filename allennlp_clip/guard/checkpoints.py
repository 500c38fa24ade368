"""Knows which of a framework's checkpoints is the last good one, so that it is not rotated away."""

from typing import Any, List, Optional, Tuple


class GoodCheckpoints:
    """For a run that may be stopped, and must then have a checkpoint that has proved healthy."""

    def __init__(self) -> None:
        self.saved: List[Tuple[int, str]] = []
        """The newest that has proved healthy, and all since, which may yet."""
        self.is_in_doubt = False
        """Whether the run shows any sign of trouble."""

    @property
    def needed(self) -> List[Tuple[int, str]]:
        return self.saved

    def add(self, step: int, path: Any) -> None:
        self.saved = [each for each in self.saved if each[1] != str(path)] + [(step, str(path))]

    def move(self, path: Any, new_path: Any) -> None:
        self.saved = [(s, str(new_path) if own == str(path) else own) for s, own in self.saved]

    def step_of(self, path: Any) -> Optional[int]:
        """`None` for a checkpoint that is no longer needed."""
        return next((step for step, own in self.needed if own == str(path)), None)

    def note_healthy(self, step: int) -> None:
        while len(self.saved) > 1 and self.saved[1][0] <= step:
            del self.saved[0]

    def note_spoilt(self, since: int) -> None:
        self.saved = [each for each in self.saved if each[0] < since]


class LastCalmCheckpoint(GoodCheckpoints):
    """For a run that is only watched. While that is well, it keeps what the user's limit says."""

    @property
    def needed(self) -> List[Tuple[int, str]]:
        return self.saved if self.is_in_doubt else []

    def add(self, step: int, path: Any) -> None:
        if not self.is_in_doubt:
            self.saved = [(step, str(path))]

    def note_spoilt(self, since: int) -> None:
        """It was calm when it was saved, and there is no other."""
