"""Holds the snapshot that `auto` goes back to, in a run that keeps none for `'rollback'`."""

from typing import Optional

from allennlp_clip.callbacks.guard.probation import WINDOW
from allennlp_clip.callbacks.guard.snapshots import Member, Snapshots
from allennlp_clip.gradients.ranks.peers import Ranks
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.results import StepRecord
from allennlp_clip.storage.schema import ProbationState

_HARMLESS_RATE = 1e-4  # One step at this rate is not worth a copy of the weights.
_LEAP = 5.0  # Nor is one at up to this many times a rate that has been measured.


class SpareCopy:
    """
    Takes a snapshot before the first step at a rate of which nothing is known, or else straight
    after the first very long step. It frees the snapshot as soon as there is no suspicion.
    """

    def __init__(self, member: Member, probation: ProbationState) -> None:
        self._member, self._probation = member, probation
        self._needed_until = 0
        self._obstacle: Optional[str] = None
        if probation.suspicion is not None:
            self._obstacle = "it was resumed from a checkpoint that is later than that"

    def before_step(self, record: StepRecord, ranks: Ranks) -> None:
        """Takes the snapshot if this step's rate is a leap."""
        rate = min(record.learning_rate or 0.0, record.rate_ceiling)
        if rate > max(_HARMLESS_RATE, _LEAP * self._probation.peak_rate):
            self._take(record.step - 1, ranks)

    def after_step(self, record: StepRecord, ranks: Ranks) -> None:
        """Takes the snapshot if a suspicion has arisen, and frees one that is no longer needed."""
        suspicion = self._probation.suspicion
        # Without a loss from before the long step, no evidence can follow.
        if suspicion is not None and suspicion.start is not None:
            self._take(record.step, ranks)
        elif record.step > self._needed_until:
            self._member.snapshots = self._obstacle = None

    def obstacle(self) -> Optional[str]:
        """Returns why the run cannot go back, or `None` if it can."""
        if self._member.snapshots is None:
            return self._obstacle or "no earlier state was kept"
        return None

    def _take(self, step: int, ranks: Ranks) -> None:
        self._needed_until = step + WINDOW
        if self._member.snapshots is not None or self._obstacle is not None:
            return
        if not getattr(self._member.trained.engine, "can_be_restored", True):
            self._obstacle = "a part of the optimizer's state is out of reach"
            return
        try:
            self._member.snapshots = Snapshots(self._member, ranks.from_each, step)
        except (ConfigurationError, MemoryError):
            self._obstacle = "its state could not be copied to the host's memory"
