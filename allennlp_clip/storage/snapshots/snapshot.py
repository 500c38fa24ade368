"""A copy of a run's whole state in host memory, which can be put back in place."""

from typing import TYPE_CHECKING, Any, List, Sequence

from torch import Tensor

from allennlp_clip.gradients.optim import amp
from allennlp_clip.storage.snapshots.averages import tensors_of
from allennlp_clip.storage.snapshots.copies import (
    OptimizerCopy,
    StateDictCopy,
    TensorsCopy,
    plain_parts,
    state_of,
)
from allennlp_clip.storage.snapshots.training_state import Named, TrainingState, distinct

if TYPE_CHECKING:
    from allennlp_clip.rules.base import GradientClipper


class Snapshot:
    """Weights, buffers, optimizers, scalers and rules. Rates and counts of steps are left out."""

    def __init__(
        self, trained: Sequence[TrainingState], clippers: Sequence["GradientClipper"]
    ) -> None:
        self._trained, self._clippers = trained, clippers
        self.tensors = TensorsCopy(lambda: _tensors(trained))
        scalers = [own.scaler for own in trained if amp.has_scaled(own.scaler)]
        self._parts: List[Any] = [
            *map(OptimizerCopy, _optimizers(trained)),
            *map(StateDictCopy, [*scalers, *clippers]),
            *(
                own.engine.loss_scale_copy()
                for own in trained
                if hasattr(own.engine, "loss_scale_copy")
            ),
        ]

    def restore(self) -> None:
        """Puts everything back in place, except for the count of steps."""
        counts = [clipper.completed_steps for clipper in self._clippers]
        for part in (self.tensors, *self._parts):
            part.restore()
        for own in self._trained:
            own.weights_written()
        for clipper, steps in zip(self._clippers, counts):
            clipper.completed_steps = steps


def size_in_bytes(trained: Sequence[TrainingState]) -> int:
    """Returns the size of a snapshot that is taken now."""
    return _bytes([_tensors(trained), *map(state_of, _optimizers(trained))])


def _bytes(value: Any) -> int:
    if isinstance(value, (dict, list, tuple)):
        return sum(map(_bytes, value.values() if isinstance(value, dict) else value))
    parts = plain_parts(value) if isinstance(value, Tensor) else ()
    return sum(part.numel() * part.element_size() for part in parts)


def _optimizers(trained: Sequence[TrainingState]) -> List[Any]:
    found = (optimizer for own in trained for optimizer in own.optimizers.everything)
    return list({id(optimizer): optimizer for optimizer in found}.values())


def _tensors(trained: Sequence[TrainingState]) -> Named:
    found = [tensors for own in trained for tensors in (own.weights(), own.buffers())]
    found += [tensors_of(own.averages) for own in trained]
    return distinct({key: tensor for tensors in found for key, tensor in tensors.items()})
