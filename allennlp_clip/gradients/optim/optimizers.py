"""Reads optimizers: what they wrap, what they own and how they step."""

from itertools import takewhile
from typing import Any, Dict, Iterator, List, Optional, Sequence, Set, Tuple

from torch import Tensor
from torch.optim import Optimizer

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
_STOCK_ATTRIBUTES = {"state", "param_groups", "defaults"}
# With one of these set, a group's steps do not follow its rate, as under Adafactor and Rprop.
_OWN_STEP_SIZES = "relative_step", "step_sizes"


def as_list(optimizer: Any) -> List[Any]:
    given = [] if optimizer is None else optimizer
    optimizers = list(given) if isinstance(given, (list, tuple)) else [given]
    for each in optimizers:
        if not hasattr(each, "param_groups"):
            raise TypeError(
                f"The gradient clipper got a {type(each).__name__} as optimizer=, which takes an "
                "optimizer or a list of them."
            )
    return optimizers


def owned(optimizers: Sequence[Any]) -> List[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def layers(optimizer: Any) -> List[Any]:
    """`optimizer`, the one that it wraps, and so on, down to one that holds none or several."""
    found = [optimizer]
    while len(inner := [each for each in _held(found[-1]) if each not in found]) == 1:
        found += inner
    return found


def with_inner(optimizer: Any) -> List[Any]:
    """`layers`, and also the members of one that holds several, as AllenNLP's 'multi' does."""
    found = [optimizer]
    for each in found:
        found += [inner for inner in _held(each) if inner not in found]
    return found


def members(optimizer: Any) -> List[Any]:
    """The several that `optimizer` holds, or else itself."""
    own = layers(optimizer)
    several = [each for each in _held(own[-1]) if each not in own]
    return [member for each in several for member in members(each)] or [optimizer]


def _held(optimizer: Any) -> List[Any]:
    """The optimizers among its attributes, or in a list or a dict there."""
    found = []
    for name, value in vars(optimizer).items():
        if isinstance(value, Optimizer):
            found.append(value)
        elif type(value) in (list, tuple, dict) and name not in _STOCK_ATTRIBUTES:
            items = value.values() if isinstance(value, dict) else value
            found += takewhile(lambda each: isinstance(each, Optimizer), items)
    return list(dict.fromkeys(found))


def groups(optimizer: Any) -> Iterator[Tuple[type, Dict[str, Any]]]:
    """Each parameter group, with the class of the optimizer that will step it."""
    for member in members(optimizer):
        # The outermost layer that may change the step. A wrapper is not what it wraps.
        own = (each for each in layers(member) if not leaves_the_step_alone(each))
        stepping = type(next(own, member))
        yield from ((stepping, group) for group in member.param_groups)


def groups_with_a_rate(optimizer: Any) -> List[Dict[str, Any]]:
    found = [group for member in members(optimizer) for group in member.param_groups]
    return list(filter(_has_a_rate, found))


def _has_a_rate(group: Dict[str, Any]) -> bool:
    return group.get("lr") is not None and not any(map(group.get, _OWN_STEP_SIZES))


def kind(optimizer_class: type, group: Dict[str, Any]) -> Optional[str]:
    """`"sgd"` if a step is as long as its gradient, `"adaptive"` if it is not, or else `None`."""
    if group.get("initial_accumulator_value"):  # Adagrad then begins as SGD does.
        return None
    return _KINDS.get(getattr(getattr(optimizer_class, "step", None), "__module__", ""))


def kind_of_all(optimizer: Any) -> Optional[str]:
    kinds = {kind(*pair) for each in as_list(optimizer) for pair in groups(each)}
    return kinds.pop() if len(kinds) == 1 else None


def learning_rate(group: Dict[str, Any]) -> Optional[float]:
    if not _has_a_rate(group):
        return None
    # Optimizers that find their own rate keep it in `d`, and `lr` is only a factor on that.
    return float(group["lr"]) * (float(group["d"]) if "d" in group and "k" in group else 1.0)


def highest_learning_rate(optimizer: Any) -> Optional[float]:
    found = [group for each in as_list(optimizer) for group in groups_with_a_rate(each)]
    return max([learning_rate(group) or 0.0 for group in found], default=None)


def fairscale_oss(optimizers: Sequence[Any]) -> Optional[Tuple[Any, Set[int]]]:
    """Under fairscale's OSS: its process group, and the ids of what other ranks step."""
    found = [
        layer
        for optimizer in optimizers
        for layer in layers(optimizer)
        if "OSS" in _class_names(layer)
    ]
    if not found:
        return None
    here = set(map(id, owned([oss.optim for oss in found])))
    return found[0].group, set(map(id, owned(found))) - here


def only_delegates(optimizer: Any) -> bool:
    return not _DELEGATING.isdisjoint(_class_names(optimizer))


def leaves_the_step_alone(optimizer: Any) -> bool:
    is_known = not (_DELEGATING | _PARTITIONING).isdisjoint(_class_names(optimizer))
    return is_known or not hasattr(optimizer, "step")


def _class_names(optimizer: Any) -> Iterator[str]:
    return (each.__name__ for each in type(optimizer).__mro__)


def name_of(optimizer: Any) -> str:
    """For messages: that of the class that steps, or of each where there are several."""
    names = (stepping.__name__ for each in as_list(optimizer) for stepping, _ in groups(each))
    return " and ".join(dict.fromkeys(names))
