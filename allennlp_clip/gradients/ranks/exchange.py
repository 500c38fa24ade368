"""
All-reduces of a few values. None waits for the device, and none grows with the number of ranks.

Every rank gets the same result, to the bit, as a tensor that a `Transfer` can bring to the host.
"""

from typing import Any, Sequence, Union

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from allennlp_clip.gradients.tensors.transfer import send

Row = Union[Tensor, np.ndarray, Sequence[float]]


class Exchange:
    """Sums or compares short rows of numbers over a process group."""

    def __init__(self, group: Any, gradients: torch.device) -> None:
        self._group = group
        self.device = buffer_device(group, gradients)
        self.ranks = dist.get_world_size(group)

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
        if self.ranks > 1:
            dist.all_reduce(buffer, operation, group=self._group)
        return buffer


def buffer_device(group: Any, gradients: torch.device) -> torch.device:
    """Returns the gradients' device, unless the group's backend cannot reduce a buffer there."""
    backend = str(dist.get_backend(group))
    if backend == "gloo":
        return torch.device("cpu")
    if backend == "nccl" and gradients.type == "cpu":
        return torch.device("cuda", torch.cuda.current_device())
    return gradients
