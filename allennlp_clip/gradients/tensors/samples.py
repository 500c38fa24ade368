"""Reads the same few elements of many tensors, in a number of operations that does not grow."""

import math
from itertools import accumulate
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.gradients.tensors import views
from allennlp_clip.gradients.tensors.compat import is_dtensor, local_part
from allennlp_clip.gradients.tensors.transfer import send

SKETCH = 128
"""The length of a projection of the change, which keeps its angle to another."""
_MIN_SAMPLES, _MAX_SAMPLES = 256, 8192
_ONE_IN = 128  # Between those bounds. A large embedding needs it, as few of its rows move.

Member = Tuple[int, Tensor]
"""A tensor's position, and its sample."""


class _Recipe(NamedTuple):
    tensor: Tensor
    is_plain: bool
    shape: Any
    stride: Any
    padding: List[Tensor]


def sample(tensors: Sequence[Tensor]) -> "Samples":
    """Returns the sampler that suits the device that the tensors are on."""
    found = [(i, view) for i, view in enumerate(map(_flat, tensors)) if view is not None]
    is_on_host = bool(found) and all(views.is_host(view) for _, view in found)
    return HostSamples(tensors, found) if is_on_host else DeviceSamples(tensors, found)


def sample_of(tensor: Optional[Tensor]) -> Optional[Tensor]:
    """Returns a copy of a few of this rank's elements, always the same ones, if it has any."""
    flat = None if tensor is None else _flat(tensor)
    return None if tensor is None or flat is None else _spaced(flat, tensor).clone()


class Samples:
    """
    Reads the same elements of some tensors before and after a step.

    Evenly spaced elements, so that no random numbers are drawn. Between steps it keeps no view of
    the tensors, since that would keep alive the memory of weights that are then moved or cast.
    """

    def __init__(self, tensors: Sequence[Tensor], flat: List[Member]) -> None:
        self.tensors = tensors
        self._sampled = [tensors[i] for i, _ in flat]
        self._has_dtensors = any(map(is_dtensor, self._sampled))
        self._addresses = self._find_addresses()
        self.sizes = [0.0] * len(tensors)
        for i, view in flat:
            self.sizes[i] = float(len(view))
        self._recipes: List[List[_Recipe]] = []
        self._pieces: List[List[Tensor]] = []

    def __bool__(self) -> bool:
        return bool(self._sampled)

    def have_moved(self) -> bool:
        """Returns whether a tensor has been moved, cast or sharded again."""
        return self._find_addresses() != self._addresses

    def pieces(self) -> List[List[Tensor]]:
        """Returns views of the samples, by device and dtype. They are kept until `release`."""
        self._pieces = self._pieces or list(map(_pieces, self._recipes))
        return self._pieces

    def release(self) -> None:
        """Drops the views, so that they keep no weights alive."""
        self._pieces = []

    def _find_addresses(self) -> List[int]:
        own = map(local_part, self._sampled) if self._has_dtensors else self._sampled
        return list(map(Tensor.data_ptr, own))

    def _spaced(self, flat: List[Member]) -> List[Member]:
        return [(i, _spaced(view, self.tensors[i])) for i, view in flat]

    def _recipe(self, member: Member, padding: List[Tensor]) -> _Recipe:
        tensor, view = self.tensors[member[0]], member[1]
        is_plain = not (tensor.is_complex() or views.intercepts_kernels(tensor))
        is_plain = is_plain and type(tensor.data) is Tensor
        return _Recipe(tensor, is_plain, view.shape, view.stride(), padding)


class HostSamples(Samples):
    """Samples on the CPU. NumPy compares them, since its calls cost a fraction of torch's."""

    def __init__(self, tensors: Sequence[Tensor], flat: List[Member]) -> None:
        super().__init__(tensors, flat)
        members = self._spaced(flat)
        self._recipes = [[self._recipe(member, []) for member in members]]
        self._slots = np.concatenate([np.arange(len(view)) % SKETCH for _, view in members])
        counts = np.zeros(len(tensors), int)
        counts[[i for i, _ in members]] = [len(view) for _, view in members]
        self._starts = counts.cumsum() - counts
        self._shares = self.sizes / np.maximum(counts, 1)
        is_wide = any(view.dtype == torch.float64 for _, view in members)
        # The one number more is where a last tensor without samples starts.
        self._both = np.zeros((2, counts.sum() + 1), np.float64 if is_wide else np.float32)
        self._rows = list(self._both[:, :-1])
        self._now, self._before = map(torch.from_numpy, self._rows)

    def take(self) -> List[Tensor]:
        """Copies the samples as they are before the step."""
        return [torch.cat(self.pieces()[0], out=self._before)]

    @np.errstate(all="ignore")
    def compare(self, before: List[Tensor]) -> Tuple[np.ndarray, np.ndarray]:
        """
        Estimates each tensor's squared norms: of its change, and of itself before. Returns those,
        and the sketch of the change.
        """
        if before[0] is not self._before:  # They were taken before the tensors moved.
            self._before.copy_(before[0])
        torch.cat(self.pieces()[0], out=self._now)
        self.release()
        now, then = self._rows
        sketch = np.bincount(self._slots, np.subtract(now, then, now), SKETCH)
        squares = np.add.reduceat(np.square(self._both, self._both), self._starts, 1)
        return squares * self._shares, sketch


class DeviceSamples(Samples):
    """Samples on a device. Each is padded to whole blocks, so that one reduction serves all."""

    def __init__(self, tensors: Sequence[Tensor], flat: List[Member]) -> None:
        super().__init__(tensors, flat)
        kinds: Dict[Tuple[torch.device, torch.dtype], List[Member]] = {}
        for i, view in self._spaced(flat):
            kinds.setdefault((view.device, view.dtype), []).append((i, view))
        self._recipes = [[self._recipe(m, _padding(m[1])) for m in kind] for kind in kinds.values()]
        members = [member for kind in kinds.values() for member in kind]
        self._positions = np.array([i for i, _ in members], dtype=int)
        self._shares = np.array([self.sizes[i] / len(view) for i, view in members])
        blocks = [math.ceil(len(view) / SKETCH) for _, view in members]
        self._first_blocks = np.array([0, *accumulate(blocks)][:-1], dtype=int)
        self._by_block = [
            torch.from_numpy(np.repeat(values, blocks))
            for values in (self._shares, self._positions)
        ]

    def take(self) -> List[Tensor]:
        """Copies the samples as they now are."""
        taken = map(torch.cat, self.pieces())
        return [values.float() if values.element_size() < 4 else values for values in taken]

    def compare(self, before: List[Tensor]) -> Tensor:
        """
        Returns the norms of the blocks, and then the sketch of the change, for `squares` to read.
        """
        changes = [now.sub_(then).view(-1, SKETCH) for now, then in zip(self.take(), before)]
        self.release()
        rows = [*changes, *(values.view(-1, SKETCH) for values in before)]
        found = [*(torch.linalg.vector_norm(row, 2, 1) for row in rows), changes[0].sum(0)]
        return torch.cat([part.to(found[0]) for part in found] if changes[1:] else found)

    def squares(self, compared: np.ndarray) -> np.ndarray:
        """
        Turns the result of `compare` into each tensor's squared norms, as `HostSamples` has them.
        """
        squares = np.square(compared[:-SKETCH].reshape(2, -1), dtype=np.float64)
        found = np.zeros((2, len(self.sizes)))
        found[:, self._positions] = np.add.reduceat(squares, self._first_blocks, 1) * self._shares
        return found

    def squares_on_device(self, compared: Tensor) -> Tensor:
        """Does what `squares` does, but on the device."""
        shares, positions = (send(values, compared.device) for values in self._by_block)
        squares = compared[:-SKETCH].view(2, -1).square() * shares
        return squares.new_zeros(2, len(self.sizes)).index_add_(1, positions, squares)


def _flat(tensor: Tensor) -> Optional[Tensor]:
    """Returns a 1-D view of this rank's numbers, or `None` where there is none."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return None
    values = views.stored_values(tensor.detach())
    values = torch.view_as_real(values) if values.is_complex() else values
    is_plain = views.has_address(values) and values.is_floating_point() and values.numel()
    if not is_plain or values.element_size() < 2:
        return None
    values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return values.view(-1) if values.is_contiguous() else None


def _spaced(flat: Tensor, tensor: Tensor) -> Tensor:
    """
    Returns a view of evenly spaced elements, given a tensor and its flat view.

    The stride has no factor in common with a row's length, so that it meets every column.
    """
    size = len(flat)
    row = tensor.shape[-1] if tensor.dim() else 1
    stride = max(1, size // min(max(_MIN_SAMPLES, size // _ONE_IN), _MAX_SAMPLES))
    while math.gcd(stride, max(1, row)) > 1:
        stride += 1
    return flat[::stride]


def _padding(sample: Tensor) -> List[Tensor]:
    missing = -len(sample) % SKETCH
    return [sample.new_zeros(missing)] if missing else []


def _pieces(recipes: List[_Recipe]) -> List[Tensor]:
    pieces: List[Tensor] = []
    for tensor, is_plain, shape, stride, padding in recipes:
        memory: Any = tensor.data if is_plain else _flat(tensor)
        pieces += [memory.as_strided(shape, stride), *padding]
    return pieces
