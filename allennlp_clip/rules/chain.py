from dataclasses import replace
from typing import Any, Dict, List

from allennlp_clip import checks
from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.gradients.needs import Needs
from allennlp_clip.results import Decision
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.combinator import Combinator


@GradientClipper.register("chain")
class ChainClipper(Combinator):
    """
    Applies `clippers` in order, each to the result of the one before.

    ```jsonnet
    gradient_clipper: {
      type: 'chain',
      clippers: [{ type: 'autoclip' }, { type: 'norm', max_norm: 5 }],
    }
    ```
    """

    may_skip = may_clip = False

    def __init__(self, clippers: List[GradientClipper], **kwargs: Any) -> None:
        if not isinstance(clippers, (list, tuple)) or not clippers:
            checks.refuse("clippers", clippers, "a list of at least one block for the chain")
        super().__init__({f"clippers[{i}]": child for i, child in enumerate(clippers)}, **kwargs)

    def clip(self, gradients: Gradients) -> Decision:
        decision = self.run([(label, gradients) for label in self.inner_rules()])
        if decision.skipped or not self.limits_global_norm():
            return decision
        limits = [decision.parts[label].threshold for label in self.inner_rules()]
        return replace(decision, threshold=min(filter(None, limits), default=None))

    def get_needs(self) -> Needs:
        return Needs(other_parameters=False)

    def limits_global_norm(self) -> bool:
        return all(link.limits_global_norm() for link in self.inner_rules().values())

    def block_settings(self) -> Dict[str, Any]:
        return {"clippers": [link.to_config() for link in self.inner_rules().values()]}
