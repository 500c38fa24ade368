"""Writes a rule's `state_dict`, and loads one into it."""

from typing import TYPE_CHECKING, Any, Dict

from allennlp_clip.registry import ConfigurationError
from allennlp_clip.rules.config import blocks
from allennlp_clip.storage import schema

if TYPE_CHECKING:
    from allennlp_clip.rules.base import GradientClipper


class MismatchError(ConfigurationError):
    """The saved state is valid, but comes from another block."""


def _check_same(key: str, saved: Any, current: Any) -> None:
    if saved != current:
        raise MismatchError(
            f"The saved state is from a gradient clipper whose {key} is {saved!r}, but this one's "
            f"is {current!r}. Resume with the block that wrote it, or start a new run."
        )


def dump(rule: "GradientClipper") -> Dict[str, Any]:
    """Returns a rule's `state_dict`, with those of its inner rules."""
    place = f"{type(rule).__name__}'s state"
    saved = schema.RuleState(
        rule.completed_steps,
        rule.runner.skips.nonfinite_in_a_row,
        rule.type_name,
        rule.state_identity(),
        rule.state if type(rule.state) is dict else None,
        {label: inner.state_dict() for label, inner in rule.inner_rules().items()},
    )
    try:
        return schema.write_rule(saved, place)
    except TypeError:
        if not rule.saves_itself:
            raise
        return schema.write_rule(saved._replace(state=None), place)


def load(rule: "GradientClipper", state_dict: Any) -> None:
    """Loads a `state_dict` into a rule. It raises `MismatchError` if another block wrote it."""
    saved = schema.read_rule(state_dict)
    _check_same("type", saved.type, rule.type_name)
    inner = rule.inner_rules()
    _check_same("list of parts", sorted(saved.inner_rules), sorted(inner))
    if inner or has_history(saved.state):
        for key, value in rule.state_identity().items():
            _check_same(key, saved.identity.get(key, value), value)
    if saved.state is not None:
        rule.state = saved.state
        rule.after_load()
    for label, child in inner.items():
        with blocks.located(label):
            child.load_state_dict(saved.inner_rules[label])
    rule.completed_steps = saved.steps
    rule.runner.skips.nonfinite_in_a_row = saved.consecutive_skips


def has_history(value: Any) -> bool:
    """Returns whether a state holds anything but empty dicts."""
    return any(map(has_history, value.values())) if isinstance(value, dict) else value is not None
