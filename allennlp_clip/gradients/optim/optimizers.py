"""Reads optimizers: what they wrap, what they own and how they step."""

from itertools import takewhile
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from torch import Tensor
from torch.optim import Optimizer

from allennlp_clip.gradients.optim.rates import Rates

# How torch's own optimizers step, by the module that defines `step`. The adaptive ones divide by
# the gradients' size, or keep only their sign or direction. Nothing is assumed of any other.
_ADAPTIVE = "adam adamw adamax nadam radam sparse_adam adagrad rmsprop rprop _adafactor _muon"
_KINDS = {
    **{f"torch.optim.{name}": "adaptive" for name in _ADAPTIVE.split()},
    **{f"torch.optim.{name}": "sgd" for name in ("sgd", "asgd")},
}

# These choose when to step the optimizer inside, and it is that one's `step` that we work on.
_DELEGATING = {"AcceleratedOptimizer", "_FabricOptimizer", "LightningOptimizer"}
# These step a part of the parameters on each rank, as the optimizer inside does.
_PARTITIONING = {"OSS", "ZeroRedundancyOptimizer"}
STOCK_ATTRIBUTES = {"state", "param_groups", "defaults"}


class OptimizerGroup(NamedTuple):
    """Parameters that an optimizer steps alike."""

    positions: Sequence[int]
    optimizer: str
    kind: Optional[str]
    rate: Optional[float]
    settings: Dict[str, Any]


class Optimizers:
    """One optimizer or a list, inspected once. What changes from step to step is read afresh."""

    def __init__(self, given: Any) -> None:
        self.given = as_list(given)
        self.everything = [layer for outer in self.given for layer in with_inner(outer)]
        """The given optimizers, and all that they wrap or hold."""
        self.chains = [[optimizer] for optimizer in self.given]
        """For each given optimizer, a list of it and those that it wraps, outermost first."""
        self._members = [(type(optimizer), optimizer) for optimizer in self.given]
        if len(self.everything) > len(self.given):
            self.chains = list(map(layers, self.given))
            self._members = [
                (_stepping_class(m), m) for optimizer in self.given for m in _members(optimizer)
            ]
        self.innermost = [chain[-1] for chain in self.chains]
        self.name = " and ".join(dict.fromkeys(stepping.__name__ for stepping, _ in self._members))
        """The name of the class that steps, or of each where there are several, for messages."""
        self.fairscale_oss = [layer for layer in self.everything if "OSS" in _class_names(layer)]
        self.highest_rate_elsewhere: Optional[float] = None
        """The highest learning rate in the other stages of a pipelined model."""

    def __bool__(self) -> bool:
        return bool(self.given)

    def groups(self) -> List[Tuple[type, Dict[str, Any]]]:
        """Returns each parameter group, with the class of the optimizer that will step it."""
        return [
            (stepping, group) for stepping, member in self._members for group in member.param_groups
        ]

    def rates(self) -> Rates:
        """Reads the present learning rate of every group."""
        groups = [group for _, member in self._members for group in member.param_groups]
        return Rates(groups, self.highest_rate_elsewhere)

    def describe_groups(self, position_of: Dict[int, int], rates: Rates) -> List[OptimizerGroup]:
        """Describes each group. `position_of` has the position of each parameter, by its id."""
        described = []
        for stepping, group in self.groups():
            members = position_of.keys() & map(id, group["params"])
            positions = sorted(map(position_of.__getitem__, members))
            settings = {key: group[key] for key in group if key not in ("params", "lr")}
            own_kind = kind(stepping, group)
            rate = rates.of(group)
            described.append(OptimizerGroup(positions, stepping.__name__, own_kind, rate, settings))
        return described

    def kind(self) -> Optional[str]:
        """Returns the `kind` that all groups share, or `None`."""
        kinds = {kind(*pair) for pair in self.groups()}
        return kinds.pop() if len(kinds) == 1 else None


def as_list(optimizer: Any) -> List[Any]:
    """Returns one optimizer, several or none as a list, and refuses anything else."""
    given = [] if optimizer is None else optimizer
    optimizers = list(given) if isinstance(given, (list, tuple)) else [given]
    for candidate in optimizers:
        if not hasattr(candidate, "param_groups"):
            raise TypeError(
                f"The gradient clipper got a {type(candidate).__name__} as optimizer=, which takes "
                "an optimizer or a list of them."
            )
    return optimizers


def owned(optimizers: Sequence[Any]) -> List[Tensor]:
    """Returns every parameter in the optimizers' groups."""
    return [
        p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
    ]


def layers(optimizer: Any) -> List[Any]:
    """Returns `optimizer`, the one that it wraps, and so on, until one holds none or several."""
    found = [optimizer]
    while len(inner := [held for held in _held(found[-1]) if held not in found]) == 1:
        found += inner
    return found


def with_inner(optimizer: Any) -> List[Any]:
    """
    Returns `layers`, and also the members of one that holds several, as AllenNLP's 'multi' does.
    """
    found = [optimizer]
    for outer in found:
        found += [inner for inner in _held(outer) if inner not in found]
    return found


def _members(optimizer: Any) -> List[Any]:
    """Returns the several that `optimizer` holds, or else itself."""
    own = layers(optimizer)
    several = [held for held in _held(own[-1]) if held not in own]
    return [member for held in several for member in _members(held)] or [optimizer]


def _held(optimizer: Any) -> List[Any]:
    """Returns the optimizers among its attributes, or in a list or a dict there."""
    found = []
    for name, value in vars(optimizer).items():
        if isinstance(value, Optimizer):
            found.append(value)
        elif type(value) in (list, tuple, dict) and name not in STOCK_ATTRIBUTES:
            items = value.values() if isinstance(value, dict) else value
            found += takewhile(lambda item: isinstance(item, Optimizer), items)
    return list(dict.fromkeys(found))


def _stepping_class(optimizer: Any) -> type:
    """Returns the class of the outermost wrapper that may change the step."""
    own = (layer for layer in layers(optimizer) if not leaves_the_step_alone(layer))
    return type(next(own, optimizer))


def kind(optimizer_class: type, group: Dict[str, Any]) -> Optional[str]:
    """
    Returns "sgd" if a step is as long as its gradient, "adaptive" if not, and `None` if unknown.
    """
    if group.get("initial_accumulator_value"):  # Adagrad then begins as SGD does.
        return None
    return _KINDS.get(getattr(getattr(optimizer_class, "step", None), "__module__", ""))


def only_delegates(optimizer: Any) -> bool:
    """Returns whether it is a wrapper that only chooses when to step the optimizer inside."""
    return not _DELEGATING.isdisjoint(_class_names(optimizer))


def leaves_the_step_alone(optimizer: Any) -> bool:
    """Returns whether it is a wrapper whose steps are exactly those of the optimizer inside."""
    is_known = not (_DELEGATING | _PARTITIONING).isdisjoint(_class_names(optimizer))
    return is_known or not hasattr(optimizer, "step")


def _class_names(optimizer: Any) -> Iterator[str]:
    return (base.__name__ for base in type(optimizer).__mro__)
