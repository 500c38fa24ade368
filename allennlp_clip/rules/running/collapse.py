"""Warns when an adaptive rule keeps almost nothing of ordinary gradients."""

import logging
from collections import Counter
from typing import TYPE_CHECKING, Dict, Optional

from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.results import COLLAPSE_FACTOR, Decision, PartResult

if TYPE_CHECKING:
    from allennlp_clip.rules.base import GradientClipper

logger = logging.getLogger(__name__)


_WINDOW = 30
_MIN_DEEP_CUTS = 18
_PARTS_EVERY = 3  # There may be thousands.


class CollapseWatch:
    """Counts the steps on which a rule cuts a gradient to almost nothing."""

    def __init__(self) -> None:
        self._has_warned = False
        self._calls = 0
        self._first_step = 0
        self._deep_cuts: Counter = Counter()

    def check(
        self, rule: "GradientClipper", gradients: Gradients, norm: float, decision: Decision
    ) -> None:
        """Takes a step's `norm` from before the rule acted. Warns once of a collapse."""
        if self._has_warned:
            return
        after = gradients.norm_if_known(rule.norm_type) if decision.clipped else None
        what = self._count(gradients.step, 1.0 if after is None else after / norm, decision.parts)
        if what is not None:
            self._has_warned = True
            logger.warning(
                f"Step {gradients.step}: the threshold of '{rule.type_name}' has collapsed. On "
                f"most of its last {_WINDOW} steps it kept under {1 / COLLAPSE_FACTOR:.0%} of "
                f"{what}. {rule.collapse_advice}"
            )

    def _count(self, step: int, kept: float, parts: Dict[str, PartResult]) -> Optional[str]:
        """Takes the share of the norm that the rule left. Returns what has collapsed, if any."""
        self._first_step = self._first_step or step
        self._calls += 1  # In a fused back pass, one step has a call for each parameter.
        if kept * COLLAPSE_FACTOR < 1:
            self._deep_cuts[None] += 1
        if parts and step % _PARTS_EVERY == 0:
            cut = (
                name
                for name, (norm, limit, _) in parts.items()
                if limit and norm > COLLAPSE_FACTOR * limit
            )
            self._deep_cuts.update(dict.fromkeys(cut, _PARTS_EVERY))
        if self._calls < _WINDOW or step - self._first_step < _WINDOW - 1:
            return None
        deep_cuts, calls = self._deep_cuts, self._calls
        self._calls = 0
        self._first_step = 0
        self._deep_cuts = Counter()
        for name, count in deep_cuts.most_common():
            if count >= (_MIN_DEEP_CUTS if name else calls * _MIN_DEEP_CUTS / _WINDOW):
                return f"the gradient of {name!r}" if name else "the gradient"
        return None
