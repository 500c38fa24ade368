"""Resumes a clipper, also from another block's state, and tells the user what it has kept."""

import json
import logging
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Tuple

from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.running import saving
from allennlp_clip.rules.running.runner import every_rule
from allennlp_clip.storage import schema

logger = logging.getLogger(__name__)

Place = Tuple[str, ...]
"""What decides which gradients a rule sees: its groups, and the rules that act before it."""


class ResumedRules(NamedTuple):
    """What a clipper could take over from a saved state."""

    is_exact: bool
    kept: List[str]
    """The types of the rules that go on with their history."""
    new: List[GradientClipper]
    """The rules that have no history."""


def resume(
    clipper: GradientClipper, saved: Dict[str, Any], block: Optional[str], steps: Optional[int]
) -> List[GradientClipper]:
    """Loads a saved state, which `block` wrote. Returns the rules that are left with no history."""
    adopted = _adopt(clipper, saved)
    if not adopted.is_exact or block not in (None, repr(clipper)):
        kept = " and ".join(f"the history of '{name}'" for name in adopted.kept)
        logger.warning(
            "The block has changed since the checkpoint, and is now %r. It keeps the count of "
            "steps and the step log, and %s.",
            clipper,
            kept or "no rule's history",
        )
    if steps is not None and steps > clipper.completed_steps:
        warn_of_old_state(clipper.completed_steps)
        clipper.completed_steps = steps
    return adopted.new


def resume_without_state(clipper: GradientClipper, unused: Dict[str, Any], steps: Any) -> None:
    """Resets the clipper for a checkpoint without our state. With 0 `steps`, the run is new."""
    _adopt(clipper, unused)
    if steps != 0:
        clipper.completed_steps = steps or 0
        warn_of_empty_history()


def warn_of_empty_history() -> None:
    """Warns that a resumed run's checkpoint had no state of ours."""
    logger.warning(
        "The run was resumed without the state of a gradient clipper, so the clipper's history "
        "starts empty."
    )


def warn_of_old_state(steps: int) -> None:
    """Warns that the run went on without the clipper after its state was saved."""
    logger.warning(
        "The gradient clipper's saved state is from step %d, and older than the optimizer's: the "
        "run has gone on without the clipper since. Its history lacks those steps.",
        steps,
    )


def start_from_norms(rules: List[GradientClipper], norms: List[float]) -> None:
    """Gives rules without a history the norms in the step log, and says so."""
    for rule in rules:
        if norms and rule.start_from(norms):
            logger.warning(
                "'%s' starts from the %d healthy norms in the step log, whose median is %.3g.",
                rule.type_name,
                len(norms),
                sorted(norms)[len(norms) // 2],
            )


def _adopt(clipper: GradientClipper, state_dict: Dict[str, Any]) -> ResumedRules:
    """Loads a saved state. If another block wrote it, each rule takes the history that fits it."""
    rules = [rule for rule in every_rule(clipper) if not rule.inner_rules()]
    if _loads(clipper, state_dict):
        kept = [rule.type_name for rule in rules if saving.has_history(rule.state)]
        return ResumedRules(True, kept, [])

    earlier = list(_leaves(state_dict))
    current = list(_leaves(clipper.state_dict()))
    adopted = ResumedRules(False, [], [])
    for rule, (place, _) in zip(rules, current):
        for i, (earlier_place, own) in enumerate(earlier):
            saved = schema.read_rule(own)
            fits = (earlier_place, saved.type) == (place, rule.type_name)
            if fits and saving.has_history(saved.state) and _loads(rule, own):
                adopted.kept.append(saved.type)
                del earlier[i]
                break
        else:
            adopted.new.append(rule)
    clipper.completed_steps = schema.read_rule(state_dict).steps
    return adopted


def _loads(rule: GradientClipper, state_dict: Dict[str, Any]) -> bool:
    try:
        rule.load_state_dict(state_dict)
    except saving.MismatchError:
        return False
    return True


def _leaves(state_dict: Dict[str, Any], place: Place = ()) -> Iterator[Tuple[Place, Any]]:
    saved = schema.read_rule(state_dict)
    if not saved.inner_rules:
        yield place, state_dict
    before: Place = ()
    for label, inner in saved.inner_rules.items():
        own = (json.dumps(saved.identity), label) if saved.identity else before
        yield from _leaves(inner, place + own)
        link = schema.read_rule(inner)
        before += (link.type,) if link.inner_rules or _may_clip(link.type) else ()


def _may_clip(name: str) -> bool:
    """Returns whether a rule of this type changes gradients. An unknown one may."""
    if name not in GradientClipper.list_available():
        return True
    return GradientClipper.resolve_class_name(name)[0].may_clip
