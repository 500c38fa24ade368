"""Writes one rule's part of a `state_dict`, and reads it from any released format."""

import copy
from typing import Any, Dict, NamedTuple, Optional

from allennlp_clip.config import blocks
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.saving import encoding


class Saved(NamedTuple):
    steps: int
    consecutive_skips: int
    type: str
    identity: Dict[str, Any]
    state: Optional[Dict[str, Any]]
    """`None` where the rule saved its state by itself, or had none in its format."""
    inner_rules: Dict[str, Any]
    """Their own `state_dict`s."""


def dump(rule: Any) -> str:
    place = f"{type(rule).__name__}'s state"
    header = {"type": rule.bookkeeping.type_name, "identity": rule.state_identity()}
    try:
        return encoding.dumps(
            {**header, "state": rule.state if type(rule.state) is dict else None}, place
        )
    except TypeError:
        if not rule.bookkeeping.saves_itself:
            raise
        return encoding.dumps({**header, "state": None}, place)


def read(state_dict: Any) -> Saved:
    version = encoding.check_version(state_dict, "the gradient clipper")
    try:
        counts = int(state_dict["steps"]), int(state_dict["consecutive_skips"])
        if version == 1:
            return _from_format_1(state_dict["rule"], *counts)
        rule, inner = encoding.loads(state_dict["rule"]), dict(state_dict.get("inner_rules", {}))
        return Saved(*counts, rule["type"], rule["identity"], rule["state"], inner)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(error) from error


def load(rule: Any, saved: Saved) -> None:
    encoding.check_same("type", saved.type, rule.bookkeeping.type_name)
    inner = rule.inner_rules()
    encoding.check_same("list of parts", sorted(saved.inner_rules), sorted(inner))
    if inner or has_history(saved.state):
        for key, value in rule.state_identity().items():
            encoding.check_same(key, saved.identity.get(key, value), value)
    if saved.state is not None:
        rule.state = saved.state
        rule.after_load()
    for label, child in inner.items():
        with blocks.located(label):
            child.load_state_dict(saved.inner_rules[label])


def has_history(value: Any) -> bool:
    """Whether a state holds anything but empty dicts."""
    return any(map(has_history, value.values())) if isinstance(value, dict) else value is not None


def damaged(error: Exception) -> ConfigurationError:
    return ConfigurationError(
        f"The saved state of the gradient clipper is damaged ({error!r}). Resume from another "
        "checkpoint."
    )


def _from_format_1(rule: Dict[str, Any], steps: int, consecutive_skips: int) -> Saved:
    """Format 1 has nested dicts, and a state only for subclasses of `ThresholdClipper`."""
    identity: Dict[str, Any] = {
        key: rule[key] for key in ("scope", "norm_type", "regexes") if key in rule
    }
    own = {"parts": copy.deepcopy(dict(rule["parts"]))} if "parts" in rule else None
    return Saved(steps, consecutive_skips, rule["type"], identity, own, rule.get("children", {}))
