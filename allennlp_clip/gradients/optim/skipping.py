"""
Cancels an optimizer's step. Dropping the gradients is enough for torch's own optimizers, but
others count steps in their parameter groups, or move the weights without a gradient.
"""

from typing import Any, Callable, Optional

from allennlp_clip.gradients.optim.optimizers import (
    Optimizers,
    layers,
    only_delegates,
    owned,
    with_inner,
)
from allennlp_clip.gradients.optim.rates import RateFactor
from allennlp_clip.gradients.tensors.versions import GradientVersions
from allennlp_clip.patching import Patch, Patches, patched
from allennlp_clip.registry import ConfigurationError

STEP_HOOK = "_allennlp_clip_gate"


class _Cancelled(Exception):
    """Leaves `optimizer.step(closure)` from inside the closure."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class OptimizerStepHook:
    """Stands around one optimizer's `step`, to cancel it or to lower its rate."""

    def __init__(self, optimizer: Any) -> None:
        self.skipped_gradients: Optional[GradientVersions] = None
        self.is_attached = False
        self.rate = RateFactor()
        self._optimizer, self._patch = optimizer, Patch(optimizer, "step", self)
        vars(optimizer)[STEP_HOOK] = self

    def __reduce__(self) -> Any:
        return type(None), ()  # The patch comes off a copy of the optimizer, and so does this.

    def remove(self) -> None:
        """Takes the hook off the optimizer."""
        self._patch.remove()
        vars(self._optimizer).pop(STEP_HOOK, None)

    def __call__(self, step: Callable, *args: Any, **kwargs: Any) -> Any:
        if args and callable(args[0]):
            args = (self._guarded(args[0]), *args[1:])
        elif kwargs.get("closure") is not None:
            kwargs["closure"] = self._guarded(kwargs["closure"])
        elif self._stops_this_step():
            return None
        else:
            self.rate.apply(self._optimizer)
        try:
            return step(*args, **kwargs)
        except _Cancelled as cancelled:
            return cancelled.loss
        finally:
            self.rate.after_the_optimizer()

    def _guarded(self, closure: Callable) -> Callable:
        """
        Wraps a closure, so that a step can be cancelled once the closure has clipped.

        Only a closure's first call comes before the optimizer has changed anything.
        """
        calls = 0

        def guarded() -> Any:
            nonlocal calls
            loss = closure()
            calls += 1
            if self._stops_this_step() and calls == 1:
                raise _Cancelled(loss)
            if calls > 1 and self.rate.factor < 1:
                self.rate.cannot_scale("evaluates the loss several times in a step")
            self.rate.apply(self._optimizer)
            return loss

        return guarded

    def _stops_this_step(self) -> bool:
        """
        Returns whether this step is the one that was skipped.

        A loop may leave the skipped step out itself, and come back with new gradients.
        """
        versions, self.skipped_gradients = self.skipped_gradients, None
        return versions is not None and not versions.has_new_gradients()


def install_step_hook(optimizer: Any) -> OptimizerStepHook:
    """Returns the optimizer's step hook, after installing one if it has none."""
    return vars(optimizer).get(STEP_HOOK) or OptimizerStepHook(optimizer)


def attach_step_hooks(optimizers: Optimizers, rate: RateFactor, patches: Patches) -> None:
    """Installs the hooks for a whole run, in advance, since a closure may clip inside the step."""
    for optimizer in optimizers.given:
        refuse_if_attached(optimizer)
    for layer in optimizers.everything:
        if hasattr(layer, "step") and not only_delegates(layer):
            hook = install_step_hook(layer)
            hook.is_attached = True
            patches.on_removal(hook.remove)
            if with_inner(layer) == [layer]:
                hook.rate = rate


def refuse_if_attached(optimizer: Any) -> None:
    """Raises if a pipeline already clips this optimizer, or one that it wraps."""
    hooks = (vars(layer).get(STEP_HOOK) for layer in layers(optimizer))
    if any(hook and hook.is_attached for hook in hooks):
        raise already_attached(optimizer)


def already_attached(owner: Any) -> ConfigurationError:
    """Returns the error for a second attachment to an optimizer, a trainer or an engine."""
    return ConfigurationError(
        f"This {type(owner).__name__} already has gradient clipping attached, and would be clipped "
        "twice. Call close() on the first, or attach one block with several rules: "
        "{type: 'chain', clippers: [...]}."
    )


def end_earlier_skip(optimizers: Optimizers) -> None:
    """Ends any earlier skip, since there are new gradients."""
    for layer in optimizers.everything:
        if vars(layer).get(STEP_HOOK):
            vars(layer)[STEP_HOOK].skipped_gradients = None


def cancel_next_step(optimizers: Optimizers, under_scaler: bool) -> None:
    """Makes each optimizer's next `step()` do nothing, unless it has new gradients by then."""
    for chain in optimizers.chains:
        # A wrapper may be what calls the scaler's `update()`, which must still happen.
        for layer in chain[-1 if under_scaler else 0 :]:
            if hasattr(layer, "step"):
                install_step_hook(layer).skipped_gradients = GradientVersions(owned([layer]))


def step_with_our_hook(scaler_step: Callable, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """
    Runs a scaler's `step` with our hook on the optimizer.

    Just before a scaler's `step`, Accelerate puts a step of its own in a hook's place.
    """
    hook = vars(optimizer).get(STEP_HOOK)
    if hook is None or isinstance(optimizer.step, Patch):
        return scaler_step(optimizer, *args, **kwargs)
    with patched(optimizer, "step", hook):
        return scaler_step(optimizer, *args, **kwargs)
