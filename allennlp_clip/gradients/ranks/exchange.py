"""Gives every rank the same figures, in one all-reduce."""

import math
from typing import Any, List

import numpy as np
import torch
import torch.distributed as dist

from allennlp_clip.gradients.ranks.sharding import Sharding
from allennlp_clip.gradients.tensors.host import Segments


def gather(group: Any, device: torch.device, *rows: Any) -> List[np.ndarray]:
    """
    For each of this rank's `rows`, a table with one column for each rank.

    Each rank fills its own column in a table of zeros, so one sum gathers it unrounded. That
    serves sums and maxima at once, and no power of a norm has to fit in a float.
    """
    ends = np.cumsum([len(row) for row in rows])
    table = np.zeros((ends[-1], dist.get_world_size(group)))
    table[:, dist.get_rank(group)] = np.concatenate(rows)
    return np.split(_all_reduce(table, dist.ReduceOp.SUM, group, device), ends[:-1])


def highest(group: Any, device: torch.device, values: np.ndarray) -> np.ndarray:
    return _all_reduce(values, dist.ReduceOp.MAX, group, device)


def whole_norms(table: np.ndarray, sharding: Sharding, norm_type: float) -> List[float]:
    """Each parameter's norm, from the norms of what each rank holds of it."""
    count, ranks = table.shape
    pieces = np.array(sharding.pieces)
    whole = Segments([ranks] * count).norms(table.reshape(-1), norm_type)
    if not math.isinf(norm_type):  # Each piece was counted once for every rank that holds it.
        whole = whole * (pieces / ranks) ** (1 / norm_type)
    return np.where(pieces == 1, table.max(axis=1), whole).tolist()


def buffer_device(group: Any, gradients: torch.device) -> torch.device:
    """Beside the gradients, unless the group's one backend cannot reduce a buffer there."""
    backend = str(dist.get_backend(group))
    if backend == "gloo":
        return torch.device("cpu")
    if backend == "nccl" and gradients.type == "cpu":
        return torch.device("cuda", torch.cuda.current_device())
    return gradients


def _all_reduce(values: np.ndarray, operation: Any, group: Any, device: torch.device) -> np.ndarray:
    buffer = torch.from_numpy(values).to(buffer_device(group, device))
    dist.all_reduce(buffer, operation, group=group)
    return buffer.cpu().numpy()
