"""What the loop has shown of the step that is under way: its losses and its batches."""

import logging
import random
from collections import deque
from contextlib import contextmanager
from typing import Any, Callable, Deque, Iterable, Iterator, List, Optional

import numpy as np
import torch

from allennlp_clip.gradients.losses import BatchLosses
from allennlp_clip.runlog import examples

logger = logging.getLogger(__name__)

Describe = Callable[[Any], Iterable[str]]

_MOST_BATCHES = 1024  # More than anyone accumulates. It bounds a loop that never steps.


class Observed:
    def __init__(self, describe_batch: Optional[Describe]) -> None:
        self.describe_batch = describe_batch or _strings
        self._losses = BatchLosses()
        self._batches: Deque[Any] = deque(maxlen=_MOST_BATCHES)
        self._describe_has_failed = False

    def add_loss(self, loss: Any) -> None:
        if len(self._losses) == _MOST_BATCHES:
            self._losses = BatchLosses([sum(self._losses)])
        if isinstance(loss, torch.Tensor):  # A CUDA graph refills one tensor for every batch.
            loss = loss.detach().to(torch.float32, copy=True)
        self._losses.append(loss)

    def add_batch(self, batch: Any) -> None:
        self._batches.append(batch)

    def take_losses(self) -> BatchLosses:
        losses, self._losses = self._losses, BatchLosses()
        return losses

    def clear(self) -> None:
        self.take_losses()
        self._batches.clear()

    def texts(self) -> List[str]:
        """Describing a batch is never worth a run, nor a change to its random numbers."""
        if not self._batches:
            return []
        try:
            with _random_state_kept():
                found = [self.describe_batch(batch) for batch in self._batches]
                texts = [
                    text for each in found for text in ([each] if isinstance(each, str) else each)
                ]
                return [examples.shortened(str(text)) for text in texts[: examples.MOST_EXAMPLES]]
        except Exception as error:
            if not self._describe_has_failed:
                logger.warning("Cannot turn a batch into text (%r), so it is not kept.", error)
            self._describe_has_failed = True
            return []


@contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _strings(batch: Any) -> Iterable[str]:
    is_text = isinstance(batch, (list, tuple)) and all(isinstance(each, str) for each in batch)
    return batch if is_text else []
