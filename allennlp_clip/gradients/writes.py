"""In-place changes to blocks that share a device and a dtype."""

from typing import List

import torch
from torch import Tensor

from allennlp_clip.compat import foreach_clamp_, foreach_multiply_
from allennlp_clip.gradients import norms

_SMALLEST_FACTOR = 2.0**-100  # A smaller factor would itself underflow in float32.


def multiply(blocks: List[Tensor], factor: float) -> None:
    while 0 < factor < _SMALLEST_FACTOR:
        multiply(blocks, _SMALLEST_FACTOR)
        factor /= _SMALLEST_FACTOR
    first = blocks[0]
    if not norms.is_host(first):
        torch._foreach_mul_(blocks, factor)
    elif first.element_size() < 4:  # CPU kernels would round the factor to half precision.
        for block in blocks:
            for chunk in block.view(-1).split(norms.CHUNK):
                chunk.copy_(chunk.float().mul_(factor))
    else:  # A Python number would be wrapped in a new tensor for every block.
        wrapped = torch.tensor(factor, dtype=first.dtype, device=first.device)
        foreach_multiply_(blocks, wrapped)


def representable(limit: float, dtype: torch.dtype) -> float:
    """`limit` as `dtype` holds it, but never rounded to zero or to infinity."""
    info = torch.finfo(dtype)
    within = min(max(limit, info.tiny * info.eps), info.max)
    return complex(torch.tensor(within, dtype=dtype, device="cpu").item()).real


def clamp(blocks: List[Tensor], limit: float) -> None:
    if not norms.is_host(blocks[0]):
        foreach_clamp_(blocks, limit)
        return
    for block in blocks:
        if block.dtype == torch.float16:  # torch 1.12 has no CPU kernel for it.
            for chunk in block.view(-1).split(norms.CHUNK):
                chunk.copy_(chunk.float().clamp_(-limit, limit))
        else:
            block.clamp_(-limit, limit)
