"""
Reduces any gradient to a view: a dense, real, contiguous tensor over the gradient's own numbers.

Reading or writing a view reads or writes each element of the gradient exactly once. Where a
gradient's layout does not allow that, `.grad` is first replaced by an equal tensor that does.
"""

from itertools import repeat
from operator import attrgetter, is_
from typing import Dict, List, Optional, Sequence, Set, Tuple

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.gradients.tensors.compat import local_part

_dtype = attrgetter("dtype")
_grad = attrgetter("grad")
_ORDINARY = (Tensor, torch.nn.Parameter)
_FEW = 256  # Up to this many views, Python sorts their addresses faster than NumPy does.


class Views:
    """
    The views of `parameters`, by position. Call `separate` before writing to any.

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
        self.dtypes = set(map(_dtype, gradients))
        self.plain = _are_dense(gradients) and not any(dtype.is_complex for dtype in self.dtypes)
        """Whether each view is the gradient itself."""
        self.complex: frozenset = frozenset()
        if not self.plain:
            self.complex = frozenset(i for i in self.present if self.tensors[i].is_complex())
            for i in self.present:
                self.tensors[i] = _make_view(parameters[i])

        if len(self.present) == len(parameters):
            self.sizes = list(map(Tensor.numel, self.tensors))
        else:
            self.sizes = [0 if view is None else view.numel() for view in self.tensors]
        filled = self.present if all(self.sizes) else [i for i in self.present if self.sizes[i]]
        if self.plain and len(self.dtypes) == 1 and _share_a_device(self.at(filled)):
            self._kinds: List[Sequence[int]] = [filled]
        else:
            self._kinds = _by_kind(self.tensors, filled)

    def at(self, positions: Sequence[int]) -> List[Tensor]:
        """Returns the views at `positions`, which must be in order."""
        if len(positions) == len(self.tensors):
            return self.tensors
        return list(map(self.tensors.__getitem__, positions))

    def kinds(self, positions: Sequence[int]) -> List[Sequence[int]]:
        """Returns the non-empty views among `positions`, grouped by class, device and dtype."""
        if len(positions) == len(self.tensors):
            return self._kinds
        filled = [i for i in positions if self.sizes[i]]
        if len(self._kinds) > 1:
            return _by_kind(self.tensors, filled)
        return [filled] if filled else []

    def samples(self) -> List[Tensor]:
        """Returns one view of each kind."""
        return [self.tensors[kind[0]] for kind in self._kinds]

    @property
    def device(self) -> torch.device:
        """The device of the first gradient, or else of the first parameter."""
        return (self.samples() or self._parameters)[0].device

    def separate(self) -> None:
        """Copies any view that shares memory with another, or with a bystander's gradient."""
        if self._separate:
            return
        self._separate = True
        if 1 in self.sizes:  # `conj().imag` is a lazy view, and contiguous only with one element.
            for i, size in enumerate(self.sizes):
                if size == 1 and self.tensors[i].is_neg():
                    self.tensors[i] = _make_view(self._parameters[i])
        if not self._are_plainly_apart():
            for i in self._sharing():
                self.tensors[i] = _make_view(self._parameters[i], copy=True)

    def _are_plainly_apart(self) -> bool:
        """Clears the common case in few steps: one kind of view, and no bystanders."""
        count = len(self.tensors)
        is_one_kind = len(self._kinds) == 1 and len(self._kinds[0]) == count
        if self._bystanders or not (is_one_kind and has_address(self.tensors[0])):
            return False
        addresses = map(Tensor.data_ptr, self.tensors)
        width = self.tensors[0].element_size()
        if count <= _FEW:
            spans = sorted(zip(addresses, self.sizes))
            return all(a + width * size <= b for (a, size), (b, _) in zip(spans, spans[1:]))
        starts = np.fromiter(addresses, np.uint64, count)
        ends = starts + np.fromiter(self.sizes, np.uint64, count) * np.uint64(width)
        return bool((np.sort(starts)[1:] >= np.sort(ends)[:-1]).all())

    def _sharing(self) -> List[int]:
        """
        Returns the positions of the views that share memory with another, or with a bystander.
        """
        owners: List[Optional[int]] = []
        starts: List[int] = []
        ends: List[int] = []
        repeats: List[int] = []
        for kind in self._kinds:
            first = self.tensors[kind[0]]
            if not has_address(first):
                repeats += self._repeats(kind)
                continue
            width = first.element_size()
            addresses = list(map(Tensor.data_ptr, self.at(kind)))
            owners += kind
            starts += addresses
            ends += [start + width * self.sizes[i] for start, i in zip(addresses, kind)]
        for bystander in self._bystanders:
            values = None if bystander.grad is None else stored_values(bystander.grad)
            if values is not None and values.numel() and has_address(values):
                owners.append(None)
                starts.append(values.data_ptr())
                ends.append(values.data_ptr() + _reach(values))
        sharing = (owners[k] for k in _overlapping(starts, ends))
        return repeats + [owner for owner in sharing if owner is not None]

    def _repeats(self, kind: Sequence[int]) -> List[int]:
        """Finds tensors that serve as two gradients, which is all that shows without addresses."""
        seen: Set[int] = set()
        repeats = []
        for i in kind:
            if id(self.tensors[i]) in seen:
                repeats.append(i)
            seen.add(id(self.tensors[i]))
        return repeats


def is_host(view: Tensor) -> bool:
    """Returns whether `view` is ordinary memory on the CPU, which costs nothing to look at."""
    return type(view) in _ORDINARY and view.device.type == "cpu"


def is_traced(view: Tensor) -> bool:
    """
    Returns whether operations on `view` are compiled as a graph, which must not vary between steps.
    """
    return view.device.type in ("xla", "lazy")


def stored_values(gradient: Tensor) -> Tensor:
    """Returns the strided tensor that holds this rank's numbers."""
    gradient = local_part(gradient)
    if type(gradient) is not Tensor and not intercepts_kernels(gradient):
        gradient = gradient.as_subclass(Tensor)
    if gradient.layout == torch.strided:
        return gradient
    return gradient._values() if gradient.is_sparse else gradient.values()


def intercepts_kernels(tensor: Tensor) -> bool:
    """
    Returns whether a tensor's subclass handles its own kernels, and so may have no memory of its
    own.
    """
    name = "__torch_dispatch__"
    return getattr(type(tensor), name, None) is not getattr(Tensor, name, None)


def has_address(view: Tensor) -> bool:
    """Returns whether a tensor's `data_ptr()` says where its numbers are."""
    return type(view) is Tensor and not is_traced(view) and not view.is_meta


def _overlapping(starts: List[int], ends: List[int]) -> List[int]:
    """Returns the indices of the stretches of memory that overlap another."""
    order = sorted(range(len(starts)), key=starts.__getitem__)
    found, reach = [], 0
    for k, following in zip(order, [*order[1:], None]):
        if starts[k] < reach or (following is not None and starts[following] < ends[k]):
            found.append(k)
        reach = max(reach, ends[k])
    return found


def _are_dense(gradients: List[Tensor]) -> bool:
    try:
        return set(map(type, gradients)) <= {Tensor} and all(map(Tensor.is_contiguous, gradients))
    except RuntimeError:  # Some sparse layouts answer False, and others raise.
        return False


def _share_a_device(tensors: List[Tensor]) -> bool:
    return len(set(map(Tensor.get_device, tensors))) == 1


def _by_kind(tensors: List[Tensor], positions: Sequence[int]) -> List[Sequence[int]]:
    kinds: Dict[Tuple[type, torch.device, torch.dtype], List[int]] = {}
    for i in positions:
        kinds.setdefault((type(tensors[i]), tensors[i].device, tensors[i].dtype), []).append(i)
    return list(kinds.values())


def _make_view(parameter: Tensor, copy: bool = False) -> Tensor:
    gradient = parameter.grad
    assert gradient is not None
    if gradient.is_sparse and not gradient.is_coalesced():
        parameter.grad = gradient = gradient.coalesce()
    view = None if copy else _view_of(gradient)
    if view is None:
        parameter.grad = gradient = gradient.clone()
        view = _view_of(gradient)
    if view is None:
        raise TypeError(f"Cannot clip a {type(gradient).__name__} with layout {gradient.layout}.")
    return view


def _view_of(gradient: Tensor) -> Optional[Tensor]:
    values = stored_values(gradient)
    if values.is_conj() or values.is_neg():
        return None
    if not values.is_contiguous():  # Transposed or channels-last memory is still in one piece.
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    if not values.is_contiguous():
        return None
    return torch.view_as_real(values) if values.is_complex() else values


def _reach(tensor: Tensor) -> int:
    """Returns the length in bytes of the memory that a strided tensor spans."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size()
