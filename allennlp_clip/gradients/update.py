"""Measures what an optimizer's step did to the weights. It assumes nothing of the optimizer."""

import logging
import math
from functools import partial, wraps
from operator import mul
from typing import Any, Callable, List, NamedTuple, Optional, Sequence

import numpy as np
from torch import Tensor

from allennlp_clip.gradients.optim.rates import RateFactor
from allennlp_clip.gradients.ranks.exchange import Exchange, Row
from allennlp_clip.gradients.ranks.sharding import Sharding
from allennlp_clip.gradients.tensors.samples import SKETCH, DeviceSamples, HostSamples, sample
from allennlp_clip.gradients.tensors.transfer import Transfer
from allennlp_clip.results import Update

logger = logging.getLogger(__name__)

_MIN_SQUARE = 0.05**2
"""A tensor counts as at least 0.05 in size, so that biases and LoRA's zeros have a ratio at all."""

Review = Callable[[Update], float]


class _Before(NamedTuple):
    step: int
    parameters: Sequence[Tensor]
    samples: List[Tensor]
    present: Sequence[int]
    gradient_norms: Optional[List[float]]
    sharding: Optional[Sharding]


def _never_fatal(method: Callable[..., None]) -> Callable[..., None]:
    """Weights of a kind that cannot be sampled must cost a value, and not the run."""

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
    """
    Compares samples of the weights before and after each step, and keeps the result in `last`.

    On a device, a step's values reach the host with the next step's norms.
    """

    def __init__(self, rate: RateFactor) -> None:
        self.rate = rate
        self.works = True
        self.last: Optional[Update] = None
        self.direction: Optional[np.ndarray] = None
        self.reviews: List[Review] = []
        """What rules have asked to be shown of this step's update, so that they can shorten it."""
        self._samples: Any = sample([])
        self._before: Optional[_Before] = None
        self._waiting = Transfer()

    def __reduce__(self) -> tuple:
        self.read_now()
        return UpdateMeter, (self.rate,), {"last": self.last, "direction": self.direction}

    def hand_over(self) -> Transfer:
        """
        Returns a transfer that has any values still on the device, for the caller to add to and
        run.
        """
        waiting = self._waiting
        self._waiting = Transfer()
        return waiting

    def read_now(self) -> None:
        """Brings `last` up to date, which waits for the device."""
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
        """Samples the weights before a step."""
        if parameters is not self._samples.tensors or self._samples.have_moved():
            self._samples = sample(parameters)
        # Replicas find the same values, and only shards have to exchange them.
        shards = sharding if sharding is not None and sharding.is_split else None
        self._before = _Before(
            step, parameters, self._samples.take(), present, gradient_norms, shards
        )
        self.reviews = []

    def cancel(self) -> None:
        """Forgets the samples of a step that is skipped."""
        self._before, self.reviews = None, []
        self._samples.release()

    @_never_fatal
    def end(self) -> None:
        """Compares the weights after the step with the samples."""
        before, self._before = self._before, None
        if before is None:
            return
        if not (self._samples or before.sharding):  # As on XLA.
            self.works = False
            return
        if self._samples.have_moved():  # The optimizer has assigned new memory.
            self._samples = sample(before.parameters)
        samples, rate = self._samples, self.rate.in_force
        if before.sharding is not None:
            self._add_up(before.sharding, before, rate)
        elif isinstance(samples, HostSamples):
            squares, sketch = samples.compare(before.samples)
            self._work_out(before, rate, [samples.sizes, *squares.tolist()], sketch)
        else:
            receive = partial(self._receive_own, samples, before, rate)
            self._waiting.add(samples.compare(before.samples), receive)

    def release(self) -> None:
        """Reads any last result, and forgets the weights."""
        self.read_now()
        self.cancel()
        self._samples = sample([])

    def _add_up(self, sharding: Sharding, before: _Before, rate: Optional[float]) -> None:
        """Sums the squares of the shards' samples over the ranks, and queues the result."""
        samples = self._samples
        exchange = Exchange(sharding.groups, before.parameters[0].device)
        rows: Sequence[Row]
        if isinstance(samples, HostSamples):
            rows = [np.concatenate([samples.sizes, *samples.compare(before.samples)], None)]
        elif samples:
            compared = exchange.row(samples.compare(before.samples))
            rows = [samples.sizes, samples.squares_on_device(compared), compared[-SKETCH:]]
        else:  # This rank has no shard, but the others wait for it.
            rows = [np.zeros(3 * len(samples.sizes) + SKETCH)]
        shares = np.array(sharding.pieces) / exchange.ranks
        receive = partial(self._receive_summed, shares, before, rate)
        self._waiting.add(exchange.add_up(*rows), receive)

    def _receive_own(
        self, samples: DeviceSamples, before: _Before, rate: Optional[float], found: np.ndarray
    ) -> None:
        sums = [samples.sizes, *samples.squares(found).tolist()]
        self._work_out(before, rate, sums, found[-SKETCH:].astype(np.float64))

    def _receive_summed(
        self, shares: np.ndarray, before: _Before, rate: Optional[float], found: np.ndarray
    ) -> None:
        """
        Takes the sums over all ranks.

        `shares` undoes the counting of a piece once for every rank that holds it.
        """
        sums = found[:-SKETCH].reshape(3, -1) * shares
        self._work_out(before, rate, sums.tolist(), found[-SKETCH:].astype(np.float64))

    def _work_out(
        self, before: _Before, rate: Optional[float], sums: List[List[float]], sketch: np.ndarray
    ) -> None:
        """
        Works out the `Update`.

        `sums` has each tensor's size, and the sums of squares of its move and of its weights.
        """
        sizes, moves, weights = sums
        norms = before.gradient_norms
        count = moved = scales = 0.0
        for i in before.present:
            size = sizes[i]
            if size:
                scale = 1 / max(weights[i] / size, _MIN_SQUARE)
                count += size
                moved += moves[i] * scale
                scales += size * scale
        if count:
            drop = None if norms is None else sum(map(mul, map(math.sqrt, moves), norms))
            ratio = math.sqrt(moved / count)
            size = math.sqrt(count / scales if scales else math.inf)
            alignment = self._alignment(sketch) if math.isfinite(moved) else None
            self.last = Update(before.step, ratio, size, drop, rate, alignment)

    def _alignment(self, direction: np.ndarray) -> Optional[float]:
        length = math.sqrt(direction.dot(direction))
        if not 0 < length < math.inf:
            return None
        earlier, self.direction = self.direction, direction / length
        return None if earlier is None else float(earlier.dot(self.direction))
