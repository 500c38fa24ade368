"""
Reduces any gradient to a block: a dense, real, contiguous tensor over the gradient's own numbers.

Reading or writing a block reads or writes each element of the gradient exactly once. Where a
gradient's layout does not allow that, `.grad` is first replaced by an equal tensor that does.
"""

from operator import attrgetter
from typing import Dict, Iterable, List, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.gradients.sharding import local_part

_dtype = attrgetter("dtype")
_layout = attrgetter("layout")


class Blocks:
    """
    The blocks of `parameters`, by position. None overlaps another, or a gradient of `bystanders`.

    A model can have thousands of tiny tensors, so the common case is checked a column at a time.
    """

    def __init__(self, parameters: Sequence[Tensor], bystanders: Sequence[Tensor] = ()) -> None:
        gradients = [parameter.grad for parameter in parameters]
        self.present = [i for i, gradient in enumerate(gradients) if gradient is not None]
        self.tensors: List[Tensor] = gradients  # type: ignore[assignment]
        self.complex: frozenset = frozenset()
        self.plain = _are_blocks(self.at(self.present))
        if not self.plain:
            self.complex = frozenset(i for i in self.present if self.tensors[i].is_complex())
            for i in self.present:
                self.tensors[i] = _make_block(parameters[i])

        self.sizes = [0 if block is None else block.numel() for block in self.tensors]
        self._kinds = _by_kind(self.tensors, [i for i in self.present if self.sizes[i]])
        for i in self._overlapping(bystanders):
            self.tensors[i] = _make_block(parameters[i], copy=True)

    def at(self, positions: Iterable[int]) -> List[Tensor]:
        return list(map(self.tensors.__getitem__, positions))

    def kinds(self, positions: Sequence[int]) -> List[List[int]]:
        """The non-empty blocks among `positions`, grouped by device and dtype."""
        if len(positions) == len(self.tensors):
            return self._kinds
        filled = [i for i in positions if self.sizes[i]]
        if len(self._kinds) > 1:
            return _by_kind(self.tensors, filled)
        return [filled] if filled else []

    def on_cpu(self) -> bool:
        return all(self.tensors[kind[0]].device.type == "cpu" for kind in self._kinds)

    def _overlapping(self, bystanders: Sequence[Tensor]) -> List[int]:
        owners: List[int] = []
        starts: List[int] = []
        lengths: List[int] = []
        for kind in self._kinds:
            width = self.tensors[kind[0]].element_size()
            owners += kind
            starts += map(Tensor.data_ptr, self.at(kind))
            lengths += [self.sizes[i] * width for i in kind]
        for bystander in bystanders:
            if bystander.grad is not None:
                start, length = _span(_stored_values(bystander.grad))
                owners.append(-1)
                starts.append(start)
                lengths.append(length)

        first = np.array(starts, dtype=np.uint64)
        order = first.argsort()
        first = first[order]
        end = first + np.array(lengths, dtype=np.uint64)[order]
        if not (first[1:] < end[:-1]).any():
            return []
        shared = np.zeros(len(order), dtype=bool)
        shared[1:] = first[1:] < np.maximum.accumulate(end)[:-1]
        shared[:-1] |= first[1:] < end[:-1]
        return [owners[i] for i in order[shared] if owners[i] >= 0]


def _are_blocks(gradients: List[Tensor]) -> bool:
    return (
        set(map(type, gradients)) <= {Tensor}
        and set(map(_layout, gradients)) <= {torch.strided}
        and all(map(Tensor.is_contiguous, gradients))
        and not any(map(Tensor.is_complex, gradients))
    )


def _by_kind(tensors: List[Tensor], positions: List[int]) -> List[List[int]]:
    chosen = list(map(tensors.__getitem__, positions))
    if len(set(map(_dtype, chosen))) == 1 == len(set(map(Tensor.get_device, chosen))):
        return [positions]
    kinds: Dict[tuple, List[int]] = {}
    for i, tensor in zip(positions, chosen):
        kinds.setdefault((tensor.device, tensor.dtype), []).append(i)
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
    if values.is_conj():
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
