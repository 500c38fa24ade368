"""
Per-block norms that neither overflow, underflow nor drift.

A fast pass works in the gradient's own precision. The rare result that it cannot vouch for is
measured again in float64, relative to the block's largest element.
"""

import math
from typing import Dict, List, Sequence

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.compat import foreach_norm
from allennlp_clip.gradients import host
from allennlp_clip.gradients.host import CHUNK, Segments
from allennlp_clip.gradients.memory import Blocks

PEAK = -math.inf
"""A stand-in norm type: the largest magnitude of any element, or of any part of a complex one."""

_TINY = {dtype: torch.finfo(dtype).tiny for dtype in (torch.float32, torch.float64)}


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


def peak(block: Tensor) -> float:
    if block.element_size() < 4 and is_host(block):  # torch 1.12 has no such kernel for halves.
        return combine([peak(chunk.float()) for chunk in block.view(-1).split(CHUNK)], PEAK)
    low, high = torch.aminmax(block)
    return float(torch.maximum(low.abs(), high.abs()))


def is_host(block: Tensor) -> bool:
    return block.device.type == "cpu"


def _measure_on_host(blocks: Blocks, kind: Sequence[int], order: float, norms: List[float]) -> None:
    tensors, everything = blocks.at(kind), len(kind) == len(norms)
    sizes = tuple(blocks.sizes if everything else map(blocks.sizes.__getitem__, kind))
    found = host.norms(tensors, sizes, order)
    dtype = torch.float64 if tensors[0].dtype == torch.float64 else torch.float32
    if max(sizes) > host.SMALL and not (
        math.isfinite(sum(found)) and _trusted(min(found), max(sizes), order, dtype)
    ):
        for k, size in enumerate(sizes):
            if size > host.SMALL and not _trusted(found[k], size, order, dtype):
                found[k] = _careful_norm(tensors[k], order)
    if everything:
        norms[:] = found
    else:
        for i, norm in zip(kind, found):
            norms[i] = norm


def _measure_on_device(
    blocks: Blocks, kinds: List[Sequence[int]], norms: Dict[float, List[float]]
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
    floor = 0 if order == 1 else (size * _TINY[dtype] * 1e8) ** (1 / order)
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
        parts.append(float(Segments([len(values)]).norms(values, order)[0]))
    return largest * combine(parts, order)
