"""What a rule decides, what a clipper returns, and the record of a whole step."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

if TYPE_CHECKING:
    from allennlp_clip.gradients.optim.rates import Rates
    from allennlp_clip.gradients.tensors.transfer import Transfer
    from allennlp_clip.gradients.update import UpdateMeter


class PartResult(NamedTuple):
    """The values of one scope, group or link of a chain."""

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
    """A factor of at most 1 on this step's rate. The lowest that any rule asks for wins."""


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
    """The highest rate that was in force."""
    alignment: Optional[float]
    """The cosine of its angle to the update before. Momentum keeps it near 1."""


class Rollback(NamedTuple):
    """One move of a run back to an earlier state, or the undoing of such a move."""

    to_step: int
    """The run now has the state that it had after this step."""
    steps_lost: int
    """How many steps it cost. An undoing gives steps back, and so has a negative number."""
    cause: str


@dataclass(frozen=True)
class ClipResult:
    """What clipping did on one step."""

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
    """The values of each scope, group and link of a chain."""
    reason: Optional[str] = None
    """Why the step was skipped, or which of a rule's several limits bound."""
    loss: Optional[float] = None
    """The loss that was passed, as the mean over the ranks."""
    norm_after: Optional[float] = None
    """`norm` after clipping. `None` on a skip, and after a clamp, where it would cost a read."""
    nonfinite_batches: int = 0
    """In a step whose gradient is finite, how many batches had a loss that was not finite."""
    learning_rate_factor: float = 1.0
    """The factor on the rate that was asked for."""
    update_ratio: Optional[float] = None
    """How far the step moved the weights for their size. It is known only after the step."""
    rollback: Optional[Rollback] = None
    """The roll-back that followed this step, if one did."""
    median_norm: Optional[float] = None
    """The median of the parameters' gradient norms. It vanishes if a model ignores its input."""
    loss_scale: Optional[float] = None
    """What the loss was multiplied by for the backward pass, under mixed precision."""
    lowered_rate: Optional[float] = None
    """The learning rate that the step was taken at, if that was lower than the one asked for."""


NONFINITE_GRADIENT, NONFINITE_LOSS = "nonfinite_gradient", "nonfinite_loss"
SKIPPED_BY_CALLBACK = "sat_out"
"""The `reason` of a step for which a callback has set `skip_step`."""

COLLAPSE_FACTOR = 20
"""A gradient that is cut by more than this factor counts towards a collapse of the threshold."""

SPIKE = 3
"""A step is a spike if its norm is over so many times the usual one."""


@dataclass
class StepRecord:
    """All that is known of one step. Every callback sees it, as it is being filled in."""

    # Known from the start of the step

    step: int = 0
    """The step's number, from 1. Skipped steps count."""
    learning_rate: Optional[float] = None
    """The highest rate that the optimizer asks for."""
    is_scaled: bool = False
    """Whether the loss is scaled, so that the gradients may overflow now and then."""
    is_measured: bool = False
    """Whether the caller will say when the optimizer has stepped."""
    is_main_process: bool = True
    """Whether this is the rank that writes the step log."""
    log: Dict[str, Any] = field(default_factory=dict)
    """More keys for this step's line of the log."""
    rates: "Optional[Rates]" = None
    """The rate of each of the optimizer's groups."""

    # Set by callbacks before clipping

    skip_step: bool = False
    """Set it, on every rank, to skip the step without asking the rule."""
    rate_ceiling: float = math.inf
    """Lower it to scale the rate's schedule down, as `max_learning_rate` does."""
    highest_rate: float = 0.0
    """The peak of the schedule that a ceiling scales down, or 0 if there is no ceiling."""
    peak_rate: float = 0.0
    """The peak of the schedule so far."""
    highest_ordinary_loss: float = math.inf
    """A step whose loss is above this counts as a spike."""
    needs_slope: bool = False
    """Whether to measure `slope_along_weights`."""
    meter: "Optional[UpdateMeter]" = None
    """What measures the update, if the caller will say when the optimizer has stepped."""
    transfer: "Optional[Transfer]" = None
    """More values to read from the device with the norms."""

    # Known after clipping

    is_on_probation: bool = False
    """Whether a rule has asked for the rate to be lowered if it proves too high."""
    slope_along_weights: Optional[float] = None
    """The sum of each gradient times its weight, if `needs_slope` is set."""
    result: ClipResult = field(default=ClipResult(math.nan, None, False, False))
    gradient_positions: Sequence[int] = ()
    """The positions of the parameters that had a gradient on any rank."""
    own_and_shared_norms: Optional[Tuple[Sequence[float], Sequence[float]]] = None
    """With several ranks, the norm of each gradient on this one, and over all."""
    nonfinite_in_a_row: int = 0
    """How many steps in a row have not been finite, with this one."""
    is_spike: bool = False
    """Whether the step stands out enough for its examples to be logged."""

    # Known after the optimizer's step

    rate_in_force: Optional[float] = None
    """The highest rate that the step was taken at."""
    update: Optional[Update] = None
    """What the step did to the weights. To save a wait, a GPU gives that of the step before."""
    metric: Optional[float] = None
    """A new value of `divergence_metric`."""
    alarm: Optional[str] = None
    """What the guard has said on this step, when it warns, rolls back or stops the run."""
    diverged_since: Optional[int] = None
    """The first bad step, if the guard stops the run on this one."""
    device_values: Dict[Tuple[str, str], Any] = field(default_factory=dict)
    """Tensors from inside the model, by kind and layer, which are read together."""
    values_by_rank: Optional[List[Dict[Tuple[str, str], Any]]] = None
    """Each rank's `device_values` as arrays, once they have been read."""
