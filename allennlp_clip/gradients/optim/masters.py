"""Finds the float32 copies that an optimizer holds in place of half-precision parameters."""

import weakref
from typing import Dict, List, Sequence

import torch
from torch import Tensor

_HALVES = (torch.float16, torch.bfloat16)

# Each known master copy, by the id of the parameter that it stands for.
_master_of: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


def find_masters(unowned: Sequence[Tensor], spare: Sequence[Tensor]) -> Dict[int, Tensor]:
    """
    Pairs the model's parameters that the optimizer does not own with the optimizer's that are not
    in the model. A master copy is known by its values, which round to the parameter's.
    """
    by_shape: Dict[torch.Size, List[Tensor]] = {}
    for tensor in spare:
        if tensor.dtype == torch.float32:
            by_shape.setdefault(tensor.shape, []).append(tensor)
    masters = {}
    for parameter in unowned:
        if parameter.dtype not in _HALVES or not parameter.requires_grad:
            continue
        candidates = by_shape.get(parameter.shape, [])
        known = _master_of.get(id(parameter))
        remembered = [i for i, candidate in enumerate(candidates) if candidate is known]
        equal = (i for i, candidate in enumerate(candidates) if _rounds_to(candidate, parameter))
        position = remembered[0] if remembered else next(equal, None)
        if position is not None:
            masters[id(parameter)] = _master_of[id(parameter)] = candidates.pop(position)

    if all(master.grad is None for master in masters.values()) and any(
        parameter.grad is not None for parameter in unowned if id(parameter) in masters
    ):
        raise RuntimeError(
            "The optimizer steps float32 copies of the model's parameters, and those have no "
            "gradients yet. Copy the gradients to them before the gradient clipper is called."
        )
    return masters


def _rounds_to(master: Tensor, parameter: Tensor) -> bool:
    return torch.equal(master.detach().to(parameter.device, parameter.dtype), parameter.detach())
