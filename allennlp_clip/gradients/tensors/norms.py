"""
The norm of each view, without overflow, underflow or drift.

A fast pass works in the gradient's own precision. The rare result that it cannot vouch for is
measured again in float64, relative to the view's largest element.
"""

import math
from functools import partial
from typing import List, Sequence, Set, Tuple

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.gradients.tensors import compat, host, views
from allennlp_clip.gradients.tensors.compat import local_part
from allennlp_clip.gradients.tensors.host import CHUNK, Segments
from allennlp_clip.gradients.tensors.transfer import Transfer
from allennlp_clip.gradients.tensors.views import Views

_TINY_FLOAT32, _TINY_FLOAT64 = torch.finfo(torch.float32).tiny, torch.finfo(torch.float64).tiny


class Reading:
    """
    The norms of some views, by position, and 0 elsewhere. They are there once `transfer` has run.

    The two parts of a complex element count as two elements, until `take_moduli` is called.
    """

    def __init__(
        self, source: Views, positions: Sequence[int], norm_type: float, transfer: Transfer
    ) -> None:
        self.norms = [0.0] * len(source.tensors)
        self.underflowed: Set[int] = set()
        """Where a norm is so small, or 0, that it may have lost powers to underflow."""
        self.on_device: List[Tuple[Sequence[int], Tensor]] = []
        """Positions and their norms, for a caller that does not wait for `transfer`."""
        self.needs_transfer = norm_type != 2 and bool(source.complex)
        """Whether some norms are only right once the host has checked them."""
        self._source = source
        self._positions = positions
        self.norm_type = norm_type
        for kind in source.kinds(positions):
            if views.is_host(source.tensors[kind[0]]):
                self._read_on_host(kind)
            else:
                self._read_on_device(kind, transfer)

    def take_moduli(self) -> None:
        """Corrects the norms of complex gradients, so that each element counts by its modulus."""
        if self.norm_type != 2:  # The 2-norm is the same either way.
            for i in self._source.complex.intersection(self._positions):
                if self._source.sizes[i]:
                    self.norms[i] = careful_norm(self._source.tensors[i], self.norm_type, True)

    def underflow_matters(self) -> bool:
        """Returns whether what underflow may have lost could show in the norm of the whole."""
        floor = _floor(sum(self._source.sizes), self.norm_type, _TINY_FLOAT32)
        return combine(self.norms, self.norm_type) < floor

    def remeasure_underflowed(self) -> None:
        """Measures again, in float64, the views whose norms may have underflowed."""
        for i in self.underflowed:
            self.norms[i] = careful_norm(self._source.tensors[i], self.norm_type)
        self.underflowed = set()

    def _read_on_host(self, kind: Sequence[int]) -> None:
        """Measures views of one kind at once, and notes any that may have underflowed."""
        tensors = self._source.at(kind)
        is_everything = len(kind) == len(self.norms)
        all_sizes = self._source.sizes
        sizes = tuple(all_sizes if is_everything else map(all_sizes.__getitem__, kind))
        found = host.norms(tensors, sizes, self.norm_type)
        if is_everything:
            self.norms = found
        else:
            for i, norm in zip(kind, found):
                self.norms[i] = norm

        tiny = _tiny(tensors[0].dtype)
        if math.isfinite(sum(found)) and min(found) >= _floor(max(sizes), self.norm_type, tiny):
            return
        for i, size, norm in zip(kind, sizes, found):
            if size > host.SMALL and norm == math.inf:
                self.norms[i] = careful_norm(self._source.tensors[i], self.norm_type)
            elif size > host.SMALL and norm < _floor(size, self.norm_type, tiny):
                self.underflowed.add(i)

    def _read_on_device(self, kind: Sequence[int], transfer: Transfer) -> None:
        """Queues the norms of views of one kind, with their peaks if the norms may be inexact."""
        tensors = self._source.at(kind)
        found = _device_norms(tensors, self.norm_type)
        is_wide = found.dtype == torch.float64
        # Squares of narrower numbers neither overflow nor underflow in float64.
        has_room = is_wide and self.norm_type <= 2 and tensors[0].dtype != torch.float64
        # Otherwise the peaks tell a true 0 or infinity from a false one, with no second read.
        is_exact = has_room or self.norm_type == math.inf
        self.on_device.append((kind, found))
        self.needs_transfer |= not is_exact or type(found) is not Tensor
        peaks = found if is_exact else _device_norms(tensors, math.inf)
        tiny = 0.0 if is_exact else _tiny(found.dtype)
        transfer.add(torch.cat([found, peaks]), partial(self._receive, kind, tiny))

    def _receive(self, kind: Sequence[int], tiny: float, array: np.ndarray) -> None:
        for i, norm, largest in zip(kind, *array.reshape(2, -1).tolist()):
            floor = _floor(self._source.sizes[i], self.norm_type, tiny)
            if 0 < largest < math.inf and not floor <= norm < math.inf:
                norm = careful_norm(self._source.tensors[i], self.norm_type)
            self.norms[i] = norm


def measure(source: Views, positions: Sequence[int], norm_type: float) -> List[float]:
    """Returns the norms of some views, with a read from the device of its own."""
    transfer = Transfer()
    reading = Reading(source, positions, norm_type, transfer)
    transfer.run()
    reading.remeasure_underflowed()
    return reading.norms


def combine(norms: Sequence[float], norm_type: float) -> float:
    """Returns the norm of a whole, from the norms of its parts."""
    if norm_type == 2:
        return math.hypot(*norms)
    if any(map(math.isnan, norms)):
        return math.nan
    largest = max(norms, default=0.0)
    if math.isinf(norm_type) or largest in (0, math.inf):
        return largest
    return largest * math.fsum((norm / largest) ** norm_type for norm in norms) ** (1 / norm_type)


def peak(view: Tensor) -> float:
    """Returns the largest magnitude of any element."""
    if view.element_size() < 4 and views.is_host(view):  # torch 1.12 has no kernel for halves.
        return combine([peak(chunk.float()) for chunk in view.view(-1).split(CHUNK)], math.inf)
    low, high = torch.aminmax(view)
    return float(torch.maximum(low.abs(), high.abs()))


def careful_norm(view: Tensor, norm_type: float, is_complex: bool = False) -> float:
    """Returns a view's norm without overflow or underflow. It is slow, and works on the host."""
    largest = peak(view)
    if not 0 < largest < math.inf:
        return largest
    parts = []
    for chunk in view.view(-1).split(CHUNK):
        values = chunk.detach().cpu().double() / largest
        if is_complex:
            values = torch.hypot(values[0::2], values[1::2])
        if type(values) is Tensor:
            parts.append(float(Segments([len(values)]).norms(values.numpy(), norm_type)[0]))
        else:
            parts.append(float(torch.linalg.vector_norm(values, norm_type)))
    return largest * combine(parts, norm_type)


def _tiny(dtype: torch.dtype) -> float:
    """Returns the smallest normal number of the type in which a dtype's powers are summed."""
    return _TINY_FLOAT64 if dtype == torch.float64 else _TINY_FLOAT32


def _floor(size: int, norm_type: float, tiny: float) -> float:
    """Returns the least norm in which powers that underflowed are too small to matter."""
    if norm_type == 1 or norm_type == math.inf:
        return 0.0
    return (size * tiny * 1e8) ** (1 / norm_type)


def _device_norms(tensors: List[Tensor], norm_type: float) -> Tensor:
    """Returns each view's norm, on its device, in the widest type that needs no copy."""
    first = tensors[0]
    can_batch = type(first) is Tensor and not views.is_traced(first)
    if can_batch and compat.sums_in_float64(first.device):
        return torch.stack(torch._foreach_norm(tensors, norm_type, dtype=torch.float64))
    if can_batch and first.element_size() >= 4:
        return torch.stack(torch._foreach_norm(tensors, norm_type))
    dtype = torch.promote_types(first.dtype, torch.float32)
    return torch.stack(
        [torch.linalg.vector_norm(tensor, norm_type, dtype=dtype) for tensor in tensors]
    )


def with_own_gradient(parameter: Tensor) -> Tensor:
    """Returns the inner product of this rank's part of a parameter with its gradient."""
    assert parameter.grad is not None
    gradient = local_part(parameter.grad)
    weights = local_part(parameter.detach())
    if gradient.is_sparse and weights.layout == torch.strided:
        gradient = gradient.coalesce()
        gradient, weights = gradient.values(), weights[tuple(gradient.indices())]
    elif gradient.layout != torch.strided:
        gradient = gradient.to_dense()
        weights = weights.to_dense()
    wide = torch.promote_types(gradient.dtype, torch.float32)
    both = (tensor.to(gradient.device, wide).reshape(-1) for tensor in (weights, gradient))
    return torch.vdot(*both).real
