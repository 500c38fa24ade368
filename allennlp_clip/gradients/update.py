"""Measures what an optimizer's step did to the weights. It assumes nothing of the optimizer."""

import logging
import math
from functools import partial, wraps
from typing import Any, Callable, List, NamedTuple, Optional, Sequence

import numpy as np
from torch import Tensor

from allennlp_clip.gradients.optim.rate_factor import RateFactor
from allennlp_clip.gradients.ranks import exchange
from allennlp_clip.gradients.ranks.sharding import Sharding
from allennlp_clip.gradients.tensors import views
from allennlp_clip.gradients.tensors.samples import Samples, sketch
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

    @_never_fatal
    def end(self) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        if not (self._samples or before.sharding):  # As on XLA.
            self.works = False
            return
        if not self._samples.are_for(before.parameters):  # The optimizer has assigned new memory.
            self._samples = Samples(before.parameters)
        receive = partial(self._receive, self._samples, before, self.rate.in_force)
        if not self._samples:
            receive(None)  # This rank has no shard, but the others wait for it.
            return
        compared = self._samples.compare(before.samples)
        self._waiting.add(compared, receive)
        if before.sharding is not None and not views.is_host(compared):
            self.read_now()  # A checkpoint could not hold figures that only this rank has.

    def let_go(self) -> None:
        self.read_now()
        self.cancel()
        self._samples = Samples([])

    def _receive(
        self, samples: Samples, before: _Before, rate: Optional[float], found: Optional[np.ndarray]
    ) -> None:
        sizes = samples.sizes
        moves, norms = np.zeros((2, len(sizes))) if found is None else samples.norms(found)
        direction = sketch(found)
        if before.sharding is not None:
            group, device = before.sharding.group, before.parameters[0].device
            *tables, directions = exchange.gather(group, device, moves, norms, sizes, direction)
            direction = directions.sum(1)
            moves, norms, sizes = (
                np.array(exchange.whole_norms(table, before.sharding, norm_type))
                for table, norm_type in zip(tables, (2.0, 2.0, 1.0))
            )
        drop = None if before.gradient_norms is None else float(moves @ before.gradient_norms)
        if len(before.present) < len(sizes) or not sizes.all():
            kept = [i for i in before.present if sizes[i]]
            moves, norms, sizes = moves[kept], norms[kept], sizes[kept]
        if len(sizes):
            with np.errstate(all="ignore"):
                scales = 1 / np.maximum(norms * norms / sizes, _LEAST_SIZE**2)
                ratio = math.sqrt((moves * moves) @ scales / sizes.sum())
                size = float(np.sqrt(sizes.sum() / (sizes @ scales)))
            self.last = Update(before.step, ratio, size, drop, rate, self._alignment(direction))

    def _alignment(self, direction: np.ndarray) -> Optional[float]:
        length = math.hypot(*direction.tolist())
        if not 0 < length < math.inf:
            return None
        earlier, self.direction = self.direction, direction / length
        return None if earlier is None else float(earlier @ self.direction)
