"""What every rule shares: unscaling, the non-finite policy, results and checkpoints."""

import math
from typing import Any, Dict, NamedTuple, Optional, Set

import torch
from allennlp.common import Params, Registrable
from allennlp.common.checks import ConfigurationError
from torch.optim import Optimizer

from allennlp_clip.clippers import blocks, state
from allennlp_clip.clippers.nonfinite import NonFinitePolicy
from allennlp_clip.gradients.parameters import Names
from allennlp_clip.gradients.selection import Gradients
from allennlp_clip.gradients.sharding import Engine
from allennlp_clip.gradients.step import Step
from allennlp_clip.results import ClipResult, Decision


class Layout(NamedTuple):
    """What a rule must know about the parameters to tell whether it can be right on them."""

    names: Names
    named: bool
    engine: Optional[str]
    flattened: bool

    def require_names(self, feature: str) -> None:
        self.require_whole(feature)
        if not self.named:
            raise ConfigurationError(
                f"{feature} needs the parameters' names. Pass model.named_parameters() to the "
                "clipper, and not model.parameters()."
            )

    def require_whole(self, feature: str) -> None:
        if self.flattened:
            raise ConfigurationError(
                f"{feature} cannot work on the flattened shards of {self.engine}, where one tensor "
                "mixes several parameters. Use 'value', or a norm rule with scope 'global'."
            )


class GradientClipper(Registrable):
    """
    Call a clipper once per optimizer step, between the backward pass and the step.

    A rule that picks a limit for the norm subclasses `ThresholdClipper`. Any other rule
    subclasses this and implements `clip`.

    # Parameters

    on_nonfinite : `str`, optional (default = `"skip"`)
        `"skip"` or `"error"`. An overflow under a `GradScaler` is always a skip.
    max_consecutive_skips : `int`, optional (default = `50`)
        One more skipped step in a row than this is an error.
    """

    norm_type: float = 2.0

    def __init__(self, *, on_nonfinite: str = "skip", max_consecutive_skips: int = 50) -> None:
        self._policy = NonFinitePolicy(on_nonfinite, max_consecutive_skips)
        self._steps = 0
        self._checked: Optional[Layout] = None

    def __call__(
        self,
        parameters: Any,
        optimizer: Optional[Optimizer] = None,
        scaler: Any = None,
        *,
        process_group: Any = None,
    ) -> ClipResult:
        """
        Clips the gradients of `parameters` in place.

        # Parameters

        parameters :
            `model.named_parameters()`, or bare parameters.
        optimizer : optional
            If given, gradients that it does not own are neither measured nor changed.
        scaler : optional
            The `GradScaler` that scaled the loss. The gradients are unscaled unless they already
            were. Needs `optimizer`.
        process_group : optional
            Declares that each gradient is this rank's shard of one that is spread over the group.
            FSDP and DTensor parameters are recognised without it.
        """
        if isinstance(parameters, Step):
            step = parameters
        else:
            engine = None if process_group is None else Engine(process_group, "process_group=")
            step = Step(parameters, optimizer, scaler, engine)
        self._check_once(step)
        with torch.no_grad():
            if not step.prepared:
                step.prepare(self._orders())
            self._steps += 1
            order = float(self.norm_type)
            norm, largest = step.norm(step.everything, order), step.largest(order)
            if step.overflow or not math.isfinite(norm):
                if math.isfinite(norm):  # Only the scaler saw it.
                    norm, largest = math.inf, None
                result = ClipResult(norm, None, False, True, largest)
                self._policy.handle(step, self._steps, result)
                return result
            self._policy.consecutive_skips = 0
            made = self._decide(Gradients(step, step.everything))
        return ClipResult(norm, made.threshold, made.clipped, False, largest, made.parts)

    def clip(self, gradients: Gradients) -> Decision:
        """Applies the rule to finite, unscaled gradients, and says what it did."""
        raise NotImplementedError(f"{type(self).__name__} must implement clip().")

    def state_dict(self) -> Dict[str, Any]:
        """A copy of the clipper's state, as plain data."""
        return {
            "format_version": state.FORMAT_VERSION,
            "steps": self._steps,
            "consecutive_skips": self._policy.consecutive_skips,
            "rule": self._save_rule(),
        }

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        """Restores `state_dict()`. If that raises, the clipper is as it was."""
        state.check_version(state_dict, "the gradient clipper")
        before = self._save_rule()
        try:
            steps, skips = int(state_dict["steps"]), int(state_dict["consecutive_skips"])
            self._load_rule(state_dict["rule"])
        except (ConfigurationError, AttributeError, LookupError, TypeError, ValueError) as error:
            self._load_rule(before)
            if isinstance(error, ConfigurationError):
                raise
            raise ConfigurationError(
                f"The saved state of the gradient clipper is damaged ({error!r}). Resume from "
                "another checkpoint."
            ) from error
        self._steps, self._policy.consecutive_skips = steps, skips

    @classmethod
    def from_params(cls, params: Params, *_: Any, **__: Any) -> Any:
        if params is None:
            return None
        with blocks.located("gradient_clipper"):
            try:
                return blocks.build(GradientClipper, cls, params)
            except RecursionError:
                raise ConfigurationError(
                    f"the blocks are nested far deeper than the {blocks.MAX_DEPTH} levels allowed."
                ) from None

    def _to_params(self) -> Dict[str, Any]:
        return {"type": self._type(), **self._settings(), **self._policy.changed_settings()}

    def to_params(self) -> Params:
        return Params(self._to_params())

    def __repr__(self) -> str:
        settings = self._to_params()
        del settings["type"]
        return f"{self._type()}({', '.join(f'{k}={v!r}' for k, v in settings.items())})"

    # Rules in this package override what follows.

    def _settings(self) -> Dict[str, Any]:
        return blocks.settings_of(self)

    def _orders(self) -> Set[float]:
        """The norm types that `clip` will ask for, so that one read can give them all."""
        return {float(self.norm_type)}

    def _check(self, layout: Layout) -> None:
        """Raises if the rule cannot be right on these parameters."""

    def _save_rule(self) -> Dict[str, Any]:
        return {"type": self._type()}

    def _load_rule(self, saved: Dict[str, Any]) -> None:
        state.check_same("type", saved["type"], self._type())

    # The rest is shared machinery.

    def _type(self) -> str:
        return blocks.type_name(GradientClipper, type(self))

    def _decide(self, gradients: Gradients) -> Decision:
        decision = self.clip(gradients)
        if not isinstance(decision, Decision):
            raise TypeError(f"{type(self).__name__}.clip() returned {decision!r}, not a Decision.")
        return decision

    def _check_once(self, step: Step) -> None:
        sharding = step.sharding
        engine, flattened = (sharding.engine, sharding.flattened) if sharding else (None, False)
        layout = Layout(step.all_names, step.named, engine, flattened)
        if layout != self._checked:
            with blocks.located("gradient_clipper"):
                self._check(layout)
            self._checked = layout
