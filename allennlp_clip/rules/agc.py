from typing import Any

import numpy as np

from allennlp_clip import checks
from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.gradients.needs import Needs
from allennlp_clip.results import Decision
from allennlp_clip.rules.base import GradientClipper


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

    may_skip = False
    collapse_advice = "The gradients are large beside the weights. Raise clip_factor or eps."

    def __init__(self, clip_factor: float = 0.01, eps: float = 1e-3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.clip_factor = checks.positive("clip_factor", clip_factor)
        self.eps = checks.positive("eps", eps)

    def get_needs(self) -> Needs:
        return Needs(whole_tensors=True, other_parameters=False, units=True)

    def clip(self, gradients: Gradients) -> Decision:
        norms = gradients.unit_norms()
        limits = self.clip_factor * np.maximum(gradients.weight_unit_norms(), self.eps)
        gradients.scale_units(limits / np.maximum(norms, limits))
        return Decision(clipped=bool((norms > limits).any()))
