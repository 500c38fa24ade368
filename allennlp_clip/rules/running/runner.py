"""
Runs a rule on one step's gradients: measures them, applies the non-finite policy, asks the rule,
and writes what it decided. Every caller comes through here.
"""

import logging
import math
from typing import Any, Dict, Iterator, List, Optional, Union

import torch

from allennlp_clip.gradients import needs
from allennlp_clip.gradients.absence import AbsenceWatch
from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.gradients.ranks.sharding import is_distributed
from allennlp_clip.gradients.ranks.stages import refuse_a_stage
from allennlp_clip.gradients.setup import Layout
from allennlp_clip.gradients.step import Step
from allennlp_clip.record import NONFINITE_GRADIENT, NONFINITE_LOSS, SAT_OUT
from allennlp_clip.results import ClipResult, Decision, amended
from allennlp_clip.rules.config import blocks
from allennlp_clip.rules.running import callers, collapse
from allennlp_clip.rules.running import saving as saving
from allennlp_clip.rules.running.skips import Skips
from allennlp_clip.storage.snapshots.copies import RuleCopy, StateDictCopy

Rule = Any
"""A `GradientClipper`, whose class is built on this module."""

logger = logging.getLogger(__name__)


class Bookkeeping:
    """What the runner keeps about one rule from step to step."""

    def __init__(self, type_name: str, saves_itself: bool) -> None:
        self.type_name = type_name
        self.saves_itself = saves_itself
        """Whether the rule extends `state_dict`."""
        self.caller = callers.BARE_CALL
        self.skips = Skips()
        self.absence = AbsenceWatch()
        self.collapse = collapse.CollapseWatch()
        self.checked_layout: Optional[Layout] = None
        self.reads = needs.Needs()
        self.undoable: List[Rule] = []
        self.has_run = self.has_warned_of_peers = False
        self.is_new = True
        self.skipped_at = 0
        self.unused_state: Optional[dict] = None
        """The clipper's state when an adapter was first given it."""
        self.is_taken = False
        """Whether its history is now that of an adapter's run."""


def run(clipper: Rule, step: Step) -> ClipResult:
    """A whole optimizer step."""
    own = clipper.bookkeeping
    own.is_taken = own.unused_state is not None
    prepare(clipper, step.setup.layout)
    refuse_keys(clipper, own.caller)
    if own.is_new and is_distributed():  # Only now, since a stage may be built after attach.
        is_alone = not any(rule.get_needs().other_parameters for rule in every_rule(clipper))
        if not (is_alone and step.setup.process_group is None):
            refuse_a_stage(step.parameters)
    own.is_new = False
    step.meter, step.known_rates = own.caller.meter, own.caller.rates
    step.scaling.check_order(clipper)
    own.absence.put_back_refilled(step.parameters)
    with torch.no_grad():
        step.measure(own.reads.norm_types, own.reads.clamps, own.reads.units)
        own.absence.note(step.setup.found, bool(step.measured.present), bool(step.setup.optimizers))
        if step.setup.ranks.has_unknown_peers and step.measured.loss.total is not None:
            warn_of_unknown_peers(clipper)
        step.number = clipper.completed_steps = clipper.completed_steps + 1
        try:
            step.sample_weights(2.0 in own.reads.norm_types)
            result = _sat_out(step) if own.caller.sits_out else judge(clipper, step)
            if result.learning_rate_factor < 1:
                own.caller.refuse(["A rule's learning_rate_factor"])
            _tell_the_scaler(step, result)
            if result.skipped:
                own.absence.before_skip(step.parameters)
                step.discard()
        finally:
            step.write()
    if step.loss_scale is not None:
        result = amended(result, loss_scale=step.loss_scale)
    if own.caller.setup is not None:
        result = with_norm_after(result, step, clipper.norm_type)
    own.skips.count(step.number, result, clipper.run_settings, step.is_scaled)
    step.scaling.record_visit(clipper, result.skipped)
    return result


def call_for(caller: callers.Caller, clipper: Rule, *args: Any, **kwargs: Any) -> ClipResult:
    """The call's own arguments are public, and a subclass may override it, so this goes beside."""
    clipper.bookkeeping.caller = caller
    try:
        return clipper(*args, **kwargs)
    finally:
        clipper.bookkeeping.caller = callers.BARE_CALL


def refuse_keys(clipper: Rule, caller: callers.Caller) -> None:
    if caller.meter is None:
        keys = [key for rule in every_rule(clipper) for key in rule.rate_keys()]
        keys += clipper.run_settings.guard_keys() if caller is callers.BARE_CALL else []
        caller.refuse(f"'{key}'" for key in [*clipper.run_settings.rate_keys(), *keys])


def prepare(clipper: Rule, layout: Layout) -> None:
    """Checks a clipper against the parameters and plans its reads, once for each layout."""
    own = clipper.bookkeeping
    if layout == own.checked_layout:
        return
    with blocks.located("gradient_clipper"):
        clipper.check_layout(layout)
    rules = list(every_rule(clipper))
    own.reads = needs.reads((rule.norm_type, rule.get_needs()) for rule in rules)
    own.undoable = rules[1:] if any(rule.may_skip for rule in rules) else []
    own.checked_layout = layout


def judge(clipper: Rule, step: Step) -> ClipResult:
    """Decides on gradients that have been measured. The caller writes or drops them."""
    gradients, loss = Gradients(step, step.everything), step.measured.loss
    norm = gradients.norm(clipper.norm_type)
    position = step.measured.largest(float(clipper.norm_type))
    largest = None if position is None else step.names[position]
    if step.measured.overflow and math.isfinite(norm):  # Only the scaler saw it.
        norm, largest = math.inf, None
    # Gradients are the same on every replica, but losses are not.
    has_no_finite_loss = loss.total is not None and loss.finite is None
    if not math.isfinite(norm) or (has_no_finite_loss and not step.setup.ranks.has_unknown_peers):
        reason = NONFINITE_GRADIENT if math.isfinite(loss.total or 0) else NONFINITE_LOSS
        return ClipResult(norm, None, False, True, largest, reason=reason, loss=loss.total)

    median = step.measured.median(float(clipper.norm_type))
    copies = [(rule, _copy_of(rule)) for rule in clipper.bookkeeping.undoable]
    made = apply_rule(clipper, gradients)
    after = None if made.skipped else gradients.norm_if_known(clipper.norm_type)
    result = ClipResult(
        norm,
        made.threshold,
        made.clipped,
        made.skipped,
        largest,
        made.parts,
        made.reason,
        loss.finite,
        after,
        loss.nonfinite_batches,
        made.learning_rate_factor,
        median_norm=median,
    )
    if not made.skipped:
        return result
    for rule, earlier in copies:
        if rule.bookkeeping.skipped_at != step.number:
            earlier.restore()
    return amended(result, clipped=False, parts={})


def apply_rule(rule: Rule, gradients: Gradients) -> Decision:
    """Runs a rule's `clip`, with the checks that every rule gets."""
    own = rule.bookkeeping
    before = gradients.norm(rule.norm_type) if rule.collapse_advice or not own.has_run else 0.0
    is_first = not own.has_run and before > 0
    attributes = _attributes(rule) if is_first else {}
    decision = rule.clip(gradients)
    if not isinstance(decision, Decision):
        raise TypeError(f"{type(rule).__name__}.clip() returned {decision!r}, not a Decision.")
    if not 0 <= decision.learning_rate_factor <= 1:
        raise ValueError(
            f"{type(rule).__name__}.clip() returned a learning_rate_factor of "
            f"{decision.learning_rate_factor!r}, but it must be from 0 to 1."
        )
    if is_first:
        _check_that_state_is_saved(rule, attributes)
        own.has_run = True
    if decision.skipped:
        own.skipped_at = gradients.step
    elif rule.collapse_advice and before and not own.collapse.has_warned:
        after = gradients.norm_if_known(rule.norm_type) if decision.clipped else None
        kept = 1.0 if after is None else after / before
        what = own.collapse.note(gradients.step, kept, decision.parts)
        if what is not None:
            collapse.warn(gradients.step, own.type_name, what, rule.collapse_advice)
    return decision


def with_norm_after(result: ClipResult, step: Step, norm_type: float) -> ClipResult:
    """Fills in the figure that a clamp leaves unknown, at the cost of one more read."""
    if result.skipped or result.norm_after is not None:
        return result
    with torch.no_grad():
        return amended(result, norm_after=step.measured.norm(step.everything, float(norm_type)))


def warn_of_unknown_peers(clipper: Rule) -> None:
    if not clipper.bookkeeping.has_warned_of_peers:
        clipper.bookkeeping.has_warned_of_peers = True
        logger.warning(
            "The gradient clipper cannot tell whether other ranks hold copies of these weights, so "
            "it decides from the gradients alone, and not from the loss. If they do, pass the DDP "
            "wrapper as the model, outside any join(), or process_group=Replicas(group)."
        )


def every_rule(clipper: Rule) -> Iterator[Rule]:
    yield clipper
    for inner in clipper.inner_rules().values():
        yield from every_rule(inner)


def _tell_the_scaler(step: Step, result: ClipResult) -> None:
    """Lowers the loss scale after an overflow. The scale cannot be what spoilt the loss."""
    # Ranks that cannot share their losses have only the gradients to agree on.
    is_bad_loss = result.reason == NONFINITE_LOSS and not step.setup.ranks.has_unknown_peers
    if is_bad_loss or result.reason == SAT_OUT:
        step.scaling.hold_scale()
    elif not math.isfinite(result.norm):
        step.scaling.record_overflow()


def _sat_out(step: Step) -> ClipResult:
    loss = step.measured.loss
    value = loss.total if loss.finite is None else loss.finite
    norm = math.inf if step.measured.overflow else step.measured.norm(step.everything, 2.0)
    return ClipResult(norm, None, False, True, reason=SAT_OUT, loss=value)


def _copy_of(rule: Rule) -> Union[RuleCopy, StateDictCopy]:
    """To go back to, if another rule skips the step."""
    saves_itself = rule.bookkeeping.saves_itself and not rule.inner_rules()
    return StateDictCopy(rule) if saves_itself else RuleCopy(rule)


def _attributes(rule: Rule) -> Dict[str, str]:
    return {name: repr(value) for name, value in vars(rule).items() if name != "state"}


def _check_that_state_is_saved(rule: Rule, before: Dict[str, str]) -> None:
    """Finds out on the first step, and not hours later on resume."""
    saving.dump(rule)
    changed = [name for name, value in _attributes(rule).items() if before.get(name) != value]
    if changed and not rule.bookkeeping.saves_itself:
        logger.warning(
            "%s changes self.%s, which no checkpoint holds. Keep it in `state`.",
            type(rule).__name__,
            changed[0],
        )
