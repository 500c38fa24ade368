"""Reads optimizers: what they wrap, what they own and how they step."""

import re
from functools import lru_cache
from typing import Any, Dict, Iterator, List, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor
from torch.optim import Optimizer

# Optimizers that divide by the gradients' size, or keep only their sign or direction.
_NORMALISING = re.compile(
    "adam|adagrad|adafactor|adabelief|adan|adopt|rmsprop|rprop|lamb|lars|lion|madgrad|"
    "muon|novograd|prodigy|shampoo|sign|soap|sophia",
    re.IGNORECASE,
)
_SGD = re.compile(r"(Fused|A)?SGD[WP]?")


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
    """`optimizer`, the one that it wraps, and so on. The last one changes the weights."""
    found = [optimizer]
    while True:
        inner = [
            value
            for value in vars(found[-1]).values()
            if isinstance(value, Optimizer) and value not in found
        ]
        if not inner:
            return found
        found.append(inner[0])


def with_inner(optimizer: Any) -> List[Any]:
    """`layers`, and also the members of one that holds several, as AllenNLP's 'multi' does."""
    several = vars(optimizer).get("optimizers")
    members = several.values() if isinstance(several, dict) else ()
    return [*layers(optimizer), *(each for member in members for each in with_inner(member))]


def groups(optimizer: Any) -> Iterator[Tuple[type, Dict[str, Any]]]:
    """Each parameter group, with the class of the optimizer that will step it."""
    several = vars(optimizer).get("optimizers")  # As in AllenNLP's 'multi'.
    if isinstance(several, dict):
        for each in several.values():
            yield from groups(each)
    else:
        stepping = type(layers(optimizer)[-1])
        yield from ((stepping, group) for group in optimizer.param_groups)


@lru_cache(maxsize=None)
def kind(optimizer_class: type) -> Optional[str]:
    """`"sgd"` if a step is as long as its gradient, `"adaptive"` if it is not, or else `None`."""
    for ancestor in optimizer_class.__mro__:
        if _NORMALISING.search(ancestor.__name__):
            return "adaptive"
        if ancestor is torch.optim.SGD or _SGD.fullmatch(ancestor.__name__):
            return "sgd"
    return None


def highest_learning_rate(optimizer: Any) -> Optional[float]:
    rates = [group.get("lr") for each in as_list(optimizer) for group in each.param_groups]
    return max((float(rate) for rate in rates if rate is not None), default=None)


def fairscale_oss(optimizers: Sequence[Any]) -> Optional[Tuple[Any, Set[int]]]:
    """Under fairscale's OSS: its process group, and the ids of what other ranks step."""
    found = [
        layer
        for optimizer in optimizers
        for layer in layers(optimizer)
        if any(ancestor.__name__ == "OSS" for ancestor in type(layer).__mro__)
    ]
    if not found:
        return None
    here = set(map(id, owned([oss.optim for oss in found])))
    return found[0].group, set(map(id, owned(found))) - here


def only_delegates(optimizer: Any) -> bool:
    """Accelerate and Fabric add nothing to a step. They only choose when and how to call it."""
    names = {each.__name__ for each in type(optimizer).__mro__}
    return not names.isdisjoint(["AcceleratedOptimizer", "_FabricOptimizer"])
