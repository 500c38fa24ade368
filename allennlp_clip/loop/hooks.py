"""A pipeline's hold on a model and its optimizers, from the start of a run to its end."""

from typing import Any

from allennlp_clip.gradients.optim import amp, optimizers, skipping
from allennlp_clip.gradients.optim.rate_factor import RateFactor
from allennlp_clip.guard.snapshots import Member
from allennlp_clip.loop.watchdog import Watchdog
from allennlp_clip.patching import Patches
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.rule_api.base import GradientClipper
from allennlp_clip.saving.snapshot import Trained


class Attachment:
    def __init__(self, trained: Trained, clipper: GradientClipper, rate: RateFactor) -> None:
        for optimizer in trained.optimizers:
            refuse_if_attached(optimizer)
        self.trained = trained
        self._patches = Patches()
        self.member = Member(trained, clipper)
        self._patches.on_removal(self.member.leave)
        for layer in (each for own in trained.optimizers for each in optimizers.with_inner(own)):
            # In advance, since a closure may call the clipper from inside the step.
            if hasattr(layer, "step") and not optimizers.only_delegates(layer):
                gate = skipping.install_gate(layer)
                gate.is_attached = True
                self._patches.on_removal(gate.remove)
                if optimizers.with_inner(layer) == [layer]:
                    gate.rate = rate
        if amp.is_enabled(trained.scaler):
            self._patches.add(trained.scaler, "step", skipping.through_the_gate)
        owned = optimizers.owned(trained.optimizers)
        self.watchdog = Watchdog(owned, next(iter(trained.optimizers), None), self._patches)
        self.watchdog.scaler = trained.scaler
        self._patches.on_removal(lambda: amp.forget(self.watchdog.scaler))

    def is_for(self, optimizer: Any) -> bool:
        """A wrapper and what it wraps count as the same optimizer."""
        given, own = optimizers.as_list(optimizer), self.trained.optimizers
        if given == own:
            return True
        return [optimizers.layers(o)[-1] for o in given] == [optimizers.layers(o)[-1] for o in own]

    def remove(self) -> None:
        self._patches.remove()


def refuse_if_attached(optimizer: Any) -> None:
    gates = (vars(layer).get(skipping.GATE) for layer in optimizers.layers(optimizer))
    if any(gate and gate.is_attached for gate in gates):
        raise already_attached(optimizer)


def already_attached(owner: Any) -> ConfigurationError:
    return ConfigurationError(
        f"This {type(owner).__name__} already has gradient clipping attached, and would be clipped "
        "twice. Call close() on the first, or attach one block with several rules: "
        "{type: 'chain', clippers: [...]}."
    )
