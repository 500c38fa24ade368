from typing import Any

from allennlp.common.checks import ConfigurationError
from torch import Tensor

from allennlp_clip import checks
from allennlp_clip.clippers.base import GradientClipper, Layout
from allennlp_clip.gradients.selection import Gradients
from allennlp_clip.results import Decision


@GradientClipper.register("agc")
class AGCClipper(GradientClipper):
    """
    Adaptive gradient clipping: limits each unit's norm to `clip_factor` × max(‖w‖, `eps`), where
    w are that unit's weights. A unit is a slice along dimension 0, or the whole of a tensor with
    under two dimensions. [Brock et al., 2021](https://arxiv.org/abs/2102.06171).

    ```jsonnet
    gradient_clipper: { type: 'agc', clip_factor: 0.01 }
    ```
    """

    def __init__(self, clip_factor: float = 0.01, eps: float = 1e-3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.clip_factor = checks.positive("clip_factor", clip_factor)
        self.eps = checks.positive("eps", eps)

    def clip(self, gradients: Gradients) -> Decision:
        return Decision(gradients._clip_units(self._limit))

    def _limit(self, weight_norms: Tensor) -> Tensor:
        return self.clip_factor * weight_norms.clamp(min=self.eps)

    def _check(self, layout: Layout) -> None:
        if layout.engine is not None:
            raise ConfigurationError(
                f"'agc' cannot work on the shards of {layout.engine}, which may split or flatten "
                "a unit. Use 'norm', 'value', 'autoclip' or 'zclip'."
            )
