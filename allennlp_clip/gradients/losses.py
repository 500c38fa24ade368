"""A step's loss, from those of its batches on each rank."""

import math
from typing import Any, List, NamedTuple, Optional, Sequence

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.gradients.ranks.exchange import Exchange, Row

TALLY_SIZE = 5
MAX_BATCHES = 1024  # More than anyone accumulates. It bounds a loop that never steps.


class BatchLosses(List[Any]):
    """The losses of one step's batches, which add up to the step's own."""

    def add(self, loss: Any) -> None:
        """Keeps a copy of a batch's loss, since a CUDA graph refills one tensor for every batch."""
        if len(self) == MAX_BATCHES:
            self[:] = [sum(self)]
        self.append(
            loss.detach().to(torch.float32, copy=True) if isinstance(loss, Tensor) else loss
        )


class Loss(NamedTuple):
    """The loss of one step."""

    total: Optional[float] = None
    """The sum of the batches' losses, as the mean over the ranks."""
    finite: Optional[float] = None
    """The sum over the batches whose loss is finite, or `None` if there are none."""
    nonfinite_batches: int = 0


def as_scalars(loss: Any) -> List[Any]:
    """
    Returns a step's losses as a list of numbers or of one-element tensors, without reading them.
    """
    if isinstance(loss, BatchLosses):
        return list(map(_as_scalar, loss))
    return [] if loss is None else [_as_scalar(loss)]


def of_one_rank(losses: Sequence[float]) -> Loss:
    """Adds up the losses of one rank's batches."""
    finite = list(filter(math.isfinite, losses))
    total = sum(losses) if losses else None
    return Loss(total, sum(finite) if finite else None, len(losses) - len(finite))


def tally(losses: Sequence[Any], exchange: Exchange) -> Row:
    """
    Returns one rank's part of a sum, made without reading any loss. `from_tally` takes the sum.
    """
    if not losses:
        return [0.0] * TALLY_SIZE
    rows = [exchange.row(loss if type(loss) is Tensor else [float(loss)]) for loss in losses]
    values = torch.cat(rows)
    is_finite = values.isfinite()
    finite_total = values.masked_fill(~is_finite, 0).sum()
    terms = values.new_ones(()), values.sum(), is_finite.any(), finite_total, (~is_finite).sum()
    return torch.stack([term.double() for term in terms])


def from_tally(summed: np.ndarray) -> Loss:
    """Returns the step's loss, from the sum of all ranks' `tally`."""
    ranks, total, finite_ranks, finite_total, nonfinite = summed.tolist()
    return Loss(
        total / ranks if ranks else None,
        finite_total / finite_ranks if finite_ranks else None,
        int(nonfinite),
    )


def _as_scalar(loss: Any) -> Any:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        loss = loss.detach()
        return loss.full_tensor() if hasattr(loss, "full_tensor") else loss
    if isinstance(loss, (int, float, np.number)) and not isinstance(loss, bool):
        return loss
    raise TypeError(
        f"The gradient clipper got {loss!r:.60} as loss=, which takes one number: the unscaled "
        "loss whose gradients these are."
    )
