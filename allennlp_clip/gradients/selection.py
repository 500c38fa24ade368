"""The view of a step that a rule works on."""

import math
from functools import lru_cache
from typing import Callable, Dict, Hashable, List, Optional, Sequence, Tuple, TypeVar

from torch import Tensor

from allennlp_clip.gradients.parameters import Names
from allennlp_clip.gradients.step import Step

Key = TypeVar("Key", bound=Hashable)


class Gradients:
    """
    Some or all of one step's gradients, finite and unscaled. Every figure covers whole
    parameters, and is the same on every rank. The clipper builds these; a rule only uses them.
    """

    def __init__(self, step: Step, positions: Sequence[int]) -> None:
        self._step = step
        self._positions = positions

    @property
    def names(self) -> Names:
        """The parameters' names, including those without a gradient on this step."""
        if self._positions is self._step.everything:
            return self._step.names
        return tuple(self._step.names[i] for i in self._positions)

    def norm(self, norm_type: float = 2) -> float:
        """The norm of all these gradients together, as they now are."""
        if not float(norm_type) >= 1:
            raise ValueError(f"norm_type is {norm_type!r}, but must be at least 1.")
        return self._step.norm(self._positions, float(norm_type))

    def scale(self, factor: float) -> None:
        """Multiplies every element by `factor`."""
        if not 0 <= factor < math.inf:
            raise ValueError(f"Cannot scale gradients by {factor!r}: it must be finite and >= 0.")
        self._step.scale(self._positions, float(factor))

    def clamp(self, limit: float) -> bool:
        """Clamps every element to ±`limit`, and returns whether any changed."""
        if not limit > 0:
            raise ValueError(f"Cannot clamp gradients to {limit!r}: it must be above 0.")
        return self._step.clamp(self._positions, float(limit))

    def split(self, key: Callable[[str], Key]) -> Dict[Key, "Gradients"]:
        """Groups the gradients by `key(name)`, which must depend on the name alone."""
        positions = self._positions
        chosen = None if positions is self._step.everything else tuple(positions)
        parts = _partition(self._step.names, chosen, key)
        return {label: Gradients(self._step, members) for label, members in parts.items()}

    def _clip_units(self, limit: Callable[[Tensor], Tensor]) -> bool:
        """Clips each unit's norm to `limit(its weights' norm)`; returns whether any changed."""
        return self._step.clip_units(self._positions, limit)


@lru_cache(maxsize=256)
def _partition(
    names: Names, positions: Optional[Tuple[int, ...]], key: Callable[[str], Key]
) -> Dict[Key, List[int]]:
    parts: Dict[Key, List[int]] = {}
    for i in range(len(names)) if positions is None else positions:
        parts.setdefault(key(names[i]), []).append(i)
    return parts
