"""
The fast pass over blocks on the CPU, where torch's own norm uses one thread and drifts.

Each block is cut down to a short vector with the same norm: a small block is its own, and a large
one gives the norms of its rows. Those vectors are then reduced in batches, in float64.
"""

import math
from functools import lru_cache
from itertools import accumulate
from typing import List, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

CHUNK = 1 << 18
"""The most elements that are copied at a time, which bounds the extra memory."""

SMALL = 4096
"""Up to this size, copying a block into a batch is cheaper than a kernel call of its own."""

_ROW = 1024  # Short enough that a float32 sum over it does not drift.
_BATCH = 1 << 16  # Stays in the cache as float64.


class Segments:
    """Consecutive runs of a vector, none of them empty."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = np.array(sizes)
        self._starts = np.array([0, *accumulate(sizes)][:-1])

    def norms(self, values: np.ndarray, order: float) -> np.ndarray:
        if order == 2 and values.dtype == np.float32:  # Every such square fits in a float64.
            return np.sqrt(np.add.reduceat(np.square(values, dtype=np.float64), self._starts))
        with np.errstate(all="ignore"):
            values = np.abs(values)
            largest = np.maximum.reduceat(values, self._starts).astype(np.float64)
            if math.isinf(order):
                return largest
            unit = np.where((largest > 0) & (largest < math.inf), largest, 1.0)
            powers = (values / np.repeat(unit, self._sizes)) ** order
            return unit * np.add.reduceat(powers, self._starts) ** (1 / order)


class _Batch:
    def __init__(self, start: int, lengths: List[int], large: List[Tuple[int, int]]) -> None:
        self.blocks = slice(start, start + len(lengths))
        self.segments = Segments(lengths)
        self.large = large
        self.stackable = len(lengths) > 32


def norms(blocks: List[Tensor], sizes: Tuple[int, ...], order: float) -> List[float]:
    """Exact for small blocks. The rows of a large one may overflow or underflow."""
    half = blocks[0].element_size() < 4
    found: List[float] = []
    for batch in _plan(sizes, math.isinf(order), half):
        vectors = blocks[batch.blocks]
        for i, width in batch.large:
            vectors[i] = _shortened(vectors[i], width, order, half)
        if half:
            vectors = [vector.float() for vector in vectors]
        found += batch.segments.norms(_joined(batch, vectors).numpy(), order).tolist()
    return found


@lru_cache(maxsize=256)
def _plan(sizes: Tuple[int, ...], extremes: bool, half: bool) -> List[_Batch]:
    batches: List[_Batch] = []
    lengths: List[int] = []
    large: List[Tuple[int, int]] = []
    total = 0
    for i, size in enumerate(sizes):
        length = size
        if size > SMALL:
            width = _ROW if half else _row_width(size)
            large.append((len(lengths), width))
            length = (
                2 * (-(-size // CHUNK) if half else 1) if extremes else sum(divmod(size, width))
            )
        lengths.append(length)
        total += length
        if total >= _BATCH or i == len(sizes) - 1:
            batches.append(_Batch(i + 1 - len(lengths), lengths, large))
            lengths, large, total = [], [], 0
    return batches


def _row_width(size: int) -> int:
    """A width that leaves no remainder saves two calls, and a multiple of 16 vectorises best."""
    widths = [*range(2 * _ROW, _ROW // 4, -16), *range(2 * _ROW, _ROW // 4, -1)]
    return next((width for width in widths if size % width == 0), _ROW)


def _shortened(block: Tensor, width: int, order: float, half: bool) -> Tensor:
    if half:
        chunks = block.view(-1).split(CHUNK)
        return torch.cat([_shortened(chunk.float(), width, order, False) for chunk in chunks])
    if math.isinf(order):
        return torch.stack(torch.aminmax(block))
    rows, rest = divmod(block.numel(), width)
    if not rest:
        return vector_norm(block.view(rows, width), order, 1)
    whole, tail = block.view(-1).split_with_sizes([rows * width, rest])
    return torch.cat([vector_norm(whole.view(rows, width), order, 1), tail])


def _joined(batch: _Batch, vectors: List[Tensor]) -> Tensor:
    joined: Optional[Tensor] = None
    if batch.stackable:  # With many blocks, trying is cheaper than asking each for its shape.
        try:
            joined = torch.cat(vectors).reshape(-1)
        except RuntimeError:
            batch.stackable = False
    if joined is None:
        joined = torch.cat([v if v.dim() == 1 else v.view(-1) for v in vectors])
    return joined
