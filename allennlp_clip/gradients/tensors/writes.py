"""Changes gradients in place: the factors that are still to be written, and the kernels."""

import math
import threading
from functools import lru_cache
from operator import mul
from typing import List, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.gradients.tensors import compat, views
from allennlp_clip.gradients.tensors.host import CHUNK, SMALL
from allennlp_clip.gradients.tensors.views import Views

_SMALLEST_FACTOR = 2.0**-100  # A smaller factor would itself underflow in float32.


class Factors:
    """The factors that are still to be written: one that all gradients share, and one for each."""

    def __init__(self, count: int) -> None:
        self.shared = 1.0
        self._count = count
        self._own: Optional[List[float]] = None

    @property
    def are_all_one(self) -> bool:
        """Whether there is nothing to write."""
        return self.shared == 1 and self._own is None

    def by_position(self) -> List[float]:
        """Returns each gradient's whole factor."""
        own = self._own or [1.0] * self._count
        return list(own) if self.shared == 1 else [self.shared * factor for factor in own]

    def multiply(self, positions: Sequence[int], factors: Sequence[float]) -> None:
        """Multiplies the factors at `positions` by new ones."""
        self._own = self._own or [1.0] * self._count
        multiply_at(self._own, positions, factors)

    def drop(self, positions: Optional[Sequence[int]] = None) -> None:
        """Forgets all the factors, or those that have been written some other way."""
        self.shared, self._own = 1.0, None if positions is None else self.by_position()
        if positions is not None and self._own is not None:
            for i in positions:
                self._own[i] = 1.0

    def write(self, target: Views) -> None:
        """Multiplies the gradients by their factors, and then forgets those."""
        # A traced graph has the product even where it is by 1, and so never changes.
        if self.are_all_one and not any(map(views.is_traced, target.samples())):
            return
        target.separate()
        factors = None if self._own is None else self.by_position()
        for kind in target.kinds(range(self._count)):
            if factors is None:
                multiply(target.at(kind), self.shared)
            else:
                multiply_each(target.at(kind), list(map(factors.__getitem__, kind)))
        self.drop()


def multiply_at(values: List[float], positions: Sequence[int], factors: Sequence[float]) -> None:
    """Multiplies the values at `positions` by `factors`, in place."""
    if isinstance(positions, range) and len(positions) == len(values):
        values[:] = map(mul, values, factors)
        return
    for i, factor in zip(positions, factors):
        values[i] *= factor


def multiply(tensors: List[Tensor], factor: float) -> None:
    """Multiplies views that share a class, a device and a dtype by one factor."""
    while 0 < factor < _SMALLEST_FACTOR:
        multiply(tensors, _SMALLEST_FACTOR)
        factor /= _SMALLEST_FACTOR
    first = tensors[0]
    if views.is_host(first) and _keeps_factor(first):
        # The last to be read may still be in the cache. A Python number would be wrapped in a new
        # tensor for every view.
        compat.foreach_multiply_(tensors[::-1], _as_host_scalars([factor], first)[0])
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
        torch._foreach_mul_(tensors, _as_host_scalars(factors, first))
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


def _as_host_scalars(factors: Sequence[float], like: Tensor) -> Tuple[Tensor, ...]:
    """Returns a 0-d tensor for each factor, which holds it until the next call."""
    room = 1 << len(factors).bit_length()
    numbers, scalars = _scalars(room, like.dtype == torch.float64, threading.get_ident())
    numbers[: len(factors)] = factors
    return scalars[: len(factors)]


@lru_cache(maxsize=32)
def _scalars(count: int, is_double: bool, thread: int) -> Tuple[np.ndarray, Tuple[Tensor, ...]]:
    """
    Returns an array, and a 0-d tensor over each element.

    Making those on every step would slow clipping by parameter by a fifth. `thread` is only part
    of the cache's key, so that no two threads fill one array.
    """
    numbers = np.ones(count, np.float64 if is_double else np.float32)
    return numbers, torch.from_numpy(numbers).unbind()


def _keeps_factor(view: Tensor) -> bool:
    return view.element_size() >= 4 or compat.cpu_works_in_float32(view.dtype)


def _as_tensor(factors: Sequence[float], like: Tensor) -> Tensor:
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return torch.tensor(factors, dtype=dtype, device=like.device)
