import math
from typing import Any, Dict, Optional, Union

import numpy as np

from allennlp_clip import checks
from allennlp_clip.history import History
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.threshold import ThresholdClipper


@GradientClipper.register("autoclip")
class AutoClipper(ThresholdClipper):
    """
    Records each norm, then clips to a percentile of those recorded.
    [Seetharaman et al., 2020](https://arxiv.org/abs/2007.14469).

    ```jsonnet
    gradient_clipper: { type: 'autoclip', percentile: 10 }
    ```

    # Parameters

    percentile : `float`, optional (default = `10`)
        From 0 to 100.
    history_size : `int`, optional (default = `None`)
        How many of the latest norms count. `None` keeps all.
    min_norm : `float`, optional (default = `0`)
        A norm at or below this is not recorded.
    warmup_steps : `int`, optional (default = `0`)
        This many recorded norms go unclipped first.
    """

    collapse_advice = (
        "Tiny norms or old ones hold it down. Set min_norm above the tiny ones, set a shorter "
        "history_size, or use {type: 'auto'}."
    )

    def __init__(
        self,
        percentile: float = 10,
        history_size: Optional[int] = None,
        min_norm: float = 0,
        warmup_steps: int = 0,
        norm_type: Union[float, str] = 2,
        scope: str = "global",
        **kwargs: Any,
    ) -> None:
        super().__init__(norm_type, scope, **kwargs)
        self.percentile = checks.number(
            "percentile", percentile, "a number from 0 to 100", lambda x: 0 <= x <= 100
        )
        if 0 < self.percentile < 1:
            raise ConfigurationError(
                f"'percentile' is {percentile}, which looks like a fraction: did you mean "
                f"{percentile * 100:g}? It runs from 0 to 100, and must be 0 or at least 1."
            )
        if history_size is not None:
            history_size = checks.whole("history_size", history_size, 1, ", or null to keep all")
        self.history_size = history_size
        self.min_norm = checks.number(
            "min_norm", min_norm, "a finite number of at least 0", lambda x: x >= 0
        )
        self.warmup_steps = checks.whole("warmup_steps", warmup_steps, 0)

    def threshold(self, norm: float, state: Dict[str, Any]) -> Optional[float]:
        if norm <= self.min_norm:
            return self.idle_threshold(state)
        if not state:
            state["history"] = History(self.history_size)
        history = state["history"]
        history.add(norm)
        return history.percentile(self.percentile) if history.added > self.warmup_steps else None

    def idle_threshold(self, state: Dict[str, Any]) -> Optional[float]:
        if not state or state["history"].added <= self.warmup_steps:
            return None
        return state["history"].percentile(self.percentile)

    def after_load(self) -> None:
        for state in filter(None, self.state.get("parts", {}).values()):
            if "norms" in state:  # Format 1.
                norms = list(map(float, state.pop("norms").tolist()))
                added = state.pop("recorded")
            else:
                norms, added = state["history"].values, state["history"].added
            if not norms or not 0 < np.min(norms) <= np.max(norms) < math.inf:
                raise ValueError("the history must hold finite norms above 0")
            state["history"] = History(self.history_size, norms, int(added))
