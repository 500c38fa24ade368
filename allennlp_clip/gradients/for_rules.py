"""The view of a step that a rule works on. docs/extending.md describes all of it."""

import math
from functools import lru_cache
from typing import (
    Any,
    Callable,
    Dict,
    Hashable,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
    TypeVar,
)

import numpy as np

from allennlp_clip.gradients.optim.parameters import Names
from allennlp_clip.gradients.setup import Layout
from allennlp_clip.gradients.step import StepGradients
from allennlp_clip.gradients.tensors import norms
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.results import Update

Key = TypeVar("Key", bound=Hashable)

SCOPES: Dict[str, Callable[[str], str]] = {
    "global": lambda name: "global",
    "module": lambda name: name.partition(".")[0],
    "layer": lambda name: name.rpartition(".")[0] or "(root)",
    "parameter": lambda name: name,
}


class ParameterGroup(NamedTuple):
    """Gradients that the optimizer steps alike."""

    gradients: "Gradients"
    optimizer: str
    """The name of the optimizer's class."""
    kind: Optional[str]
    """`"sgd"` if a step is as long as its gradient, `"adaptive"` if not, `None` if unknown."""
    learning_rate: Optional[float]
    settings: Dict[str, Any]
    """The group's other entries, such as `momentum`."""


class Gradients:
    """
    Some or all of one step's gradients, finite and unscaled. Every value covers whole
    parameters, and is the same on every rank. The clipper builds these; a rule only uses them.
    """

    def __init__(self, step: StepGradients, positions: Sequence[int]) -> None:
        self._step = step
        self._positions = positions

    @property
    def step(self) -> int:
        """The number of this step, from 1. Skipped steps count."""
        return self._step.number

    @property
    def loss(self) -> Optional[float]:
        """The unscaled loss, as the mean over the ranks, if there is one that all ranks know."""
        return None if self._step.setup.ranks.has_unknown_peers else self._step.measured.loss.finite

    @property
    def can_lower_rate(self) -> bool:
        """Whether the caller measures updates, and applies a `learning_rate_factor`."""
        meter = self._step.meter
        return meter is not None and meter.works and meter.rate.is_scalable

    @property
    def last_update(self) -> Optional[Update]:
        """What the last step that was taken did to the optimizer's weights, if that is known."""
        return None if self._step.meter is None else self._step.meter.last

    @property
    def peak_learning_rate(self) -> float:
        """The highest rate that the schedule has asked for so far, or 0 if that is not known."""
        return 0.0 if self._step.record is None else self._step.record.peak_rate

    def put_rate_on_probation(self) -> None:
        """
        Has the run go back at a lower rate if very long steps make its loss worse, as under `auto`.
        Call it on every step. It covers the whole optimizer.
        """
        record = self._step.record
        if record is None or record.is_on_probation or not self.can_lower_rate:
            return
        record.is_on_probation = True
        if record.needs_slope:
            record.slope_along_weights = self._step.slope_along_weights(self._step.everything)

    def review_update(self, review: Callable[[Update], float]) -> None:
        """
        Has `review` called as soon as this step is taken. It returns the share of the update to
        keep. This copies the weights, so ask rarely. Past 2 GB on a rank, nothing is called.
        """
        if self._step.meter is not None:
            self._step.meter.reviews.append(review)

    @property
    def names(self) -> Names:
        """The parameters' names, including those without a gradient on this step."""
        if self._positions is self._step.everything:
            return self._step.names
        return tuple(self._step.names[i] for i in self._positions)

    def norm(self, norm_type: float = 2) -> float:
        """Returns the norm of all these gradients together, as they now are."""
        return self._step.measured.norm(self._positions, _norm_type(norm_type))

    def norm_if_known(self, norm_type: float = 2) -> Optional[float]:
        """Returns `norm`, or `None` after a clamp, where it would cost another read."""
        return None if self._step.measured.is_stale(self._positions) else self.norm(norm_type)

    def scale(self, factor: float) -> None:
        """Multiplies every element by `factor`."""
        _check_factor(factor)
        self._step.scale(self._positions, float(factor))

    def clip_to(self, limit: float, norm_type: float = 2) -> bool:
        """Scales the gradients down to a norm of `limit`, and returns whether they were over it."""
        norm = self.norm(norm_type)
        if not norm <= limit:  # A limit that is NaN must not pass unnoticed.
            self.scale(limit / norm)
        return norm > limit

    def clamp(self, limit: float) -> bool:
        """Clamps every element to ±`limit`, and returns whether any changed."""
        if not limit > 0:
            raise ValueError(f"Cannot clamp gradients to {limit!r}: it must be above 0.")
        return self._step.clamp(self._positions, float(limit))

    def split(self, key: Callable[[str], Key]) -> Dict[Key, "Gradients"]:
        """Groups the gradients by `key(name)`."""
        require_names(self._step.setup.layout, "A rule that splits the gradients by name")
        members: Dict[Key, List[int]] = {}
        for i, label in zip(self._positions, map(key, self.names)):
            members.setdefault(label, []).append(i)
        return {label: Gradients(self._step, positions) for label, positions in members.items()}

    def parts(self, scope: str) -> "Parts":
        """Returns the parts under a `scope`, for a rule that decides for all of them at once."""
        require_scope(self._step.setup.layout, scope)
        return Parts(self._step, self._positions, *_partition(self.names, scope))

    def weight_norm(self) -> float:
        """Returns the 2-norm of these parameters' weights. Each call reads them."""
        return math.hypot(*self.weight_norms())

    def weight_norms(self) -> List[float]:
        """Returns the 2-norm of each parameter's weights, in the order of `names`."""
        return self._step.weight_norms(self._positions)

    def slope_along_weights(self) -> float:
        """
        Returns the sum of each gradient times its weight. It is below 0 if the loss would fall were
        all these weights a little larger. Each call reads them.
        """
        return self._step.slope_along_weights(self._positions)

    def unit_norms(self) -> np.ndarray:
        """
        Returns the 2-norm of each unit's gradient, one parameter after another. A unit is a slice
        along dimension 0, or the whole of a tensor with under two dimensions.
        """
        require_whole_tensors(self._step.setup.layout, "A rule that works by unit")
        return self._step.unit_norms(self._positions)

    def weight_unit_norms(self) -> np.ndarray:
        """Returns the 2-norm of each unit's weights, or 0 where it has no gradient stored."""
        require_whole_tensors(self._step.setup.layout, "A rule that works by unit")
        return self._step.weight_unit_norms(self._positions)

    def scale_units(self, factors: np.ndarray) -> None:
        """Multiplies each unit's gradient by its factor."""
        factors = np.asarray(factors, dtype=np.float64)
        if factors.shape != self.unit_norms().shape:
            raise ValueError(f"Got {factors.size} factors for {len(self.unit_norms())} units.")
        _check_factor(factors.min(initial=1))
        _check_factor(factors.max(initial=1))
        self._step.scale_units(self._positions, factors)

    def parameter_groups(self) -> List[ParameterGroup]:
        """Splits these gradients by the optimizer's groups. Without an optimizer there are none."""
        step = self._step
        own = set(self._positions)
        found = []
        for group in step.setup.optimizer_groups(step.rates()):
            members = [i for i in group.positions if i in own]
            if members:
                gradients = self if len(members) == len(own) else Gradients(step, members)
                found.append(
                    ParameterGroup(
                        gradients, group.optimizer, group.kind, group.rate, group.settings
                    )
                )
        return found


class Parts:
    """
    The gradients split by a `scope`. Each list has one entry for each part, in the order of
    `names`.
    """

    def __init__(
        self, step: StepGradients, positions: Sequence[int], names: Names, members: List[List[int]]
    ) -> None:
        self.names = names
        self._step = step
        self._positions = positions
        self._members = members
        self._are_single = len(members) == len(positions)

    def norms(self, norm_type: float = 2) -> List[float]:
        """Returns each part's norm."""
        norm_type = _norm_type(norm_type)
        by_parameter = self._step.measured.norms(self._positions, norm_type)
        if self._are_single:
            return list(by_parameter)
        return [norms.combine([by_parameter[k] for k in own], norm_type) for own in self._members]

    def clip_to(self, limits: Sequence[Optional[float]], norm_type: float = 2) -> List[bool]:
        """Scales each part down to its limit, unless that is `None`. Returns which were over."""
        if len(limits) != len(self.names):
            raise ValueError(f"Got {len(limits)} limits for {len(self.names)} parts.")
        now = np.array(self.norms(norm_type))
        bounds = np.array([math.inf if limit is None else limit for limit in limits], dtype=float)
        is_over = ~(now <= bounds)
        factors = np.divide(bounds, now, np.ones_like(now), where=is_over).tolist()
        over: List[bool] = is_over.tolist()
        _check_factor(sum(factors))
        _check_factor(min(factors))
        if any(over) and self._are_single:
            self._step.scale_each(self._positions, factors)
        elif any(over):
            positions = [self._positions[k] for own in self._members for k in own]
            spread = [factor for own, factor in zip(self._members, factors) for _ in own]
            self._step.scale_each(positions, spread)
        return over


def require_whole_tensors(layout: Layout, feature: str) -> None:
    """Refuses `feature` if the tensors are cut into shards."""
    if layout.engine is not None:
        raise ConfigurationError(
            f"{feature} cannot work on the shards of {layout.engine}, which may split or flatten "
            "a unit. Use 'auto', 'norm', 'value', 'autoclip' or 'zclip'."
        )


def require_separate_parameters(layout: Layout, feature: str) -> None:
    """Refuses `feature` if one tensor may hold pieces of several parameters."""
    if layout.mixes_parameters:
        raise ConfigurationError(
            f"{feature} cannot work on the flattened shards of {layout.engine}, where one tensor "
            "mixes several parameters. Use 'value', or a norm rule with scope 'global'."
        )


def require_names(layout: Layout, feature: str) -> None:
    """Refuses `feature` unless each tensor is one parameter, and has its name."""
    require_separate_parameters(layout, feature)
    if not layout.named:
        raise ConfigurationError(
            f"{feature} needs the parameters' names. Pass model.named_parameters() to the "
            "clipper, and not model.parameters()."
        )


def require_scope(layout: Layout, scope: str) -> None:
    """Refuses a `scope` whose parts cannot be told apart in these parameters."""
    if scope == "parameter":
        require_separate_parameters(layout, "scope 'parameter'")
    elif scope != "global":
        require_names(layout, f"scope '{scope}'")


def _norm_type(given: float) -> float:
    if not float(given) >= 1:
        raise ValueError(f"norm_type is {given!r}, but must be at least 1.")
    return float(given)


def _check_factor(factor: float) -> None:
    if not 0 <= factor < math.inf:
        raise ValueError(f"Cannot scale gradients by {factor!r}: it must be finite and >= 0.")


@lru_cache(maxsize=1024)
def _partition(names: Names, scope: str) -> Tuple[Names, List[List[int]]]:
    """Returns the parts' names, and each part's indices in `names`."""
    members: Dict[str, List[int]] = {}
    for k, name in enumerate(names):
        members.setdefault(SCOPES[scope](name), []).append(k)
    return tuple(members), list(members.values())
