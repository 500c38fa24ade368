"""A pipeline's hold on a model and its optimizers, from the start of a run to its end."""

from typing import Any

from allennlp_clip.gradients.optim import optimizers, skipping
from allennlp_clip.patching import Patches
from allennlp_clip.supervision.snapshot import Trained


class Attachment:
    def __init__(self, trained: Trained) -> None:
        self.trained = trained
        self._patches = Patches()
        for optimizer in trained.optimizers:
            # In advance, since a closure may call the clipper from inside the step.
            for layer in optimizers.layers(optimizer):
                if hasattr(layer, "step") and not optimizers.only_delegates(layer):
                    self._patches.on_removal(skipping.install_gate(layer).remove)

    def is_for(self, optimizer: Any) -> bool:
        """A wrapper and what it wraps count as the same optimizer."""
        given, own = optimizers.as_list(optimizer), self.trained.optimizers
        return [optimizers.layers(o)[-1] for o in given] == [optimizers.layers(o)[-1] for o in own]

    def remove(self) -> None:
        self._patches.remove()
