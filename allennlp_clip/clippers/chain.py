from typing import Any, Dict, List

from allennlp_clip import checks
from allennlp_clip.clippers import blocks
from allennlp_clip.clippers.base import GradientClipper, Layout
from allennlp_clip.clippers.combinator import Combinator
from allennlp_clip.clippers.monitor import MonitorClipper
from allennlp_clip.clippers.threshold import ThresholdClipper
from allennlp_clip.gradients.selection import Gradients
from allennlp_clip.results import Decision, PartResult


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

    def __init__(self, clippers: List[GradientClipper], **kwargs: Any) -> None:
        if not isinstance(clippers, (list, tuple)) or not clippers:
            checks.refuse("clippers", clippers, "a list of at least one block for the chain")
        super().__init__({f"clippers[{i}]": child for i, child in enumerate(clippers)}, **kwargs)

    def clip(self, gradients: Gradients) -> Decision:
        parts: Dict[str, PartResult] = {}
        for label in self._children:
            parts.update(self._run(label, gradients))
        links = [parts[label] for label in self._children]
        limits = [link.threshold for link in links if link.threshold is not None]
        single = min(limits) if limits and _limits_global_norm(self) else None
        return Decision(any(link.clipped for link in links), single, parts)

    def _check(self, layout: Layout) -> None:
        for label, child in self._children.items():
            with blocks.located(label):
                child._check(layout)

    def _settings(self) -> Dict[str, Any]:
        return {"clippers": [child._to_params() for child in self._children.values()]}


def _limits_global_norm(clipper: GradientClipper) -> bool:
    """Whether all it can do is bound the global 2-norm, so that the lowest limit is the limit."""
    if isinstance(clipper, ChainClipper):
        return all(map(_limits_global_norm, clipper._children.values()))
    if isinstance(clipper, ThresholdClipper):
        return clipper.scope == "global" and clipper.norm_type == 2
    return isinstance(clipper, MonitorClipper)
