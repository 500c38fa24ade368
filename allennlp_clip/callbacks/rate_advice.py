"""Says at the end of a run whose rate was lowered which rate to ask for next time."""

import atexit
import logging
from typing import Dict, Optional

from allennlp_clip.results import StepRecord

logger = logging.getLogger(__name__)

_unsaid: Dict[object, str] = {}
"""The last words of the runs that are still open. A plain loop may never close its pipeline."""


class RateAdvice:
    """Follows the peak of the schedule in force, and puts it in the log for the report."""

    def __init__(self) -> None:
        self.logged_rate: Optional[float] = None
        """The peak in force as the log last gave it, or `None` if the rate is not lowered."""
        self._key = object()

    def note(self, record: StepRecord, optimizer: str, own_ceiling: Optional[float]) -> None:
        """Takes in a step that was taken. The user's `own_ceiling` calls for no advice."""
        factor, peak = record.result.learning_rate_factor, record.peak_rate
        rate = float(f"{peak * factor:.2g}") if factor < 1 and peak else None
        if rate == self.logged_rate:
            return
        self.logged_rate = record.log["peak_rate_in_force"] = rate
        _unsaid.pop(self._key, None)
        if rate is not None and (own_ceiling is None or rate < float(f"{own_ceiling:.2g}")):
            _unsaid[self._key] = (
                f"This run ended with {optimizer}'s learning rate lowered {1 / factor:.3g}-fold. "
                f"Next time, ask for a learning rate of {rate:g}."
            )

    def say(self) -> None:
        """Gives the advice, if there is any."""
        self.logged_rate = None
        if self._key in _unsaid:
            logger.warning(_unsaid.pop(self._key))


@atexit.register
def say_all() -> None:
    """Gives the advice of every run that was never closed."""
    while _unsaid:
        logger.warning(_unsaid.pop(next(iter(_unsaid))))
