"""Measures what an optimizer's step did to the weights. It assumes nothing of the optimizer."""

import logging
import math
from functools import partial, wraps
from typing import Any, Callable, List, NamedTuple, Optional, Sequence

import numpy as np
from torch import Tensor

from allennlp_clip.gradients.optim.rate_factor import RateFactor
from allennlp_clip.gradients.ranks.exchange import Exchange, Row
from allennlp_clip.gradients.ranks.sharding import Sharding
from allennlp_clip.gradients.tensors.samples import SKETCH, Samples
from allennlp_clip.gradients.tensors.transfer import Transfer
from allennlp_clip.results import Update

logger = logging.getLogger(__name__)

_LEAST_SIZE = 0.05
"""A tensor counts as at least this large, so that biases and LoRA's zeros have a ratio at all."""

Review = Callable[[Update], float]


class _Before(NamedTuple):
    step: int
    parameters: Sequence[Tensor]
    samples: List[Tensor]
    present: Sequence[int]
    gradient_norms: Optional[List[float]]
    sharding: Optional[Sharding]


def _never_fatal(method: Callable[..., None]) -> Callable[..., None]:
    """Weights of a kind that cannot be sampled must cost a figure, and not the run."""

    @wraps(method)
    def guarded(meter: "UpdateMeter", *args: Any) -> None:
        try:
            if meter.works:
                method(meter, *args)
        except (RuntimeError, TypeError, ValueError) as error:
            meter.works = False
            logger.warning("Cannot measure the update (%r), so nothing will bound it.", error)

    return guarded


class UpdateMeter:
    """On a device, a step's figures reach the host with the next step's norms."""

    def __init__(self, rate: RateFactor) -> None:
        self.rate = rate
        self.works = True
        self.last: Optional[Update] = None
        self.direction: Optional[np.ndarray] = None
        self.reviews: List[Review] = []
        """What rules have asked to be shown of this step's update, so that they can shorten it."""
        self._samples = Samples([])
        self._before: Optional[_Before] = None
        self._waiting = Transfer()

    def __reduce__(self) -> tuple:
        self.read_now()
        return UpdateMeter, (self.rate,), {"last": self.last, "direction": self.direction}

    def hand_over(self) -> Transfer:
        """A transfer that has any figures still on the device, for the caller to add to and run."""
        waiting, self._waiting = self._waiting, Transfer()
        return waiting

    def read_now(self) -> None:
        self.hand_over().run()

    @_never_fatal
    def begin(
        self,
        step: int,
        parameters: Sequence[Tensor],
        present: Sequence[int],
        gradient_norms: Optional[List[float]],
        sharding: Optional[Sharding],
    ) -> None:
        if not self._samples.are_for(parameters):
            self._samples = Samples(parameters)
        # Replicas find the same figures, and only shards have to exchange them.
        shards = sharding if sharding is not None and sharding.engine is not None else None
        self._before = _Before(
            step, parameters, self._samples.take(), present, gradient_norms, shards
        )
        self.reviews = []

    def cancel(self) -> None:
        self._before, self.reviews = None, []
        self._samples.let_go()

    @_never_fatal
    def end(self) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        if not (self._samples or before.sharding):  # As on XLA.
            self.works = False
            return
        if self._samples.have_moved():  # The optimizer has assigned new memory.
            self._samples = Samples(before.parameters)
        samples, rate = self._samples, self.rate.in_force
        if before.sharding is None:
            receive = partial(self._receive_own, samples, before, rate)
            self._waiting.add(samples.compare(before.samples), receive)
            return
        exchange = Exchange(before.sharding.group, before.parameters[0].device)
        rows: List[Row] = [np.zeros(2 * len(samples.sizes) + SKETCH)]
        if samples:  # Otherwise this rank has no shard, but the others wait for it.
            compared = exchange.row(samples.compare(before.samples))
            rows = [samples.squares_on_device(compared), compared[-SKETCH:]]
        shares = np.array(before.sharding.pieces) / exchange.ranks
        receive = partial(self._receive_summed, shares, before, rate)
        self._waiting.add(exchange.add_up(samples.sizes, *rows), receive)

    def let_go(self) -> None:
        self.read_now()
        self.cancel()
        self._samples = Samples([])

    def _receive_own(
        self, samples: Samples, before: _Before, rate: Optional[float], found: np.ndarray
    ) -> None:
        moves, weights = samples.squares(found)
        self._work_out(before, rate, samples.sizes, moves, weights, found[-SKETCH:])

    def _receive_summed(
        self, shares: np.ndarray, before: _Before, rate: Optional[float], found: np.ndarray
    ) -> None:
        """`shares` undoes the counting of a piece once for every rank that holds it."""
        sizes, moves, weights = found[:-SKETCH].reshape(3, -1) * shares
        self._work_out(before, rate, sizes, moves, weights, found[-SKETCH:])

    def _work_out(
        self,
        before: _Before,
        rate: Optional[float],
        sizes: np.ndarray,
        moves: np.ndarray,
        weights: np.ndarray,
        direction: np.ndarray,
    ) -> None:
        """`moves` and `weights` are each tensor's sums of squares."""
        norms = before.gradient_norms
        with np.errstate(all="ignore"):
            drop = None if norms is None else float(np.sqrt(moves) @ norms)
            if len(before.present) < len(sizes) or not sizes.all():
                kept = [i for i in before.present if sizes[i]]
                moves, weights, sizes = moves[kept], weights[kept], sizes[kept]
            if len(sizes):
                scales, count = 1 / np.maximum(weights / sizes, _LEAST_SIZE**2), sizes.sum()
                ratio, size = math.sqrt(moves @ scales / count), np.sqrt(count / (sizes @ scales))
                alignment = self._alignment(direction.astype(np.float64))
                self.last = Update(before.step, ratio, float(size), drop, rate, alignment)

    def _alignment(self, direction: np.ndarray) -> Optional[float]:
        length = math.sqrt(direction @ direction)
        if not 0 < length < math.inf:
            return None
        earlier, self.direction = self.direction, direction / length
        return None if earlier is None else float(earlier @ self.direction)
