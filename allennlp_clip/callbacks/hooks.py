"""What a pipeline puts on a model and its optimizers, from the start of a run to its end."""

from typing import Any

from allennlp_clip.callbacks.watchdog import Watchdog
from allennlp_clip.gradients.optim import amp, optimizers, skipping
from allennlp_clip.gradients.optim.rate_factor import RateFactor
from allennlp_clip.patching import Patches
from allennlp_clip.registry import ConfigurationError
from allennlp_clip.storage.snapshots.trained import Trained


class Hooks:
    def __init__(self, trained: Trained, rate: RateFactor) -> None:
        own = trained.optimizers
        for optimizer in own.given:
            refuse_if_attached(optimizer)
        self.trained, self.patches = trained, Patches()
        for layer in own.everything:  # In advance, since a closure may clip inside the step.
            if hasattr(layer, "step") and not optimizers.only_delegates(layer):
                gate = skipping.install_gate(layer)
                gate.is_attached = True
                self.patches.on_removal(gate.remove)
                if optimizers.with_inner(layer) == [layer]:
                    gate.rate = rate
        if amp.is_enabled(trained.scaler):
            self.patches.add(trained.scaler, "step", skipping.through_the_gate)
        chain = next(iter(own.chains), [])
        self.watchdog = Watchdog(optimizers.owned(own.given), chain, self.patches)
        self.watchdog.scaler = trained.scaler
        self.patches.on_removal(lambda: amp.forget(self.watchdog.scaler))

    def are_on(self, given: optimizers.Optimizers) -> bool:
        """A wrapper and what it wraps count as the same optimizer."""
        own = self.trained.optimizers
        return [chain[-1] for chain in given.chains] == [chain[-1] for chain in own.chains]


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
