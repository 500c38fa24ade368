"""
All-reduces of a few values. None waits for the device, and none grows with the number of ranks.

Every rank gets the same result, to the bit, as a tensor that a `Transfer` can bring to the host.
"""

import math
from contextlib import nullcontext
from typing import Any, Dict, List, Sequence, Tuple, Union

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from allennlp_clip.gradients.tensors.transfer import send

Row = Union[Tensor, np.ndarray, Sequence[float]]
Groups = Tuple[Any, ...]
"""A set of ranks, as one process group for each dimension of its mesh. `None` is the world."""


class Exchange:
    """Sums or compares short rows of numbers over a set of ranks."""

    def __init__(self, groups: Groups, gradients: torch.device) -> None:
        self._devices = {group: buffer_device(group, gradients) for group in groups}
        self.device = self._devices[groups[0]]
        self.ranks = size_of(groups)

    def row(self, values: Row) -> Tensor:
        """Returns `values` in float64, on a device where the backend can reduce them."""
        if not isinstance(values, Tensor):
            values = torch.from_numpy(np.asarray(values, np.float64))
        return send(values.reshape(-1), self.device).double()

    def add_up(self, *rows: Row) -> Tensor:
        """Joins the rows, and returns their sum over the ranks."""
        return self._all_reduce(rows, dist.ReduceOp.SUM)

    def highest(self, *rows: Row) -> Tensor:
        """Joins the rows, and returns their maximum over the ranks. They must hold no NaN."""
        return self._all_reduce(rows, dist.ReduceOp.MAX)

    def _all_reduce(self, rows: Sequence[Row], operation: Any) -> Tensor:
        buffer = torch.cat([self.row(values) for values in rows])
        for group, device in self._devices.items():
            if dist.get_world_size(group) > 1:
                buffer = send(buffer, device)
                dist.all_reduce(buffer, operation, group=group)
        return buffer


def size_of(groups: Groups) -> int:
    """Returns the number of ranks."""
    return math.prod(map(dist.get_world_size, groups))


def from_each(groups: Groups, value: Any, device: torch.device) -> List[Any]:
    """Returns every rank's `value`, in the same order on all of them. This waits for the device."""
    values = [value]
    # NCCL would use the current device, which is the same on all ranks without `set_device`.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        for group in groups:
            gathered: List[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(gathered, values, group)
            values = [one for several in gathered for one in several]
    return values


def buffer_device(group: Any, gradients: torch.device) -> torch.device:
    """Returns the gradients' device, unless the group's backend cannot reduce a buffer there."""
    backends = _backends(group)
    if backends.get(gradients.type) == "gloo" and "cpu" in backends:
        return torch.device("cpu")  # gloo would copy it there anyway.
    if gradients.type not in backends and "cuda" in backends:  # As under CPU offload with NCCL.
        return torch.device("cuda", torch.cuda.current_device())
    return gradients


def host_or(device: torch.device, group: Any) -> torch.device:
    """Returns the CPU if the group has a backend for it, and otherwise `device`."""
    return torch.device("cpu") if "cpu" in _backends(group) else device


def _backends(group: Any) -> Dict[str, str]:
    """Returns the group's backend for each type of device."""
    if hasattr(dist, "get_backend_config"):
        return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    backend = str(dist.get_backend(group))  # An older torch has one backend for all.
    return {"cuda": backend} if backend == "nccl" else {"cpu": backend, "cuda": backend}
