"""Keeps gradient accumulation right under a scaler, and across processes."""

import logging
from typing import Any, Dict, Iterator

import torch
import torch.distributed as dist

from allennlp.training.callbacks import TrainerCallback
from allennlp.training.callbacks.backward import MixedPrecisionBackwardCallback

logger = logging.getLogger(__name__)


class ScaledBackward(TrainerCallback):
    """
    Makes accumulated gradients a mean, and not a sum, under a scaler.

    Under a scaler, AllenNLP backpropagates each batch's whole loss, so N batches give N times the
    gradient. This divides by N. Only a short group needs a correction afterwards.
    """

    _batches = 0
    _divisor = 1

    def on_backward(
        self, trainer: Any, batch_outputs: Dict[str, torch.Tensor], backward_called: bool, **_: Any
    ) -> bool:
        """Backpropagates the scaled loss, unless another callback has. Returns whether it did."""
        if trainer._scaler is None:
            return False
        if not backward_called:
            self._divisor = trainer._num_gradient_accumulation_steps
            trainer._scaler.scale(batch_outputs["loss"] / self._divisor).backward()
            self._batches += 1
            return True
        stock = MixedPrecisionBackwardCallback.on_backward
        if any(type(callback).on_backward is stock for callback in trainer._callbacks):
            self._divisor = 1
            self._batches += 1
        return False  # Any other backward pass is the user's own, and keeps its own scale.

    def take_correction(self) -> float:
        """
        Returns the factor that makes the gradients the mean over the group that has just ended.
        """
        batches, self._batches = self._batches, 0
        return self._divisor / batches if batches else 1.0


class LockstepLoader:
    """
    Ends every rank's epoch on the same batch. Otherwise a rank with a short last group would wait
    in the clipper's all-reduce, while the others wait to start a further batch.
    """

    def __init__(self, loader: Any, device: torch.device) -> None:
        self._loader = loader
        self._device = device

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            if self._any_rank_is_done(False):
                logger.warning(
                    "Worker %d leaves batches unused, because another worker has no more.",
                    dist.get_rank(),
                )
                return
            yield batch
        self._any_rank_is_done(True)

    def _any_rank_is_done(self, done: bool) -> bool:
        count = torch.tensor(int(done), device=self._device)
        dist.all_reduce(count)
        return bool(count)
