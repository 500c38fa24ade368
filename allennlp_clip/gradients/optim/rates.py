"""Reads the learning rates of parameter groups. One may be a tensor, which is dear to read."""

from typing import Any, Dict, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

Group = Dict[str, Any]


class Rates:
    """
    The learning rates of one step.

    One step's. All tensors come from their device together, and again only if one is written.
    A replayed CUDA graph writes unseen, so each step needs new `Rates`.
    """

    def __init__(self, groups: Sequence[Group] = ()) -> None:
        self._known: Dict[int, Tuple[Tensor, int, float]] = {}
        self._groups = groups
        self.highest = self.highest_of(groups)

    def of(self, group: Group) -> Optional[float]:
        """Returns a group's rate, or `None` if its steps follow none."""
        if not has_a_rate(group):
            return None
        rate = self._number(group["lr"])
        return rate * self._number(group["d"]) if finds_its_own_rate(group) else rate

    def highest_of(self, groups: Sequence[Group]) -> Optional[float]:
        """Returns the highest rate of any of the groups."""
        found = [rate for rate in map(self.of, groups) if rate is not None]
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
