from typing import Any

from allennlp_clip import checks
from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.gradients.needs import Needs
from allennlp_clip.results import Decision, PartResult
from allennlp_clip.rules.base import GradientClipper


@GradientClipper.register("adagc")
class AdaGCClipper(GradientClipper):
    """
    Clips each tensor to `relative_threshold` × γ, a moving average of its own clipped norms with
    decay `beta`. For the first `warmup_steps`, it clips globally to `max_norm`, and γ is the
    tensor's lowest clipped norm. [Wang et al., 2025](https://arxiv.org/abs/2502.11034).

    ```jsonnet
    gradient_clipper: { type: 'adagc', warmup_steps: 100 }
    ```
    """

    may_skip = False
    collapse_advice = (
        "In warm-up, raise max_norm. After it, a tiny early norm holds a tensor down: raise "
        "relative_threshold, lower beta, or use {type: 'auto'}."
    )

    def __init__(
        self,
        relative_threshold: float = 1.04,
        beta: float = 0.99,
        warmup_steps: int = 100,
        max_norm: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.relative_threshold = checks.positive("relative_threshold", relative_threshold)
        self.beta = checks.fraction("beta", beta)
        self.warmup_steps = checks.whole("warmup_steps", warmup_steps, 0)
        self.max_norm = checks.positive("max_norm", max_norm)

    def get_needs(self) -> Needs:
        return Needs(separate_parameters=True)

    def clip(self, gradients: Gradients) -> Decision:
        tensors = gradients.parts("parameter")
        gammas = self.state.setdefault("gammas", {})
        self.state["steps"] = self.state.get("steps", 0) + (gradients.norm() > 0)
        if self.state["steps"] <= self.warmup_steps:
            clipped = gradients.clip_to(self.max_norm)
            for name, norm in zip(tensors.names, tensors.norms()):
                if norm > 0:  # A γ of 0 could never grow.
                    gammas[name] = min(norm, gammas.get(name, norm))
            return Decision(clipped, self.max_norm)

        before = tensors.norms()
        limits = [
            self.relative_threshold * gammas[name] if name in gammas else self.max_norm
            for name in tensors.names
        ]
        over = tensors.clip_to(limits)
        for name, norm in zip(tensors.names, map(min, before, limits)):
            if norm > 0:
                gammas[name] = self.beta * gammas.get(name, norm) + (1 - self.beta) * norm
        parts = dict(zip(tensors.names, map(PartResult, before, limits, over)))
        return Decision(any(over), None, parts)
