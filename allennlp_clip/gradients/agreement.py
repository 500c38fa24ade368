"""Turns one rank's readings into figures that are the same on every rank."""

from typing import Any, List, NamedTuple, Optional, Sequence

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.gradients import losses
from allennlp_clip.gradients.ranks.exchange import Exchange
from allennlp_clip.gradients.ranks.sharding import Sharding
from allennlp_clip.gradients.ranks.whole_norms import whole_norms
from allennlp_clip.gradients.tensors.norms import Reading
from allennlp_clip.gradients.tensors.transfer import Transfer
from allennlp_clip.gradients.tensors.views import Views

DTYPES: List[Any] = [None, torch.float16, torch.bfloat16, torch.float32, torch.float64]


class Facts(NamedTuple):
    """What a step's first read fetches beside the norms. Any of it may still be on a device."""

    losses: Sequence[Any] = ()
    overflows: Sequence[Tensor] = ()
    scale: Optional[Tensor] = None
    """The scaler's, where it is still in the gradients."""


class Agreed(NamedTuple):
    norms: List[List[float]]
    dtypes: List[Any]
    """`None` where no rank has a gradient."""
    overflow: bool
    loss: losses.Loss


def agree(
    source: Views,
    sharding: Sharding,
    readings: Sequence[Reading],
    factors: Sequence[float],
    facts: Facts,
    transfer: Transfer,
) -> Agreed:
    """The norms have `factors` in, and the scale out. Only the result is read, by `transfer`."""
    exchange = Exchange(sharding.group, source.device)
    weights = exchange.row(factors)
    if facts.scale is not None:
        weights = weights / exchange.row(facts.scale)
    own = [(each.norm_type, _own_norms(each, exchange) * weights) for each in readings]
    codes = np.array([0 if view is None else DTYPES.index(view.dtype) for view in source.tensors])
    codes[list(sharding.elsewhere)] = 0
    overflows = torch.cat([exchange.row([0.0]), *map(exchange.row, facts.overflows)]).sum()
    beside = codes, codes > 0, overflows, losses.tally(facts.losses, exchange)
    found, summed = whole_norms(exchange, sharding, own, (codes > 0).tolist(), transfer, beside)

    code_sums, holders = summed[: 2 * len(codes)].reshape(2, -1)
    agreed = np.ceil(code_sums / np.maximum(holders, 1)).astype(int)
    overflow, tally = summed[2 * len(codes)], summed[-losses.TALLY_SIZE :]
    return Agreed(
        found, [DTYPES[code] for code in agreed], bool(overflow), losses.from_tally(tally)
    )


def _own_norms(reading: Reading, exchange: Exchange) -> Tensor:
    row = exchange.row(reading.norms)
    for positions, found in [] if reading.needs_transfer else reading.on_device:
        row = row.index_copy(0, exchange.row(positions).long(), exchange.row(found))
    return row
