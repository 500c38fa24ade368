"""Reads an optimizer's learning rates, and lowers them for the length of one step."""

import logging
import math
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# A rate that falls at once to under such a share was chosen afresh, and is no decay. While a run
# trains, its schedule may step down tenfold. Across a resume, any steep fall is the user's doing.
_NEW_SCHEDULE, _NEW_SCHEDULE_ON_A_RESUME = 0.099, 0.4

Group = Dict[str, Any]


class Rates:
    """
    The learning rates of one step.

    All that are tensors come from their device together, and again only if one is written.
    A replayed CUDA graph writes unseen, so each step needs new `Rates`.
    """

    def __init__(self, groups: Sequence[Group] = (), elsewhere: Optional[float] = None) -> None:
        self._known: Dict[int, Tuple[Tensor, int, float]] = {}
        self._groups, self._elsewhere = groups, elsewhere
        self.highest = self.highest_of(groups)

    def of(self, group: Group) -> Optional[float]:
        """Returns a group's rate, or `None` if its steps follow none."""
        if not has_a_rate(group):
            return None
        rate = self._number(group["lr"])
        return rate * self._number(group["d"]) if finds_its_own_rate(group) else rate

    def highest_of(self, groups: Sequence[Group]) -> Optional[float]:
        """Returns the highest rate of any of the groups, or of a pipeline's other stages."""
        found = [rate for rate in (*map(self.of, groups), self._elsewhere) if rate is not None]
        return max(found) if found else None

    def _number(self, value: Any) -> float:
        if not isinstance(value, Tensor):
            return float(value)
        if id(value) not in self._known or self._known[id(value)][1] != value._version:
            others = [group.get("lr") for group in self._groups]
            others += [group["d"] for group in self._groups if finds_its_own_rate(group)]
            self._read([value, *(other for other in others if isinstance(other, Tensor))])
        return self._known[id(value)][2]

    def _read(self, tensors: List[Tensor]) -> None:
        numbers = torch.cat(
            [tensor.detach().to(tensors[0].device).reshape(1) for tensor in tensors]
        )
        for tensor, number in zip(tensors, numbers.tolist()):
            self._known[id(tensor)] = tensor, tensor._version, float(number)


class RateSetting(NamedTuple):
    """The rate that an optimizer is set to, as the highest of its groups."""

    now: Optional[float]
    base: float
    """The one that its scheduler scales, or else the same as `now`."""
    has_schedule: bool

    @classmethod
    def of(cls, optimizer: Any) -> "RateSetting":
        """Reads an optimizer's groups."""
        groups = list(filter(has_a_rate, optimizer.param_groups))
        bases = [float(group.get("initial_lr") or group["lr"]) for group in groups]
        has_schedule = any("initial_lr" in group for group in groups)
        return cls(Rates(groups).highest, max(bases, default=0.0), has_schedule)


def has_a_rate(group: Group) -> bool:
    """
    Returns whether a group's steps follow its `lr`. Under Rprop and Adafactor's relative steps they
    do not.
    """
    return group.get("lr") is not None and not (
        group.get("relative_step") or group.get("step_sizes")
    )


def finds_its_own_rate(group: Group) -> bool:
    """
    Returns whether `lr` is only a factor on a rate that the optimizer finds, as Prodigy's is on
    `d`.
    """
    return "d" in group and "k" in group


class _Lowered(NamedTuple):
    group: Dict[str, Any]
    asked: Any
    written: Any


class RateFactor:
    """Lowers the rate for a step, as a rule's factor, `max_learning_rate` or a roll-back asks."""

    def __init__(self) -> None:
        self.highest = 0.0
        """The highest rate asked for since there has been a ceiling, which scales it down."""
        self.peak = 0.0
        """The highest rate asked for, under a ceiling or not."""
        self._asked, self._new_schedule = 0.0, _NEW_SCHEDULE
        self.factor = 1.0
        self.in_force: Optional[float] = None
        """The highest rate of the last step, with its factor."""
        self.is_scalable = True
        self._wanted, self._ceiling = 1.0, math.inf
        self.name = ""
        """The optimizer's name, for messages."""
        self._rates: Optional[Rates] = None
        """The rates of the step that has been planned."""
        self._lowered: Dict[int, _Lowered] = {}

    def follow(self, asked: Optional[float]) -> None:
        """Notes the rate that a step asks for, which may be the start of a new schedule."""
        if not asked:
            return
        if asked < self._new_schedule * self._asked:
            self.highest = self.peak = 0.0
        self._asked, self._new_schedule, self.peak = asked, _NEW_SCHEDULE, max(self.peak, asked)

    def plan(self, name: str, rates: Rates, wanted: float, ceiling: float) -> None:
        """Works out the factor for the next step, from a rule's `wanted` one and a `ceiling`."""
        self.name = name
        self._rates = rates
        asked = rates.highest
        self._wanted = wanted
        self._ceiling = ceiling
        self.in_force = None
        self._note(asked or 0.0)
        if asked is None and (wanted < 1 or ceiling < math.inf):
            self.cannot_scale("has no learning rate that its steps follow")

    def resume(self, highest: float, peak: float, asked: Optional[float]) -> None:
        """Restores the schedule's peaks. `asked` is the optimizer's rate when the run was saved."""
        self.highest, self.peak = highest, peak
        self._asked = asked or 0.0
        self._new_schedule = _NEW_SCHEDULE_ON_A_RESUME

    def apply(self, optimizer: Any) -> None:
        """Lowers the rates. Call it as late as can be, since a wrapper may set them as it steps."""
        if self._rates is None:
            return
        self.restore_rates()
        groups = optimizer.param_groups
        asked = self._rates.highest_of(groups)
        if asked is None:
            return
        self._note(asked)
        self.in_force = max(self.in_force or 0.0, asked * self.factor)
        if self.factor == 1:
            return
        for group in filter(has_a_rate, groups):
            rate = group["lr"]
            if isinstance(rate, Tensor):  # In place, for a compiled step. Groups may share one.
                if id(rate) not in self._lowered:
                    self._lowered[id(rate)] = _Lowered(group, rate.clone(), rate.mul_(self.factor))
            else:
                # Rounded, so that a rate that is held is one number, and nothing compiles again.
                group["lr"] = float(f"{rate * self.factor:.12g}")
                self._lowered[id(group)] = _Lowered(group, rate, group["lr"])

    def restore_rates(self) -> None:
        """Puts back the rates that `apply` lowered."""
        lowered, self._lowered = self._lowered, {}
        for group, asked, written in lowered.values():
            if isinstance(written, Tensor):
                written.copy_(asked)
            elif group["lr"] == written:
                group["lr"] = asked

    def after_the_optimizer(self) -> None:
        """Puts the rates back, and notices an optimizer that has set its own."""
        if any(lowered.group["lr"] is not lowered.written for lowered in self._lowered.values()):
            self.cannot_scale("sets its own learning rate as it steps")
        self.restore_rates()

    def end_step(self) -> None:
        """Puts the rates back, and forgets the plan."""
        self.restore_rates()
        self._rates = None

    def cannot_scale(self, reason: str) -> None:
        """Gives up lowering this optimizer's rate, with a warning."""
        if self.is_scalable:
            self.is_scalable, self.factor = False, 1.0
            logger.warning(
                "%s %s, so the gradient clipper cannot lower the rate. max_update, "
                "max_learning_rate and any rule's learning_rate_factor have no effect.",
                self.name,
                reason,
            )

    def _note(self, asked: float) -> None:
        self.highest = max(self.highest, asked) if self._ceiling < math.inf else 0.0
        under_ceiling = self._ceiling / self.highest if self.highest else 1.0
        self.factor = min(1.0, self._wanted, under_ceiling) if self.is_scalable else 1.0
