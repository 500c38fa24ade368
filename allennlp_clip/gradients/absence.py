"""Notices steps without any gradient, on which a clipper would silently do nothing."""

import logging
import weakref
from typing import Any, Dict, Sequence, Tuple

from torch import Tensor

from allennlp_clip.gradients.sharding import refuse_deepspeed

logger = logging.getLogger(__name__)

_PATIENCE = 3


class AbsenceWatch:
    def __init__(self) -> None:
        self._empty_steps = 0
        self._has_warned = False
        self._dropped: Dict[int, Tuple[weakref.ref, int]] = {}
        """The gradients that a skip dropped, and their versions, until there are new ones."""

    def __reduce__(self) -> Any:
        return AbsenceWatch, ()

    def before_skip(self, parameters: Sequence[Tensor]) -> None:
        with_gradient = ((id(p), p.grad) for p in parameters if p.grad is not None)
        self._dropped = {key: (weakref.ref(each), each._version) for key, each in with_gradient}

    def put_back_refilled(self, parameters: Sequence[Tensor]) -> None:
        """A loop may keep its gradient tensors and write into them, and never set `.grad` again."""
        if not self._dropped or any(p.grad is not None for p in parameters):
            return
        kept = [(p, *self._dropped[id(p)]) for p in parameters if id(p) in self._dropped]
        alive = [(p, gradient(), version) for p, gradient, version in kept]
        if any(each is not None and each._version != version for _, each, version in alive):
            for parameter, gradient, _ in alive:
                parameter.grad = gradient

    def note(self, parameters: Sequence[Tensor], has_gradients: bool) -> None:
        if has_gradients:
            self._empty_steps, self._dropped = 0, {}
            return
        refuse_deepspeed(parameters)
        self._empty_steps += 1
        if self._dropped and self._empty_steps > 1:
            raise RuntimeError(
                "No parameter has had a gradient since the gradient clipper skipped a step, which "
                "sets each .grad to None. If your loop refills the same .grad tensors, as a CUDA "
                "graph does, keep a list of them, and assign them to .grad again on every step."
            )
        if self._empty_steps == _PATIENCE and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "No parameter has had a gradient for %d steps, so nothing is being clipped. Call "
                "the clipper after backward() and before zero_grad(). Under DeepSpeed's ZeRO, use "
                "allennlp_clip.frameworks.deepspeed.attach. If the optimizer steps during the "
                "backward pass, use allennlp_clip.BackwardClipping.",
                _PATIENCE,
            )
