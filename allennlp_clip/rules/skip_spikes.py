import math
from typing import Any, Sequence

from allennlp_clip import checks
from allennlp_clip.gradients.for_rules import Gradients
from allennlp_clip.history import History
from allennlp_clip.results import Decision
from allennlp_clip.rules.base import GradientClipper

_SPIKES_TO_A_NEW_LEVEL = (
    32  # This many spikes in a row are a new level, however long the history is.
)


@GradientClipper.register("skip_spikes")
class SkipSpikesClipper(GradientClipper):
    """
    Skips a step whose norm is over `factor` times the median of the recent ones, and clips none.

    ```jsonnet
    gradient_clipper: { type: 'skip_spikes', factor: 10 }
    ```

    # Parameters

    factor : `float`, optional (default = `10`)
    history_size : `int`, optional (default = `128`)
        How many of the latest norms count, those of skipped steps too.
    warmup_steps : `int`, optional (default = `10`)
        How many norms it records before it skips any step.
    """

    may_clip = False
    collapse_advice = None

    def __init__(
        self, factor: float = 10, history_size: int = 128, warmup_steps: int = 10, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.factor = checks.number("factor", factor, "a number greater than 1", lambda x: x > 1)
        self.history_size = checks.whole("history_size", history_size, 1)
        self.warmup_steps = checks.whole("warmup_steps", warmup_steps, 0)
        self.start_from([])

    def clip(self, gradients: Gradients) -> Decision:
        norm = gradients.norm()
        history = self.state["history"]
        is_warm = history.added >= max(self.warmup_steps, 1)
        limit = self.factor * history.percentile(50) if is_warm else math.inf
        if norm > 0:
            history.add(norm)
            self.state["in_a_row"] = self.state["in_a_row"] + 1 if norm > limit else 0
        if self.state["in_a_row"] == _SPIKES_TO_A_NEW_LEVEL:
            latest = History(
                self.history_size, history.values[-_SPIKES_TO_A_NEW_LEVEL:], history.added
            )
            self.state.update(history=latest, in_a_row=0)
        if norm > limit:
            return Decision(threshold=limit, skipped=True, reason="spike")
        return Decision(threshold=limit if is_warm else None)

    def limits_global_norm(self) -> bool:
        return True

    def start_from(self, norms: Sequence[float]) -> bool:
        self.state.update(history=History(self.history_size, norms), in_a_row=0)
        return True

    def after_load(self) -> None:
        history = self.state["history"]
        self.state["history"] = History(self.history_size, history.values, history.added)
