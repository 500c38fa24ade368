"""The base of rules that pick a limit for the norm."""

import math
from itertools import repeat
from numbers import Real
from typing import Any, Dict, List, Optional, Sequence, Union

from allennlp_clip import checks
from allennlp_clip.gradients.for_rules import SCOPES, Gradients, require_scope
from allennlp_clip.gradients.needs import Needs
from allennlp_clip.gradients.setup import Layout
from allennlp_clip.results import Decision, PartResult
from allennlp_clip.rules.base import GradientClipper

State = Dict[str, Any]


class ThresholdClipper(GradientClipper):
    """
    Scales gradients down to the limit that `threshold` returns. Subclasses implement only that.

    # Parameters

    norm_type : `Union[float, str]`, optional (default = `2`)
        A number of at least 1, or `"inf"`.
    scope : `str`, optional (default = `"global"`)
        `"module"`, `"layer"` or `"parameter"` gives each such part its own norm and state.
    """

    may_skip = False

    def __init__(
        self, norm_type: Union[float, str] = 2, scope: str = "global", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.norm_type = checks.norm_type(norm_type)
        self.scope = checks.choice("scope", scope, list(SCOPES))

    def threshold(self, norm: float, state: State) -> Optional[float]:
        """
        Returns the limit for one part of the model on this step, or `None` for no limit.

        `norm` is finite and above 0: a part without any gradient is not shown to the rule.
        `state` starts empty, belongs to that part and is checkpointed, so keep in it all that
        changes.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement threshold().")

    def idle_threshold(self, state: State) -> Optional[float]:
        """Returns the limit to report for a part whose norm is 0."""
        return None

    def clip(self, gradients: Gradients) -> Decision:
        if self.scope == "global":
            (limit,) = self._part_limits(["global"], [gradients.norm(self.norm_type)])
            return Decision(limit is not None and gradients.clip_to(limit, self.norm_type), limit)
        parts = gradients.parts(self.scope)
        norms = parts.norms(self.norm_type)
        limits = self._part_limits(parts.names, norms)
        clipped = parts.clip_to(limits, self.norm_type)
        # As `PartResult(...)` does, but with no Python call for each of thousands of parts.
        results: Any = map(tuple.__new__, repeat(PartResult), zip(norms, limits, clipped))
        return Decision(any(clipped), None, dict(zip(parts.names, results)))

    def get_needs(self) -> Needs:
        return Needs(other_parameters=self.scope != "parameter")

    def check_layout(self, layout: Layout) -> None:
        require_scope(layout, self.scope)
        super().check_layout(layout)

    def limits_global_norm(self) -> bool:
        return self.scope == "global" and self.norm_type == 2

    def start_from(self, norms: Sequence[float]) -> bool:
        if self.norm_type < 2:  # A 2-norm bounds only the higher norms from above.
            return False
        self.state["past_norms"] = list(
            norms if self.limits_global_norm() else norms[-self.norms_for_a_part :]
        )
        if self.scope == "global":
            self._new_part_state("global")
            del self.state["past_norms"]
        return True

    def state_identity(self) -> Dict[str, Any]:
        return {"scope": self.scope, "norm_type": self.norm_type}

    def _new_part_state(self, name: str) -> State:
        state: State = {}
        self.state.setdefault("parts", {})[name] = state
        for norm in self.state.get("past_norms", ()):
            self.threshold(norm, state)
        return state

    def _part_limits(self, names: Sequence[str], norms: List[float]) -> List[Optional[float]]:
        states = self.state.get("parts", {})
        limits: List[Any] = [
            self.threshold(norm, states[name] if name in states else self._new_part_state(name))
            if norm
            else self.idle_threshold(states.get(name, {}))
            for name, norm in zip(names, norms)
        ]
        if set(map(type, limits)) == {float} and min(limits) > 0 and sum(limits) < math.inf:
            return limits
        return list(map(self._checked_limit, limits, norms))

    def _checked_limit(self, limit: Any, norm: float) -> Optional[float]:
        if limit is None:
            return None
        if isinstance(limit, bool) or not isinstance(limit, Real) or not float(limit) > 0:
            raise ValueError(
                f"{type(self).__name__}.threshold() returned {limit!r} for a norm of {norm!r}. "
                "It must return a number greater than 0, or None."
            )
        return None if limit == math.inf else float(limit)
