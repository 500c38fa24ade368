import logging
import math
from typing import Any, Dict, List, Optional, Sequence, Union

from allennlp_clip import checks
from allennlp_clip.gradients.for_rules import Gradients, ParameterGroup
from allennlp_clip.gradients.optim.rates import finds_its_own_rate
from allennlp_clip.history import History
from allennlp_clip.results import Decision
from allennlp_clip.rules.base import GradientClipper
from allennlp_clip.rules.update_limit import UpdateLimit

logger = logging.getLogger(__name__)

_RECENT_NORMS = 100
_HIGHEST, _LOWEST = 2.0, 0.25  # The history's limit, as multiples of the recent median.
_FIRST_STEP = 0.01

_LONGEST_STEP = 0.07  # As a share of the weights' norm.
_MIN_WEIGHTS = 10.0  # About the norm of a small network under a standard initialisation.
_WEIGHTS_EVERY = 16

_RECENT_LOSSES = 1000
_LOSS_SHARE = 0.07
_MIN_BELIEVABLE = 0.03


@GradientClipper.register("auto")
class AdaptiveStepClipper(GradientClipper):
    """
    Needs no threshold. It clips to the lowest of up to three limits, and reports which:

    - `history`: a multiple of the median of the recent norms.
    - `step_length`: under SGD, a step may be no longer than 7% of the weights' norm.
    - `loss`: under SGD, learning rate × norm² may be no more than 7% of the loss. This softens
      Polyak's step size, after [Loizou et al., 2021](https://arxiv.org/abs/2002.10542).

    Under other optimizers the size of the gradient cancels out. There it lowers a learning rate
    that has proved to harm the run.

    ```jsonnet
    gradient_clipper: { type: 'auto' }
    ```

    # Parameters

    max_update : `Union[float, str, None]`, optional (default = `"auto"`)
        The most that a step may move the weights, as a share of their size. `"auto"` lets the
        rate stand unless very long steps make the loss worse, and then goes back and lowers it.
        `None` never touches the rate.
    """

    may_skip = False
    collapse_advice = "Either the learning rate is far too high, or most norms are near 0."

    def __init__(self, max_update: Union[float, str, None] = "auto", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if max_update not in (None, "auto"):
            allowed = "a share between 0 and 1, such as 0.01, or null to leave the rate alone"
            max_update = checks.number("max_update", max_update, allowed, lambda x: 0 < x <= 1)
        self.max_update = max_update
        self.state.update(norms=History(_RECENT_NORMS), losses=History(_RECENT_LOSSES))

    def clip(self, gradients: Gradients) -> Decision:
        norm = gradients.norm()
        groups = gradients.parameter_groups()
        if any(map(_is_quasi_newton, groups)):
            self._announce_quasi_newton(groups)
            return Decision()
        factor = self._rate_factor(gradients, groups)
        if norm == 0:
            return Decision(learning_rate_factor=factor)
        self.state["norms"].add(norm)
        limits = {"history": self._history_limit(groups)}
        sgd = [group for group in groups if group.kind == "sgd" and group.learning_rate]
        if any(group.gradients.norm() for group in sgd):
            limits["step_length"] = self._step_length_limit(gradients, sgd)
            excess = self._usual_norm() / limits["step_length"]
            limits["loss"] = self._loss_limit(gradients, sgd, excess)
        reason = min(limits, key=limits.__getitem__)
        clipped = gradients.clip_to(limits[reason])
        cause = reason if clipped else None
        return Decision(clipped, limits[reason], reason=cause, learning_rate_factor=factor)

    def rate_keys(self) -> List[str]:
        return ["max_update"] if isinstance(self.max_update, float) else []

    def block_settings(self) -> Dict[str, Any]:
        settings = super().block_settings()
        return {k: v for k, v in settings.items() if (k, v) != ("max_update", "auto")}

    def limits_global_norm(self) -> bool:
        return True

    def start_from(self, norms: Sequence[float]) -> bool:
        self.state["norms"] = History(_RECENT_NORMS, norms)
        return True

    def _wants_to_bound(self, groups: List[ParameterGroup]) -> bool:
        """Returns whether to bound the update. Under SGD, the limits on the gradient already do."""
        is_sgd = bool(groups) and all(group.kind == "sgd" for group in groups)
        return self.max_update is not None and not (is_sgd and self.max_update == "auto")

    def _rate_factor(self, gradients: Gradients, groups: List[ParameterGroup]) -> float:
        """Returns the factor on this step's rate. The default only puts the rate on probation."""
        if not self._wants_to_bound(groups):
            return 1.0
        obstacle = self._obstacle(gradients, groups)
        if obstacle is not None:
            if gradients.norm() > 0:
                self._announce_obstacle(obstacle)
            return 1.0
        state = self.state.setdefault("update", {})
        if isinstance(self.max_update, float):
            return UpdateLimit(state, self.max_update, gradients).factor()
        gradients.put_rate_on_probation()
        return 1.0

    def _obstacle(self, gradients: Gradients, groups: List[ParameterGroup]) -> Optional[str]:
        """Returns what keeps it from bounding the update, if anything."""
        if not groups:
            return "it was given no optimizer="
        if not gradients.can_lower_rate or all(group.learning_rate is None for group in groups):
            return f"the steps of {_names(groups)} cannot be measured and shortened here"
        if self.max_update == "auto" and any(finds_its_own_rate(g.settings) for g in groups):
            return f"{_names(groups)} finds its own rate"
        return None

    def _usual_norm(self) -> float:
        """Returns the lower median, so that of two norms the spike never counts."""
        norms = self.state["norms"]
        return norms.percentile(100 * ((len(norms) - 1) // 2) / max(1, len(norms) - 1))

    def _history_limit(self, groups: List[ParameterGroup]) -> float:
        usual = self._usual_norm()
        if not (groups and all(map(_ignores_scale, groups))):
            return _HIGHEST * usual
        # Such an optimizer feels only how gradients compare with earlier ones. So a low limit
        # costs nothing, and one that moves only when it must gives every step the same weight.
        if self.state["norms"].added == 1:  # There is no telling yet whether this is a spike.
            return _FIRST_STEP * usual
        self.state["level"] = min(
            max(self.state.get("level", 0.0), _LOWEST * usual), _HIGHEST * usual
        )
        return self.state["level"]

    def _step_length_limit(self, gradients: Gradients, sgd: List[ParameterGroup]) -> float:
        if gradients.step >= self.state.get("weights_due", 0):
            self.state.update(
                weights=gradients.weight_norm(), weights_due=gradients.step + _WEIGHTS_EVERY
            )
        length = math.hypot(*(_full_rate(group) * _share(group, gradients) for group in sgd))
        longest = _LONGEST_STEP * max(self.state["weights"], _MIN_WEIGHTS)
        return longest / length if length else math.inf

    def _loss_limit(self, gradients: Gradients, sgd: List[ParameterGroup], excess: float) -> float:
        """
        Returns the norm at which a step's predicted decrease, rate × norm², is 7% of the loss. That
        holds only for a loss whose floor is 0.
        """
        losses = self.state["losses"]
        if gradients.loss is not None:
            losses.add(gradients.loss)
            self.state["was_negative"] = self.state.get("was_negative") or gradients.loss < 0
        rate = sum(_effective_rate(group, excess) * _share(group, gradients) ** 2 for group in sgd)
        if not losses or self.state["was_negative"] or not rate:
            return math.inf
        limit = math.sqrt(_LOSS_SHARE * losses.percentile(90)) / math.sqrt(rate)
        # A loss far too small for its gradients is near 0 by accident, as a surrogate loss is.
        is_believable = limit > _MIN_BELIEVABLE * min(gradients.norm(), self._usual_norm())
        return limit if is_believable else math.inf

    def _announce_quasi_newton(self, groups: List[ParameterGroup]) -> None:
        if not self.state.get("has_announced"):
            self.state["has_announced"] = True
            logger.warning(
                "'auto' neither clips nor lowers the rate under %s, which learns the curvature "
                "from differences of gradients. To shorten its steps, use its line search.",
                _names(groups),
            )

    def _announce_obstacle(self, obstacle: str) -> None:
        # An obstacle that turns up while the update is being bounded is announced where it does.
        if not self.state.get("has_announced") and "update" not in self.state:
            self.state["has_announced"] = True
            logger.warning(
                "'auto' cannot lower the rate, because %s. It clips at no more than twice the "
                "recent median norm, which stops spikes, but not a learning rate that is too high.",
                obstacle,
            )


def _names(groups: List[ParameterGroup]) -> str:
    return " and ".join(dict.fromkeys(group.optimizer for group in groups))


def _is_quasi_newton(group: ParameterGroup) -> bool:
    """
    Returns whether the optimizer is LBFGS or of its family, which a clipped gradient would mislead.
    """
    return "bfgs" in group.optimizer.lower() or "history_size" in group.settings


def _ignores_scale(group: ParameterGroup) -> bool:
    """
    Returns whether a group's steps stay the same if all its gradients are scaled down.

    Smaller gradients would give more weight to a large epsilon, or to an L2 term.
    """
    settings: Dict[str, Any] = group.settings
    epsilon = settings.get("eps")
    is_decoupled = "adamw" in group.optimizer.lower() or settings.get("decoupled_weight_decay")
    return (
        group.kind == "adaptive"
        and not (isinstance(epsilon, float) and epsilon > 1e-6)
        and bool(is_decoupled or not settings.get("weight_decay"))
    )


def _momentum(group: ParameterGroup) -> float:
    return float(group.settings.get("momentum") or 0)


def _rate(group: ParameterGroup) -> float:
    dampening = float(group.settings.get("dampening") or 0) if _momentum(group) else 0.0
    return (group.learning_rate or 0.0) * (1 - dampening)


def _full_rate(group: ParameterGroup) -> float:
    """Returns rate / (1 − μ), since momentum μ applies each gradient that many times in all."""
    return _rate(group) / max(1 - _momentum(group), 1e-3)


def _effective_rate(group: ParameterGroup, excess: float) -> float:
    """
    Returns the rate that the limit from the loss works with.

    Momentum raises the highest stable rate by 1 + μ. That damping is lost once the usual step is
    too long, by the factor `excess`, and is cut: the rate then soon counts in full.
    """
    damped = _rate(group) / (1 + _momentum(group))
    return min(damped * min(max(excess, 1.0), 10.0) ** 4, _full_rate(group))


def _share(group: ParameterGroup, gradients: Gradients) -> float:
    return group.gradients.norm() / gradients.norm()
