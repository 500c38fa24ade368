from bisect import bisect_right
from dataclasses import replace
from typing import Any, Dict, List, Tuple

from allennlp_clip import checks
from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.gradients.needs import Needs
from allennlp_clip.results import Decision
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.combinator import Combinator


@GradientClipper.register("schedule")
class ScheduleClipper(Combinator):
    """
    Changes the block in force at given steps. A rule sees only the steps of its own phase.

    ```jsonnet
    gradient_clipper: {
      type: 'schedule',
      phases: [[1, { type: 'norm', max_norm: 1 }], [500, { type: 'autoclip' }]],
    }
    ```
    """

    may_skip = may_clip = False

    def __init__(self, phases: List[Tuple[int, GradientClipper]], **kwargs: Any) -> None:
        if not isinstance(phases, (list, tuple)) or not phases:
            checks.refuse("phases", phases, "a list of at least one [first step, block] pair")
        self._starts: List[int] = []
        for i, phase in enumerate(phases):
            if not isinstance(phase, (list, tuple)) or len(phase) != 2:
                checks.refuse(f"phases[{i}]", phase, "a pair of the form [first step, block]")
            least = max(self._starts[-1], 1) + 1 if self._starts else 0
            self._starts.append(checks.whole(f"phases[{i}][0]", phase[0], least))
        if self._starts[0] > 1:
            allowed = "1. To leave the first steps unclipped, begin with [1, {type: 'monitor'}]"
            checks.refuse("phases[0][0]", self._starts[0], allowed)
        super().__init__({f"phases[{i}]": block for i, (_, block) in enumerate(phases)}, **kwargs)

    def clip(self, gradients: Gradients) -> Decision:
        label = f"phases[{bisect_right(self._starts, gradients.step) - 1}]"
        decision = self.run([(label, gradients)])
        if decision.skipped:
            return decision
        return replace(decision, threshold=decision.parts[label].threshold)

    def get_needs(self) -> Needs:
        return Needs(other_parameters=False)

    def limits_global_norm(self) -> bool:
        return all(rule.limits_global_norm() for rule in self.inner_rules().values())

    def block_settings(self) -> Dict[str, Any]:
        rules = self.inner_rules().values()
        return {"phases": [[start, rule.to_config()] for start, rule in zip(self._starts, rules)]}
