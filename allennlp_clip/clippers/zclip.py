import math
import statistics
from typing import Any, Optional, Union

from allennlp_clip import checks
from allennlp_clip.clippers.base import GradientClipper
from allennlp_clip.clippers.threshold import State, ThresholdClipper


@GradientClipper.register("zclip")
class ZClipper(ThresholdClipper):
    """
    Treats a norm far above its moving average as a spike, and clips it harder the further out it
    lies. [Kumar et al., 2025](https://arxiv.org/abs/2504.02507).

    ```jsonnet
    gradient_clipper: { type: 'zclip', z_threshold: 2.5, max_norm: 1 }
    ```

    # Parameters

    alpha : `float`, optional (default = `0.97`)
        The decay of the moving mean and variance.
    z_threshold : `float`, optional (default = `2.5`)
        How many standard deviations above the mean make a spike.
    warmup_steps : `int`, optional (default = `25`)
        How many norms give the first mean and variance. Only `max_norm` clips these.
    max_norm : `float`, optional (default = `1.0`)
        A fixed cap on top of the rule. `None` sets no cap.
    """

    def __init__(
        self,
        alpha: float = 0.97,
        z_threshold: float = 2.5,
        warmup_steps: int = 25,
        max_norm: Optional[float] = 1.0,
        norm_type: Union[float, str] = 2,
        scope: str = "global",
        **kwargs: Any,
    ) -> None:
        super().__init__(norm_type, scope, **kwargs)
        self.alpha = checks.number(
            "alpha", alpha, "a number between 0 and 1, both excluded", lambda x: 0 < x < 1
        )
        self.z_threshold = checks.positive("z_threshold", z_threshold)
        self.warmup_steps = checks.whole("warmup_steps", warmup_steps, 1)
        if max_norm is not None:
            max_norm = checks.positive("max_norm", max_norm, ", or null for no cap")
        self.max_norm = max_norm

    def threshold(self, norm: float, state: State) -> Optional[float]:
        if "mean" not in state:
            state.setdefault("warmup", []).append(norm)
            if len(state["warmup"]) >= self.warmup_steps:
                norms = state.pop("warmup")
                state.update(mean=statistics.fmean(norms), variance=statistics.pvariance(norms))
            return self.max_norm

        mean, deviation = state["mean"], math.sqrt(state["variance"])
        z = (norm - mean) / (deviation + 1e-6)
        limit = mean + self.z_threshold**2 * deviation / z if z > self.z_threshold else norm
        state["mean"] = self.alpha * mean + (1 - self.alpha) * limit
        offset = limit - state["mean"]
        state["variance"] = self.alpha * state["variance"] + (1 - self.alpha) * offset * offset
        return limit if self.max_norm is None else min(limit, self.max_norm)

    def _idle_threshold(self, state: State) -> Optional[float]:
        return self.max_norm
