"""A step's loss, from those of its batches on each rank."""

import math
from typing import Any, List, NamedTuple, Optional, Sequence

import numpy as np
from torch import Tensor


class BatchLosses(List[Any]):
    """The losses of one step's batches, which add up to the step's own."""


class Loss(NamedTuple):
    total: Optional[float] = None
    """Over all batches, as the mean over the ranks."""
    finite: Optional[float] = None
    """The same over the batches whose loss is finite, or `None` if there are none."""
    nonfinite_batches: int = 0


def as_scalars(loss: Any) -> List[Any]:
    given = loss if isinstance(loss, BatchLosses) else [] if loss is None else [loss]
    return list(map(_as_scalar, given))


def row(losses: Sequence[float]) -> List[float]:
    """What one rank tells the others."""
    finite = list(filter(math.isfinite, losses))
    return [len(losses), sum(losses), len(finite), sum(finite)]


def from_rows(rows: Sequence[Sequence[float]]) -> Loss:
    totals = [total for count, total, _, _ in rows if count]
    finite = [total for _, _, count, total in rows if count]
    return Loss(
        sum(totals) / len(totals) if totals else None,
        sum(finite) / len(finite) if finite else None,
        int(sum(each[0] - each[2] for each in rows)),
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
