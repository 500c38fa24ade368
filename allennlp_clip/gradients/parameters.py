"""Turns whatever a caller passes as `parameters` into distinct tensors with stable names."""

import re
from collections import Counter
from functools import lru_cache
from operator import itemgetter
from typing import Any, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.optim import Optimizer

Names = Tuple[str, ...]

# Name components added by FSDP, fairscale, torch.compile and activation checkpointing.
_WRAPPERS = re.compile(
    r"(?<![^.])(_fsdp_wrapped_module|_fpw_module|_orig_mod|_checkpoint_wrapped_module)\."
)


class Parameters(NamedTuple):
    names: Names
    tensors: Sequence[Tensor]
    named: bool
    """False where the caller gave bare tensors, and `names` are only positions."""
    foreign: Sequence[int]
    """Positions of the parameters that the optimizer does not own."""
    unlisted: Sequence[Tensor]
    """The optimizer's parameters that the caller left out."""


def collect(parameters: Any, optimizer: Optional[Optimizer] = None) -> Parameters:
    given, tensors = _unpack(parameters)
    ids = set(map(id, tensors))
    if len(ids) < len(tensors):
        first = {id(tensor): i for i, tensor in reversed(list(enumerate(tensors)))}
        kept = sorted(first.values())
        tensors = [tensors[i] for i in kept]
        given = given and tuple(given[i] for i in kept)
    names = _unwrapped(given) if given else _positions(len(tensors))

    foreign: List[int] = []
    unlisted: List[Tensor] = []
    if optimizer is not None:
        owned = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        if owned.keys() != ids:
            foreign = [i for i, tensor in enumerate(tensors) if id(tensor) not in owned]
            unlisted = [tensor for key, tensor in owned.items() if key not in ids]
        if len(foreign) == len(tensors):
            raise ValueError(
                "The optimizer owns none of the parameters given to the gradient clipper, so "
                "nothing would be clipped. Pass the parameters that it was built from."
            )
    return Parameters(names, tensors, bool(given), foreign, unlisted)


def _unpack(parameters: Any) -> Tuple[Optional[Names], Sequence[Tensor]]:
    if isinstance(parameters, Tensor):
        parameters = [parameters]
    elif isinstance(parameters, torch.nn.Module):
        parameters = parameters.named_parameters()
    elif isinstance(parameters, Mapping):
        parameters = parameters.items()
    items = list(parameters)
    if not items:
        raise ValueError(
            "The gradient clipper got no parameters. A generator is empty after its first use: "
            "call model.named_parameters() on every step, or keep it as a list."
        )
    first = items[0]
    if isinstance(first, Tensor):
        return None, items
    if isinstance(first, (tuple, list)) and len(first) == 2 and isinstance(first[1], Tensor):
        return tuple(map(itemgetter(0), items)), list(map(itemgetter(1), items))
    raise TypeError(
        "The gradient clipper takes parameters or (name, parameter) pairs, such as "
        f"model.named_parameters(), but got items of type {type(first).__name__}."
    )


@lru_cache(maxsize=16)
def _positions(count: int) -> Names:
    return tuple(f"parameter[{i}]" for i in range(count))


@lru_cache(maxsize=16)
def _unwrapped(given: Names) -> Names:
    """The names that the model has without wrappers, numbered where two are the same."""
    names = [_WRAPPERS.sub("", str(name)) for name in given]
    while all(name.startswith("module.") for name in names):  # DistributedDataParallel
        names = [name[len("module.") :] for name in names]
    seen: Counter = Counter()
    for i, name in enumerate(names):
        seen[name] += 1
        if seen[name] > 1:
            names[i] = f"{name}#{seen[name]}"
    return tuple(names)
