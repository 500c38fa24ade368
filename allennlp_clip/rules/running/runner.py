"""
Runs a rule on one step's gradients: measures them, skips a step that is not finite, asks the rule,
and writes what it decided. A bare call to a clipper and every pipeline come through here.
"""

import logging
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Dict, Iterator, List, Optional, Union

import torch

from allennlp_clip.gradients import needs
from allennlp_clip.gradients.absence import AbsenceWatch
from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.gradients.ranks.sharding import Stages, is_distributed
from allennlp_clip.gradients.ranks.stages import StageDirectory
from allennlp_clip.gradients.ranks.untold_stages import refuse_a_stage
from allennlp_clip.gradients.setup import Layout
from allennlp_clip.gradients.step import StepGradients
from allennlp_clip.results import (
    NONFINITE_GRADIENT,
    NONFINITE_LOSS,
    SKIPPED_BY_CALLBACK,
    ClipResult,
    Decision,
)
from allennlp_clip.rules.config import blocks
from allennlp_clip.rules.running import saving
from allennlp_clip.rules.running.collapse import CollapseWatch
from allennlp_clip.rules.running.skips import Skips
from allennlp_clip.storage.snapshots.copies import RuleCopy, StateDictCopy
from allennlp_clip.warn_once import WarnOnce

if TYPE_CHECKING:
    from allennlp_clip.rules.base import GradientClipper

logger = logging.getLogger(__name__)


class RuleRunner:
    """Runs one rule: the outermost through `run`, and any inner one through `apply`."""

    def __init__(self, rule: "GradientClipper") -> None:
        self._rule = rule
        self.skips = Skips()
        self.skipped_at = 0
        """The last step that this rule itself chose to skip."""
        self.initial_state: Optional[dict] = None
        """The rule's state when an adapter was first given it."""
        self.initial_callback_states: List[dict] = []
        self.is_in_use = False
        """Whether its history is now that of an adapter's run."""
        self.stages = StageDirectory()
        """The other stages of a pipelined model, under a bare call."""
        self._absence = AbsenceWatch()
        self._collapse = CollapseWatch()
        self._warn_once = WarnOnce(logger)
        self._checked_layout: Optional[Layout] = None
        self._reads = needs.Needs()
        self._rules_to_undo: List[GradientClipper] = []
        self._has_checked_stages = self._has_checked_state = False

    def run(self, step: StepGradients) -> ClipResult:
        """Clips the gradients of one optimizer step, or drops them if the step is skipped."""
        rule = self._rule
        self.is_in_use = self.initial_state is not None
        self.prepare(step.setup.layout)
        self._refuse_a_pipeline_stage(step)
        step.scaling.check_order(rule)
        self._absence.put_back_refilled(step.parameters)
        with torch.no_grad():
            self.measure(step)
            self._absence.note(
                step.setup.found, bool(step.measured.present), bool(step.setup.optimizers)
            )
            if step.record is None:
                self._absence.warn_of_empty_steps()
            if step.setup.ranks.has_unknown_peers and step.measured.loss.total is not None:
                self.warn_of_unknown_peers()
            rule.completed_steps = step.number
            try:
                step.sample_weights(2.0 in self._reads.norm_types)
                result = self.decide(step)
                _update_loss_scale(step, result)
                if result.skipped:
                    self._absence.before_skip(step.parameters)
                    step.discard()
            finally:
                step.write()
        self.skips.count(step.number, result, rule.run_settings, step.is_scaled)
        step.scaling.record_visit(rule, result.skipped)
        return result

    def prepare(self, layout: Layout) -> None:
        """Checks the rules against the parameters and plans their reads, once for each layout."""
        if layout == self._checked_layout:
            return
        with blocks.located("gradient_clipper"):
            self._rule.check_layout(layout)
        rules = list(every_rule(self._rule))
        self._reads = needs.reads((rule.norm_type, rule.get_needs()) for rule in rules)
        self._rules_to_undo = rules[1:] if any(rule.may_skip for rule in rules) else []
        self._checked_layout = layout

    def measure(self, step: StepGradients) -> None:
        """Reads all that the rules will need, in one transfer from the device."""
        step.measure(self._reads.norm_types, self._reads.clamps, self._reads.units)
        step.number = self._rule.completed_steps + 1

    def decide(self, step: StepGradients) -> ClipResult:
        """Asks the rule about the measured gradients. The caller writes or drops them."""
        gradients = Gradients(step, step.everything)
        measured = step.measured
        norm_type = float(self._rule.norm_type)
        norm = gradients.norm(norm_type)
        position = measured.largest(norm_type)
        largest = None if position is None else step.names[position]
        if measured.overflow and math.isfinite(norm):  # Only the scaler saw it.
            norm, largest = math.inf, None
        reason = _reason_to_skip(step, norm)
        if reason is not None:
            return ClipResult(
                norm,
                None,
                clipped=False,
                skipped=True,
                largest=largest,
                reason=reason,
                loss=measured.loss.total,
                loss_scale=step.loss_scale,
            )

        median = measured.median(norm_type)
        decision = self._apply_or_undo(gradients)
        if decision.skipped:
            norm_after = None
        elif step.record is None:  # After a clamp it costs a read, which a bare call is spared.
            norm_after = gradients.norm_if_known(norm_type)
        else:
            norm_after = gradients.norm(norm_type)
        return ClipResult(
            norm=norm,
            threshold=decision.threshold,
            clipped=decision.clipped,
            skipped=decision.skipped,
            largest=largest,
            parts=decision.parts,
            reason=decision.reason,
            loss=measured.loss.finite,
            norm_after=norm_after,
            nonfinite_batches=measured.loss.nonfinite_batches,
            learning_rate_factor=decision.learning_rate_factor,
            median_norm=median,
            loss_scale=step.loss_scale,
        )

    def apply(self, gradients: Gradients) -> Decision:
        """Calls the rule's `clip`, with the checks that every rule gets."""
        rule = self._rule
        needs_norm = rule.collapse_advice or not self._has_checked_state
        norm = gradients.norm(rule.norm_type) if needs_norm else 0.0
        is_first_call = not self._has_checked_state and norm > 0
        attributes = _attributes(rule) if is_first_call else {}
        decision = rule.clip(gradients)
        _check_decision(rule, decision)
        if is_first_call:
            _check_that_state_is_saved(rule, attributes)
            self._has_checked_state = True
        if decision.skipped:
            self.skipped_at = gradients.step
        elif rule.collapse_advice and norm:
            self._collapse.check(rule, gradients, norm, decision)
        return decision

    def warn_of_unknown_peers(self) -> None:
        """Says that the loss is left out, because other ranks may have seen other losses."""
        self._warn_once(
            "peers",
            "The gradient clipper cannot tell whether other ranks hold copies of these weights, so "
            "it decides from the gradients alone, and not from the loss. If they do, pass the DDP "
            "wrapper as the model, outside any join(), or process_group=Replicas(group). If they "
            "hold other layers, pass process_group=Stages(group).",
        )

    def _apply_or_undo(self, gradients: Gradients) -> Decision:
        """Applies the rule. If an inner rule skips the step, the others forget that they saw it."""
        copies = [(rule, _copy_of(rule)) for rule in self._rules_to_undo]
        decision = self.apply(gradients)
        if not decision.skipped:
            return decision
        for rule, copy in copies:
            if rule.runner.skipped_at != gradients.step:
                copy.restore()
        return replace(decision, clipped=False, parts={})

    def _refuse_a_pipeline_stage(self, step: StepGradients) -> None:
        """Checks on the first step, since a stage may be built after the clipper is attached."""
        is_declared = isinstance(step.setup.process_group, Stages)
        if not (self._has_checked_stages or is_declared) and is_distributed():
            rules = every_rule(self._rule)
            needs_whole_norm = any(rule.get_needs().other_parameters for rule in rules)
            if needs_whole_norm or step.setup.process_group is not None:
                refuse_a_stage(step.parameters)
        self._has_checked_stages = True


def every_rule(clipper: "GradientClipper") -> Iterator["GradientClipper"]:
    """Yields the clipper, and then every rule inside it."""
    yield clipper
    for inner in clipper.inner_rules().values():
        yield from every_rule(inner)


def _reason_to_skip(step: StepGradients, norm: float) -> Optional[str]:
    """Returns why the step is skipped without asking the rule, or `None` if it is not."""
    if step.record is not None and step.record.skip_step:
        return SKIPPED_BY_CALLBACK
    loss = step.measured.loss
    # Gradients are the same on every replica, but losses are not.
    has_no_finite_loss = loss.total is not None and loss.finite is None
    if not math.isfinite(norm) or (has_no_finite_loss and not step.setup.ranks.has_unknown_peers):
        return NONFINITE_GRADIENT if math.isfinite(loss.total or 0) else NONFINITE_LOSS
    return None


def _update_loss_scale(step: StepGradients, result: ClipResult) -> None:
    """Lowers the loss scale after an overflow, but not after a bad loss, which it cannot cause."""
    # Ranks that cannot share their losses have only the gradients to agree on.
    is_bad_loss = result.reason == NONFINITE_LOSS and not step.setup.ranks.has_unknown_peers
    if is_bad_loss or result.reason == SKIPPED_BY_CALLBACK:
        step.scaling.hold_scale()
    elif not math.isfinite(result.norm):
        step.scaling.record_overflow()


def _check_decision(rule: "GradientClipper", decision: Decision) -> None:
    if not isinstance(decision, Decision):
        raise TypeError(f"{type(rule).__name__}.clip() returned {decision!r}, not a Decision.")
    if not 0 <= decision.learning_rate_factor <= 1:
        raise ValueError(
            f"{type(rule).__name__}.clip() returned a learning_rate_factor of "
            f"{decision.learning_rate_factor!r}, but it must be from 0 to 1."
        )


def _copy_of(rule: "GradientClipper") -> Union[RuleCopy, StateDictCopy]:
    """Copies a rule's state, to go back to if another rule skips the step."""
    if rule.saves_itself and not rule.inner_rules():
        return StateDictCopy(rule)
    return RuleCopy(rule)


def _attributes(rule: "GradientClipper") -> Dict[str, str]:
    return {name: repr(value) for name, value in vars(rule).items() if name != "state"}


def _check_that_state_is_saved(rule: "GradientClipper", before: Dict[str, str]) -> None:
    """Finds a state that cannot be saved on the first step, and not hours later on a resume."""
    saving.dump(rule)
    changed = [name for name, value in _attributes(rule).items() if before.get(name) != value]
    if changed and not rule.saves_itself:
        logger.warning(
            "%s changes self.%s, which no checkpoint holds. Keep it in `state`.",
            type(rule).__name__,
            changed[0],
        )
