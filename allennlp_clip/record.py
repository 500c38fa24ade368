"""All that is known of one step. The log, the guard, the metrics and `last_result` read it."""

import math
from dataclasses import dataclass, field
from typing import Any, Dict, Optional

from allennlp_clip.results import ClipResult, Update

NONFINITE_GRADIENT, NONFINITE_LOSS = "nonfinite_gradient", "nonfinite_loss"
SAT_OUT = "sat_out"

SPIKE = 3
"""A step is a spike if its norm is over so many times the usual one."""


@dataclass
class StepRecord:
    """It is filled in as the step goes, in the order of its fields."""

    learning_rate: Optional[float] = None
    """The highest that the optimizer asked for."""
    is_scaled: bool = False
    """Whether a scaler is at work, which overflows on purpose now and then."""
    more: Dict[str, Any] = field(default_factory=dict)
    """What the caller asked to have logged."""
    step: int = 0
    result: ClipResult = field(default=ClipResult(math.nan, None, False, False))
    nonfinite_in_a_row: int = 0
    is_spike: bool = False
    is_measured: bool = False
    """Whether the caller said when the step had ended, so that the next two could be known."""
    rate_in_force: Optional[float] = None
    update: Optional[Update] = None
    """On a device, that of the step before, which saves waiting for this one's."""
    metric: Optional[float] = None
    """A new value of `divergence_metric`."""
    diverged_since: Optional[int] = None
    """Where the run is stopped at this step."""
