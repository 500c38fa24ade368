"""
The fast pass over views on the CPU, where torch's own norm uses one thread and drifts.

Each view is cut down to a short vector with the same norm: a small view is its own, and a large
one gives the norms of its rows. Those vectors are then joined, and reduced in float64.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import List, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from allennlp_clip.gradients.tensors.compat import cpu_works_in_float32

CHUNK = 1 << 18
"""The most elements that are copied at a time, which bounds the extra memory."""

SMALL = 4096
"""Up to this size, copying a view into a batch is cheaper than a kernel call of its own."""

_ROW = 1024  # Short enough that a float32 sum over it does not drift.
_BATCH = 1 << 16  # Stays in the cache as float64.


class Segments:
    """Consecutive runs of a vector, none of them empty."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = np.array(sizes)
        self._starts = np.array([0, *accumulate(sizes)][:-1])

    def norms(self, values: np.ndarray, norm_type: float) -> np.ndarray:
        """Returns the norm of each run, in float64."""
        if norm_type == 2 and values.dtype == np.float32:  # Every such square fits in a float64.
            wide = values.astype(np.float64)
            return np.sqrt(np.add.reduceat(np.square(wide, out=wide), self._starts))
        with np.errstate(all="ignore"):
            values = np.abs(values)
            largest = np.maximum.reduceat(values, self._starts).astype(np.float64)
            if math.isinf(norm_type):
                return largest
            unit = np.where((largest > 0) & (largest < math.inf), largest, 1.0)
            powers = (values / np.repeat(unit, self._sizes)) ** norm_type
            return unit * np.add.reduceat(powers, self._starts) ** (1 / norm_type)


@dataclass
class _Batch:
    """Neighbouring views whose short vectors are reduced together."""

    views: slice
    segments: Segments
    row_widths: List[Tuple[int, int]]
    """For each large view, its index in the batch and the width of its rows."""
    may_be_alike: bool = True
    """Whether their shapes may let them be joined as they are. It is false once that has failed."""


def norms(views: List[Tensor], sizes: Tuple[int, ...], norm_type: float) -> List[float]:
    """Returns each view's norm. That of a large view may have overflowed or underflowed."""
    is_half = views[0].element_size() < 4
    found: List[float] = []
    for batch in _plan(sizes, math.isinf(norm_type), is_half):
        vectors = views[batch.views]
        for i, width in batch.row_widths:
            shorten = _shortened_half if is_half else _shortened
            vectors[i] = shorten(vectors[i], width, norm_type)
        joined = _joined(vectors, batch)
        found += batch.segments.norms(
            (joined.float() if is_half else joined).numpy(), norm_type
        ).tolist()
    return found


@lru_cache(maxsize=256)
def _plan(sizes: Tuple[int, ...], only_extremes: bool, is_half: bool) -> List[_Batch]:
    """Splits views of these sizes into batches whose short vectors fit in the cache."""
    batches: List[_Batch] = []
    lengths: List[int] = []
    row_widths: List[Tuple[int, int]] = []
    total = 0
    for i, size in enumerate(sizes):
        length = size
        if size > SMALL:
            width = _ROW if is_half else _row_width(size)
            row_widths.append((len(lengths), width))
            rows, leftover = divmod(size, width)
            chunks = math.ceil(size / CHUNK) if is_half else 1
            length = 2 * chunks if only_extremes else rows + leftover
        lengths.append(length)
        total += length
        if total >= _BATCH or i == len(sizes) - 1:
            batches.append(
                _Batch(slice(i + 1 - len(lengths), i + 1), Segments(lengths), row_widths)
            )
            lengths = []
            row_widths = []
            total = 0
    return batches


def _row_width(size: int) -> int:
    """
    Picks the width of the rows that a large view is cut into.

    A width that leaves no remainder saves two calls, and a multiple of 16 vectorises best.
    """
    widths = [*range(2 * _ROW, _ROW // 4, -16), *range(2 * _ROW, _ROW // 4, -1)]
    return next((width for width in widths if size % width == 0), _ROW)


def _shortened(view: Tensor, width: int, norm_type: float) -> Tensor:
    if norm_type == math.inf:
        return torch.stack(torch.aminmax(view))
    rows, leftover = divmod(view.numel(), width)
    if not leftover:
        return vector_norm(view.view(rows, width), norm_type, 1)
    whole, tail = view.view(-1).split_with_sizes([rows * width, leftover])
    return torch.cat([vector_norm(whole.view(rows, width), norm_type, 1), tail])


def _shortened_half(view: Tensor, width: int, norm_type: float) -> Tensor:
    is_long_bfloat16 = view.dtype == torch.bfloat16 and view.numel() > CHUNK
    if is_long_bfloat16 and norm_type == 2 and cpu_works_in_float32(view.dtype):
        # Each row's norm is rounded to bfloat16, and over this many rows the errors average out.
        return _shortened(view, width, norm_type)
    chunks = view.view(-1).split(CHUNK)
    return torch.cat([_shortened(chunk.float(), width, norm_type) for chunk in chunks])


def _joined(vectors: List[Tensor], batch: _Batch) -> Tensor:
    if batch.may_be_alike:  # With many views, trying costs less than asking each for its shape.
        try:
            return torch.cat(vectors).reshape(-1)
        except RuntimeError:
            batch.may_be_alike = False
    return torch.cat([vector if vector.dim() == 1 else vector.view(-1) for vector in vectors])
