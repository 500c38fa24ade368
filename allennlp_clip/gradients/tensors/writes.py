"""In-place changes to views that share a class, a device and a dtype."""

import math
from typing import List, Sequence

import torch
from torch import Tensor

from allennlp_clip.gradients.tensors import compat, views
from allennlp_clip.gradients.tensors.host import CHUNK, SMALL

_SMALLEST_FACTOR = 2.0**-100  # A smaller factor would itself underflow in float32.


def multiply(tensors: List[Tensor], factor: float) -> None:
    """Multiplies all the tensors by one factor."""
    while 0 < factor < _SMALLEST_FACTOR:
        multiply(tensors, _SMALLEST_FACTOR)
        factor /= _SMALLEST_FACTOR
    first = tensors[0]
    if views.is_host(first) and _keeps_factor(first):
        # The last to be read may still be in the cache. A Python number would be wrapped in a new
        # tensor for every view.
        compat.foreach_multiply_(tensors[::-1], _as_tensor([factor], first)[0])
    else:
        multiply_each(tensors, [factor] * len(tensors))


def multiply_each(tensors: List[Tensor], factors: Sequence[float]) -> None:
    """Multiplies each tensor by its own factor."""
    first = tensors[0]
    if views.is_traced(first):  # As data, and for every view, so that the graph stays the same.
        for tensor, scalar in zip(tensors, _as_tensor(factors, first)):
            tensor.mul_(scalar)
        return
    if min(factors) < _SMALLEST_FACTOR:
        for tensor, factor in zip(tensors, factors):
            if 0 < factor < _SMALLEST_FACTOR:
                multiply([tensor], factor)
        factors = [1.0 if 0 < factor < _SMALLEST_FACTOR else factor for factor in factors]
    if 1.0 in factors:
        tensors = [tensor for tensor, factor in zip(tensors, factors) if factor != 1]
        factors = [factor for factor in factors if factor != 1]
    if not tensors:
        return
    if type(first) is not Tensor:
        for tensor, factor in zip(tensors, factors):
            tensor.mul_(factor)
    elif not views.is_host(first):
        torch._foreach_mul_(tensors, list(factors))
    elif _keeps_factor(first):
        torch._foreach_mul_(tensors, _as_tensor(factors, first).unbind())
    else:
        for tensor, factor in zip(tensors, factors):
            for chunk in tensor.view(-1).split(CHUNK):
                chunk.copy_(chunk.float().mul_(factor))


def representable(limit: float, dtype: torch.dtype) -> float:
    """Returns `limit` as `dtype` holds it, but never rounded to zero or to infinity."""
    info = torch.finfo(dtype)
    within = min(max(limit, info.tiny * info.eps), info.max)
    spacing = max(math.ldexp(info.eps, math.frexp(within)[1] - 1), info.tiny * info.eps)
    return round(within / spacing) * spacing


def clamp(tensors: List[Tensor], sizes: List[int], limit: float) -> None:
    """Clamps each element to ±`limit`."""
    first = tensors[0]
    if views.is_traced(first):
        bound = torch.tensor(limit, dtype=first.dtype).to(first.device)
        for tensor in tensors:
            tensor.copy_(torch.maximum(torch.minimum(tensor, bound), -bound))
        return
    one_by_one = tensors
    if views.is_host(first) and first.dtype == torch.float16:  # torch 1.12 has no such kernel.
        for chunk in (chunk for tensor in tensors for chunk in tensor.view(-1).split(CHUNK)):
            chunk.copy_(chunk.float().clamp_(-limit, limit))
        return
    if type(first) is Tensor:
        # A batch makes two passes. On the CPU that pays only for views that stay in the cache.
        batched, one_by_one = tensors, []
        if views.is_host(first) and max(sizes) > SMALL:
            batched = [tensor for tensor, size in zip(tensors, sizes) if size <= SMALL]
            one_by_one = [tensor for tensor, size in zip(tensors, sizes) if size > SMALL]
        if batched:
            compat.foreach_clamp_(batched, limit)
    for tensor in one_by_one:
        tensor.clamp_(-limit, limit)


def _keeps_factor(view: Tensor) -> bool:
    return view.element_size() >= 4 or compat.cpu_works_in_float32(view.dtype)


def _as_tensor(factors: Sequence[float], like: Tensor) -> Tensor:
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return torch.tensor(factors, dtype=dtype, device=like.device)
