"""Asks the classes of a recorded run's rules what their thresholds mean."""

from typing import List, Type

from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.storage.log.run import Run, rules_in


def rule_classes(run: Run) -> List[Type[GradientClipper]]:
    """
    Returns the classes of the run's rules. The base class stands for one that is not installed
    here.
    """
    known = GradientClipper.list_available()
    names = [rule["type"] for rule in rules_in(run.block)]
    return [
        GradientClipper.resolve_class_name(name)[0] if name in known else GradientClipper
        for name in names
    ]


def limits_norm(run: Run) -> bool:
    """Returns whether the log's `threshold` is a limit on the norm, and not on single elements."""
    return not any(rule.limits_elements for rule in rule_classes(run))
