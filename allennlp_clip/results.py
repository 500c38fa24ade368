"""What a rule decides, and what a call to a clipper returns."""

from dataclasses import dataclass, field
from typing import Any, Dict, NamedTuple, Optional


class PartResult(NamedTuple):
    """The figures of one scope, group or link of a chain."""

    norm: float
    threshold: Optional[float]
    clipped: bool


@dataclass(frozen=True)
class Decision:
    """What `GradientClipper.clip` did. The fields mean what they do in `ClipResult`."""

    clipped: bool = False
    threshold: Optional[float] = None
    parts: Dict[str, PartResult] = field(default_factory=dict)
    skipped: bool = False
    reason: Optional[str] = None
    learning_rate_factor: float = 1.0
    """At most 1. It lowers the rate for this step alone, and the lowest that is asked for wins."""


class Update(NamedTuple):
    """What one step of the optimizer did to the weights, estimated from a sample of them."""

    step: int
    ratio: float
    """How far they moved, as a share of their size."""
    weight_size: float
    """The root mean square of a typical tensor before the step."""
    loss_drop: Optional[float]
    """The most that the loss could fall for a move that long, going by the unclipped gradient."""
    learning_rate: Optional[float]
    """The highest that was in force."""
    alignment: Optional[float]
    """The cosine of its angle to the update before. Momentum keeps it near 1."""


class Rollback(NamedTuple):
    to_step: int
    """The run now has the state that it had after this step."""
    steps_lost: int
    """Negative where this move undoes the one before, and so gives those steps back."""
    cause: str


@dataclass(frozen=True)
class ClipResult:
    norm: float
    """The global norm before clipping, unscaled, in the outermost rule's `norm_type` (else 2)."""
    threshold: Optional[float]
    """The limit applied, or `None` where there is no single one."""
    clipped: bool
    """Whether any gradient was reduced."""
    skipped: bool
    """Whether the step is skipped. Every `.grad` is then `None`."""
    largest: Optional[str] = None
    """The parameter with the largest gradient norm; on a skipped step, a non-finite one."""
    parts: Dict[str, PartResult] = field(default_factory=dict)
    """The figures of each scope, group and link of a chain."""
    reason: Optional[str] = None
    """Why the step was skipped, or which of a rule's several limits bound."""
    loss: Optional[float] = None
    """The loss that was passed, as the mean over the ranks."""
    norm_after: Optional[float] = None
    """`norm` after clipping. `None` on a skip, and after a clamp, where it would cost a read."""
    nonfinite_batches: int = 0
    """In a step whose gradient is sound, how many batches had a loss that was not finite."""
    learning_rate_factor: float = 1.0
    """The factor on the rate that was asked for."""
    update_ratio: Optional[float] = None
    """How far the step moved the weights for their size. It is known only after the step."""
    rollback: Optional[Rollback] = None
    """The roll-back that followed this step, if one did."""
    median_norm: Optional[float] = None
    """That of a typical parameter's gradient. It vanishes where a model ignores its input."""
    loss_scale: Optional[float] = None
    """What the loss was multiplied by for the backward pass, under mixed precision."""


def amended(result: ClipResult, **changes: Any) -> ClipResult:
    """As `dataclasses.replace`, which is too slow for every step."""
    copy = object.__new__(ClipResult)
    vars(copy).update(vars(result), **changes)
    return copy
