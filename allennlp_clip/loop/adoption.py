"""Resumes a clipper from the state of another block, and keeps whatever still has its meaning."""

import json
from typing import Any, Dict, Iterator, List, NamedTuple, Tuple

from allennlp_clip.clipping.runner import every_rule
from allennlp_clip.rule_api.base import GradientClipper, type_name
from allennlp_clip.saving import rules as saving
from allennlp_clip.saving.encoding import MismatchError

Place = Tuple[str, ...]
"""What decides which gradients a rule sees: its groups, and the rules that act before it."""


class Adopted(NamedTuple):
    is_exact: bool
    kept: List[str]
    """The types of the rules that go on with their history."""
    new: List[GradientClipper]
    """The rules that have none."""


def adopt(clipper: GradientClipper, state_dict: Dict[str, Any]) -> Adopted:
    rules = [rule for rule in every_rule(clipper) if not rule.inner_rules()]
    if _loads(clipper, state_dict):
        kept = [type_name(rule) for rule in rules if saving.has_history(rule.state)]
        return Adopted(True, kept, [])

    earlier, current = list(_leaves(state_dict)), list(_leaves(clipper.state_dict()))
    adopted = Adopted(False, [], [])
    for rule, (place, _) in zip(rules, current):
        for i, (earlier_place, own) in enumerate(earlier):
            saved = saving.read(own)
            fits = (earlier_place, saved.type) == (place, type_name(rule))
            if fits and saving.has_history(saved.state) and _loads(rule, own):
                adopted.kept.append(saved.type)
                del earlier[i]
                break
        else:
            adopted.new.append(rule)
    clipper.completed_steps = saving.read(state_dict).steps
    return adopted


def _loads(rule: GradientClipper, state_dict: Dict[str, Any]) -> bool:
    try:
        rule.load_state_dict(state_dict)
    except MismatchError:
        return False
    return True


def _leaves(state_dict: Dict[str, Any], place: Place = ()) -> Iterator[Tuple[Place, Any]]:
    saved = saving.read(state_dict)
    if not saved.inner_rules:
        yield place, state_dict
    before: Place = ()
    for label, inner in saved.inner_rules.items():
        own = (json.dumps(saved.identity), label) if saved.identity else before
        yield from _leaves(inner, place + own)
        link = saving.read(inner)
        before += (link.type,) if link.inner_rules or _may_clip(link.type) else ()


def _may_clip(name: str) -> bool:
    known: Any = name in GradientClipper.list_available() and GradientClipper.resolve_class_name(
        name
    )
    return not known or known[0].may_clip
