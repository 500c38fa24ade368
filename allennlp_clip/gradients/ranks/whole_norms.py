"""Each parameter's norm, from the norms of what each rank holds of it."""

import math
from typing import List, NamedTuple, Sequence, Tuple

import numpy as np
from torch import Tensor

from allennlp_clip.gradients.ranks.exchange import Exchange, Row
from allennlp_clip.gradients.ranks.sharding import Sharding
from allennlp_clip.gradients.tensors.transfer import Transfer

_DIGITS = 280  # A power between 1e-280 and 1e280 can be summed in float64 over any number of ranks.


class WholeNorms(NamedTuple):
    """Each parameter's norm over all ranks, and the sums of the values that went with them."""

    norms: List[List[float]]
    """For each norm type, the parameters' norms by position."""
    present: List[int]
    """The positions that any rank holds."""
    beside: np.ndarray


def whole_norms(
    exchange: Exchange,
    sharding: Sharding,
    own: Sequence[Tuple[float, Row]],
    is_held: Sequence[bool],
    transfer: Transfer,
    beside: Sequence[Row] = (),
) -> WholeNorms:
    """
    Returns each parameter's norm over all its pieces.

    `own` has this rank's norms for each norm type, which count where `is_held`. The values
    `beside` are summed in the same all-reduce. This runs `transfer`.
    """
    held = exchange.row(is_held)
    rows = [(p, exchange.row(norms).masked_fill(held == 0, 0)) for p, norms in own]
    powers = [row.isnan() if p == math.inf else row**p for p, row in rows]
    doubts = [_is_out_of_range(row, p).any() for p, row in rows]
    summed = transfer.fetch(exchange.add_up(held, *powers, *doubts, *beside))
    peaks = [
        transfer.fetch(exchange.highest(row.nan_to_num(0, math.inf))) if p == math.inf else None
        for p, row in rows
    ]
    transfer.run()

    count = len(is_held)
    pieces = np.array(sharding.pieces)
    holders, *sums, rest = np.split(summed, [count * (k + 1) for k in range(len(rows) + 1)])
    copies = np.where(pieces == 1, np.maximum(holders, 1), exchange.ranks / pieces)
    found = []
    for (p, row), total, peak, is_in_doubt in zip(rows, sums, peaks, rest):
        if peak is not None:
            found.append(np.where(total > 0, math.nan, peak))
        elif is_in_doubt:
            found.append(_relative_to_the_largest(exchange, row, p, copies))
        else:
            found.append((total / copies) ** (1 / p))
    present = np.flatnonzero(holders).tolist()
    return WholeNorms([array.tolist() for array in found], present, rest[len(rows) :])


def _is_out_of_range(norms: Tensor, norm_type: float) -> Tensor:
    """Returns where a norm's power would overflow or underflow."""
    digits = norms.log10().abs()
    return (digits < math.inf) & (digits * (0 if norm_type == math.inf else norm_type) > _DIGITS)


def _relative_to_the_largest(
    exchange: Exchange, norms: Tensor, norm_type: float, copies: np.ndarray
) -> np.ndarray:
    largest = exchange.highest(norms.nan_to_num(0, 0))
    unit = largest.masked_fill(largest == 0, 1)
    total = exchange.add_up((norms / unit) ** norm_type).cpu().numpy()
    with np.errstate(over="ignore"):
        return unit.cpu().numpy() * (total / copies) ** (1 / norm_type)
