from typing import Any, Dict, Sequence, Union

from allennlp_clip import checks
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.threshold import ThresholdClipper


@GradientClipper.register("norm")
class NormClipper(ThresholdClipper):
    """
    Where the norm exceeds `max_norm`, multiplies the gradients by `max_norm / norm`.

    ```jsonnet
    gradient_clipper: { type: 'norm', max_norm: 1 }
    ```
    """

    collapse_advice = None

    def __init__(
        self,
        max_norm: float,
        norm_type: Union[float, str] = 2,
        scope: str = "global",
        **kwargs: Any,
    ) -> None:
        super().__init__(norm_type, scope, **kwargs)
        self.max_norm = checks.limit("max_norm", max_norm)

    def threshold(self, norm: float, state: Dict[str, Any]) -> float:
        return self.max_norm

    def idle_threshold(self, state: Dict[str, Any]) -> float:
        return self.max_norm

    def start_from(self, norms: Sequence[float]) -> bool:
        return False
