"""
Reduces any gradient to a block: a dense, real, contiguous tensor over the gradient's own numbers.

Reading or writing a block reads or writes each element of the gradient exactly once. Where a
gradient's layout does not allow that, `.grad` is first replaced by an equal tensor that does.
"""

from itertools import repeat
from operator import add, attrgetter, is_, lt, mul
from typing import Dict, List, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.gradients.sharding import local_part

_dtype = attrgetter("dtype")
_grad = attrgetter("grad")


class Blocks:
    """
    The blocks of `parameters`, by position. Call `separate` before writing to any.

    A model can have thousands of tiny tensors, and asking one for an attribute costs about as
    much as reading it. So each attribute is fetched once, for all tensors together.
    """

    def __init__(self, parameters: Sequence[Tensor], bystanders: Sequence[Tensor] = ()) -> None:
        self._parameters = parameters
        self._bystanders = bystanders
        self._separate = False
        self.tensors: List[Tensor] = list(map(_grad, parameters))
        self.present: Sequence[int] = range(len(parameters))
        if any(map(is_, self.tensors, repeat(None))):
            self.present = [i for i in self.present if self.tensors[i] is not None]

        gradients = self.at(self.present)
        dtypes = set(map(_dtype, gradients))
        self.plain = _are_dense(gradients) and not any(dtype.is_complex for dtype in dtypes)
        self.complex: frozenset = frozenset()
        if not self.plain:
            self.complex = frozenset(i for i in self.present if self.tensors[i].is_complex())
            for i in self.present:
                self.tensors[i] = _make_block(parameters[i])

        if len(self.present) == len(parameters):
            self.sizes = list(map(Tensor.numel, self.tensors))
        else:
            self.sizes = [0 if block is None else block.numel() for block in self.tensors]
        filled = self.present if all(self.sizes) else [i for i in self.present if self.sizes[i]]
        if len(dtypes) == 1 == len(set(map(Tensor.get_device, self.at(filled)))):
            self._kinds: List[Sequence[int]] = [filled]
        else:
            self._kinds = _by_kind(self.tensors, filled)

    def at(self, positions: Sequence[int]) -> List[Tensor]:
        """The blocks at `positions`, which must be in order."""
        if len(positions) == len(self.tensors):
            return self.tensors
        return list(map(self.tensors.__getitem__, positions))

    def kinds(self, positions: Sequence[int]) -> List[Sequence[int]]:
        """The non-empty blocks among `positions`, grouped by device and dtype."""
        if len(positions) == len(self.tensors):
            return self._kinds
        filled = [i for i in positions if self.sizes[i]]
        if len(self._kinds) > 1:
            return _by_kind(self.tensors, filled)
        return [filled] if filled else []

    def on_cpu(self) -> bool:
        return all(self.tensors[kind[0]].device.type == "cpu" for kind in self._kinds)

    def separate(self) -> None:
        """Copies any block that shares memory with another, or with a bystander's gradient."""
        if self._separate:
            return
        self._separate = True
        if 1 in self.sizes:  # `conj().imag` is a lazy view, and contiguous only with one element.
            for i, size in enumerate(self.sizes):
                if size == 1 and self.tensors[i].is_neg():
                    self.tensors[i] = _make_block(self._parameters[i])
        if not self._are_apart():
            self._copy_overlapping()

    def _are_apart(self) -> bool:
        """Clears the common case with NumPy, where there are enough blocks for that to pay."""
        count = len(self.tensors)
        if count < 256 or self._bystanders or list(map(len, self._kinds)) != [count]:
            return False
        starts = np.fromiter(map(Tensor.data_ptr, self.tensors), np.uint64, count)
        ends = starts + np.fromiter(self.sizes, np.uint64, count) * self.tensors[0].element_size()
        return bool((np.sort(starts)[1:] >= np.sort(ends)[:-1]).all())

    def _copy_overlapping(self) -> None:
        owners: List[Optional[int]] = []
        starts: List[int] = []
        lengths: List[int] = []
        for kind in self._kinds:
            width = self.tensors[kind[0]].element_size()
            owners += kind
            starts += map(Tensor.data_ptr, self.at(kind))
            lengths += map(mul, map(self.sizes.__getitem__, kind), repeat(width))
        for bystander in self._bystanders:
            if bystander.grad is not None:
                start, length = _span(_stored_values(bystander.grad))
                owners.append(None)
                starts.append(start)
                lengths.append(length)

        ends = list(map(add, starts, lengths))
        if not any(map(lt, sorted(starts)[1:], sorted(ends))):
            return
        spans = sorted(zip(starts, ends, range(len(owners))))
        reach = 0
        for (start, end, k), following in zip(spans, [*spans[1:], None]):
            owner = owners[k]
            if owner is not None and (start < reach or (following and following[0] < end)):
                self.tensors[owner] = _make_block(self._parameters[owner], copy=True)
            reach = max(reach, end)


def _are_dense(gradients: List[Tensor]) -> bool:
    try:
        return set(map(type, gradients)) <= {Tensor} and all(map(Tensor.is_contiguous, gradients))
    except RuntimeError:  # Some sparse layouts answer False, and others raise.
        return False


def _by_kind(tensors: List[Tensor], positions: Sequence[int]) -> List[Sequence[int]]:
    kinds: Dict[tuple, List[int]] = {}
    for i in positions:
        kinds.setdefault((tensors[i].device, tensors[i].dtype), []).append(i)
    return list(kinds.values())


def _make_block(parameter: Tensor, copy: bool = False) -> Tensor:
    gradient = parameter.grad
    assert gradient is not None
    if gradient.is_sparse and not gradient.is_coalesced():
        parameter.grad = gradient = gradient.coalesce()
    block = None if copy else _view_as_block(gradient)
    if block is None:
        parameter.grad = gradient = gradient.clone()
        block = _view_as_block(gradient)
    if block is None:
        raise TypeError(f"Cannot clip a {type(gradient).__name__} with layout {gradient.layout}.")
    return block


def _view_as_block(gradient: Tensor) -> Optional[Tensor]:
    values = _stored_values(gradient)
    if values.is_conj() or values.is_neg():
        return None
    if not values.is_contiguous():  # Transposed or channels-last memory is still one block.
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    if not values.is_contiguous():
        return None
    return torch.view_as_real(values) if values.is_complex() else values


def _stored_values(gradient: Tensor) -> Tensor:
    gradient = local_part(gradient)
    if gradient.layout == torch.strided:
        return gradient
    return gradient._values() if gradient.is_sparse else gradient.values()


def _span(tensor: Tensor) -> Tuple[int, int]:
    """The address and the length in bytes of the memory that a strided tensor reaches."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), (last + 1) * tensor.element_size() if tensor.numel() else 0
