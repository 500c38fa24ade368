"""Turns each rank's local norms into the same global norms on every rank."""

import math
from typing import Dict, List, Sequence, Tuple

import numpy as np
import torch
import torch.distributed as dist

from allennlp_clip.gradients.host import Segments
from allennlp_clip.gradients.sharding import Sharding


def exchange(
    sharding: Sharding, norms: Dict[float, List[float]], present: Sequence[int], overflow: bool
) -> Tuple[Dict[float, List[float]], List[int], bool]:
    """
    Returns the global norms, the positions with a gradient on any rank, and any rank's overflow.

    Each rank fills its own slot of a table of zeros, so one all-reduce gathers it unrounded. That
    serves sums and maxima at once, and no power of a norm has to fit in a float.
    """
    ranks, count = dist.get_world_size(sharding.group), len(sharding.shards)
    table = np.zeros((len(norms) + 1, count + 1, ranks))
    mine = table[:, :, dist.get_rank(sharding.group)]
    mine[:-1, :-1] = list(norms.values())
    mine[-1, list(present)] = 1
    mine[-1, -1] = overflow

    buffer = torch.from_numpy(table)
    if "gloo" not in str(dist.get_backend(sharding.group)) and torch.cuda.is_available():
        buffer = buffer.cuda()
    dist.all_reduce(buffer, group=sharding.group)
    table = buffer.cpu().numpy()

    shards = np.array(sharding.shards)
    merged = {}
    for order, local in zip(norms, table[:-1, :-1]):
        whole = Segments([ranks] * count).norms(local.reshape(-1), order)
        if not math.isinf(order):  # Each piece was counted once for every rank that holds it.
            whole = whole * (shards / ranks) ** (1 / order)
        merged[order] = np.where(shards == 1, local.max(axis=1), whole).tolist()
    flags = table[-1].any(axis=1)
    return merged, np.flatnonzero(flags[:-1]).tolist(), bool(flags[-1])
