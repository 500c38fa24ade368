"""Notices steps without any gradient, on which a clipper would silently do nothing."""

import logging
from typing import Any, Optional, Sequence

from torch import Tensor

from allennlp_clip.gradients.optim.parameters import Parameters
from allennlp_clip.gradients.ranks.sharding import refuse_deepspeed
from allennlp_clip.gradients.tensors.versions import GradientVersions
from allennlp_clip.warn_once import WarnOnce

logger = logging.getLogger(__name__)

_PATIENCE = 3


class AbsenceWatch:
    """Warns after several steps without a gradient, and finds gradients that a skip has lost."""

    def __init__(self) -> None:
        self._empty_steps = 0
        self._warn_once = WarnOnce(logger)
        self._dropped: Optional[GradientVersions] = None
        """The gradients that a skip dropped, until there are new ones."""

    def __reduce__(self) -> Any:
        return AbsenceWatch, ()

    def before_skip(self, parameters: Sequence[Tensor]) -> None:
        """Notes which gradient tensors a skip is about to drop."""
        self._dropped = GradientVersions(parameters)

    def put_back_refilled(self, parameters: Sequence[Tensor]) -> None:
        """
        Makes the dropped tensors the gradients again, if they have been refilled.

        A loop may keep its gradient tensors and write into them, and never set `.grad` again.
        """
        if self._dropped is not None and all(p.grad is None for p in parameters):
            self._dropped.put_back_if_refilled()

    def note(self, found: Parameters, has_gradients: bool, has_optimizer: bool) -> None:
        """Counts a step without gradients, and raises if a skip has lost them for good."""
        if has_gradients:
            self._empty_steps, self._dropped = 0, None
            return
        refuse_deepspeed(found.tensors)
        if any(p.grad is not None for p in found.unowned):
            return  # The batch was for another optimizer's part of the model.
        self._empty_steps += 1
        # One of several optimizers may well be idle, unless the loop has kept its old gradients.
        dropped = self._dropped
        is_stuck = dropped and (dropped.are_kept() if has_optimizer else dropped.had_gradients())
        if is_stuck and self._empty_steps > 1:
            raise RuntimeError(
                "No parameter has had a gradient since the gradient clipper skipped a step, which "
                "sets each .grad to None. If your loop refills the same .grad tensors, as a CUDA "
                "graph does, keep a list of them, and assign them to .grad again on every step."
            )

    def warn_of_empty_steps(self) -> None:
        """Warns if such steps keep coming. A pipeline has the check `no_gradient` for that."""
        if self._empty_steps == _PATIENCE:
            self._warn_once(
                "empty",
                "No parameter has had a gradient for %d steps, so nothing is being clipped. Call "
                "the clipper after backward() and before zero_grad(). Under DeepSpeed's ZeRO, use "
                "allennlp_clip.frameworks.deepspeed.attach. If the optimizer steps during the "
                "backward pass, use allennlp_clip.BackwardClipping. Under a CUDA graph, assign "
                ".grad again after a skipped step.",
                _PATIENCE,
            )
