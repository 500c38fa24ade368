"""Turns one rank's readings into values that are the same on every rank."""

from typing import Any, List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from allennlp_clip.gradients import losses
from allennlp_clip.gradients.ranks.exchange import Exchange
from allennlp_clip.gradients.ranks.sharding import Sharding
from allennlp_clip.gradients.ranks.whole_norms import whole_norms
from allennlp_clip.gradients.tensors.norms import Reading
from allennlp_clip.gradients.tensors.transfer import Transfer
from allennlp_clip.gradients.tensors.views import Views


class StepValues(NamedTuple):
    """What a read fetches beside the norms. Any of it may still be on a device."""

    losses: Sequence[Any] = ()
    overflows: Sequence[Tensor] = ()
    scale: Optional[Tensor] = None
    """The scaler's, where it is still in the gradients."""
    was_clamped: bool = False
    """Whether a clamp has just changed a gradient on this rank."""


class GlobalNorms(NamedTuple):
    """The norms and the loss of a step, which are the same on every rank."""

    norms: List[List[float]]
    present: Sequence[int]
    """The positions where any rank has a gradient."""
    overflow: bool
    was_clamped: bool
    loss: losses.Loss
    own_norms: Optional[Sequence[float]] = None
    """This rank's own norms, of the first norm type. Only these differ from rank to rank."""


def agree(
    source: Views,
    sharding: Sharding,
    readings: Sequence[Reading],
    factors: Sequence[float],
    step_values: StepValues,
    transfer: Transfer,
) -> GlobalNorms:
    """
    Combines all ranks' readings in one all-reduce.

    The norms have `factors` in, and the scale out. Only the result is read, by `transfer`.
    """
    exchange = Exchange(sharding.groups, source.device)
    weights = exchange.row(factors)
    if step_values.scale is not None:
        weights = weights / exchange.row(step_values.scale)
    own = [(reading.norm_type, _own_norms(reading, exchange) * weights) for reading in readings]
    is_held = [view is not None for view in source.tensors]
    for i in sharding.elsewhere:
        is_held[i] = False
    overflows = torch.cat([exchange.row([0.0]), *map(exchange.row, step_values.overflows)]).sum()
    beside = overflows, [step_values.was_clamped], losses.tally(step_values.losses, exchange)
    own_norms: Any = transfer.fetch(own[0][1]) if own else None
    whole = whole_norms(exchange, sharding, own, is_held, transfer, beside)
    overflow, was_clamped = map(bool, whole.beside[:2])
    loss = losses.from_tally(whole.beside[2:])
    return GlobalNorms(whole.norms, whole.present, overflow, was_clamped, loss, own_norms)


def _own_norms(reading: Reading, exchange: Exchange) -> Tensor:
    row = exchange.row(reading.norms)
    for positions, found in [] if reading.needs_transfer else reading.on_device:
        row = row.index_copy(0, exchange.row(positions).long(), exchange.row(found))
    return row
