"""
Notices steps that get past the clipper, whatever wrapper or loop lets them through.

It hooks a few parameters, to count backward passes. Only when more go by than any step has had
does it read their weights, so an ordinary step costs it nothing.
"""

import logging
import math
import weakref
from collections import Counter, deque
from functools import partial
from typing import TYPE_CHECKING, Any, Deque, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from allennlp_clip.callbacks.base import Callback
from allennlp_clip.gradients.optim import amp, optimizers
from allennlp_clip.gradients.ranks.sharding import is_distributed
from allennlp_clip.gradients.tensors.compat import is_capturing_a_graph, local_part, outside_compile
from allennlp_clip.patching import Patches
from allennlp_clip.results import StepRecord
from allennlp_clip.warn_once import WarnOnce

if TYPE_CHECKING:
    from allennlp_clip.pipeline import Pipeline

logger = logging.getLogger(__name__)

_WATCHED = 4
_MAX_CHANGES = 1  # Sharpness-aware methods move the weights once in the middle of a step.
_MAX_PASSES = 1024  # More than anyone accumulates.
_SAME_NORMS = 3

_watchdogs: "weakref.WeakSet[Watchdog]" = weakref.WeakSet()


class Watchdog(Callback):
    """Warns if the weights change while no step is clipped, or if something else clips first."""

    def __init__(self) -> None:
        self._patches, self._warn_once = Patches(), WarnOnce(logger)
        self._forget()

    def _forget(self) -> None:
        self._watched: List[Tensor] = []
        self._chain: Sequence[Any] = ()
        """The optimizer, with those that it wraps."""
        self.scaler: Any = None
        self._passes: Counter = Counter()
        self._steps = self._usual_passes = self._changes = self._steps_of_others = 0
        self._sums: Optional[List[float]] = None
        self._version: Optional[Tuple[int, int]] = None
        self._round_norms: Deque[float] = deque(maxlen=_SAME_NORMS)
        self._was_unscaled_early = self._was_written = False

    def __reduce__(self) -> Any:
        return Watchdog, ()

    def on_start(self, pipeline: "Pipeline") -> None:
        trained = pipeline.require_training()
        self.watch(optimizers.owned(trained.optimizers.given))
        self._chain, self.scaler = next(iter(trained.optimizers.chains), []), trained.scaler

    def before_clipping(self, record: StepRecord) -> None:
        self._was_written = self.note_step()

    def before_optimizer_step(self, record: StepRecord) -> None:
        # AllenNLP's own grad_norm may act first.
        if self._was_written and "norm_before_grad_norm" not in record.log:
            self._note_written_norm(record.result.norm)

    def on_finish(self, error: Optional[BaseException]) -> None:
        self._patches.remove()
        _watchdogs.discard(self)
        amp.forget(self.scaler)
        self._forget()

    def watch(self, parameters: Sequence[Tensor]) -> None:
        """Hooks a few of the parameters, evenly spaced, to count their backward passes."""
        trained = [p for p in parameters if p.requires_grad and not torch.nn.parameter.is_lazy(p)]
        self._watched = trained[:: -max(1, math.ceil(len(trained) / _WATCHED))]
        for i, parameter in enumerate(self._watched):
            after = getattr(parameter, "register_post_accumulate_grad_hook", None)  # torch 2.1
            hook = partial(_on_backward, weakref.ref(self), i, after is not None)
            if parameter.is_leaf:
                self._patches.on_removal((after or parameter.register_hook)(hook).remove)
        _watchdogs.add(self)

    def note_batch(self) -> None:
        """Counts a backward pass, for engines whose gradients never reach the parameters' hooks."""
        self._passes["observed"] += 1
        if len(self._passes) == 1 and self._watched:
            self._check(self._passes["observed"])

    def note_backward(self, index: int, has_gradient: bool) -> None:
        """Counts a backward pass through one watched parameter."""
        passes = self._passes[index] = self._passes.get(index, 0) + 1
        gradient = self._watched[index].grad if has_gradient else None
        self._version = None if gradient is None else (index, gradient._version)
        if self.scaler is not None:
            self._was_unscaled_early |= amp.is_unscaled(self.scaler, self._chain)
        others = (n for key, n in self._passes.items() if key != "observed")
        if passes > self._usual_passes and passes == max(others):
            self._check(passes)

    def note_step(self) -> bool:
        """Returns whether the caller has written to the gradients since the backward pass."""
        self._usual_passes = max(self._usual_passes, *self._passes.values(), 1)
        self._passes.clear()
        self._steps += 1
        self._sums, self._changes, scaler = None, 0, self.scaler
        was_unscaled_early, self._was_unscaled_early = self._was_unscaled_early, False
        if was_unscaled_early and amp.is_unscaled(scaler, self._chain):
            raise RuntimeError(
                "A backward pass ran after scaler.unscale_(), so the gradients are part scaled "
                "and part not. Call unscale_ only after the step's last backward pass, or leave "
                "it to the gradient clipper."
            )
        if self._version is None or amp.is_enabled(scaler) or is_distributed():
            return False  # A scaler and DDP write to them too.
        (index, version), self._version = self._version, None
        gradient = self._watched[index].grad
        return gradient is not None and gradient._version != version

    def _note_written_norm(self, norm: float) -> None:
        """
        Warns if the norm keeps landing on one round number, as it does if it is clipped first.
        """
        rounded = float(f"{norm:.2g}")
        if not 0 < norm < math.inf or abs(norm / rounded - 1) > 1e-5:
            return
        self._round_norms.append(rounded)
        if self._round_norms.count(rounded) == min(_SAME_NORMS, self._steps):
            self._warn_once(
                "norms",
                "The gradients seem to be clipped to a norm of %g before the gradient clipper sees "
                "them, which hides their spikes from it. Remove clip_grad_norm_, or set your "
                "trainer's max_grad_norm to 0, or use its adapter in allennlp_clip.frameworks.",
                rounded,
            )

    def _check(self, passes: int) -> None:
        if (
            "unclipped" in self._warn_once.topics
            or passes <= self._usual_passes
            or is_capturing_a_graph()
        ):
            return
        try:
            weights = (local_part(parameter).detach() for parameter in self._watched)
            sums = [float(weight.abs().sum(dtype=torch.float32)) for weight in weights]
        except (RuntimeError, TypeError):  # They are offloaded, or of a kind that has no sum.
            sums = []
        moved = sum(now != then and now == now for now, then in zip(sums, self._sums or sums))
        self._changes += moved >= min(2, len(sums)) > 0  # One may renormalise itself as it runs.
        self._sums = sums
        if self._changes <= _MAX_CHANGES and passes <= _MAX_PASSES:
            return
        if self._another_has_stepped():
            self._passes.clear()
            self._changes = 0
            return
        self._warn_once(
            "unclipped",
            "%s, but the gradient clipper has seen no step, so nothing is being clipped. The "
            "likely cause is that another optimizer is stepped than the one that it was given: one "
            "inside a wrapper, a new one, or Lightning's with use_pl_optimizer=False. Attach to "
            "the one whose step() is called, and pass its scaler if it has one.",
            "The weights keep changing" if self._changes else f"{passes} backward passes have run",
        )

    def _another_has_stepped(self) -> bool:
        """
        Returns whether another pipeline has stepped these weights. Two optimizers may take turns.
        """
        own = set(map(id, self._watched))
        others = (watchdog for watchdog in _watchdogs if watchdog is not self)
        steps = sum(
            watchdog._steps for watchdog in others if not own.isdisjoint(map(id, watchdog._watched))
        )
        earlier, self._steps_of_others = self._steps_of_others, steps
        return steps > earlier


@outside_compile
def _on_backward(watchdog: Any, index: int, has_gradient: bool, _: Tensor) -> None:
    alive = watchdog()
    if alive is not None:
        alive.note_backward(index, has_gradient)
