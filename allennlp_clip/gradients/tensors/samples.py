"""Reads the same few elements of many tensors, in a number of operations that does not grow."""

import math
from itertools import accumulate
from typing import Any, Dict, List, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.gradients.tensors import views
from allennlp_clip.gradients.tensors.dtensors import local_part
from allennlp_clip.gradients.tensors.transfer import send

_BLOCK = 128  # Each tensor's sample is padded to whole blocks, so that one reduction serves all.
SKETCH = _BLOCK
"""A comparison ends in this short projection of the change, which keeps its angle to another."""
_FEWEST, _MOST = 256, 8192
_ONE_IN = 128  # Between those bounds. A large embedding needs it, as few of its rows move.


class Samples:
    """
    Evenly spaced elements, so that no random numbers are drawn. Between steps it keeps no view of
    the tensors, since that would keep alive the memory of weights that are then moved or cast.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        flat = list(map(_flat, tensors))
        self._sampled = [tensor for tensor, each in zip(tensors, flat) if each is not None]
        self._addresses = _addresses(self._sampled)
        self.sizes = np.array([0 if each is None else len(each) for each in flat], dtype=float)
        kinds: Dict[Tuple[torch.device, torch.dtype], List[Tuple[int, Tensor]]] = {}
        for i, (tensor, each) in enumerate(zip(tensors, flat)):
            if each is not None:
                sample = each[:: _stride(len(each), tensor.shape[-1] if tensor.dim() else 1)]
                kinds.setdefault((each.device, each.dtype), []).append((i, sample))
        members = [member for kind in kinds.values() for member in kind]
        self._positions = np.array([i for i, _ in members], dtype=int)
        self._shares = self.sizes[self._positions] / [len(sample) for _, sample in members]
        blocks = [math.ceil(len(sample) / _BLOCK) for _, sample in members]
        self._first_blocks = np.array([0, *accumulate(blocks)][:-1], dtype=int)
        self._by_block = [
            torch.from_numpy(np.repeat(each, blocks)) for each in (self._shares, self._positions)
        ]
        self._recipes = [
            [(tensors[i], each.shape, each.stride(), _padding(each)) for i, each in kind]
            for kind in kinds.values()
        ]
        self._pieces: List[List[Tensor]] = []

    def __bool__(self) -> bool:
        return bool(self._recipes)

    def are_for(self, tensors: Sequence[Tensor]) -> bool:
        return list(map(id, tensors)) == list(map(id, self._tensors)) and not self.have_moved()

    def have_moved(self) -> bool:
        """Whether a tensor has been moved, cast or sharded again."""
        return _addresses(self._sampled) != self._addresses

    def take(self) -> List[Tensor]:
        self._pieces = self._pieces or list(map(_pieces, self._recipes))
        taken = (torch.cat(pieces) for pieces in self._pieces)
        return [each.float() if each.element_size() < 4 else each for each in taken]

    def let_go(self) -> None:
        self._pieces = []

    def compare(self, before: List[Tensor]) -> Tensor:
        """On the device, for `squares` to read: how the samples have changed."""
        changes = [now.sub_(then).view(-1, _BLOCK) for now, then in zip(self.take(), before)]
        self.let_go()
        rows = [*changes, *(each.view(-1, _BLOCK) for each in before)]
        found = [*(torch.linalg.vector_norm(each, 2, 1) for each in rows), changes[0].sum(0)]
        return torch.cat([each.to(found[0]) for each in found] if changes[1:] else found)

    def squares(self, compared: np.ndarray) -> np.ndarray:
        """For each tensor, an estimate of the squared norm of its change, and of its own before."""
        squares = np.square(compared[:-SKETCH].reshape(2, -1), dtype=np.float64)
        found = np.zeros((2, len(self.sizes)))
        found[:, self._positions] = np.add.reduceat(squares, self._first_blocks, 1) * self._shares
        return found

    def squares_on_device(self, compared: Tensor) -> Tensor:
        """The same, from and to a tensor of float64."""
        shares, positions = (send(each, compared.device) for each in self._by_block)
        squares = compared[:-SKETCH].view(2, -1).square() * shares
        return squares.new_zeros(2, len(self.sizes)).index_add_(1, positions, squares)


def _addresses(tensors: Sequence[Tensor]) -> List[int]:
    return [local_part(tensor).data_ptr() for tensor in tensors]


def _flat(tensor: Tensor) -> Optional[Tensor]:
    """A 1-D view of this rank's numbers, or `None` where there is none."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return None
    values = views.stored_values(tensor.detach())
    values = torch.view_as_real(values) if values.is_complex() else values
    is_plain = views.has_address(values) and values.is_floating_point() and values.numel()
    if not is_plain or values.element_size() < 2:
        return None
    values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return values.view(-1) if values.is_contiguous() else None


def _stride(size: int, row: int) -> int:
    """One that has a factor in common with the rows' length would miss most columns."""
    stride = max(1, size // min(max(_FEWEST, size // _ONE_IN), _MOST))
    while math.gcd(stride, max(1, row)) > 1:
        stride += 1
    return stride


def _padding(sample: Tensor) -> List[Tensor]:
    missing = -len(sample) % _BLOCK
    return [sample.new_zeros(missing)] if missing else []


@torch.no_grad()
def _pieces(recipes: List[Tuple[Tensor, Any, Any, List[Tensor]]]) -> List[Tensor]:
    pieces: List[Tensor] = []
    for tensor, shape, stride, padding in recipes:
        is_plain = type(tensor) is torch.nn.Parameter and not tensor.is_complex()
        memory: Any = tensor.data if is_plain else _flat(tensor)
        pieces += memory.as_strided(shape, stride), *padding
    return pieces
