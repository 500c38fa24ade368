"""
Steps that get past the clipper, whatever wrapper or loop lets them through.

It hooks a few parameters, to count backward passes. Only when more go by than any step has had
does it read their weights, so an ordinary step costs it no read.
"""

import weakref
from collections import Counter
from typing import Any, Callable, List, Optional, Sequence

import torch
from torch import Tensor

from allennlp_clip.callbacks.backward_hooks import BackwardHooks
from allennlp_clip.callbacks.checks.base import Mistake
from allennlp_clip.gradients.losses import MAX_BATCHES
from allennlp_clip.gradients.tensors.compat import is_capturing_a_graph, local_part

_MAX_CHANGES = 1  # Sharpness-aware methods move the weights once in the middle of a step.
_OBSERVED = -1  # Stands for a parameter, in the count of the losses that were observed.

_all: "weakref.WeakSet[StepsUnseen]" = weakref.WeakSet()


class StepsUnseen:
    """
    Proves that the weights keep changing while the clipper sees no step.

    There is then no step for a `Check` to look at, so this one calls `fail` by itself.
    """

    code = "steps_unseen"

    def __init__(self, parameters: Sequence[Tensor], fail: Callable[[str, Mistake], Any]) -> None:
        self._fail, self._hooks = fail, BackwardHooks(parameters, self._note_backward)
        self._passes: Counter = Counter()
        self._steps = self._usual_passes = self._changes = self._steps_of_others = 0
        self._sums: Optional[List[float]] = None
        _all.add(self)

    def note_loss(self) -> None:
        """Counts a backward pass, for engines whose gradients never reach the parameters' hooks."""
        self._passes[_OBSERVED] += 1
        if len(self._passes) == 1 and self._hooks.parameters:
            self._check(self._passes[_OBSERVED])

    def note_step(self) -> None:
        """Takes in a step that the clipper has seen."""
        self._usual_passes = max(self._usual_passes, *self._passes.values(), 1)
        self._passes.clear()
        self._steps += 1
        self._sums, self._changes = None, 0

    def close(self) -> None:
        """Takes the hooks off."""
        self._hooks.remove()
        _all.discard(self)

    def _note_backward(self, index: int) -> None:
        passes = self._passes[index] = self._passes.get(index, 0) + 1
        if passes <= self._usual_passes:
            return
        if passes == max(count for key, count in self._passes.items() if key != _OBSERVED):
            self._check(passes)

    def _check(self, passes: int) -> None:
        if passes <= self._usual_passes or is_capturing_a_graph():
            return
        try:
            weights = (local_part(parameter).detach() for parameter in self._hooks.parameters)
            sums = [float(weight.abs().sum(dtype=torch.float32)) for weight in weights]
        except (RuntimeError, TypeError):  # They are offloaded, or of a kind that has no sum.
            sums = []
        moved = sum(now != then and now == now for now, then in zip(sums, self._sums or sums))
        self._changes += moved >= min(2, len(sums)) > 0  # One may renormalise itself as it runs.
        self._sums = sums
        if self._changes <= _MAX_CHANGES and passes <= MAX_BATCHES:
            return
        if self._another_has_stepped():
            self._passes.clear()
            self._changes = 0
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
        own = set(map(id, self._hooks.parameters))
        others = (other for other in _all if other is not self)
        steps = sum(
            other._steps for other in others if not own.isdisjoint(map(id, other._hooks.parameters))
        )
        earlier, self._steps_of_others = self._steps_of_others, steps
        return steps > earlier
