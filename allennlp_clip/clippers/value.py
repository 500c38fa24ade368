from typing import Any, Set

from allennlp_clip import checks
from allennlp_clip.clippers.base import GradientClipper
from allennlp_clip.gradients.norms import PEAK
from allennlp_clip.gradients.selection import Gradients
from allennlp_clip.results import Decision


@GradientClipper.register("value")
class ValueClipper(GradientClipper):
    """
    Clamps each element to ±`clip_value`, and both parts of a complex one.

    ```jsonnet
    gradient_clipper: { type: 'value', clip_value: 0.1 }
    ```
    """

    def __init__(self, clip_value: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.clip_value = checks.positive("clip_value", clip_value)

    def clip(self, gradients: Gradients) -> Decision:
        return Decision(gradients.clamp(self.clip_value), self.clip_value)

    def _orders(self) -> Set[float]:
        return {2.0, PEAK}
