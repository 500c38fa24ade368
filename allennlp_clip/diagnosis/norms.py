"""What the gradients' norms say by themselves."""

import math
from typing import Optional

import numpy as np

from allennlp_clip.storage.log.run import Run

HARMFUL_SPIKE = 10
"""A norm this many times the usual one can do damage."""

_OPENING = 5  # So many steps set the scale for a run that explodes early.
_CALM_STEPS_TO_A_SPIKE = 4  # An explosion may be broken by up to this many calm steps for each.


def lower_median(values: np.ndarray) -> float:
    """Returns the median, or the lower of the two middle values."""
    return float(np.partition(values, (len(values) - 1) // 2)[(len(values) - 1) // 2])


def tenth(values: np.ndarray) -> int:
    """Returns a tenth of the number of values, and at least 1."""
    return max(1, len(values) // 10)


def usual_norm(run: Run) -> float:
    """Returns the median, unless the norms spent most of the run far above where they began."""
    norms = run.raw_norm[run.raw_norm > 0]
    if not len(norms):
        return math.nan
    usual = min(lower_median(norms), lower_median(norms[: max(_OPENING, tenth(norms))]))
    opening = lower_median(norms[:_OPENING])
    return opening if usual > HARMFUL_SPIKE**4 * opening else usual


def start_of_explosion(run: Run) -> Optional[int]:
    """For a log without losses, returns the step from which the norms rose and stayed high."""
    usual, live = usual_norm(run), np.flatnonzero(run.skipped | (run.raw_norm > 0))
    if not len(live):
        return None
    is_bad = ~(run.raw_norm[live] <= HARMFUL_SPIKE * usual)
    if run.outcome.error is None:  # A rule that holds the norms down may keep such a run healthy.
        late = live[-max(3, tenth(live)) :]
        has_grown = len(live) > 3 and np.mean(~(run.norm[late] <= HARMFUL_SPIKE**2 * usual)) > 0.5
        if not has_grown or run.outcome.epochs:
            return None
    elif not is_bad[-_OPENING:].any():
        return None
    is_bad = is_bad[: np.flatnonzero(is_bad)[-1] + 1]
    return int(run.step[live[start_of_ending(is_bad, _CALM_STEPS_TO_A_SPIKE)]])


def start_of_ending(is_bad: np.ndarray, weight: int = 1) -> int:
    """
    Returns the index that starts the shortest ending in which bad values most outweigh good ones.
    """
    surplus = np.cumsum(np.where(is_bad, weight, -1)[::-1])
    return len(is_bad) - 1 - int(surplus.argmax())
