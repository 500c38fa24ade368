"""
Steps that get past the clipper, whatever wrapper or loop lets them through.

It hooks one parameter, to count backward passes. Only when more go by than any step has had
does it read a few weights, so an ordinary step costs it no read.
"""

import weakref
from typing import Any, Callable, List, Optional, Sequence

import torch
from torch import Tensor

from allennlp_clip.callbacks.backward_hooks import BackwardHooks, spread_over
from allennlp_clip.callbacks.checks.base import Mistake
from allennlp_clip.gradients.losses import MAX_BATCHES
from allennlp_clip.gradients.tensors.compat import is_capturing_a_graph, local_part

_MAX_CHANGES = 1  # Sharpness-aware methods move the weights once in the middle of a step.

_all: "weakref.WeakSet[StepsUnseen]" = weakref.WeakSet()


class StepsUnseen:
    """
    Proves that the weights keep changing while the clipper sees no step.

    There is then no step for a `Check` to look at, so this one calls `fail` by itself.
    """

    code = "steps_unseen"

    def __init__(self, parameters: Sequence[Tensor], fail: Callable[[str, Mistake], Any]) -> None:
        self._fail = fail
        self._watched = spread_over(parameters)
        self._hooks = BackwardHooks(self._watched[:1], self._note_backward)
        self._passes = self._losses = self._usual_passes = 0
        self._steps = self._changes = self._steps_of_others = 0
        self._sums: Optional[List[float]] = None
        _all.add(self)

    def note_loss(self) -> None:
        """Counts a backward pass, in case its gradients never reach the parameter with the hook."""
        self._losses += 1
        if not self._passes and self._losses > self._usual_passes and self._watched:
            self._check(self._losses)

    def note_step(self) -> None:
        """Takes in a step that the clipper has seen."""
        self._usual_passes = max(self._usual_passes, self._passes, self._losses, 1)
        self._passes = self._losses = self._changes = 0
        self._steps += 1
        self._sums = None

    def close(self) -> None:
        """Takes the hook off."""
        self._hooks.remove()
        _all.discard(self)

    def _note_backward(self) -> None:
        self._passes += 1
        if self._passes > self._usual_passes:
            self._check(self._passes)

    def _check(self, passes: int) -> None:
        """Fails if the watched weights have changed between backward passes more than once."""
        if is_capturing_a_graph():
            return
        try:
            weights = (local_part(parameter).detach() for parameter in self._watched)
            sums = [float(weight.abs().sum(dtype=torch.float32)) for weight in weights]
        except (RuntimeError, TypeError):  # They are offloaded, or of a kind that has no sum.
            sums = []
        moved = sum(now != then and now == now for now, then in zip(sums, self._sums or sums))
        self._changes += moved >= min(2, len(sums)) > 0  # One may renormalise itself as it runs.
        self._sums = sums
        if self._changes <= _MAX_CHANGES and passes <= MAX_BATCHES:
            return
        if self._another_has_stepped():
            self._passes = self._losses = self._changes = 0
            return
        seen = (
            "The weights keep changing" if self._changes else f"{passes} backward passes have run"
        )
        self._usual_passes = 2**62  # Once is enough, and each look waits for the device.
        mistake = Mistake(
            f"{seen}, but the gradient clipper has seen no step, so nothing is being clipped.",
            "Attach to the optimizer whose step() is called, and pass its scaler if it has one. "
            "That may be one inside a wrapper, a new one, or Lightning's with "
            "use_pl_optimizer=False.",
        )
        self._fail(self.code, mistake)

    def _another_has_stepped(self) -> bool:
        """Returns whether another pipeline has stepped these weights, as two may in turns."""
        own = set(map(id, self._watched))
        others = (other for other in _all if other is not self)
        steps = sum(other._steps for other in others if not own.isdisjoint(map(id, other._watched)))
        earlier, self._steps_of_others = self._steps_of_others, steps
        return steps > earlier
