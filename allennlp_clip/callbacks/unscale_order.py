"""Refuses a step whose gradients are part scaled and part not, which nothing could clip rightly."""

from typing import TYPE_CHECKING, Any, Optional, Sequence

from allennlp_clip.callbacks.backward_hooks import BackwardHooks, spread_over
from allennlp_clip.callbacks.base import Callback
from allennlp_clip.gradients.optim import amp, optimizers
from allennlp_clip.results import StepRecord

if TYPE_CHECKING:
    from allennlp_clip.pipeline import Pipeline


class UnscaleOrder(Callback):
    """Raises if a backward pass has come after the user's own `scaler.unscale_()`."""

    def __init__(self) -> None:
        self._hooks: Optional[BackwardHooks] = None
        self._scaler: Any = None
        self._chain: Sequence[Any] = ()
        """The optimizer, with those that it wraps."""
        self._was_unscaled_early = False

    def __reduce__(self) -> Any:
        return UnscaleOrder, ()

    def on_start(self, pipeline: "Pipeline") -> None:
        trained = pipeline.require_training()
        if amp.is_enabled(trained.scaler):
            self._scaler, self._chain = trained.scaler, trained.optimizers.chains[0]
            owned = optimizers.owned(trained.optimizers.given)
            self._hooks = BackwardHooks(spread_over(owned), self._note_backward)

    def before_clipping(self, record: StepRecord) -> None:
        was_unscaled_early, self._was_unscaled_early = self._was_unscaled_early, False
        if was_unscaled_early and amp.is_unscaled(self._scaler, self._chain):
            raise RuntimeError(
                "A backward pass ran after scaler.unscale_(), so the gradients are part scaled "
                "and part not. Call unscale_ only after the step's last backward pass, or leave "
                "it to the gradient clipper."
            )

    def on_finish(self, error: Optional[BaseException]) -> None:
        if self._hooks is not None:
            self._hooks.remove()
        amp.forget(self._scaler)
        self._hooks = None
        self._scaler = None
        self._chain = ()

    def _note_backward(self) -> None:
        self._was_unscaled_early |= amp.is_unscaled(self._scaler, self._chain)
