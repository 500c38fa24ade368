"""The factors that a step's gradients are still to be multiplied by."""

from operator import mul
from typing import List, Optional, Sequence

from allennlp_clip.gradients.tensors import views, writes
from allennlp_clip.gradients.tensors.views import Views


class Factors:
    """The factors that are still to be written: one that all gradients share, and one for each."""

    def __init__(self, count: int) -> None:
        self.shared = 1.0
        self._count = count
        self._own: Optional[List[float]] = None

    @property
    def are_all_one(self) -> bool:
        """Whether there is nothing to write."""
        return self.shared == 1 and self._own is None

    def by_position(self) -> List[float]:
        """Returns each gradient's whole factor."""
        own = self._own or [1.0] * self._count
        return list(own) if self.shared == 1 else [self.shared * factor for factor in own]

    def multiply(self, positions: Sequence[int], factors: Sequence[float]) -> None:
        """Multiplies the factors at `positions` by new ones."""
        self._own = self._own or [1.0] * self._count
        multiply_at(self._own, positions, factors)

    def drop(self, positions: Optional[Sequence[int]] = None) -> None:
        """Forgets all the factors, or those that have been written some other way."""
        self.shared, self._own = 1.0, None if positions is None else self.by_position()
        if positions is not None and self._own is not None:
            for i in positions:
                self._own[i] = 1.0

    def write(self, target: Views) -> None:
        """Multiplies the gradients by their factors, and then forgets those."""
        # A traced graph has the product even where it is by 1, and so never changes.
        if self.are_all_one and not any(map(views.is_traced, target.samples())):
            return
        target.separate()
        factors = None if self._own is None else self.by_position()
        for kind in target.kinds(range(self._count)):
            if factors is None:
                writes.multiply(target.at(kind), self.shared)
            else:
                writes.multiply_each(target.at(kind), list(map(factors.__getitem__, kind)))
        self.drop()


def multiply_at(values: List[float], positions: Sequence[int], factors: Sequence[float]) -> None:
    """Multiplies the values at `positions` by `factors`, in place."""
    if isinstance(positions, range) and len(positions) == len(values):
        values[:] = map(mul, values, factors)
        return
    for i, factor in zip(positions, factors):
        values[i] *= factor
