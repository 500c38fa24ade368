"""The base of rules that pick a limit for the norm."""

import logging
import math
from numbers import Real
from typing import Any, Callable, Dict, Optional, Union

from allennlp_clip import checks
from allennlp_clip.clippers import state as saved_state
from allennlp_clip.clippers.base import GradientClipper, Layout
from allennlp_clip.gradients.selection import Gradients
from allennlp_clip.results import Decision, PartResult

logger = logging.getLogger(__name__)

State = Dict[str, Any]

_PART_OF: Dict[str, Callable[[str], str]] = {
    "module": lambda name: name.partition(".")[0],
    "layer": lambda name: name.rpartition(".")[0] or "(root)",
    "parameter": lambda name: name,
}


class ThresholdClipper(GradientClipper):
    """
    Scales gradients down to the limit that `threshold` returns. Subclasses implement only that.

    # Parameters

    norm_type : `Union[float, str]`, optional (default = `2`)
        A number of at least 1, or `"inf"`.
    scope : `str`, optional (default = `"global"`)
        `"module"`, `"layer"` or `"parameter"` gives each such part its own norm and state.
    """

    def __init__(
        self, norm_type: Union[float, str] = 2, scope: str = "global", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.norm_type = checks.norm_type(norm_type)
        self.scope = checks.choice("scope", scope, ["global", *_PART_OF])
        self._states: Dict[str, State] = {}

    def threshold(self, norm: float, state: State) -> Optional[float]:
        """
        Returns the limit for one part of the model on this step, or `None` for no limit.

        `norm` is finite and above 0: a part without any gradient is not shown to the rule.
        `state` starts empty, belongs to that part and is checkpointed, so keep in it all that
        changes, as numbers, strings, tensors, lists and dicts.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement threshold().")

    def clip(self, gradients: Gradients) -> Decision:
        if self.scope == "global":
            whole = self._clip_part("global", gradients)
            return Decision(whole.clipped, whole.threshold)
        members = gradients.split(_PART_OF[self.scope])
        parts = {name: self._clip_part(name, part) for name, part in members.items()}
        return Decision(any(part.clipped for part in parts.values()), None, parts)

    def _clip_part(self, name: str, gradients: Gradients) -> PartResult:
        norm = gradients.norm(self.norm_type)
        if norm == 0:
            return PartResult(norm, self._idle_threshold(self._states.get(name, {})), False)
        rule = self.threshold if self._states else self._first_threshold
        limit: Any = rule(norm, self._states.setdefault(name, {}))
        if limit is None or limit == math.inf:
            return PartResult(norm, None, False)
        if isinstance(limit, bool) or not isinstance(limit, Real) or not float(limit) > 0:
            raise ValueError(
                f"{type(self).__name__}.threshold() returned {limit!r} for a norm of {norm!r}. "
                "It must return a number greater than 0, or None."
            )
        limit = float(limit)
        if limit / norm < 1e-300:  # Too small a factor for one float.
            gradients.scale(1 / norm)
            gradients.scale(limit)
        elif norm > limit:
            gradients.scale(limit / norm)
        return PartResult(norm, limit, norm > limit)

    def _first_threshold(self, norm: float, state: State) -> Optional[float]:
        """Finds out now, and not hours later on resume, whether the rule's state can be saved."""
        before = self._attributes()
        limit = self.threshold(norm, state)
        self._save_part(state)
        changed = [name for name, value in self._attributes().items() if before.get(name) != value]
        if changed and type(self).state_dict is GradientClipper.state_dict:
            logger.warning(
                "%s.threshold() changes self.%s, which no checkpoint holds and all scopes share. "
                "Keep it in `state`.",
                type(self).__name__,
                changed[0],
            )
        return limit

    def _attributes(self) -> Dict[str, str]:
        return {name: repr(value) for name, value in vars(self).items() if name != "_states"}

    def _idle_threshold(self, state: State) -> Optional[float]:
        """The limit to report for a part whose norm is 0."""
        return None

    def _save_part(self, state: State) -> State:
        return saved_state.plain_copy(state, f"{type(self).__name__}'s state")

    def _load_part(self, saved: State) -> State:
        return saved_state.plain_copy(dict(saved), "The saved state")

    def _check(self, layout: Layout) -> None:
        if self.scope == "parameter":
            layout.require_whole("scope 'parameter'")
        elif self.scope != "global":
            layout.require_names(f"scope '{self.scope}'")

    def _save_rule(self) -> Dict[str, Any]:
        return {
            **super()._save_rule(),
            "scope": self.scope,
            "norm_type": self.norm_type,
            "parts": {name: self._save_part(state) for name, state in self._states.items()},
        }

    def _load_rule(self, saved: Dict[str, Any]) -> None:
        super()._load_rule(saved)
        if any(saved["parts"].values()):  # A history means nothing under other settings.
            saved_state.check_same("scope", saved["scope"], self.scope)
            saved_state.check_same("norm_type", saved["norm_type"], self.norm_type)
        self._states = {name: self._load_part(part) for name, part in saved["parts"].items()}
