"""
Per-block norms that neither overflow, underflow nor drift.

A fast pass works in the gradient's own precision. The rare result that it cannot vouch for is
measured again in float64, relative to the block's largest element.
"""

import math
from itertools import accumulate
from typing import Dict, List, Sequence

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.compat import foreach_norm
from allennlp_clip.gradients.memory import Blocks

PEAK = -math.inf
"""A stand-in norm type: the largest magnitude of any element, or of any part of a complex one."""

CHUNK = 1 << 18
"""The most elements that are copied at a time, which bounds the extra memory."""

_ROW = 512  # Short enough that a float32 sum over it does not drift.
_SMALL = 8192  # Up to this size, copying into a batch is cheaper than a kernel call of its own.


def measure(
    blocks: Blocks, positions: Sequence[int], orders: Sequence[float]
) -> Dict[float, List[float]]:
    """Each order's norms by position. They are 0 outside `positions`, and without a gradient."""
    norms = {order: [0.0] * len(blocks.tensors) for order in orders}
    on_device = []
    for kind in blocks.kinds(positions):
        if not is_host(blocks.tensors[kind[0]]):
            on_device.append(kind)
            continue
        for order in orders:
            _measure_on_host(blocks, kind, order, norms[order])
    if on_device:
        _measure_on_device(blocks, on_device, norms)
    for order in set(orders) - {2, PEAK}:  # These need the modulus, and not the two parts.
        for i in blocks.complex.intersection(positions):
            if blocks.sizes[i]:
                norms[order][i] = _careful_norm(blocks.tensors[i], order, paired=True)
    return norms


def combine(norms: Sequence[float], order: float) -> float:
    """The norm of a whole, from the norms of its parts."""
    if order == 2:
        return math.hypot(*norms)
    if any(map(math.isnan, norms)):
        return math.nan
    largest = max(norms, default=0.0)
    if math.isinf(order) or largest in (0, math.inf):
        return largest
    return largest * math.fsum((norm / largest) ** order for norm in norms) ** (1 / order)


def segment_norms(values: np.ndarray, sizes: Sequence[int], order: float) -> np.ndarray:
    """The norms of consecutive runs of `values`, in float64. No run may be empty."""
    starts = np.array([0, *accumulate(sizes)][:-1])
    with np.errstate(all="ignore"):
        if order == 2 and values.dtype == np.float32:  # Every such square fits in a float64.
            wide = values.astype(np.float64)
            return np.sqrt(np.add.reduceat(np.square(wide, out=wide), starts))
        values = np.abs(values)
        largest = np.maximum.reduceat(values, starts).astype(np.float64)
        if math.isinf(order):
            return largest
        unit = np.where((largest > 0) & (largest < math.inf), largest, 1.0)
        powers = (values / np.repeat(unit, sizes)) ** order
        return unit * np.add.reduceat(powers, starts) ** (1 / order)


def peak(block: Tensor) -> float:
    if block.element_size() < 4 and is_host(block):  # torch 1.12 has no such kernel for halves.
        return combine([peak(chunk.float()) for chunk in block.view(-1).split(CHUNK)], PEAK)
    low, high = torch.aminmax(block)
    return float(torch.maximum(low.abs(), high.abs()))


def is_host(block: Tensor) -> bool:
    return block.device.type == "cpu"


def _measure_on_host(blocks: Blocks, kind: List[int], order: float, norms: List[float]) -> None:
    """
    Each block is cut down to a short vector with the same norm: a small block is its own, and a
    large one gives the norms of its rows. Those vectors are then reduced in batches.
    """
    tensors, sizes = blocks.tensors, blocks.sizes
    large = [i for i in kind if sizes[i] > _SMALL]
    small = [i for i in kind if sizes[i] <= _SMALL] if large else kind
    vectors = [block if block.dim() == 1 else block.view(-1) for block in blocks.at(small)]
    lengths = list(map(sizes.__getitem__, small))
    for i in large:
        vectors.append(_row_norms(tensors[i], order))
        lengths.append(vectors[-1].numel())

    found: List[float] = []
    ends = np.cumsum(lengths)
    while len(found) < len(vectors):
        start = len(found)
        budget = ends[start] - lengths[start] + CHUNK // 4
        stop = max(start + 1, int(ends.searchsorted(budget, side="right")))
        if start < len(small) and vectors[0].element_size() < 4:  # Halves apart from row norms.
            stop = min(stop, len(small))
        batch = _widened(torch.cat(vectors[start:stop]))
        found += segment_norms(batch.numpy(), lengths[start:stop], order).tolist()
    for i, norm in zip(small + large, found):
        norms[i] = norm
    for i in large:
        if not _trusted(norms[i], sizes[i], order, vectors[-1].dtype):
            norms[i] = _careful_norm(tensors[i], order)


def _row_norms(block: Tensor, order: float) -> Tensor:
    size = block.numel()
    if block.element_size() < 4:
        return torch.cat([_row_norms(part.float(), order) for part in block.view(-1).split(CHUNK)])
    if math.isinf(order):
        return torch.stack(torch.aminmax(block))
    if size % _ROW == 0:
        return torch.linalg.vector_norm(block.view(-1, _ROW), order, dim=1)
    rows, rest = block.view(-1).split_with_sizes([size - size % _ROW, size % _ROW])
    return torch.cat([torch.linalg.vector_norm(rows.view(-1, _ROW), order, dim=1), rest])


def _measure_on_device(
    blocks: Blocks, kinds: List[List[int]], norms: Dict[float, List[float]]
) -> None:
    jobs = [(kind, order) for kind in kinds for order in norms]
    results = [torch.stack(foreach_norm(blocks.at(kind), abs(order))) for kind, order in jobs]
    device = results[0].device
    wide = torch.float64 if any(r.dtype == torch.float64 for r in results) else torch.float32
    found = iter(torch.cat([r.to(device, wide) for r in results]).tolist())  # The host transfer.
    for (kind, order), result in zip(jobs, results):
        # Squares of narrower numbers cannot underflow in float64, so there even a 0 is exact.
        roomy = order <= 2 and result.dtype == torch.float64 != blocks.tensors[kind[0]].dtype
        for i, norm in zip(kind, found):
            trusted = roomy or _trusted(norm, blocks.sizes[i], order, result.dtype)
            norms[order][i] = norm if trusted else _careful_norm(blocks.tensors[i], order)


def _trusted(norm: float, size: int, order: float, dtype: torch.dtype) -> bool:
    """Whether no power overflowed, and those that underflowed are too small to matter."""
    if math.isinf(order):
        return True
    floor = 0 if order == 1 else (size * torch.finfo(dtype).tiny * 1e8) ** (1 / order)
    return floor <= norm < math.inf


def _careful_norm(block: Tensor, order: float, paired: bool = False) -> float:
    largest = peak(block)
    if not 0 < largest < math.inf:
        return largest
    parts = []
    for chunk in block.view(-1).split(CHUNK):
        values = chunk.detach().cpu().double().numpy() / largest
        if paired:
            values = np.hypot(values[0::2], values[1::2])
        parts.append(float(segment_norms(values, [len(values)], order)[0]))
    return largest * combine(parts, order)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor
