import logging
import math
import statistics
from typing import Any, Dict, List, Optional, Union

from allennlp_clip import checks
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.threshold import ThresholdClipper

logger = logging.getLogger(__name__)

_EPSILON = 1e-6
_SPIKES_TO_A_NEW_LEVEL = (
    50  # This many spikes, nearly in a row, are a new level and no longer spikes.
)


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
    as_published : `bool`, optional (default = `False`)
        The paper's rule never follows a lasting rise, and misses spikes among norms near 1e-6.
        This keeps both faults.
    """

    collapse_advice = (
        "Raise max_norm or set it to null, leave as_published off, or use {type: 'auto'}."
    )

    def __init__(
        self,
        alpha: float = 0.97,
        z_threshold: float = 2.5,
        warmup_steps: int = 25,
        max_norm: Optional[float] = 1.0,
        norm_type: Union[float, str] = 2,
        scope: str = "global",
        as_published: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(norm_type, scope, **kwargs)
        self.alpha = checks.fraction("alpha", alpha)
        self.z_threshold = checks.positive("z_threshold", z_threshold)
        self.warmup_steps = checks.whole("warmup_steps", warmup_steps, 1)
        if max_norm is not None:
            max_norm = checks.positive("max_norm", max_norm, ", or null for no cap")
        self.max_norm = max_norm
        self.as_published = checks.flag("as_published", as_published)

    def threshold(self, norm: float, state: Dict[str, Any]) -> Optional[float]:
        if "mean" not in state:
            state.setdefault("warmup", []).append(norm)
            if len(state["warmup"]) >= self.warmup_steps:
                _start(state, state.pop("warmup"))
            return self.max_norm

        mean = state["mean"]
        deviation = math.sqrt(state["variance"])
        spread = deviation + (_EPSILON if self.as_published else min(_EPSILON, 2e-5 * mean))
        z = (norm - mean) / spread
        is_spike = z > self.z_threshold
        kept = mean + self.z_threshold**2 * deviation / z if is_spike else norm
        state["mean"] = self.alpha * mean + (1 - self.alpha) * kept
        offset = kept - state["mean"]
        state["variance"] = self.alpha * state["variance"] + (1 - self.alpha) * offset * offset
        if not self.as_published:
            self._follow_lasting_rise(norm, is_spike, state)
        limit = kept if is_spike else max(norm, mean + self.z_threshold * spread)
        return limit if self.max_norm is None else min(limit, self.max_norm)

    def idle_threshold(self, state: Dict[str, Any]) -> Optional[float]:
        return self.max_norm

    def _follow_lasting_rise(self, norm: float, is_spike: bool, state: Dict[str, Any]) -> None:
        """
        Starts the statistics again from the recent norms, if nearly all of them were spikes.

        The statistics only see clipped norms, so by themselves they would never catch up.
        """
        spikes = state.setdefault("spikes", [])
        if not is_spike:
            del spikes[:4]  # So the list grows only while over four norms in five are spikes.
            return
        spikes.append(norm)
        if len(spikes) < _SPIKES_TO_A_NEW_LEVEL:
            return
        usual = statistics.median(spikes)
        if not self.state.get("has_warned"):
            self.state["has_warned"] = True
            logger.warning(
                f"'zclip' has clipped nearly all of its last {len(spikes)} steps: the norms rose "
                f"from about {state['mean']:.3g} to {usual:.3g}. It now follows the new level. If "
                "the rise is unwanted, lower the learning rate or max_norm."
            )
        _start(state, [min(spike, 3 * usual) for spike in state.pop("spikes")])


def _start(state: Dict[str, Any], norms: List[float]) -> None:
    state.update(mean=statistics.fmean(norms), variance=statistics.pvariance(norms))
