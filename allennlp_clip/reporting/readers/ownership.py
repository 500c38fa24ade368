"""Tells a run's own checkpoints from those that an earlier run has left in its folder."""

import json
import math
from typing import Any, Dict, Optional

from allennlp_clip.storage.log.reader import LoggedSteps


def is_of_the_run(log: Optional[LoggedSteps], step: int, state: Any) -> bool:
    """
    Returns whether a checkpoint is of the run that wrote a step log.

    `state` is our pipeline's in it, if any. That has the norms of a few steps, as the log has.
    """
    if log is None or step < log.step[0]:  # It may be from before the block was added.
        return True
    if step > log.step[-1] or not isinstance(state, dict):
        return False
    norms = log.series(log.norm)
    for marked, norm in _marks(state).items():
        logged = norms.between(marked, marked).values
        if len(logged) and not math.isclose(logged[0], norm or 0, rel_tol=1e-6, abs_tol=1e-9):
            return False
    return True


def _marks(state: Dict[str, Any]) -> Dict[int, Optional[float]]:
    """Finds the marks, in any format that has them."""
    marks: Dict[int, Optional[float]] = {}

    def note(found: Dict[str, Any]) -> Dict[str, Any]:
        if isinstance(found.get("marks"), dict):
            marks.update(found["marks"].get("items", ()))
        return found

    try:
        json.loads(state.get("recorder", "{}"), object_hook=note)
    except (TypeError, ValueError):
        return {}
    return marks
