"""Turns whatever a caller passes as `parameters` into distinct tensors with stable names."""

import re
from collections import Counter
from functools import lru_cache
from operator import itemgetter
from typing import Any, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Tuple, Union

import torch
import torch.distributed as dist
from torch import Tensor

from allennlp_clip.gradients.optim import optimizers as reading
from allennlp_clip.gradients.optim.masters import find_masters

Names = Tuple[str, ...]

Model = Union[torch.nn.Module, Iterable[Tensor], Iterable[Tuple[str, Tensor]]]
"""A module, or its parameters with or without their names."""

# Name components added by FSDP, fairscale, Fabric, torch.compile and activation checkpointing.
WRAPPERS = re.compile(
    r"(?<![^.])"
    r"(_fsdp_wrapped_module|_fpw_module|_forward_module|_orig_mod|_checkpoint_wrapped_module)\."
)
_DDP = "module."


class Parameters(NamedTuple):
    """The parameters that a clipper was given, sorted by whether the optimizer owns them."""

    names: Names
    tensors: Sequence[Tensor]
    """The parameters that are clipped, which the caller gave and the optimizer owns."""
    all_names: Names
    """The names of all that the caller gave, whether or not the optimizer owns them."""
    named: bool
    """Whether the names are real. Those of bare tensors are only their positions."""
    unowned: Sequence[Tensor]
    """The parameters that the caller gave, and the optimizer does not own."""
    left_out: Sequence[Tensor]
    """The parameters that the optimizer owns, and the caller did not give."""
    repeated: bool
    """Whether the optimizer lists a parameter twice."""


class NamedParameters(List[Tuple[str, Tensor]]):
    """
    A list of (name, parameter) pairs whose names are free of wrappers, and are taken as they are.
    """


def collect(parameters: Any, optimizers: Sequence[Any] = ()) -> Parameters:
    """Names the parameters, drops repeats, and matches them with the optimizers' own."""
    names, tensors, named = _distinct(parameters)
    if not optimizers:
        return Parameters(names, tensors, names, named, (), (), False)
    listed = reading.owned(optimizers)
    given = set(map(id, tensors))
    owned = set(map(id, listed))
    repeated = len(owned) < len(listed)
    if given == owned:
        return Parameters(names, tensors, names, named, (), (), repeated)

    unowned = [tensor for tensor in tensors if id(tensor) not in owned]
    left_out = list({id(p): p for p in listed if id(p) not in given}.values())
    masters = find_masters(unowned, left_out) if unowned and left_out else {}
    if masters:
        tensors = [masters.get(id(tensor), tensor) for tensor in tensors]
        given = set(map(id, tensors))
        left_out = [tensor for tensor in left_out if id(tensor) not in given]
    kept = [(name, tensor) for name, tensor in zip(names, tensors) if id(tensor) in owned]
    if not kept and not any(tensor.requires_grad for tensor in tensors):
        raise ValueError(
            "Every parameter of the model is frozen, so the optimizer owns none of them, and "
            "nothing would be trained. Call requires_grad_(True) on those that should train."
        )
    if not kept:
        raise ValueError(
            "The optimizer owns none of the parameters given to the gradient clipper, so "
            "nothing would be clipped. Pass the parameters that it was built from."
        )
    kept_names, kept_tensors = zip(*kept)
    return Parameters(kept_names, kept_tensors, names, named, unowned, left_out, repeated)


def come_from_ddp(parameters: Any) -> bool:
    """Returns whether a list of pairs has the names that a DDP wrapper gives."""
    first = parameters[0] if isinstance(parameters, list) and parameters else None
    is_pair = isinstance(first, tuple) and not isinstance(parameters, NamedParameters)
    return is_pair and str(first[0]).startswith(_DDP)  # type: ignore[index]


def everything_trained(model: Model, optimizer: Any) -> NamedParameters:
    """
    Returns the model's named parameters, and any that the optimizer trains from outside the model.
    """
    modules: Any = model.modules() if isinstance(model, torch.nn.Module) else ()
    for module in modules:
        if hasattr(module, "reshard") and hasattr(module, "unshard"):
            module.reshard()  # After an evaluation, FSDP2's root still holds gathered copies.
    names, tensors, _ = _distinct(model)
    pairs = NamedParameters(zip(names, tensors))
    outside = collect(pairs, reading.as_list(optimizer)).left_out
    pairs.extend((f"optimizer_only.{i}", tensor) for i, tensor in enumerate(outside))
    return pairs


def _distinct(parameters: Any) -> Tuple[Names, Sequence[Tensor], bool]:
    """Returns the names, the tensors without repeats, and whether the names were given."""
    given, tensors = _unpack(parameters)
    if len(set(map(id, tensors))) < len(tensors):
        first = {id(tensor): i for i, tensor in reversed(list(enumerate(tensors)))}
        kept = sorted(first.values())
        tensors = [tensors[i] for i in kept]
        given = given and tuple(given[i] for i in kept)
    if not given:
        return _positions(len(tensors)), tensors, False
    if isinstance(parameters, NamedParameters):
        return given, tensors, True
    ddp_is_possible = dist.is_available() and dist.is_initialized()
    is_whole_model = isinstance(parameters, torch.nn.Module)
    return _unwrapped(given, ddp_is_possible, is_whole_model), tensors, True


def _unpack(parameters: Any) -> Tuple[Optional[Names], Sequence[Tensor]]:
    """Returns the names, or `None` if the parameters are bare, and the tensors."""
    items = _as_list(parameters)
    if not items:
        raise ValueError(
            "The gradient clipper got no parameters. A generator is empty after its first use: "
            "call model.named_parameters() on every step, or keep it as a list."
        )
    first = items[0]
    if isinstance(first, Tensor):
        return None, list(items)
    if isinstance(first, (tuple, list)) and len(first) == 2 and isinstance(first[1], Tensor):
        return tuple(map(itemgetter(0), items)), list(map(itemgetter(1), items))
    raise TypeError(
        "The gradient clipper takes parameters or (name, parameter) pairs, such as "
        f"model.named_parameters(), but got items of type {type(first).__name__}."
    )


def _as_list(parameters: Any) -> List[Any]:
    if isinstance(parameters, list):
        return parameters
    if isinstance(parameters, Tensor):
        return [parameters]
    if isinstance(parameters, torch.nn.Module):
        return _named_parameters(parameters)
    return list(parameters.items() if isinstance(parameters, Mapping) else parameters)


def _named_parameters(model: torch.nn.Module) -> List[Tuple[str, Tensor]]:
    """Leaves out the `module.` of any part of the model that is in a DDP of its own."""
    parallel = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
    pairs: List[Tuple[str, Tensor]] = list(model.named_parameters())
    for path, module in reversed(list(model.named_modules())):
        if path and isinstance(module, parallel):
            inside = re.compile(rf"^({re.escape(path)}\.)module\.")
            pairs = [(inside.sub(r"\1", name), tensor) for name, tensor in pairs]
    return pairs


@lru_cache(maxsize=16)
def _positions(count: int) -> Names:
    return tuple(f"parameter[{i}]" for i in range(count))


@lru_cache(maxsize=16)
def _unwrapped(given: Names, ddp_is_possible: bool, is_whole_model: bool) -> Names:
    """Returns the names that the model has without wrappers, numbered where two are the same."""
    names = [WRAPPERS.sub("", str(name)) for name in given]
    others = [name for name in names if not name.startswith(_DDP)]
    if not others:
        while all(name.startswith(_DDP) for name in names):
            names = [name[len(_DDP) :] for name in names]
    elif not is_whole_model and (ddp_is_possible or not any("." in name for name in others)):
        # DDP's parameters and some from outside it, and not a model with a part named "module".
        names = [name[len(_DDP) :] if name.startswith(_DDP) else name for name in names]
    seen: Counter = Counter()
    for i, name in enumerate(names):
        seen[name] += 1
        if seen[name] > 1:
            names[i] = f"{name}#{seen[name]}"
    return tuple(names)
