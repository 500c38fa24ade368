from typing import Any

from allennlp_clip import checks
from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.gradients.needs import Needs
from allennlp_clip.results import Decision
from allennlp_clip.rules.base import GradientClipper


@GradientClipper.register("value")
class ValueClipper(GradientClipper):
    """
    Clamps each element to ±`clip_value`, and both parts of a complex one.

    ```jsonnet
    gradient_clipper: { type: 'value', clip_value: 0.1 }
    ```
    """

    may_skip = False
    limits_elements = True
    collapse_advice = None

    def __init__(self, clip_value: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.clip_value = checks.limit("clip_value", clip_value)

    def clip(self, gradients: Gradients) -> Decision:
        return Decision(gradients.clamp(self.clip_value), self.clip_value)

    def get_needs(self) -> Needs:
        return Needs(other_parameters=False, clamps=True)
